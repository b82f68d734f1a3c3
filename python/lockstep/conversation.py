"""Reads one line of a chat file.

A field that would change the text or the mask is passed to the chat template or refused. Any other
field, such as an id or a date, is a remark and has no effect.
"""

import json
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from lockstep.errors import Error

Message: TypeAlias = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
FORMS = (
    'write {"messages": [{"role": TEXT, "content": TEXT}, ...]} '
    'or {"prompt": TEXT, "completion": TEXT}'
)
# Other trainers' fields, each with what to do about it.
USE_WEIGHT = 'give each answer that is not to be learned "weight": 0 instead'
REFUSED_ANYWHERE = {
    **dict.fromkeys(
        ("train", "training", "train_detail", "loss", "loss_mask", "mask", "masked"), USE_WEIGHT
    ),
    **dict.fromkeys(("image", "images", "audio", "audios", "video", "videos"), "use text alone"),
}
REFUSED_IN_LINE = REFUSED_ANYWHERE | {
    "weight": USE_WEIGHT,
    "system": "make it the first message, with the role 'system'",
    "history": "put its turns in 'messages'",
    "functions": "write them as 'tools'",
    "chat_template": "save it as chat_template.jinja in the model's folder",
    **dict.fromkeys(("chosen", "rejected", "label"), "keep only the answers to be learned"),
}


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    answers: list[int]  # The indices of the messages that are learned.
    # What apply_chat_template takes beside the messages: tools, documents and the template's own.
    options: dict[str, Any] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)  # The line's other keys.


def parse_json(text: str, what: str, advice: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise Error(
            f"{what} is not JSON ({error.msg} at character {error.pos + 1}); {advice}"
        ) from None
    except (ValueError, RecursionError) as error:
        raise Error(f"{what} is not JSON ({error}); {advice}") from None


def _fields(value: object, refused: dict[str, str]) -> dict[str, Any]:
    """Leaves out nulls, with which data set libraries fill the keys that a row lacks."""
    if not isinstance(value, dict):
        raise Error(FORMS)
    fields = {key: item for key, item in value.items() if item is not None or key == "content"}
    for key, advice in refused.items():
        if fields.get(key, []) != []:
            raise Error(f"{key!r} is not supported; {advice}")
    return fields


def _objects(value: object, key: str) -> list[dict[str, Any]]:
    if isinstance(value, str):
        value = parse_json(value, repr(key), "write a list of objects")
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise Error(f"{key!r} must be a list of objects")
    return value


def _parse_message(value: object) -> Message:
    message = _fields(value, REFUSED_ANYWHERE)
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str):
        raise Error(FORMS)
    role = message["role"] = role.strip().lower()
    if role not in ROLES:
        raise Error(f"the role {role!r} is unknown; use one of {', '.join(ROLES)}")
    if "tool_calls" in message:
        message["tool_calls"] = _objects(message["tool_calls"], "tool_calls")
    if isinstance(content, list):
        for part in _objects(content, "content"):
            if part.get("type") != "text" or not isinstance(part.get("text"), str):
                raise Error('each part of \'content\' must be {"type": "text", "text": TEXT}')
    elif not isinstance(content, str) and not (content is None and message.get("tool_calls")):
        raise Error("a message needs text as its 'content', or else 'tool_calls'")
    if message.get("weight", 0) not in ((0, 1) if role == "assistant" else (0,)):
        raise Error("'weight' must be 0 or 1, and only an assistant's message can have 1")
    return message


def _parse_turns(value: object, role: str) -> list[Message]:
    if isinstance(value, str) and role:
        return [{"role": role, "content": value}]
    if not isinstance(value, list):
        raise Error(FORMS)
    return [_parse_message(message) for message in value]


def parse_conversation(line: str) -> Conversation:
    record = parse_json(line, "the line", "write one conversation on each line")
    record = _fields(record, REFUSED_IN_LINE)
    if "messages" in record and "completion" in record:
        raise Error("the line has both 'messages' and 'completion'; keep one")
    if "messages" in record:
        first, messages = 0, _parse_turns(record.pop("messages"), "")
    else:  # As in TRL, answers inside the prompt are not learned.
        prompt = _parse_turns(record.pop("prompt", None), "user")
        first = len(prompt)
        messages = prompt + _parse_turns(record.pop("completion", None), "assistant")
    roles = [message["role"] for message in messages]
    if "assistant" not in roles[first:] or roles[0] == "assistant":
        raise Error("it needs a prompt, and then a message with the role 'assistant' to learn from")
    weights = [message.pop("weight", 1) for message in messages]
    answers = [i for i in range(first, len(roles)) if roles[i] == "assistant" and weights[i]]

    options = record.pop("chat_template_kwargs", {})
    if not isinstance(options, dict):
        raise Error("'chat_template_kwargs' must be an object")
    for key in ("tools", "documents"):
        if key in record:
            options[key] = record.pop(key)
        if options.get(key) is not None:
            options[key] = _objects(options[key], key)
    return Conversation(messages, answers, options, list(record))
