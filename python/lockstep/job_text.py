"""Writes a job that was given as a dict in the form of a job file."""

import json
import numbers
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lockstep.errors import Error

MAX_DEPTH = 64  # As in the program's parser.


def plain(value: Any, place: str, depth: int = 0) -> Any:
    """Gives `value` in JSON's types. `place` is the Python expression by which it is reached."""
    if depth > MAX_DEPTH:
        raise Error(f"{place.partition('[')[0]} holds itself, or nests over {MAX_DEPTH} levels")
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        # NumPy's float32 of 0.1 stands for 0.1, and not for 0.10000000149.
        return float(str(value) if hasattr(value, "dtype") else value)
    if isinstance(value, Mapping):
        return {str(k): plain(v, f"{place}[{k!r}]", depth + 1) for k, v in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
        return [plain(v, f"{place}[{i}]", depth + 1) for i, v in enumerate(value)]
    if hasattr(value, "tolist"):  # NumPy's arrays and booleans, and PyTorch's tensors.
        return plain(value.tolist(), place, depth + 1)
    raise Error(
        f"{place} is a {type(value).__name__}, but a job holds only dicts, lists, numbers, "
        "strings and paths"
    )


def format_value(value: Any) -> str:
    """JSON is YAML, but for its escapes of characters beyond 16 bits."""
    return json.dumps(value, ensure_ascii=False)


def format_job(job: Mapping[str, Any]) -> tuple[str, list[str]]:
    """Gives the file's text, and for each of its lines the place in `job` that it came from."""
    tree = plain(job, "job")
    base = tree.get("extends")
    if isinstance(base, str) and not base.startswith(("~", "${")):
        tree["extends"] = os.path.join(os.getcwd().replace("${", "$${"), base)
    places, lines = zip(*_lines(tree, "job", "", ""), strict=True)
    return "\n".join(lines) + "\n", list(places)


def _lines(value: Any, place: str, start: str, end: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        yield place, start + "{"
        for key, item in value.items():
            yield from _lines(item, f"{place}[{key!r}]", format_value(key) + ": ", ",")
        yield place, "}" + end
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        yield place, start + "["
        for index, item in enumerate(value):
            yield from _lines(item, f"{place}[{index}]", "", ",")
        yield place, "]" + end
    else:
        yield place, start + format_value(value) + end
