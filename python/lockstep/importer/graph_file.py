"""Writes the text of graph.json. docs/dev/graph-files.md describes it."""

import base64
import json
import zlib
from collections.abc import Iterable
from typing import Any

import torch

from lockstep.errors import Error
from lockstep.importer.capture import Batch, Capture, place_of
from lockstep.importer.graph import UNSUPPORTED, Value
from lockstep.importer.leaves import Leaves
from lockstep.importer.mixing import describe_mixer, refusal_for_mixing
from lockstep.importer.narrowing import narrowed
from lockstep.importer.translation import Translator

_VERSION = 1


def _needed_by(roots: Iterable[Value]) -> dict[Value, None]:
    needed: dict[Value, None] = {}
    pending = list(roots)
    while pending:
        if (value := pending.pop()) not in needed:
            needed[value] = None
            pending += value.inputs
    return needed


def _updates_statistics(node: Value) -> bool:
    return node.op == "batch_norm" and len(node.inputs) == node.attrs["affine_inputs"] + 4


def _translate(capture: Capture, leaves: Leaves, refusals: list[Value]) -> list[Value]:
    """Gives the nodes that the pass needs, in order, and then its output."""
    translator = Translator(capture, leaves)
    output = translator.translate()
    updates = [node for node in translator.graph.nodes if _updates_statistics(node)]
    if updates and not capture.training:
        raise Error(f"the batch norm '{updates[0].module}' changes its statistics in eval mode")
    needed = _needed_by([output, *updates, *translator.effects])
    own = [value for value in reversed(needed) if value.op == UNSUPPORTED]
    if mixers := [value.attrs["node"] for value in own if value.attrs.get("mixes")]:
        raise refusal_for_mixing(capture, describe_mixer(mixers[0]))
    refusals += own
    nodes, output = narrowed([node for node in translator.graph.nodes if node in needed], output)
    return [*nodes, output]


def _refuse(refusals: list[Value]) -> None:
    """Names each op once, at the first place that uses it."""
    places: dict[str, str] = {}
    for refusal in refusals:
        node, why = refusal.attrs["node"], refusal.attrs["why"]
        op = getattr(node.target, "overloadpacket", None) or node.target.__name__
        places.setdefault(f"{op} {why}".strip(), place_of(node))
    if places:
        lines = "".join(f"\n  {op}, {place}".rstrip(", ") for op, place in places.items())
        raise Error(f"Lockstep cannot import these ops; write them with others:{lines}")


def _describe_input(name: str, example: torch.Tensor) -> dict[str, Any]:
    kind = "bool" if example.dtype == torch.bool else "int64"
    dtype = "float32" if example.is_floating_point() else kind
    return {"name": name, "dtype": dtype, "shape": list(example.shape[1:])}


def graph_text(captures: list[Capture], leaves: Leaves, batch: Batch) -> str:
    refusals: list[Value] = []
    passes = [_translate(capture, leaves, refusals) for capture in captures]
    _refuse(refusals)

    # Backward finishes the gradients in about the reverse of this order, which is that of buckets.
    read = [value for nodes in passes for node in nodes for value in (*node.inputs, node)]
    first_use = {value: place for place, value in reversed(list(enumerate(read)))}
    tensors = sorted(leaves.tensors, key=lambda tensor: first_use.get(tensor.value, len(read)))
    numbers = {value: i for i, value in enumerate(leaves.inputs + [t.value for t in tensors])}
    first_constant = len(numbers)
    constants: dict[tuple[Any, bytes], int] = {}
    for value in read:
        if value.op == "constant":
            key = (value.shape, value.attrs["data"])
            numbers[value] = first_constant + constants.setdefault(key, len(constants))

    def describe_pass(nodes: list[Value]) -> str:
        numbers.update({v: first_constant + len(constants) + i for i, v in enumerate(nodes[:-1])})
        listed = _lines(
            {
                "op": node.op,
                "inputs": [numbers[value] for value in node.inputs],
                "attrs": node.attrs,
                "shape": node.shape,
                "module": node.module,
            }
            for node in nodes[:-1]
        )
        return f'{{"nodes": {listed}, "output": {numbers[nodes[-1]]}}}'

    parts = {
        "format": '"lockstep-graph"',
        "version": _VERSION,
        "inputs": _lines(_describe_input(name, example) for name, example in batch.items()),
        "tensors": _lines(
            {
                "name": tensor.names[0],
                "dtype": str(tensor.data.dtype).removeprefix("torch."),
                "shape": tensor.value.shape,
                "parameter": tensor.is_parameter,
                "requires_grad": tensor.value.learns,
                "aliases": tensor.names[1:],
            }
            for tensor in tensors
        ),
        "constants": _lines(
            {"shape": shape, "base64": base64.b64encode(data).decode()} for shape, data in constants
        ),
        "training": describe_pass(passes[0]),
        "evaluation": describe_pass(passes[1]),
    }
    text = "{" + "".join(f'"{key}": {part},\n' for key, part in parts.items())
    return f'{text}"crc32": "{zlib.crc32(text.encode()):08x}"}}\n'


def _lines(entries: Iterable[object]) -> str:
    """Gives a JSON list with an entry on each line."""
    return "[" + ",".join(f"\n  {json.dumps(entry, allow_nan=False)}" for entry in entries) + "\n]"
