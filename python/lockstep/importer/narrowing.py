"""Moves slices towards the inputs, so that rows which nothing reads are not computed.

A classifier reads one token of a transformer's last block, most of which works token by token.
"""

from dataclasses import replace
from typing import NamedTuple

from lockstep.importer.graph import Builder, Value, resized


class _Part(NamedTuple):
    axis: int  # Counts from the end, as broadcasting does.
    picked: range


def _part_of_slice(node: Value) -> _Part | None:
    """A part of more than half would save less than its copies cost."""
    axis, start, step, count = (node.attrs[key] for key in ("axis", "start", "step", "count"))
    if 2 * count > node.inputs[0].shape[axis]:
        return None
    return _Part(axis - node.ndim, range(start, start + count * step, step))


def _can_narrow(node: Value, part: _Part) -> bool:
    if node.op in ("layer_norm", "rms_norm"):
        return bool(-part.axis > node.attrs["axes"])
    return node.op in ("map", "dropout") or (node.op == "linear" and part.axis < -1)


def _parts_read(node: Value, own: _Part | None) -> list[_Part | None]:
    """Gives what the node reads of each operand, to compute `own`. None stands for everything."""
    if node.op == "slice":
        return [_part_of_slice(node)]
    parts: list[_Part | None] = [None] * len(node.inputs)
    for i, x in enumerate(node.inputs if node.op == "map" else node.inputs[:1]):
        if own and x.ndim >= -own.axis and x.shape[own.axis] > 1:
            parts[i] = own
    return parts


def narrowed(nodes: list[Value], output: Value) -> tuple[list[Value], Value]:
    """A node computes only a part of its result if all its readers want that same part."""
    wanted: dict[Value, set[_Part | None]] = {output: {None}}
    parts: dict[Value, _Part] = {}
    for node in reversed(nodes):
        part, *others = wanted.get(node, {None})
        if part and not others and _can_narrow(node, part):
            parts[node] = part
        for x, read in zip(node.inputs, _parts_read(node, parts.get(node)), strict=True):
            wanted.setdefault(x, set()).add(read)

    graph = Builder()
    new: dict[Value, Value] = {}
    for node in nodes:
        if node.op == "slice" and node.inputs[0] in parts:
            new[node] = new[node.inputs[0]]
            continue
        inputs, shape = [new.get(x, x) for x in node.inputs], node.shape
        if part := parts.get(node):
            graph.module, shape = node.module, resized(shape, part.axis, len(part.picked))
            for i, read in enumerate(_parts_read(node, part)):
                if read and node.inputs[i] not in parts:
                    inputs[i] = graph.slice(inputs[i], *read)
        new[node] = replace(node, inputs=tuple(inputs), shape=shape)
        graph.nodes.append(new[node])
    return graph.nodes, new.get(output, output)
