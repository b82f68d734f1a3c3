"""Stands in for LOCKSTEP_PYTHON, so that the package reads chats without transformers.

A message is its role's first letter, its bytes and a newline, each of which is one token. The
arguments are those that the program gives Python: -c, a script, and the script's own.
"""

import importlib
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace


class Encoder:
    stands_in = False

    def __init__(self, _tokenizer):
        self.end_ids = {ord("\n")}

    def notes(self):
        return []

    def render(self, conversation):
        time.sleep(float(os.environ.get("SECONDS_A_CHAT", 0)))
        text, answers = b"", []
        for index, message in enumerate(conversation.messages):
            begin = len(text) + 1
            text += f"{message['role'][0]}{message['content']}\n".encode()
            answers += [(begin, len(text))] * (index in conversation.answers)
        return SimpleNamespace(text=text, ids=list(text), answers=answers)

    def encode_all(self, renderings):
        return iter(renderings)


def load_tokenizer(_folder):
    with Path("loads").open("a") as loads:
        loads.write("x")
    return SimpleNamespace(eos_token_id=None, decode=lambda ids, **_: bytes(ids).decode())


def import_and_replace(name, *arguments, real_import=importlib.import_module):
    module = real_import(name, *arguments)
    if name == "lockstep.service":
        sys.modules[name].ChatEncoder = Encoder
        sys.modules["lockstep.tokenizer"].load = load_tokenizer
    return module


script = sys.argv[sys.argv.index("-c") + 1]
sys.argv = ["-c", *sys.argv[sys.argv.index("-c") + 2 :]]
importlib.import_module = import_and_replace
exec(script, {})
