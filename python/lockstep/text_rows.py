"""Tokenizes a table's texts; see TextForm::kRows in core/data/tokenizer.h."""

import hashlib
import json
import struct
from array import array
from collections.abc import Iterable, Iterator
from typing import IO, Any

from lockstep.errors import Error
from lockstep.tokenizer import Tokenizer

TYPE_SHIFT = 28
BATCH_BYTES = 1 << 18
# transformers gives a tokenizer with no limit a huge model_max_length.
LONGEST_REAL_LIMIT, DEFAULT_LIMIT = 1 << 30, 512


def _batches(lines: Iterable[bytes]) -> Iterator[list[bytes]]:
    batch, size = [], 0
    for line in lines:
        batch.append(line)
        size += len(line)
        if size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encode(tokenizer: Tokenizer, rows: list[list[str]], **options: Any) -> list[list[int]]:
    """Gives each row's ids, with their token types in the high bits."""
    columns = [list(column) for column in zip(*rows, strict=True)]
    encoded = tokenizer(*columns, return_attention_mask=False, verbose=False, **options)
    if "token_type_ids" not in encoded:
        return list(encoded["input_ids"])
    return [
        [token | kind << TYPE_SHIFT for token, kind in zip(ids, kinds, strict=True)]
        if any(kinds)
        else ids
        for ids, kinds in zip(encoded["input_ids"], encoded["token_type_ids"], strict=True)
    ]


def _choose_padding(tokenizer: Tokenizer, config: dict[str, Any]) -> tuple[int, list[str]]:
    """A decoder's classifier finds the last token by the config's pad id, so that comes second."""
    for token in (tokenizer.pad_token_id, config.get("pad_token_id")):
        if isinstance(token, int) and token >= 0:
            return token, []
    if tokenizer.eos_token_id is None:
        raise Error(
            "the tokenizer has no token to pad with; set pad_token in tokenizer_config.json"
        )
    return tokenizer.eos_token_id, [
        "the tokenizer has no pad token, so its end token pads the rows"
    ]


def write_rows(
    tokenizer: Tokenizer, config: dict[str, Any], file: IO[bytes], out: IO[bytes]
) -> dict[str, Any]:
    """Writes each row's head and ids, and gives the facts. `config` is the model's config.json."""
    own_limit = tokenizer.model_max_length
    limit = int(file.readline()) or int(
        own_limit if own_limit < LONGEST_REAL_LIMIT else DEFAULT_LIMIT
    )
    pad_id, notes = _choose_padding(tokenizer, config)
    done, cut, first_cut = 0, 0, 0
    for lines in _batches(file):
        rows = [json.loads(line) for line in lines]
        encoded = _encode(tokenizer, rows)
        if long := [index for index, ids in enumerate(encoded) if len(ids) > limit]:
            specials = tokenizer.num_special_tokens_to_add(pair=len(rows[0]) == 2)
            if limit <= specials:
                raise Error(
                    f"a sequence_length of {limit} leaves no room beside the tokenizer's "
                    f"{specials} special tokens; raise it"
                )
            shortened = _encode(
                tokenizer, [rows[index] for index in long], truncation=True, max_length=limit
            )
            for index, ids in zip(long, shortened, strict=True):
                encoded[index] = ids
            first_cut = first_cut if cut else done + long[0]
            cut += len(long)
        for texts, ids in zip(rows, encoded, strict=True):
            digest = hashlib.blake2b(b"\xff".join(map(str.encode, texts)), digest_size=8).digest()
            out.write(struct.pack("<I", len(ids)) + digest + array("I", ids).tobytes())
        done += len(rows)
    return {
        "pad_id": pad_id,
        "pad_type": tokenizer.pad_token_type_id,
        "pads_left": tokenizer.padding_side == "left",
        "limit": limit,
        "cut": cut,
        "first_cut": first_cut,
        "notes": notes,
    }
