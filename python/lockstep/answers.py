"""Finds the assistant's turns in the text that a chat template has made of a conversation.

An answer is what the template writes between the prompt for it and the next turn. So the messages
up to each answer are rendered again, and their text is laid over the whole one. Mostly it is a
prefix. Where a template writes the last turn in a way of its own, as with reasoning or a list of
tools, the special tokens show which places belong together.
"""

import re
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Protocol, TypeAlias

from lockstep.conversation import Message, text_of
from lockstep.errors import Error

Span: TypeAlias = tuple[int, int]  # The first character, and the one after the last.

EXCERPT_ANSWERS = 16
HALF_TAG = re.compile(r"<[^<>\s]*\Z")


class Render(Protocol):
    def __call__(self, messages: list[Message], add_generation_prompt: bool = False) -> str: ...


@dataclass
class AnswerFinder:
    messages: list[Message]
    render: Render
    text: str
    special_tokens: re.Pattern[str]
    eos_token: str
    has_lost_text: bool = False  # Whether an answer that was found lacks a part of its content.

    def find_all(self, indices: list[int]) -> list[Span]:
        spans: list[Span] = []
        turns = (i for i, m in enumerate(self.messages) if i > 0 and m["role"] == "assistant")
        opening = next(turns)
        while (done := len(spans)) < len(indices):
            found = []
            if done > EXCERPT_ANSWERS and done + 1 < len(indices):
                nearby = indices[done - 1 : done + EXCERPT_ANSWERS - 1]
                found = self._find_by_excerpt(opening, nearby, spans[-1][0])
            found = found or [self.find(indices[done])]
            if spans and found[0][0] < spans[-1][1]:
                raise _cannot_find(indices[done])
            spans += found
        return spans

    def _find_by_excerpt(self, opening: int, indices: list[int], first_begin: int) -> list[Span]:
        """Finds the answers between the first and the last of `indices`, or none.

        Rendering all that precedes each answer would take quadratic time. So this renders only the
        `opening` messages and these turns, and checks that the text has them at `first_begin`.
        """
        messages = self.messages[:opening] + self.messages[indices[0] : indices[-1] + 1]
        try:
            excerpt = replace(self, messages=messages, text=self.render(messages))
            spans = excerpt.find_all([index - indices[0] + opening for index in indices[:-1]])
        except Error:
            return []
        if not self.text.startswith(excerpt.text[spans[0][0] : spans[-1][1]], first_begin):
            return []
        self.has_lost_text = excerpt.has_lost_text
        shift = first_begin - spans[0][0]
        return [(begin + shift, end + shift) for begin, end in spans[1:]]

    def find(self, index: int) -> Span:
        text, earlier = self.text, self.messages[:index]
        before = self.render(earlier, add_generation_prompt=True)
        is_last = index + 1 == len(self.messages)
        after = text if is_last else self.render(self.messages[: index + 1])
        # Some templates put the end token only after the last turn.
        wholes = [after, after.removesuffix(self.eos_token)]
        end = next((len(whole) for whole in wholes if text.startswith(whole)), 0)
        if end > len(before) and text.startswith(before):
            return len(before), end

        if end <= len(before) and after != text:
            end, unmatched = self._align(after, len(text))
            if unmatched.strip():
                raise _cannot_find(index)
        begin, unmatched = self._align(before, end)
        if unmatched:
            # The prompt for an answer may open it with a tag that earlier answers lack.
            turns = len(commonprefix([before, self.render(earlier)]))
            if turns + len(unmatched) > len(before):
                raise _cannot_find(index)
            if half_tag := HALF_TAG.search(before, turns, len(before) - len(unmatched)):
                begin -= len(half_tag[0])
        as_last = after[len(commonprefix([before, after])) :]
        answer = text[begin:end]
        count = self.special_tokens.findall
        if not answer or len(count(answer)) > len(count(as_last)):
            raise _cannot_find(index)
        content = text_of(self.messages[index]).strip()
        if content not in answer:
            if not all(word in answer for word in re.findall(r"\w+", content)[-1:]):
                raise _cannot_find(index)
            self.has_lost_text = True
        return begin, end

    def _align(self, start: str, limit: int) -> tuple[int, str]:
        """Gives where `start` ends in the text, at most at `limit`, and its unmatched rest."""
        place, rest = 0, start
        if not self.text.startswith(start):
            for token in reversed(list(self.special_tokens.finditer(start))):
                earlier = start.count(token[0], 0, token.start())
                parts = self.text[:limit].split(token[0], earlier + 1)
                if len(parts) == earlier + 2:
                    place, rest = limit - len(parts[-1]), start[token.end() :]
                    break
        matched = len(commonprefix([rest, self.text[place : min(place + len(rest), limit)]]))
        return place + matched, rest[matched:]


def _cannot_find(index: int) -> Error:
    return Error(
        f"the chat template rewrites the text around message {index + 1}, so that answer cannot be "
        "found; end a conversation of its own with it, or mark the template's answers with "
        "{% generation %}"
    )
