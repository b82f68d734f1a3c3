"""Reads the records of a JSON file in little memory: its lines, or the items of its array."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from lockstep.errors import Error
from lockstep.text import read_lines

PART_CHARACTERS = 1 << 16
# Files that were joined have byte-order marks inside, and lines cut from an array end in commas.
BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")
# A parser that runs into the end of the text may blame a place this far before it.
LONGEST_ATOM = len(r"\ud83d\ude00")


@dataclass(frozen=True)
class Place:
    name: str
    line: int  # Where the record starts.
    item: int  # Its place in an array, from 1, or else 0.

    def __str__(self) -> str:
        return f"{self.name}:{self.line}" + (f" (item {self.item})" if self.item else "")


class _Reader:
    """A window on a file's text, which moves forward and grows to hold a whole record."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self._parts = read_lines(name, file, PART_CHARACTERS)
        self._decoder = json.JSONDecoder()
        self._text = ""
        self._start = 0
        self.line = 1

    def _read_more(self) -> bool:
        parts = [self._text[self._start :]]
        wanted = max(len(parts[0]), PART_CHARACTERS)
        for _, part in self._parts:
            parts.append(part)
            if (wanted := wanted - len(part)) <= 0:
                break
        self._text, self._start = "".join(parts), 0
        return len(parts) > 1

    def _move_to(self, end: int) -> None:
        self.line += self._text.count("\n", self._start, end)
        self._start = end

    def peek(self) -> str:
        """Moves to the next record or bracket, and gives its first character, if there is one."""
        while True:
            if blank := BETWEEN_RECORDS.match(self._text, self._start):
                self._move_to(blank.end())
            if self._start < len(self._text) or not self._read_more():
                return self._text[self._start : self._start + 1]

    def skip_bracket(self) -> None:
        self._start += 1

    def read_value(self, place: Place) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._start)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or (
                    error.pos + LONGEST_ATOM >= len(self._text)
                )
                cause = self._describe(error)
                if not (may_go_on and self._read_more()):
                    raise Error(f"{place}: this is not JSON ({cause}); mend or remove it") from None
            except (ValueError, RecursionError) as error:
                raise Error(f"{place}: this is not JSON ({error}); mend or remove it") from None
            else:
                self._move_to(end)
                return value

    def _describe(self, error: json.JSONDecodeError) -> str:
        before = self._text[self._start : error.pos]
        line = self.line + before.count("\n")
        cause = re.sub(r"( starting)? at$", "", error.msg)
        shown = (before[-30:] + self._text[error.pos : error.pos + 10]).replace("\n", " ").strip()
        return f"{cause}{f' on line {line}' if line > self.line else ''}, near {shown!r}"


def read_records(name: str, file: IO[bytes]) -> Iterator[tuple[Place, Any]]:
    """A record may span lines, as after pretty-printing. The file is closed at the end."""
    reader = _Reader(name, file)
    array: Place | None = None  # Where the array that is being read starts.
    items = 0
    while first := reader.peek():
        if first == ("]" if array else "["):
            array, items = None if array else Place(name, reader.line, 0), 0
            reader.skip_bracket()
            continue
        items += array is not None
        place = Place(name, reader.line, items)
        yield place, reader.read_value(place)
    if array:
        raise Error(f"{array}: the array is never closed, so the file may be cut short; mend it")
