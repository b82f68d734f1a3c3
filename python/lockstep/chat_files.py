"""Tokenizes files of conversations for `format: chat`, and shows what became of one."""

import hashlib
import itertools
import json
import struct
from array import array
from collections.abc import Iterable, Iterator
from typing import IO

from lockstep import tokenizer as tokenizers
from lockstep.chat import ChatEncoder, Rendering, Sample
from lockstep.conversation import Conversation, parse_conversation, text_of
from lockstep.errors import at
from lockstep.records import Place, read_records

# The ChatHead of core/data/tokenizer.h, and its kTrained.
HEAD = struct.Struct("=8s4I")
TRAINED = 1 << 31
# The tokenizer spreads a batch over the cores, and takes about 100 bytes for each character.
BATCH_CHARACTERS = 1 << 17
# How much of a conversation is shown: its parts, a part's lines, and a line's characters.
SHOWN_PARTS, SHOWN_LINES, SHOWN_CHARACTERS = 8, 16, 400


def read_conversations(name: str, file: IO[bytes]) -> Iterator[tuple[Place, Conversation]]:
    for place, record in read_records(name, file):
        with at(place):
            conversation = parse_conversation(record)
        yield place, conversation


def read_samples(
    encoder: ChatEncoder, name: str, file: IO[bytes]
) -> Iterator[tuple[Place, Conversation, Sample]]:
    batch: list[tuple[Place, Conversation, Rendering]] = []

    def finish_batch() -> Iterator[tuple[Place, Conversation, Sample]]:
        samples = encoder.encode_all([rendering for _, _, rendering in batch])
        for place, conversation, _ in batch:
            with at(place):
                sample = next(samples)
            yield place, conversation, sample
        batch.clear()

    size = 0
    for place, conversation in read_conversations(name, file):
        with at(place):
            rendering = encoder.render(conversation)
        batch.append((place, conversation, rendering))
        if (size := size + len(rendering.text) + 1) >= BATCH_CHARACTERS:
            yield from finish_batch()
            size = 0
    yield from finish_batch()


def _identify(conversation: Conversation) -> bytes:
    """Hashes what was said, in whichever form it was written. Saved runs depend on the result."""
    said = [[message["role"], text_of(message).strip()] for message in conversation.messages]
    return hashlib.blake2b(json.dumps(said).encode(), digest_size=8).digest()


def write_chats(
    encoder: ChatEncoder, files: Iterable[tuple[str, IO[bytes]]], out: IO[bytes]
) -> None:
    for index, (name, file) in enumerate(files):
        for place, conversation, sample in read_samples(encoder, name, file):
            ids = array("I", sample.ids)
            for begin, end in sample.answers:
                ids[begin:end] = array("I", [token | TRAINED for token in ids[begin:end]])
            out.write(HEAD.pack(_identify(conversation), len(ids), index, place.line, place.item))
            out.write(ids)


def _shorten(line: str) -> str:
    half = SHOWN_CHARACTERS // 2
    return line if len(line) <= SHOWN_CHARACTERS else f"{line[:half]} [...] {line[-half:]}"


def show_chat(tokenizer: tokenizers.Tokenizer, ids: list[int], is_trained: list[bool]) -> str:
    """Each line has a margin, which no text can imitate, and shows its newline as \\n."""
    shown: list[str] = []
    tokens = characters = 0
    for trained, run in itertools.islice(itertools.groupby(is_trained), SHOWN_PARTS):
        tokens += len(list(run))
        # A part decoded alone would lose its first space with some tokenizers.
        text = tokenizers.decode(tokenizer, ids[:tokens])
        *ended, last = text[characters:].split("\n")
        characters = len(text)
        lines = [_shorten(line) + "\\n" for line in ended] + [_shorten(last)] * bool(last)
        if len(lines) > SHOWN_LINES:
            lines[SHOWN_LINES // 2 : -SHOWN_LINES // 2] = ["[...]"]
        shown += [f"  {'trained' if trained else '':7} | {line}\n" for line in lines]
    if tokens < len(ids):
        shown.append(f"  and {len(ids) - tokens:,} more tokens\n")
    return "".join(shown)
