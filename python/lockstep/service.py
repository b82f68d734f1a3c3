"""Answers the `lockstep` program's calls; see launcher/python/python.h for the other side.

A call is a line of JSON with a `method` of Service and its `arguments`. The reply is a line with
the `result`, or with an `error` for the user.
"""

import base64
import hashlib
import importlib.metadata
import json
import socket
import tempfile
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

from lockstep import chat_files, hub, parquet, text_rows
from lockstep import tokenizer as tokenizers
from lockstep.chat import ChatEncoder
from lockstep.errors import Error
from lockstep.joined import open_joined
from lockstep.text import bytes_per_id, encode_text


class Service:
    def __init__(self) -> None:
        self._tokenizer: tokenizers.Tokenizer = None
        self._config: dict[str, Any] = {}  # The config.json beside the tokenizer.

    def identify_code(self) -> str:
        """Gives a hash of this package and of the versions of the libraries that it calls."""
        digest = hashlib.sha256()
        for module in sorted(Path(__file__).parent.glob("*.py")):
            digest.update(module.read_bytes())
        for name in ("transformers", "tokenizers", "sentencepiece", "jinja2", "pyarrow"):
            versions = [found.version for found in importlib.metadata.distributions(name=name)]
            digest.update(repr(versions).encode())
        return digest.hexdigest()

    def fetch_from_hub(self, name: str, revision: str, part: str, cache: str) -> str:
        hub.unwind_when_orphaned()
        return hub.fetch(name, revision, part, cache)

    def load_tokenizer(self, files: dict[str, str]) -> None:
        """Takes the contents of a tokenizer's files, in base64. The other methods then use it."""
        with tempfile.TemporaryDirectory(prefix="lockstep-") as folder:
            for name, contents in files.items():
                path = Path(folder, name)
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(base64.b64decode(contents))
            self._tokenizer = tokenizers.load(Path(folder))
        self._config = json.loads(base64.b64decode(files.get("config.json", "")) or "{}")

    def tokenize_texts(self, texts: list[tuple[str, int]], source: int, target: int) -> None:
        """Writes to the descriptor `target` what Tokenize in core/data/tokenizer.h describes.

        `texts` has each text's name and size, and the descriptor `source` has their bytes in turn.
        """
        width = bytes_per_id(self._tokenizer)
        with open(target, "wb") as out:
            for name, file in open_joined(texts, source, shows_progress=True):
                for ids in encode_text(self._tokenizer, name, file):
                    out.write(array("H" if width == 2 else "I", ids))
            self._write_facts(out, bytes_per_id=width)

    def tokenize_chats(self, texts: list[tuple[str, int]], source: int, target: int) -> None:
        """Like tokenize_texts, for files of conversations."""
        encoder = ChatEncoder(self._tokenizer)
        # Parsing takes a small part of the time, so a bad line at the end is found soon.
        for name, file in open_joined(texts, source, shows_progress=False):
            for _ in chat_files.read_conversations(name, file):
                pass
        with open(target, "wb") as out:
            chat_files.write_chats(encoder, open_joined(texts, source, shows_progress=True), out)
            plain = {"chat_template": self._tokenizer.chat_template} if encoder.stands_in else {}
            self._write_facts(out, encoder.end_ids, bytes_per_id=4, notes=encoder.notes(), **plain)

    def tokenize_rows(self, texts: list[tuple[str, int]], source: int, target: int) -> None:
        """Like tokenize_texts, for the texts of a table."""
        [(_, file)] = open_joined(texts, source, shows_progress=True)
        with open(target, "wb") as out:
            facts = text_rows.write_rows(self._tokenizer, self._config, file, out)
            self._write_facts(out, bytes_per_id=4, **facts)

    def convert_parquet(self, texts: list[tuple[str, int]], source: int, target: int) -> None:
        """Takes Parquet files as tokenize_texts takes texts, and writes their cells."""
        with open(target, "wb") as out:
            parquet.write_cells(texts, source, out)

    def _write_facts(self, out: IO[bytes], end_ids: Iterable[int] = (), **facts: object) -> None:
        facts["end_ids"] = sorted({*end_ids, *tokenizers.end_ids(self._tokenizer)})
        facts["class_name"] = type(self._tokenizer).__name__
        out.write(b"\n" + json.dumps(facts).encode())

    def show_chat(self, ids: list[int], is_trained: list[bool]) -> str:
        return chat_files.show_chat(self._tokenizer, ids, is_trained)

    def check_chat(self, system: str | None) -> list[str]:
        """Refuses a chat template that cannot take this system message, and gives any notes."""
        encoder = ChatEncoder(self._tokenizer)
        question = {"role": "user", "content": "?"}
        if system is None:
            encoder.encode_prompt([question])
        else:
            ids, other_ids = (
                encoder.encode_prompt([{"role": "system", "content": text}, question])
                for text in (_unpack(system), _unpack(system) + "?")
            )
            if ids == other_ids:
                raise Error("the chat template leaves out a system message; put it in your own")
        return ["the tokenizer has no chat template, so a plain one is used"] * encoder.stands_in

    def encode_chat(self, messages: list[tuple[str, str]]) -> list[int]:
        """Gives the ids that await an answer. A message is a role, and a text in base64."""
        turns = [{"role": role, "content": _unpack(content)} for role, content in messages]
        return ChatEncoder(self._tokenizer).encode_prompt(turns)

    def encode(self, prompt: str) -> list[int]:
        """Gives the ids of a prompt in base64."""
        text = _unpack(prompt)
        ids = list(self._tokenizer.encode(text))
        # A tokenizer that ends each text would tell the model that the prompt is over.
        ends = tokenizers.end_ids(self._tokenizer)
        plain = self._tokenizer.encode(text, add_special_tokens=False)
        return ids[:-1] if plain and ids[-1:] == ends != plain[-1:] else ids

    def decode(self, parts: list[list[int]]) -> list[str]:
        return [tokenizers.decode(self._tokenizer, ids) for ids in parts]


def _unpack(packed: str) -> str:
    """A user's text comes in base64, because JSON cannot carry bytes that are not UTF-8."""
    text = base64.b64decode(packed).decode(errors="surrogateescape")
    tokenizers.check_unicode(text)
    return text


def serve(descriptor: int) -> None:
    tokenizers.import_without_pytorch()
    answer_calls(Service(), descriptor)


def answer_calls(service: object, descriptor: int) -> None:
    """Answers the calls that come over a socket, until it closes."""
    with socket.socket(fileno=descriptor) as channel, channel.makefile("rb") as calls:
        for line in calls:
            call = json.loads(line)
            try:
                reply = {"result": getattr(service, call["method"])(**call["arguments"])}
            except (Error, OSError) as error:
                reply = {"error": str(error)}
            channel.sendall(json.dumps(reply).encode() + b"\n")
