"""Tiny tokenizers and models, and ways to run the package and the program on them."""

import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "python"))
os.environ["TRANSFORMERS_VERBOSITY"] = "error"

import numpy as np  # noqa: E402
import tokenizers  # noqa: E402
from tokenizers import decoders, models, pre_tokenizers, processors, trainers  # noqa: E402
from transformers import AutoTokenizer, PreTrainedTokenizerFast  # noqa: E402

from lockstep import tokens  # noqa: E402

TIMEOUT = 120  # Seconds.
PROSE = "the quick brown fox jumps over the lazy dog, and Zoë's tide is high at six.\n"
CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def make_tokenizer(kind="bytes", template=None, size=300):
    """`bytes` splits text as GPT-2 does. `pieces` is like SentencePiece, with a start token."""
    backend = tokenizers.Tokenizer(models.BPE())
    if kind == "bytes":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
        backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
        alphabet = [chr(code) for code in range(32, 127)]
    specials = ["<s>", "</s>", "<|start|>", "<|end|>"]
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([PROSE * 2], trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokenizer.chat_template = template
    return tokenizer


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def write_lines(path, *records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def read_json(path):
    return json.loads(Path(path).read_text())


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(read_json(path) | changes))


def load(folder):
    return AutoTokenizer.from_pretrained(folder)


def read_ids(path):
    return np.fromfile(path, "<u2", offset=1024).tolist()


class Case(unittest.TestCase):
    """Runs each test in a new folder, which also holds the program's cache."""

    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.enterContext(contextlib.chdir(self.folder))

    def tokens(self, *arguments, status=0):
        """Runs a command of tools/tokens.py in this process, and gives all that it printed."""
        printed = io.StringIO()
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            actual = tokens.main(list(arguments))
        self.assertEqual(actual, status, printed.getvalue())
        return printed.getvalue()

    def lockstep(self, *arguments, status=0, python=sys.executable):
        program = Path(os.environ["LOCKSTEP_BIN"]) / "launcher/lockstep"
        result = subprocess.run(
            [program, *arguments],
            env=os.environ | {"LOCKSTEP_PYTHON": python, "LOCKSTEP_CACHE": f"{self.folder}/cache"},
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )
        self.assertEqual(result.returncode, status, result.stderr)
        return result
