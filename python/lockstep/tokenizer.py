"""Loads and saves transformers' tokenizers."""

import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeAlias

from lockstep.errors import Error, needing

LIBRARIES = "transformers jinja2"
MARK = "lockstep_tokens"  # A key by which the folders that `save` wrote are known.
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")

# One of transformers' fast tokenizers. Their common class has another name in each major version.
Tokenizer: TypeAlias = Any


def import_without_pytorch() -> None:
    """Keeps transformers from importing PyTorch, which takes seconds, and from missing it.

    This holds for the whole process, so only a command's entry point may call it.
    """
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")


def load(folder: Path) -> Tokenizer:
    """Gives what AutoTokenizer gives, with config.json's end token if it has none of its own."""
    if not any((folder / name).is_file() for name in VOCABULARIES):
        raise Error("there is no tokenizer.json; name the model's Hugging Face folder")
    with needing(LIBRARIES):
        from transformers import AutoTokenizer
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False
        )
        config = folder / "config.json"
        end = json.loads(config.read_bytes()).get("eos_token_id") if config.exists() else None
    except Exception as error:  # The libraries raise nothing narrower.
        cause = " ".join(str(error).replace(f"{folder}/", "").split())
        raise Error(
            f"transformers cannot load the tokenizer ({cause}); download its files again"
        ) from None
    if isinstance(end, list):
        end = next(iter(end), None)
    if tokenizer.eos_token is None and isinstance(end, int) and 0 <= end < len(tokenizer):
        tokenizer.add_special_tokens({"eos_token": tokenizer.convert_ids_to_tokens(end)})
    return tokenizer


def save(tokenizer: Tokenizer, end_ids: Iterable[int], folder: Path) -> None:
    """Saves the tokenizer as it was used, with the tokens after which generation should stop."""
    folder.mkdir(exist_ok=True)
    settings = {"eos_token_id": sorted(end_ids), MARK: True}
    (folder / "generation_config.json").write_text(json.dumps(settings) + "\n")
    tokenizer.save_pretrained(folder)


def is_saved_by_us(folder: Path) -> bool:
    settings = folder / "generation_config.json"
    return settings.is_file() and MARK.encode() in settings.read_bytes()


def end_ids(tokenizer: Tokenizer) -> list[int]:
    return [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]


def decode(tokenizer: Tokenizer, ids: list[int]) -> str:
    return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise Error(
            "the text is not valid Unicode, as after a cut emoji or in another encoding; mend that"
        ) from None
