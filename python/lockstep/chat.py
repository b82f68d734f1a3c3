"""Gives a conversation's ids, as transformers' apply_chat_template does, and finds its answers."""

import bisect
import contextlib
import copy
import datetime
import functools
import inspect
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from lockstep.answers import AnswerFinder, Span
from lockstep.conversation import (
    ANSWER_KEYS,
    PROMPT_KEYS,
    REASONING_FIELDS,
    TEXT_FIELDS,
    Conversation,
    Message,
    is_blank,
    parse_json,
    text_of,
)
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
MARK = re.compile(r"_lockstep_mark_\d+_")
LISTED_KEYS = 12  # The most ignored keys that the note names.
LONGEST_END_TOKEN = 100  # In characters.
OTHER_TEMPLATE = "save another template as chat_template.jinja in the model's folder"
# What a template takes for today while it renders training data, so that the ids are the same on
# any day. Llama 3 falls back on this date. Saved runs depend on it.
TRAINING_DAY = datetime.datetime(2024, 7, 26)


@dataclass(frozen=True)
class Rendering:
    text: str
    answers: list[Span]  # In characters.


@dataclass(frozen=True)
class Sample:
    ids: list[int]
    answers: list[Span]  # In tokens.


@dataclass
class _Dropped:
    """What a template has left out of a conversation's text, of the things that it may."""

    reasoning: bool = False  # That of an answer before the last message.
    # Mistral's write the system message only while a user's turn is the last.
    system_needs_prompt: bool = False


@functools.cache
def _has_tags(template: str) -> bool:
    return bool(GENERATION_TAG.search(template))


@functools.cache
def _variables(template: str) -> set[str]:
    """Gives the names that a template may take from its caller, and some that it sets itself."""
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


def _advice_on_option(key: str) -> str:
    return (PROMPT_KEYS | ANSWER_KEYS).get(key, f"remove it, or {OTHER_TEMPLATE}")


def _functions(message: Message) -> Iterator[dict[str, Any]]:
    for call in message.get("tool_calls", []):
        yield call["function"] if isinstance(call.get("function"), dict) else call


def _simplify(conversation: Conversation) -> Conversation:
    """Makes each content a string, and each call's arguments an object, as most templates expect.

    OpenAI's files have null or a list of parts for the one, and JSON text for the other.
    """
    if all(
        isinstance(m.get("content"), str) and "tool_calls" not in m for m in conversation.messages
    ):
        return conversation
    messages = copy.deepcopy(conversation.messages)
    for message in messages:
        message["content"] = text_of(message)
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


def _tokens_in(span: Span, encoding: Any) -> Span:
    tokens, place_of = range(len(encoding)), encoding.token_to_chars
    return (
        bisect.bisect_right(tokens, span[0], key=lambda token: place_of(token)[1]),
        bisect.bisect_left(tokens, span[1], key=lambda token: place_of(token)[0]),
    )


class ChatEncoder:
    """Gives the tokenizer the plain template if it has none."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        with needing(LIBRARIES):
            import jinja2  # noqa: F401  transformers does not install it.
            from transformers.utils.chat_template_utils import render_jinja_template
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
        self._lost_reasoning = 0  # In how many conversations the template has left some out.
        self._ignored_keys: list[str] = []
        added = tokenizer.added_tokens_decoder.items()
        self._special = {token.content: index for index, token in added if token.special}
        longest_first = sorted(self._special, key=len, reverse=True)
        self._special_pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._reserved = set(inspect.signature(tokenizer.apply_chat_template).parameters)
        self._reserved -= {"tools", "documents"}
        self._reserved |= {"conversations", "strftime_now"}
        # This is apply_chat_template's own call, which also gives the places of tagged answers.
        self._fill = functools.partial(render_jinja_template, **tokenizer.special_tokens_map)

    def notes(self) -> list[str]:
        """Says what the user should know of the conversations so far."""
        notes = []
        if self.stands_in:
            notes.append("the tokenizer has no chat template, so a plain one is used")
        if count := self._lost_reasoning:
            notes.append(
                f"the chat template leaves out some reasoning in {count:,} "
                f"conversation{'s' * (count > 1)}, as some keep only the last answer's; to train "
                "on an earlier answer's, end a conversation of its own with it"
            )
        if keys := self._ignored_keys:
            listed = ", ".join(repr(key[:30]) for key in keys[:LISTED_KEYS])
            more = " and others" * (len(keys) > LISTED_KEYS)
            notes.append(f"these keys of the conversations are ignored: {listed}{more}")
        return notes

    def encode_prompt(self, messages: list[Message]) -> list[int]:
        """Gives the ids after which the model's answer comes. The template gets today's date."""
        conversation = Conversation(messages, [])
        text, _ = self._apply(conversation, add_generation_prompt=True)
        check_unicode(text)
        return next(self.encode_all([Rendering(text, [])])).ids

    def render(self, conversation: Conversation) -> Rendering:
        """The text ends with the last answer, so there is none if there is nothing to learn."""
        for key in conversation.remarks:
            if len(self._ignored_keys) <= LISTED_KEYS and key not in self._ignored_keys:
                self._ignored_keys.append(key)
        if not conversation.answers:
            return Rendering("", [])
        # Later turns are never trained on, yet a template may move the system message or the tools
        # into them, or drop the answer's reasoning because of them.
        messages = conversation.messages[: conversation.answers[-1] + 1]
        conversation = replace(conversation, messages=messages)
        self._check_option_names(conversation)
        conversation, text, dropped = self._choose_form(conversation)
        self._check_options_show(conversation, text)
        self._check_remarks_have_no_effect(conversation, text)
        if _has_tags(self._template_of(conversation)):
            answers, has_lost_text = self._find_by_tags(conversation), False
        else:
            render = functools.partial(self._render, conversation)
            eos = self.tokenizer.eos_token or ""
            finder = AnswerFinder(conversation.messages, render, text, self._special_pattern, eos)
            if dropped.system_needs_prompt:
                last = conversation.answers[-1]
                begin, _ = finder.find(last)
                prompt = render(conversation.messages[:last], add_generation_prompt=True)
                text = finder.text = prompt + text[begin:]
            answers, has_lost_text = finder.find_all(conversation.answers), finder.has_lost_text
        check_unicode(text)
        self._lost_reasoning += dropped.reasoning or has_lost_text
        if answers:
            ending = text[slice(*answers[-1])].rstrip()[-LONGEST_END_TOKEN:]
            ends = list(self._special_pattern.finditer(ending))
            if ends and ends[-1].end() == len(ending):
                self.end_ids.add(self._special[ends[-1][0]])
        return Rendering(text, answers)

    def encode_all(self, renderings: list[Rendering]) -> Iterator[Sample]:
        """Tokenizes as apply_chat_template does. A token that touches an answer is in it."""
        if not renderings:
            return
        texts = [rendering.text for rendering in renderings]
        batch = self.tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, verbose=False
        )
        for rendering, ids, encoding in zip(
            renderings, batch["input_ids"], batch.encodings, strict=True
        ):
            self._check_special_tokens(rendering.text, ids)
            yield Sample(ids, [_tokens_in(span, encoding) for span in rendering.answers])

    def _template_of(self, conversation: Conversation) -> str:
        try:
            return str(self.tokenizer.get_chat_template(tools=conversation.options.get("tools")))
        except ValueError as error:
            raise Error(f"{error} Or {OTHER_TEMPLATE}") from None

    def _apply(self, conversation: Conversation, **how: Any) -> tuple[str, list[list[Span]]]:
        template = self._template_of(conversation)
        try:
            texts, tagged = self._fill(
                conversations=[conversation.messages],
                chat_template=template,
                **conversation.options,
                **how,
            )
        except Exception as error:  # A template can raise anything.
            raise Error(f"the chat template fails: {error}") from None
        return texts[0], tagged

    def _render(
        self,
        conversation: Conversation,
        messages: list[Message] | None = None,
        add_generation_prompt: bool = False,
    ) -> str:
        """`messages` take the place of the conversation's own."""
        start = Conversation(messages or conversation.messages, [], conversation.options)
        return self._apply(
            start, add_generation_prompt=add_generation_prompt, strftime_now=TRAINING_DAY.strftime
        )[0]

    def _check_special_tokens(self, text: str, ids: list[int]) -> None:
        written = self._special_pattern.findall(text)
        for token in set(written):
            if ids.count(self._special[token]) < written.count(token):
                raise Error(
                    f"the tokenizer splits its special token {token} into pieces; set "
                    '"normalized": false for it in tokenizer.json and tokenizer_config.json'
                )

    def _check_option_names(self, conversation: Conversation) -> None:
        template = self._template_of(conversation)
        for key in conversation.options.keys() - {"tools", "documents"}:
            if key in self._reserved or key not in _variables(template):
                raise Error(f"the chat template takes no {key!r}; {_advice_on_option(key)}")

    def _check_options_show(self, conversation: Conversation, text: str) -> None:
        """Refuses text that the template does not read. A switch may well make no difference."""
        for key, value in conversation.options.items():
            if key in ("tools", "documents") or not (
                value and isinstance(value, str | list | dict)
            ):
                continue
            without = {name: item for name, item in conversation.options.items() if name != key}
            # The value may be the template's default, so another one is tried too.
            others = (without, without | {key: _mark(value, "?")})
            if all(self._gives(text, replace(conversation, options=other)) for other in others):
                raise Error(
                    f"the chat template leaves out the {key!r} of 'chat_template_kwargs'; "
                    f"{_advice_on_option(key)}"
                )

    def _check_remarks_have_no_effect(self, conversation: Conversation, text: str) -> None:
        names = _variables(self._template_of(conversation))
        for key, value in conversation.remarks.items():
            if key not in names or key in self._reserved or key in PROMPT_KEYS | ANSWER_KEYS:
                continue
            moved = replace(conversation, options=conversation.options | {key: value})
            how: dict[str, Any] = {"messages": moved.messages[:-1], "add_generation_prompt": True}
            prompt = self._render(conversation, **how)
            if not (self._gives(text, moved) and self._gives(prompt, moved, **how)):
                raise Error(f"the chat template takes {key!r}; move it into 'chat_template_kwargs'")

    def _gives(self, text: str, conversation: Conversation, **how: Any) -> bool:
        try:
            return self._render(conversation, **how) == text
        except Error:
            return False

    def _choose_form(self, conversation: Conversation) -> tuple[Conversation, str, _Dropped]:
        """Gives the conversation as it was written if the template takes that, and its text."""
        simple = _simplify(conversation)
        if simple is not conversation and simple != conversation:
            try:
                simple_text = self._render(simple)
            except Error:
                simple_text = ""
            with contextlib.suppress(Error):
                text = self._render(conversation)
                if not _leaks(conversation, text, simple_text):
                    return conversation, text, self._find_dropped(conversation)
        return simple, self._render(simple), self._find_dropped(simple)

    def _find_dropped(self, conversation: Conversation) -> _Dropped:
        """Marks each field that the model is meant to read, and looks for the marks in the text."""
        marks: dict[str, tuple[str, int | None]] = {}  # Each one's key, and its message's index.

        def marked(value: Any, key: str, index: int | None) -> Any:
            if isinstance(value, list):
                return [marked(item, key, index) for item in value]
            mark = f"_lockstep_mark_{len(marks)}_"
            result = _mark(value, mark) if value else value
            if result != value:
                marks[mark] = key, index
            return result

        messages = [dict(message) for message in conversation.messages]
        answers = set(conversation.answers)
        for place, message in enumerate(messages):
            # Only an answer's reasoning is learned, and templates know a tool by its call.
            for key in TEXT_FIELDS + (REASONING_FIELDS if place in answers else ()):
                if key in message and (key != "name" or message["role"] not in ("tool", "ipython")):
                    message[key] = marked(message[key], key, place)
        options = dict(conversation.options)
        for key in options.keys() & {"tools", "documents"}:
            options[key] = marked(options[key], key, None)
        copied = Conversation(messages, [], options)
        found = set(MARK.findall(self._render(copied)))
        dropped = _Dropped()
        for mark, (key, index) in marks.items():
            if mark in found:
                continue
            if key in REASONING_FIELDS and index != len(messages) - 1:
                dropped.reasoning = True
            elif (
                index == 0
                and messages[0]["role"] == "system"
                and not _has_tags(self._template_of(conversation))
                and mark
                in self._render(copied, messages[: max(answers)], add_generation_prompt=True)
            ):
                dropped.system_needs_prompt = True
            else:
                what = repr(key) if index is None else f"the {key!r} of message {index + 1}"
                raise Error(f"the chat template leaves out {what}; remove it, or {OTHER_TEMPLATE}")
        return dropped

    def _find_by_tags(self, conversation: Conversation) -> list[Span]:
        """Gives the template's {% generation %} parts, less the answers that are not learned."""
        _, (tagged,) = self._apply(
            conversation, return_assistant_tokens_mask=True, strftime_now=TRAINING_DAY.strftime
        )
        spans: list[Span] = []
        for begin, end in tagged:
            if spans and spans[-1][1] == begin:
                begin = spans.pop()[0]
            if begin < end:
                spans.append((begin, end))
        turns = [i for i, m in enumerate(conversation.messages) if m["role"] == "assistant"]
        if turns == conversation.answers:
            return spans
        if len(spans) < len(turns):  # A blank turn's part is empty, unless it holds the end token.
            turns = [turn for turn in turns if not is_blank(conversation.messages[turn])]
        if len(spans) != len(turns):
            raise Error(
                "the chat template's {% generation %} parts are not one for each answer, so none "
                "can be left out; learn all the answers"
            )
        span_of = dict(zip(turns, spans, strict=True))
        return [span_of[turn] for turn in conversation.answers]
