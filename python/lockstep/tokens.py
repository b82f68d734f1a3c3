"""Turns text into the token files that Lockstep trains on, and ids back into text.

MODEL is a Hugging Face folder with a tokenizer. Needs: pip install transformers jinja2
"""

import argparse
import itertools
import re
import shutil
import struct
import sys
from array import array
from collections.abc import Iterable
from pathlib import Path

from lockstep import tokenizer as tokenizers
from lockstep.chat import ChatEncoder
from lockstep.chat_files import read_samples
from lockstep.errors import Error, at
from lockstep.text import bytes_per_id, encode_text
from lockstep.tokenizer import Tokenizer

IGNORED = -100
HEADER_BYTES = 1024


def say(message: str) -> None:
    print(message, file=sys.stderr)


def save_beside(tokenizer: Tokenizer, end_ids: Iterable[int], stem: Path) -> None:
    """Saves the tokenizer where a job that trains on the stem's files looks for it."""
    folder = Path(f"{stem}-tokenizer")
    if folder.exists():
        shutil.rmtree(folder)  # An earlier tokenizer's files would be read with the new ones.
    tokenizers.save(tokenizer, end_ids, folder)


def check_stem_is_free(stem: Path) -> None:
    folder = Path(f"{stem}-tokenizer")
    if folder.exists() and not tokenizers.is_saved_by_us(folder):
        raise Error(f"{folder} is in the way, as the tokenizer is saved there; choose another -o")


def write_text(tokenizer: Tokenizer, options: argparse.Namespace) -> None:
    """Writes llm.c's format: a header, then uint16 ids, or uint32 if those are too narrow."""
    is_wide = bytes_per_id(tokenizer) == 4
    magic, version, code = (20240801, 7, "I") if is_wide else (20240520, 1, "H")
    if options.output.exists() and any(options.output.samefile(path) for path in options.files):
        raise Error(f"{options.output} is one of the texts; name another file to write")
    check_stem_is_free(options.output.with_suffix(""))
    draft = options.output.with_name(options.output.name + ".partial")
    count = 0
    try:
        with draft.open("wb") as out:
            out.write(bytes(HEADER_BYTES))
            for path in options.files:
                for ids in encode_text(tokenizer, str(path), path.open("rb")):
                    out.write(array(code, ids))
                    count += len(ids)
            if count >= 1 << 31:
                raise Error(
                    "a file holds fewer than 2^31 tokens; write several, and name them by a glob"
                )
            out.seek(0)
            out.write(struct.pack("<3i", magic, version, count))
        draft.replace(options.output)
    finally:
        draft.unlink(missing_ok=True)
    save_beside(tokenizer, tokenizers.end_ids(tokenizer), options.output.with_suffix(""))
    say(f"Wrote {count:,} tokens to {options.output}")


def say_notes(encoder: ChatEncoder) -> None:
    for note in encoder.notes():
        say(f"Note: {note}")


def write_chat(tokenizer: Tokenizer, options: argparse.Namespace) -> None:
    import numpy as np  # transformers has brought it.

    check_stem_is_free(options.output)
    with at(options.model):
        encoder = ChatEncoder(tokenizer)
    rows, cut, late, unanswered = [], 0, 0, 0
    files = (read_samples(encoder, str(path), path.open("rb")) for path in options.files)
    for _, _, sample in itertools.chain.from_iterable(files):
        labels = np.full(len(sample.ids), IGNORED)
        for begin, end in sample.answers:
            labels[begin:end] = sample.ids[begin:end]
        row = np.array([sample.ids[:-1][: options.length], labels[1:][: options.length]], np.int32)
        if not sample.answers:
            unanswered += 1
        elif (row[1] == IGNORED).all():
            late += 1
        else:
            cut += row.shape[1] < len(sample.ids) - 1
            rows.append(row)
    if not rows and late:
        raise Error("no answer begins within --length; raise it")
    if not rows:
        raise Error("no answer is to be learned" if unanswered else "the files are empty")
    length = max(row.shape[1] for row in rows)
    paddings = {"inputs": tokenizer.eos_token_id or 0, "targets": IGNORED}
    for part, (name, padding) in enumerate(paddings.items()):
        table = np.full((len(rows), length), padding, np.int32)
        for index, row in enumerate(rows):
            table[index, : row.shape[1]] = row[part]
        np.save(f"{options.output}-{name}.npy", table)
    save_beside(tokenizer, {*encoder.end_ids, *tokenizers.end_ids(tokenizer)}, options.output)
    say(
        f"Wrote {len(rows):,} conversations of up to {length} tokens to "
        f"{options.output}-inputs.npy and {options.output}-targets.npy"
    )
    say_notes(encoder)
    if cut or late:
        say(
            f"Warning: --length {options.length} cut {cut:,} short, "
            f"and left out {late:,} whose answer begins later"
        )
    if unanswered:
        say(f"Warning: left out {unanswered:,} with no answer to be learned")


def print_ids(tokenizer: Tokenizer, options: argparse.Namespace) -> None:
    tokenizers.check_unicode(options.text)
    if options.chat:
        messages = [{"role": "user", "content": options.text}]
        with at(options.model):
            encoder = ChatEncoder(tokenizer)
        ids = encoder.encode_prompt(messages)
        say_notes(encoder)
    else:
        ids = tokenizer.encode(options.text)
    print(",".join(map(str, ids)))


def print_text(tokenizer: Tokenizer, options: argparse.Namespace) -> None:
    words = re.findall(r"[^,\s]+", options.ids if options.ids is not None else sys.stdin.read())
    known = set(tokenizer.get_vocab().values())
    for word in words:
        if not re.fullmatch("[0-9]{1,9}", word) or int(word) not in known:
            raise Error(f"'{word}' is not one of the tokenizer's ids; write them as in 1,2,3")
    print(tokenizers.decode(tokenizer, [int(word) for word in words]))


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, run: object, purpose: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.add_argument("model", type=Path, metavar="MODEL")
        command.set_defaults(run=run)
        return command

    text = add("text", write_text, "text files to a .bin file for `format: tokens`")
    chat = add("chat", write_chat, "chat JSONL to .npy files in which only the answers count")
    for command, output in ((text, "FILE"), (chat, "STEM")):
        command.add_argument("files", type=Path, nargs="+", metavar="FILE")
        command.add_argument("-o", "--output", type=Path, required=True, metavar=output)
    chat.add_argument("--length", type=int, default=1024, help="the most tokens (default: 1024)")
    encode = add("encode", print_ids, "a prompt to ids for `lockstep generate --prompt-ids`")
    encode.add_argument("text", metavar="TEXT")
    encode.add_argument("--chat", action="store_true", help="as a user's turn, awaiting an answer")
    decode = add("decode", print_text, "ids to text")
    decode.add_argument("ids", nargs="?", metavar="IDS", help="default: standard input")
    options = parser.parse_args(arguments)
    if getattr(options, "length", 1) < 1:
        parser.error("--length must be at least 1")
    return options


def main(arguments: list[str] | None = None) -> int:
    """Runs a command, and gives its exit status."""
    options = parse_arguments(arguments)
    try:
        with at(options.model):
            tokenizer = tokenizers.load(options.model)
        if "output" in options:
            options.output.parent.mkdir(parents=True, exist_ok=True)
        options.run(tokenizer, options)
    except (Error, OSError) as error:
        say(f"tokens.py: {error}")
        return 2
    return 0
