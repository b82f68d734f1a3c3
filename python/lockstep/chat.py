"""Gives a conversation's ids, by transformers' apply_chat_template, and says which are learned."""

import copy
import functools
import inspect
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from lockstep.conversation import Conversation, Message, parse_json
from lockstep.errors import Error, needing
from lockstep.tokenizer import LIBRARIES, Tokenizer, check_unicode

# For a model that has no chat template.
PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token != eos_token }}"
    "{% if tools %}tools:\n{{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}{{ m.role }}:\n{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ (call.function or call) | tojson }}</tool_call>{% endfor %}"
    "{{ eos_token if m.role == 'assistant' else '\n' }}{% endfor %}"
    "{{ 'assistant:\n' if add_generation_prompt }}"
)
GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")
# The fields of a message that the model is meant to read.
TEXT_FIELDS = ("content", "name", "tool_calls", "function_call", "refusal")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
OTHER_TEMPLATE = "save another template as chat_template.jinja in the model's folder"


@dataclass(frozen=True)
class Sample:
    ids: list[int]
    is_learned: list[bool]


@functools.cache
def _variables(template: str) -> set[str]:
    """Gives the names that a template takes from its caller."""
    import jinja2.meta
    import jinja2.sandbox

    # Jinja evaluates a template's constant expressions even while it only looks for names.
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        extensions=["jinja2.ext.loopcontrols"]
    )
    try:
        tree = environment.parse(GENERATION_TAG.sub("", template))
        return set(jinja2.meta.find_undeclared_variables(tree))
    except jinja2.TemplateError as error:
        raise Error(f"the chat template fails: {error}") from None


def _functions(message: Message) -> Iterator[dict[str, Any]]:
    for call in message.get("tool_calls", []):
        yield call["function"] if isinstance(call.get("function"), dict) else call


def _simplify(conversation: Conversation) -> Conversation:
    """Makes each content a string, and each call's arguments an object, as most templates expect.

    OpenAI's files have null or a list of parts for the one, and JSON text for the other.
    """
    messages = copy.deepcopy(conversation.messages)
    for message in messages:
        if not isinstance(content := message.get("content"), str):
            message["content"] = "".join(part["text"] for part in content or [])
        for function in _functions(message):
            if isinstance(arguments := function.get("arguments"), str):
                function["arguments"] = parse_json(
                    arguments or "{}", "a tool call's 'arguments'", "write an object"
                )
    return replace(conversation, messages=messages)


def _leaks(conversation: Conversation, text: str, simple_text: str) -> bool:
    """Whether `text` shows a null or a list as Python prints it, or arguments in quotes."""
    signs = ["None"]
    for message in conversation.messages:
        if isinstance(message.get("content"), list):
            signs.append(str(message["content"]))
        for function in _functions(message):
            if isinstance(arguments := function.get("arguments"), str):
                signs.append(json.dumps(arguments, ensure_ascii=False))
    return any(text.count(sign) > simple_text.count(sign) for sign in signs)


def _mark(value: Any, mark: str) -> Any:
    """Gives a copy of a field with `mark` in each part by which a template may show it."""
    if isinstance(value, str):
        return value + mark
    if not isinstance(value, dict):
        return value
    keys = ("function", "name", "description", "arguments", "text")
    marked = {key: _mark(item, mark) if key in keys else item for key, item in value.items()}
    if isinstance(arguments := value.get("arguments"), dict):
        marked["arguments"] = arguments | {mark: mark}
    return marked


class ChatEncoder:
    """Gives the tokenizer the plain template if it has none."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        with needing(LIBRARIES):
            import jinja2  # noqa: F401  transformers does not install it.
        self.tokenizer = tokenizer
        self.stands_in = not tokenizer.chat_template
        if self.stands_in:
            if tokenizer.eos_token is None:
                raise Error(
                    "the tokenizer has no chat template and no token to end an answer with; "
                    "set eos_token in its tokenizer_config.json"
                )
            tokenizer.chat_template = PLAIN_TEMPLATE
        self.end_ids: set[int] = set()  # The special tokens that have ended a conversation.
        added = tokenizer.added_tokens_decoder.items()
        self._special = {token.content: index for index, token in added if token.special}
        longest_first = sorted(self._special, key=len, reverse=True)
        self._special_pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._reserved = set(inspect.signature(tokenizer.apply_chat_template).parameters)
        self._reserved -= {"tools", "documents"}

    def encode_prompt(self, messages: list[Message]) -> list[int]:
        """Gives the ids after which the model's answer comes."""
        text = self._render(Conversation(messages, []), add_generation_prompt=True)
        return list(self._tokenize(text)["input_ids"])

    def encode(self, conversation: Conversation) -> Sample:
        template = self._check_options(conversation)
        conversation, text = self._choose_form(conversation)
        encoding = self._tokenize(text)
        if GENERATION_TAG.search(template):
            is_learned = self._mask_by_tags(conversation)
        else:
            is_learned = self._mask_by_prefixes(conversation, text, encoding["offset_mapping"])
        ids = encoding["input_ids"]
        answer = self.tokenizer.decode(list(itertools.compress(ids, is_learned))[-4:]).rstrip()
        ends = list(self._special_pattern.finditer(answer))
        if ends and ends[-1].end() == len(answer):
            self.end_ids.add(self._special[ends[-1][0]])
        return Sample(ids, is_learned)

    def _apply(self, conversation: Conversation, **how: bool) -> Any:
        try:
            return self.tokenizer.apply_chat_template(
                conversation.messages, **conversation.options, **how
            )
        except Exception as error:  # A template can raise anything.
            raise Error(f"the chat template fails: {error}") from None

    def _render(self, conversation: Conversation, count: int | None = None, **how: bool) -> str:
        start = replace(conversation, messages=conversation.messages[:count])
        return str(self._apply(start, tokenize=False, **how))

    def _tokenize(self, text: str) -> Any:
        """Makes the call that apply_chat_template makes, and asks for the tokens' places too."""
        check_unicode(text)
        encoding = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        written = self._special_pattern.findall(text)
        for token in set(written):
            if encoding["input_ids"].count(self._special[token]) < written.count(token):
                raise Error(
                    f"the tokenizer splits its special token {token} into pieces; set "
                    '"normalized": false for it in tokenizer.json and tokenizer_config.json'
                )
        return encoding

    def _check_options(self, conversation: Conversation) -> str:
        """Gives the template that the conversation takes."""
        try:
            template = str(
                self.tokenizer.get_chat_template(tools=conversation.options.get("tools"))
            )
        except ValueError as error:
            raise Error(f"{error} Or {OTHER_TEMPLATE}") from None
        for key in conversation.options.keys() - {"tools", "documents"}:
            if key in self._reserved or key not in _variables(template):
                raise Error(f"the chat template takes no {key!r}; remove it, or {OTHER_TEMPLATE}")
        for key in conversation.remarks:
            if key in _variables(template):
                raise Error(f"the chat template takes {key!r}; move it into 'chat_template_kwargs'")
        return template

    def _choose_form(self, conversation: Conversation) -> tuple[Conversation, str]:
        """Gives the conversation as it was written if the template takes that, and its text."""
        simple = _simplify(conversation)
        if simple != conversation:
            try:
                simple_text = self._render(simple)
            except Error:
                simple_text = ""
            try:
                text = self._render(conversation)
                if not _leaks(conversation, text, simple_text):
                    self._check_nothing_is_dropped(conversation)
                    return conversation, text
            except Error:
                if not simple_text:
                    raise
        self._check_nothing_is_dropped(simple)
        return simple, self._render(simple)

    def _check_nothing_is_dropped(self, conversation: Conversation) -> None:
        """Marks each field that the model is meant to read, and looks for the marks in the text."""
        marks: dict[str, str] = {}

        def marked(value: Any, what: str) -> Any:
            if isinstance(value, list):
                return [marked(item, what) for item in value]
            mark = f"_lockstep_mark_{len(marks)}_"
            result = _mark(value, mark) if value else value
            if result != value:
                marks[mark] = what
            return result

        messages = [dict(message) for message in conversation.messages]
        for index, message in enumerate(messages):
            # Templates hide the reasoning behind earlier answers, and know a tool by its call.
            keys = TEXT_FIELDS + (REASONING_FIELDS if index in conversation.answers else ())
            for key in message.keys() & keys:
                if key != "name" or message["role"] not in ("tool", "ipython"):
                    message[key] = marked(message[key], f"the {key!r} of message {index + 1}")
        options = dict(conversation.options)
        for key in options.keys() & {"tools", "documents"}:
            options[key] = marked(options[key], repr(key))
        text = self._render(replace(conversation, messages=messages, options=options))
        for mark, what in marks.items():
            if mark not in text:
                raise Error(f"the chat template leaves out {what}; remove it, or {OTHER_TEMPLATE}")

    def _mask_by_tags(self, conversation: Conversation) -> list[bool]:
        """Gives transformers' mask for {% generation %}, less the answers that are not learned."""
        result = self._apply(conversation, return_dict=True, return_assistant_tokens_mask=True)
        mask = [bool(value) for value in result["assistant_masks"]]
        turns = [i for i, m in enumerate(conversation.messages) if m["role"] == "assistant"]
        if turns == conversation.answers:
            return mask
        runs = [list(run) for _, run in itertools.groupby(mask)]
        tagged = [run for run in runs if run[0]]
        if len(tagged) != len(turns):
            raise Error(
                "the chat template's {% generation %} parts are not one for each answer, so none "
                "can be left out; learn all the answers"
            )
        for turn, run in zip(turns, tagged, strict=True):
            if turn not in conversation.answers:
                run[:] = [False] * len(run)
        return list(itertools.chain.from_iterable(runs))

    def _mask_by_prefixes(
        self, conversation: Conversation, text: str, offsets: list[tuple[int, int]]
    ) -> list[bool]:
        in_answer = bytearray(len(text) + 1)
        for index in conversation.answers:
            begin, end = self._find_answer(conversation, index, text)
            in_answer[begin + 1 : end + 1] = b"\1" * (end - begin)
        # A token goes by its end, so one that straddles the start of an answer belongs to it.
        return [bool(in_answer[end]) for _, end in offsets]

    def _find_answer(self, conversation: Conversation, index: int, text: str) -> tuple[int, int]:
        """An answer is what the template writes between the prompt for it and the next turn."""
        before = self._render(conversation, index, add_generation_prompt=True)
        after = self._render(conversation, index + 1)
        if text.startswith(before) and after.startswith(before):
            # Some templates put the end token only after the last turn.
            for whole in (after, after.removesuffix(self.tokenizer.eos_token or "")):
                if len(whole) > len(before) and text.startswith(whole):
                    return len(before), len(whole)
            # Others write the last answer in a way of its own, as with an empty line of reasoning.
            content = conversation.messages[index].get("content")
            ends = list(self._special_pattern.finditer(after, len(before)))
            if ends and isinstance(content, str):
                ending = after[ends[-1].start() :]
                end = text.find(ending, len(before))
                if end >= 0 and content.strip() in text[len(before) : end]:
                    return len(before), end + len(ending)
        raise Error(
            f"the chat template rewrites the text around message {index + 1}, so that answer "
            "cannot be found; give it a line of its own, or mark the template's answers with "
            "{% generation %}"
        )
