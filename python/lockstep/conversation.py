"""Reads one record of a chat file, in any of the forms that people keep conversations in.

A field that would change the text or the mask is passed to the chat template or refused. Any other
field, such as an id or a date, is a remark, which has no effect but a note.
"""

import json
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from lockstep.errors import Error

Message: TypeAlias = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
FORMS = (
    'write {"messages": [{"role": TEXT, "content": TEXT}, ...]}, '
    '{"prompt": TEXT, "completion": TEXT}, '
    '{"conversations": [{"from": TEXT, "value": TEXT}, ...]} '
    'or {"instruction": TEXT, "input": TEXT, "output": TEXT}'
)
# ShareGPT's and Gemini's names. A "function_call" is an assistant's turn whose text is the call.
OTHER_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}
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
    "functions": "write them as 'tools'",
    "chat_template": "save it as chat_template.jinja in the model's folder",
    **dict.fromkeys(("chosen", "rejected", "label"), "keep only the answers to be learned"),
}
SYSTEM_KEYS = ("system", "system_prompt", "system_message")
# The fields of a message that the model is meant to read.
TEXT_FIELDS = ("content", "name", "tool_calls", "function_call", "refusal")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
# Keys that plainly hold a part of a conversation, each with where that belongs.
PROMPT_KEYS = {
    **dict.fromkeys(("prompt", "instruction", "input", "context"), "put it in the user's turn"),
    **dict.fromkeys(SYSTEM_KEYS, "give it as the line's 'system'"),
}
ANSWER_KEYS = {
    **dict.fromkeys(("completion", "output", "response"), "put it in the assistant's turn"),
    **dict.fromkeys(
        (*REASONING_FIELDS, "tool_calls"),
        "write the line as 'messages' with this key in the assistant's message",
    ),
}


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    answers: list[int]  # The indices of the messages that are learned.
    # What apply_chat_template takes beside the messages: tools, documents and the template's own.
    options: dict[str, Any] = field(default_factory=dict)
    remarks: dict[str, Any] = field(default_factory=dict)  # The line's other keys.


def text_of(message: Message) -> str:
    """OpenAI's files may have null as a content, or a list of parts."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def is_blank(message: Message) -> bool:
    """Whether it has no text, call or reasoning."""
    others = (key for key in TEXT_FIELDS + REASONING_FIELDS if key not in ("content", "name"))
    values = [text_of(message), *map(message.get, others)]
    return not any(value.strip() if isinstance(value, str) else value for value in values)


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
        raise Error(f"{json.dumps(value)[:30]} is not an object; {FORMS}")
    fields = {key: item for key, item in value.items() if item is not None or key == "content"}
    for key, item in fields.items():
        if key in refused and item != []:
            raise Error(f"{key!r} is not supported; {refused[key]}")
    return fields


def _objects(value: object, key: str) -> list[dict[str, Any]]:
    if isinstance(value, str):
        value = parse_json(value or "[]", repr(key), "write a list of objects")
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise Error(f"{key!r} must be a list of objects")
    return value


def _parse_calls(value: object) -> list[dict[str, Any]]:
    what = "a 'function_call'"
    advice = 'write {"name": TEXT, "arguments": OBJECT}'
    parsed = parse_json(value, what, advice) if isinstance(value, str) else value
    calls = parsed if isinstance(parsed, list) else [parsed]
    if not all(isinstance(call, dict) and "name" in call for call in calls):
        raise Error(f"{what} names no function; {advice}")
    return [{"type": "function", "function": call} for call in calls]


def _parse_message(value: object) -> Message:
    message = _fields(value, REFUSED_ANYWHERE)
    if "from" in message and "role" not in message:
        message["role"], message["content"] = message.pop("from"), message.pop("value", None)
    role = message.get("role")
    if not isinstance(role, str):
        raise Error("a message needs a 'role' and a 'content', or else a 'from' and a 'value'")
    role = role.strip().lower()
    if role == "function_call":
        message["content"], message["tool_calls"] = "", _parse_calls(message.get("content"))
    role = message["role"] = OTHER_ROLES.get(role, role)
    content = message.get("content")
    if role not in ROLES:
        raise Error(f"the role {role!r} is unknown; use one of {', '.join(ROLES)}")
    # Some templates take a message for a call if it has this key at all.
    if calls := _objects(message.pop("tool_calls", []), "tool_calls"):
        message["tool_calls"] = calls
    if isinstance(content, list):
        for part in _objects(content, "content"):
            if part.get("type") != "text" or not isinstance(part.get("text"), str):
                raise Error('each part of \'content\' must be {"type": "text", "text": TEXT}')
    elif not isinstance(content, str) and not (content is None and message.get("tool_calls")):
        raise Error("a message needs text as its 'content', or else 'tool_calls'")
    if message.get("weight", 0) not in ((0, 1) if role == "assistant" else (0,)):
        raise Error("'weight' must be 0 or 1, and only an assistant's message can have 1")
    return message


def _pop_text(record: dict[str, Any], key: str, default: str | None = None) -> str:
    if not isinstance(text := record.pop(key, default), str):
        raise Error(f"{key!r} must be text")
    return text


def _pop_turns(record: dict[str, Any], key: str, role: str = "") -> list[Message]:
    """If there is a `role`, the value may also be the text of one turn."""
    value = record.pop(key)
    if isinstance(value, str) and role:
        return [{"role": role, "content": value}]
    if not isinstance(value, list) or not value:
        raise Error(f"{key!r} must be {'text or ' if role else ''}a list of messages")
    return [_parse_message(message) for message in value]


def _pop_alpaca(record: dict[str, Any]) -> list[Message]:
    """The `history` is LLaMA-Factory's: earlier pairs of a request and its answer.

    Dolly has `context` and `response` for `input` and `output`.
    """
    history = record.pop("history", [])
    if not isinstance(history, list) or not all(
        isinstance(pair, list) and [type(text) for text in pair] == [str, str] for pair in history
    ):
        raise Error("'history' must be a list of [REQUEST, ANSWER] pairs")
    given = _pop_text(record, "input", "") or _pop_text(record, "context", "")
    parts = [_pop_text(record, "instruction"), given]
    answer = _pop_text(record, "output" if "output" in record else "response")
    last = ["\n\n".join(part for part in parts if part.strip()), answer]
    return [
        {"role": role, "content": text}
        for pair in [*history, last]
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _pop_messages(record: dict[str, Any]) -> tuple[list[Message], int]:
    """Also gives how many of them are a prompt, in which TRL learns no answers."""
    if "messages" in record and "completion" in record:
        raise Error("the line has both 'messages' and 'completion'; keep one")
    for key in ("messages", "conversations", "conversation"):
        if key in record:
            return _pop_turns(record, key), 0
    if "prompt" in record and "completion" in record:
        prompt = _pop_turns(record, "prompt", "user")
        return prompt + _pop_turns(record, "completion", "assistant"), len(prompt)
    if "instruction" in record and ("output" in record or "response" in record):
        return _pop_alpaca(record), 0
    keys = ", ".join(repr(key[:30]) for key in list(record)[:6]) or "nothing"
    raise Error(f"this is no conversation, as it has {keys}; {FORMS}")


def _check_no_text_is_lost(remarks: dict[str, Any], messages: list[Message]) -> None:
    """Data sets often repeat a part of the messages under a key of its own, which does no harm."""
    answers = [message for message in messages if message["role"] == "assistant"]
    for advice_for, holders in ((PROMPT_KEYS, messages), (ANSWER_KEYS, answers)):
        for key, value in remarks.items():
            if key not in advice_for:
                continue
            said = [text_of(message) for message in holders]
            said += [str(m[name]) for m in holders for name in REASONING_FIELDS if name in m]
            for item in value if isinstance(value, list) else [value]:
                text = str(item.get("content", item) if isinstance(item, dict) else item).strip()
                if text and not any(text in whole for whole in said):
                    raise Error(
                        f"the line's {key!r} is in none of its messages, and would be lost; "
                        f"{advice_for[key]}, or remove it"
                    )


def parse_conversation(value: object) -> Conversation:
    """Takes a record as JSON gives it. The result has no answers if there is nothing to learn."""
    record = _fields(value, REFUSED_IN_LINE)
    messages, first = _pop_messages(record)
    if record.get("history"):
        raise Error("'history' goes with 'instruction'; put its turns among the other messages")
    for key in SYSTEM_KEYS:
        system = _pop_text(record, key, "")
        if system and messages[0]["role"] != "system":
            messages, first = [{"role": "system", "content": system}, *messages], first + 1
        elif system and system != text_of(messages[0]):
            raise Error(f"the line has both a {key!r} and another system message; keep one")
    _check_no_text_is_lost(record, messages)
    weights = [message.pop("weight", 1) for message in messages]
    # An assistant's turn that opens the conversation answers nothing.
    later = range(max(first, 1), len(messages))
    wanted = (i for i in later if messages[i]["role"] == "assistant" and weights[i])
    answers = [i for i in wanted if not is_blank(messages[i])]

    options = record.pop("chat_template_kwargs", {})
    if not isinstance(options, dict):
        raise Error("'chat_template_kwargs' must be an object")
    for key in ("tools", "documents"):
        if key in record:
            options[key] = record.pop(key)
        # Some templates take an empty list for tools, and announce them.
        if (given := options.pop(key, None)) is not None and (listed := _objects(given, key)):
            options[key] = listed
    return Conversation(messages, answers, options, record)
