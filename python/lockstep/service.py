"""Answers the `lockstep` program's calls; see launcher/python/python.h for the other side.

A call is a line of JSON with a `method` of Service and its `arguments`. The reply is a line with
the `result`, or with an `error` for the user.
"""

import base64
import hashlib
import importlib.metadata
import io
import json
import socket
import tempfile
from array import array
from pathlib import Path
from typing import Any

from lockstep import tokenizer as tokenizers
from lockstep.chat import ChatEncoder
from lockstep.errors import Error
from lockstep.text import bytes_per_id, encode_text


class Service:
    def __init__(self) -> None:
        self._tokenizer: tokenizers.Tokenizer = None

    def identify_code(self) -> str:
        """Gives a hash of this package and of the versions of the libraries that decide the ids."""
        digest = hashlib.sha256()
        for module in sorted(Path(__file__).parent.glob("*.py")):
            digest.update(module.read_bytes())
        for name in ("transformers", "tokenizers", "sentencepiece"):
            versions = [found.version for found in importlib.metadata.distributions(name=name)]
            digest.update(repr(versions).encode())
        return digest.hexdigest()

    def load_tokenizer(self, files: dict[str, str]) -> None:
        """Takes the contents of a tokenizer's files, in base64. The other methods then use it."""
        with tempfile.TemporaryDirectory(prefix="lockstep-") as folder:
            for name, contents in files.items():
                path = Path(folder, name)
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(base64.b64decode(contents))
            self._tokenizer = tokenizers.load(Path(folder))

    def tokenize_texts(self, texts: list[tuple[str, int]], source: int, target: int) -> None:
        """Writes to the descriptor `target` what TokenizeTexts in core/data/tokenizer.h describes.

        `texts` has each text's name and size, and the descriptor `source` has their bytes in turn.
        """
        width = bytes_per_id(self._tokenizer)
        head = {
            "bytes_per_id": width,
            "end_ids": tokenizers.end_ids(self._tokenizer),
            "class_name": type(self._tokenizer).__name__,
        }
        with open(source, "rb", buffering=0) as joined, open(target, "wb") as out:
            joined.seek(0)
            line = json.dumps(head).encode()
            out.write(line + b" " * (-(len(line) + 1) % width) + b"\n")  # The ids are aligned.
            for name, size in texts:
                for ids in encode_text(
                    self._tokenizer, name, io.BufferedReader(_Part(joined, size))
                ):
                    out.write(array("H" if width == 2 else "I", ids))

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


class _Part(io.RawIOBase):
    """The next `size` bytes of a file."""

    def __init__(self, file: io.RawIOBase, size: int) -> None:
        self._file, self._left = file, size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._file.readinto(memoryview(buffer)[: self._left]) or 0
        self._left -= count
        return count


def serve(descriptor: int) -> None:
    """Answers the calls that come over a socket, until it closes."""
    tokenizers.import_without_pytorch()
    service = Service()
    with socket.socket(fileno=descriptor) as channel, channel.makefile("rb") as calls:
        for line in calls:
            call = json.loads(line)
            try:
                reply = {"result": getattr(service, call["method"])(**call["arguments"])}
            except (Error, OSError) as error:
                reply = {"error": str(error)}
            channel.sendall(json.dumps(reply).encode() + b"\n")
