"""The values and nodes of a graph file, which describes a model for a batch of one sample.

docs/dev/graph-files.md lists the ops.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch

from lockstep.state_dicts import LARGEST_EXACT

Shape: TypeAlias = tuple[int, ...]

UNSUPPORTED = "unsupported"  # Stands for an op that cannot be imported, in case nothing reads it.


class Unsupported(Exception):
    """An op, or this use of it, cannot be imported. The message, if any, says which use."""


class MixesSamples(Unsupported):
    pass


@dataclass(frozen=True, eq=False)
class Value:
    """An input, a tensor of the state_dict, a constant, or the result of a node."""

    op: str
    shape: Shape
    inputs: tuple["Value", ...] = ()
    attrs: dict[str, Any] = field(default_factory=dict)
    module: str = ""
    batched: bool = False  # Whether each sample has its own.
    learns: bool = False  # Whether a gradient may flow into it.

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)


# What depends on neither inputs nor weights stays a tensor or a number until a node needs it.
Operand: TypeAlias = Any

_PRODUCTS = {"linear", "matmul", "attention", "conv2d", "conv_transpose2d"}
_WITHOUT_GRADIENT = {"detach", "eq", "ne", "lt", "le"}


class Builder:
    """Collects the nodes of one pass."""

    def __init__(self) -> None:
        self.nodes: list[Value] = []
        self.module = ""  # New nodes come from this one.
        self.keeps_float32 = False  # Whether the model has turned autocast off.

    def add(self, op: str, inputs: Sequence[Operand], shape: Sequence[int], **attrs: Any) -> Value:
        values = tuple(self.value(operand) for operand in inputs)
        if math.prod(shape) == 0:
            raise Unsupported("with an empty result")
        if self.keeps_float32 and op in _PRODUCTS:
            attrs["float32"] = True
        batched = any(value.batched for value in values) or attrs.get("per_sample", False)
        learns = any(v.learns for v in values) and attrs.get("function") not in _WITHOUT_GRADIENT
        self.nodes.append(Value(op, tuple(shape), values, attrs, self.module, batched, learns))
        return self.nodes[-1]

    def value(self, operand: Operand) -> Value:
        """Stores a constant only once along each axis on which it does not change."""
        if isinstance(operand, Value):
            return operand
        whole = torch.as_tensor(operand).detach()
        if whole.numel() == 0 or whole.is_complex():
            raise Unsupported("with an empty or complex operand")
        if not whole.is_floating_point() and whole.double().abs().max() > LARGEST_EXACT:
            raise Unsupported("with a whole number above 2^24")
        # A mask of float32's lowest number must stay finite in bf16.
        largest = torch.finfo(torch.bfloat16).max
        part = whole.float().where(whole.isinf(), whole.double().clamp(-largest, largest).float())
        for axis in range(part.ndim):
            if (part == part.narrow(axis, 0, 1)).all():
                part = part.narrow(axis, 0, 1)
        data = part.contiguous().numpy().tobytes()
        return self.expand(Value("constant", tuple(part.shape), attrs={"data": data}), whole.shape)

    def map(self, function: str, *operands: Operand) -> Value:
        values = [self.value(operand) for operand in operands]
        shape = torch.broadcast_shapes(*(value.shape for value in values))
        return self.add("map", values, shape, function=function)

    def reduce(self, kind: str, x: Operand, axes: Sequence[int]) -> Value:
        """The axes remain, with size 1."""
        if x.ndim == 0:
            x, axes = self.reshape(x, [1]), [0]
        axes = sorted(axis % x.ndim for axis in axes)
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return self.add("reduce", [x], shape, kind=kind, axes=axes)

    def reshape(self, x: Operand, shape: Sequence[int]) -> Value:
        if not isinstance(x, Value):
            return self.value(torch.as_tensor(x).reshape(shape))
        shape = tuple(torch.empty(x.shape, device="meta").reshape(shape).shape)
        return x if x.shape == shape else self.add("reshape", [x], shape)

    def expand(self, x: Operand, shape: Sequence[int]) -> Value:
        value = self.value(x)
        return value if value.shape == tuple(shape) else self.add("expand", [value], shape)

    def permute(self, x: Operand, axes: Sequence[int]) -> Value:
        axes = [axis % x.ndim for axis in axes]
        if axes == sorted(axes):
            return self.value(x)
        return self.add("permute", [x], [x.shape[axis] for axis in axes], axes=axes)

    def transpose(self, x: Operand, first: int = -2, second: int = -1) -> Value:
        axes = list(range(x.ndim))
        axes[first], axes[second] = axes[second], axes[first]
        return self.permute(x, axes)

    def slice(self, x: Operand, axis: int, picked: range) -> Operand:
        axis %= x.ndim
        shape = resized(x.shape, axis, len(picked))
        if len(picked) == x.shape[axis]:
            return x
        if not picked:
            return torch.empty(shape)
        attrs = {"axis": axis, "start": picked.start, "step": picked.step, "count": len(picked)}
        return self.add("slice", [x], shape, **attrs)

    def concat(self, parts: Sequence[Operand], axis: int) -> Value:
        parts = [part for part in parts if part.numel() > 0]
        if len(parts) == 1:
            return self.value(parts[0])
        axis %= parts[0].ndim
        shape = resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return self.add("concat", parts, shape, axis=axis)

    def resample(self, x: Operand, axis: int, matrix: torch.Tensor) -> Value:
        """Multiplies each line along the axis by the matrix."""
        if matrix.shape[0] == matrix.shape[1] and torch.equal(matrix, torch.eye(len(matrix))):
            return self.value(x)
        rows, columns = matrix.nonzero(as_tuple=True)
        return self.add(
            "resample",
            [x],
            resized(x.shape, axis, len(matrix)),
            axis=axis % x.ndim,
            starts=torch.searchsorted(rows.contiguous(), torch.arange(len(matrix) + 1)).tolist(),
            columns=columns.tolist(),
            weights=matrix[rows, columns].tolist(),
        )

    def take(self, x: Operand, axis: int, indices: torch.Tensor) -> Operand:
        """Is index_select, for a constant list of indices."""
        picked = indices.tolist()
        step = picked[1] - picked[0] if len(picked) > 1 else 1
        if step > 0 and picked == list(evenly := range(picked[0], picked[-1] + 1, step)):
            return self.slice(x, axis, evenly)
        return self.add(
            "resample",
            [x],
            resized(x.shape, axis, len(picked)),
            axis=axis % x.ndim,
            starts=list(range(len(picked) + 1)),
            columns=picked,
            weights=[1.0] * len(picked),
        )

    def put(self, x: Operand, places: torch.Tensor, new: Operand) -> Operand:
        """Returns `x` with the elements of `new` at `places`, which count through it row by row."""
        everything = torch.arange(x.numel()).reshape(x.shape)
        first = [int(index) for index in torch.unravel_index(places.flatten()[0], x.shape)]
        for axis, size in enumerate(x.shape):
            start, count = first[axis], places.numel() * size // x.numel()
            if start + count > size:
                continue
            block = everything.narrow(axis, start, count)
            if torch.equal(block.flatten(), places.flatten()):
                before = self.slice(x, axis, range(start))
                after = self.slice(x, axis, range(start + count, size))
                return self.concat([before, self.reshape(new, block.shape), after], axis)
        sources = everything.flatten()
        sources[places.flatten()] = x.numel() + torch.arange(places.numel())
        both = self.concat([self.reshape(x, [-1]), self.reshape(new, [-1])], 0)
        return self.reshape(self.take(both, 0, sources), x.shape)


def resized(shape: Sequence[int], axis: int, size: int) -> Shape:
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)
