"""Tokenizes texts of any length in little memory."""

import io
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import IO

from lockstep.errors import Error
from lockstep.tokenizer import Tokenizer, end_ids

PIECE_CHARACTERS = 1 << 16
PIECES_AT_ONCE = 16
# A cut is judged by this much text on each side. No token is nearly as long.
CONTEXT_CHARACTERS = 512
END_OF_WORD = re.compile(r"(?<=\S)(?=\s)")
# What errors="surrogateescape" makes of a byte that is not UTF-8, and what UTF-16 is full of.
NOT_UTF8 = re.compile("[\0\udc80-\udcff]")


def read_lines(name: str, file: IO[bytes], limit: int = -1) -> Iterator[tuple[int, str]]:
    """Yields each line with its number, in parts of at most `limit`. Line ends become \\n."""
    with io.TextIOWrapper(file, "utf-8-sig", "surrogateescape") as reader:
        number = 1
        while line := reader.readline(limit):
            if (found := NOT_UTF8.search(line)) and (found[0] != "\0" or number == 1):
                raise Error(f"{name}:{number}: the line is not UTF-8; save the file as that")
            yield number, line
            number += line.endswith("\n")


def bytes_per_id(tokenizer: Tokenizer) -> int:
    return 2 if max(tokenizer.get_vocab().values()) < 1 << 16 else 4


def _encode(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    return list(tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"])


def _find_cut(tokenizer: Tokenizer, text: str) -> int | None:
    """Finds a place near the end of `text` that no token spans."""
    last = len(text) - CONTEXT_CHARACTERS
    places = END_OF_WORD.finditer(text, max(last - PIECE_CHARACTERS // 2, 0), last)
    for place in itertools.islice(places, 16):
        cut = place.start()
        left = text[max(cut - CONTEXT_CHARACTERS, 0) : cut]
        alone, joined = _encode(tokenizer, [left, left + text[cut : cut + CONTEXT_CHARACTERS]])
        if joined[: len(alone)] == alone:
            return cut
    return None


def _split(tokenizer: Tokenizer, lines: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yields each piece of a text, after the context that comes before it."""
    context = ""
    held: list[str] = []
    size, enough = 0, PIECE_CHARACTERS
    for line in lines:
        held.append(line)
        size += len(line)
        if size < enough:
            continue
        text = "".join(held)
        if cut := _find_cut(tokenizer, text):
            yield context, text[:cut]
            context, text = text[max(cut - CONTEXT_CHARACTERS, 0) : cut], text[cut:]
        held, size = [text], len(text)
        enough = max(PIECE_CHARACTERS, 2 * size)
    yield context, "".join(held)


def _special_ids(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Gives the ids that go before a text, and those that go after it, with the end token."""
    encoding = tokenizer("a", return_special_tokens_mask=True)
    ids, is_added = encoding["input_ids"], encoding["special_tokens_mask"]
    begin = len(list(itertools.takewhile(bool, is_added)))
    after = [token for token, added in zip(ids[begin:], is_added[begin:], strict=True) if added]
    return ids[:begin], after + [token for token in end_ids(tokenizer) if token not in after]


def encode_text(tokenizer: Tokenizer, name: str, file: IO[bytes]) -> Iterator[list[int]]:
    """Yields, in parts, the ids that the tokenizer gives the whole file, and then the end token."""
    before, after = _special_ids(tokenizer)
    yield before
    pieces = _split(tokenizer, (line for _, line in read_lines(name, file, PIECE_CHARACTERS)))
    while batch := list(itertools.islice(pieces, PIECES_AT_ONCE)):
        # Without its context, a piece would be taken for the start of a text, and some tokenizers
        # put a space there.
        contexts = _encode(tokenizer, [context for context, _ in batch])
        wholes = _encode(tokenizer, [context + piece for context, piece in batch])
        for context_ids, ids in zip(contexts, wholes, strict=True):
            yield ids[len(context_ids) :]
    yield after
