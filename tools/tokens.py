#!/usr/bin/env python3
"""Turns text into the token files that Lockstep trains on, and ids back into text.

MODEL is a Hugging Face folder with a tokenizer.json. Needs: pip install tokenizers jinja2 numpy
"""

import argparse
import json
import re
import struct
import sys
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox
import numpy as np
from tokenizers import Tokenizer

IGNORED = -100
CHUNK_CHARACTERS = 1 << 22
HEADER_BYTES = 1024
ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
# For a model that has no chat template.
PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token != eos_token }}{% for m in messages %}{{ m.role }}:\n{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' else '\n' }}{% endfor %}"
    "{{ 'assistant:\n' if add_generation_prompt }}"
)


class BadInput(Exception):
    """Its message names the place and the fix."""


def refuse(message: str) -> NoReturn:
    raise BadInput(message)


def read_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yields each line with its place. Line ends become \\n."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                text = line.decode("utf-8-sig" if number == 1 else "utf-8")
            except UnicodeDecodeError:
                refuse(f"{path}:{number}: the line is not UTF-8; save the file as that")
            yield f"{path}:{number}", text.replace("\r\n", "\n")


class Model:
    """A folder's tokenizer, special tokens and chat template."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / "tokenizer.json").is_file():
            refuse(f"{folder} has no tokenizer.json; name the model's Hugging Face folder")
        try:
            self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # The library raises nothing narrower.
            refuse(f"{folder / 'tokenizer.json'}: {error}; download it again")
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.settings = self.read("special_tokens_map.json") | self.read("tokenizer_config.json")
        self.special = {
            name: self.find_special(name)
            for name in ("bos_token", "eos_token", "pad_token", "unk_token")
        }
        self.end: int | None = self.tokenizer.token_to_id(self.special["eos_token"])

    def read(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        try:
            return dict(json.loads(path.read_bytes())) if path.exists() else {}
        except ValueError as error:
            refuse(f"{path}: {error}; download it again")

    def find_special(self, name: str) -> str:
        token = self.settings.get(name)
        if token is None and isinstance(index := self.read("config.json").get(f"{name}_id"), int):
            token = self.tokenizer.id_to_token(index) if index >= 0 else None
        return str(token["content"] if isinstance(token, dict) else token or "")

    def chat_template(self) -> jinja2.Template:
        file = self.folder / "chat_template.jinja"
        source = file.read_text("utf-8") if file.exists() else self.settings.get("chat_template")
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}.get("default")
        if source is None:
            print(f"Note: {self.folder} has no chat template; using a plain one", file=sys.stderr)
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        helpers = {"raise_exception": refuse, "strftime_now": datetime.now().strftime}
        return environment.from_string(source or PLAIN_TEMPLATE, self.special | helpers)


def read_chunks(path: Path) -> Iterator[str]:
    """Cuts a long text only between lines that no token is likely to span."""
    lines: list[str] = []
    size = 0
    for _, line in read_lines(path):
        if size > CHUNK_CHARACTERS and not line[0].isspace() and lines[-1][-2:-1].strip():
            yield "".join(lines)
            lines, size = [], 0
        lines.append(line)
        size += len(line)
    yield "".join(lines)


def write_text(model: Model, options: argparse.Namespace) -> None:
    """Writes llm.c's format: a header, then uint16 ids, or uint32 if those are too narrow."""
    is_wide = model.tokenizer.get_vocab_size() > 1 << 16
    magic, version, dtype = (20240801, 7, "<u4") if is_wide else (20240520, 1, "<u2")
    if options.output.exists() and any(options.output.samefile(path) for path in options.files):
        refuse(f"{options.output} is one of the texts; name another file to write")
    draft = options.output.with_name(options.output.name + ".partial")
    count = 0
    try:
        with draft.open("wb") as out:
            out.write(bytes(HEADER_BYTES))
            for path in options.files:
                for index, chunk in enumerate(read_chunks(path)):
                    ids = model.tokenizer.encode(chunk, add_special_tokens=index == 0).ids
                    count += out.write(np.array(ids, dtype).tobytes()) // np.dtype(dtype).itemsize
                if model.end is not None:
                    out.write(np.array([model.end], dtype).tobytes())
                    count += 1
            if count >= 1 << 31:
                refuse(
                    "a file holds fewer than 2^31 tokens; write several, and name them by a glob"
                )
            out.seek(0)
            out.write(struct.pack("<3i", magic, version, count))
        draft.replace(options.output)
    finally:
        draft.unlink(missing_ok=True)
    print(f"Wrote {count:,} tokens to {options.output}", file=sys.stderr)


def parse_messages(line: str) -> list[dict[str, str]]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        refuse(f"the line is not JSON ({error}); write one conversation on each line")
    match record:
        case {"prompt": str(prompt), "completion": str(completion)}:
            return [
                {"role": "user", "content": prompt},
                {"role": "assistant", "content": completion},
            ]
        case {"messages": list(messages)} if all(
            isinstance(m, dict)
            and isinstance(m.get("role"), str)
            and isinstance(m.get("content"), str)
            for m in messages
        ):
            if (
                messages
                and messages[0]["role"] != "assistant"
                and any(m["role"] == "assistant" for m in messages)
            ):
                return messages
            refuse("it needs a prompt, and then a message with the role 'assistant' to learn from")
    refuse(
        'write {"messages": [{"role": TEXT, "content": TEXT}, ...]} '
        'or {"prompt": TEXT, "completion": TEXT}'
    )


def encode_chat(model: Model, template: jinja2.Template, line: str) -> tuple[list[int], list[int]]:
    """Gives a conversation's ids, and the same with all but the assistant's ignored."""
    messages = parse_messages(line)
    for message in messages:
        if message["role"] not in ROLES:
            refuse(f"the role {message['role']!r} is unknown; use one of {', '.join(ROLES)}")
        if any("\ud800" <= character <= "\udfff" for character in message["content"]):
            refuse("a message holds half of a surrogate pair, as from a cut emoji; remove that")
    text = template.render(messages=messages, add_generation_prompt=False)
    answers = []
    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        before = template.render(messages=messages[:index], add_generation_prompt=True)
        after = template.render(messages=messages[: index + 1], add_generation_prompt=False)
        if not (after.startswith(before) and text.startswith(after)):
            refuse("the chat template rewrites earlier turns, so the answers cannot be told apart")
        answers.append((len(before), len(after)))
    encoding = model.tokenizer.encode(text, add_special_tokens=False)
    # A token that straddles the start of an answer belongs to the answer.
    labels = [
        token if any(begin < end <= stop for begin, stop in answers) else IGNORED
        for token, (_, end) in zip(encoding.ids, encoding.offsets, strict=True)
    ]
    return encoding.ids, labels


def write_chat(model: Model, options: argparse.Namespace) -> None:
    template = model.chat_template()
    rows, cut, dropped = [], 0, 0
    for place, line in (entry for path in options.files for entry in read_lines(path)):
        if not line.strip():
            continue
        try:
            ids, labels = encode_chat(model, template, line)
        except (BadInput, jinja2.TemplateError) as error:
            refuse(f"{place}: {error}")
        row = np.array([ids[:-1], labels[1:]], np.int32)[:, : options.length]
        if (row[1] == IGNORED).all():
            dropped += 1
            continue
        cut += row.shape[1] < len(ids) - 1
        rows.append(row)
    if not rows:
        refuse("no answer begins within --length; raise it" if dropped else "the files are empty")
    length = max(row.shape[1] for row in rows)
    for part, (name, padding) in enumerate((("inputs", model.end or 0), ("targets", IGNORED))):
        array = np.full((len(rows), length), padding, np.int32)
        for index, row in enumerate(rows):
            array[index, : row.shape[1]] = row[part]
        np.save(f"{options.output}-{name}.npy", array)
    print(
        f"Wrote {len(rows):,} conversations of up to {length} tokens to "
        f"{options.output}-inputs.npy and {options.output}-targets.npy",
        file=sys.stderr,
    )
    if cut or dropped:
        print(
            f"Warning: --length {options.length} cut {cut:,} short, "
            f"and left out {dropped:,} whose answer begins later",
            file=sys.stderr,
        )


def print_ids(model: Model, options: argparse.Namespace) -> None:
    text = options.text
    if options.chat:
        messages = [{"role": "user", "content": text}]
        text = model.chat_template().render(messages=messages, add_generation_prompt=True)
    ids = model.tokenizer.encode(text, add_special_tokens=not options.chat).ids
    print(",".join(map(str, ids)))


def print_text(model: Model, options: argparse.Namespace) -> None:
    words = re.findall(r"[^,\s]+", options.ids if options.ids is not None else sys.stdin.read())
    for word in words:
        if not re.fullmatch("[0-9]{1,9}", word) or model.tokenizer.id_to_token(int(word)) is None:
            refuse(f"'{word}' is not one of the tokenizer's ids; write them as in 1,2,3")
    print(model.tokenizer.decode([int(word) for word in words], skip_special_tokens=False))


def parse_arguments() -> argparse.Namespace:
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
    options = parser.parse_args()
    if getattr(options, "length", 1) < 1:
        parser.error("--length must be at least 1")
    return options


def main() -> None:
    options = parse_arguments()
    try:
        if "output" in options:
            options.output.parent.mkdir(parents=True, exist_ok=True)
        options.run(Model(options.model), options)
    except (BadInput, OSError, jinja2.TemplateError) as error:
        print(f"tokens.py: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
