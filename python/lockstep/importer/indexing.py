"""Translates the ops that pick and arrange elements."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from lockstep.importer.calls import Call, name_of, shape_of, translates
from lockstep.importer.graph import Operand, Unsupported, Value, resized


@translates(
    *("view", "reshape", "_unsafe_view", "view_as", "reshape_as", "flatten", "unflatten"),
    *("squeeze", "unsqueeze", "contiguous", "clone", "alias", "lift_fresh_copy", "prims.view_of"),
)
def same_elements(c: Call, x: Operand, *_: Any) -> Operand:
    if "dtype" in c.arguments:
        raise Unsupported("as another type")
    return x


@translates("expand", "expand_as", "broadcast_to")
def _expand(c: Call, x: Operand, *_: Any) -> Operand:
    return c.graph.expand(x, c.shape)


def permuted_axes(target: Any, rank: int, args: Sequence[Any]) -> list[int]:
    """The op itself says where each axis goes, on a tensor whose sizes are the axes' numbers."""
    numbered = torch.empty(list(range(rank)), device="meta")
    return list(getattr(torch.ops.aten, name_of(target))(numbered, *args).shape)


@translates("permute", "transpose", "swapaxes", "t", "numpy_T", "mT", "movedim", "moveaxis")
def permute(c: Call, x: Operand, *args: Any) -> Operand:
    return c.graph.permute(x, permuted_axes(c.node.target, x.ndim, args))


@translates("slice")
def _slice(c: Call, x: Operand, dim: int, start: int | None, end: int | None, step: int) -> Operand:
    return c.graph.slice(x, dim, range(x.shape[dim])[start:end:step])


@translates("select", "narrow")
def _narrow(c: Call, x: Operand, dim: int, start: int, length: int = 1) -> Operand:
    if not isinstance(start, int):
        raise Unsupported("at a computed place")
    return c.graph.slice(x, dim, range(x.shape[dim])[start:][:length])


@translates("split", "split_with_sizes", "chunk", "unbind", "unsafe_split", "unsafe_chunk")
def _split(c: Call, x: Operand, *_: Any) -> list[Operand]:
    axis = c.arguments["dim"]
    unbinds = name_of(c.node.target) == "unbind"
    sizes = [1 if unbinds else shape_of(part)[axis] for part in c.node.meta["val"]]
    ends = itertools.accumulate(sizes)
    return [c.graph.slice(x, axis, range(end - n, end)) for end, n in zip(ends, sizes, strict=True)]


@translates("cat", "concat", "concatenate")
def _cat(c: Call, parts: Sequence[Operand], dim: int) -> Operand:
    return c.graph.concat(parts, dim)


@translates("stack")
def _stack(c: Call, parts: Sequence[Operand], dim: int) -> Operand:
    return c.graph.concat([c.graph.reshape(part, resized(c.shape, dim, 1)) for part in parts], dim)


@translates("repeat")
def _repeat(c: Call, x: Operand, repeats: Sequence[int]) -> Operand:
    shape = [1] * (len(repeats) - x.ndim) + list(x.shape)
    spaced = c.graph.reshape(x, [size for own in shape for size in (1, own)])
    return c.graph.expand(spaced, list(itertools.chain(*zip(repeats, shape, strict=True))))


@translates("flip")
def _flip(c: Call, x: Operand, dims: Sequence[int]) -> Operand:
    for axis in dims:
        x = c.graph.take(x, axis, torch.arange(x.shape[axis]).flip(0))
    return x


@translates("roll")
def _roll(c: Call, x: Operand, shifts: Sequence[int], dims: Sequence[int]) -> Operand:
    x = x if dims else c.graph.reshape(x, [-1])
    for shift, axis in zip(shifts, dims or [0], strict=True):
        x = c.graph.take(x, axis, torch.arange(x.shape[axis]).roll(shift))
    return x


@translates("unfold")
def _unfold(c: Call, x: Operand, dim: int, size: int, step: int) -> Operand:
    axis = dim % x.ndim
    windows = torch.arange(x.shape[axis]).unfold(0, size, step)
    shape = (*x.shape[:axis], *windows.shape, *x.shape[axis + 1 :])
    picked = c.graph.reshape(c.graph.take(x, axis, windows.flatten()), shape)
    return c.graph.permute(picked, [*range(axis + 1), *range(axis + 2, len(shape)), axis + 1])


@translates("pad", "constant_pad_nd")
def pad(c: Call, x: Operand, widths: Sequence[int], *_: Any) -> Operand:
    mode, value = c.arguments.get("mode", "constant"), c.arguments.get("value") or 0
    for axis, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        axis = x.ndim - 1 - axis
        size = x.shape[axis]
        if mode == "constant":
            kept = c.graph.slice(x, axis, range(max(-before, 0), size + min(after, 0)))
            first, last = (
                torch.tensor(float(value)).expand(resized(x.shape, axis, max(width, 0)))
                for width in (before, after)
            )
            x = c.graph.concat([first, kept, last], axis)
        else:
            line = torch.arange(size, dtype=torch.float64).reshape(1, 1, -1)
            padded = torch.nn.functional.pad(line, (before, after), mode)
            x = c.graph.take(x, axis, padded.flatten().long())
    return x


@translates("gather")
def _gather(c: Call, x: Operand, dim: int, indices: Operand) -> Operand:
    for axis, size in enumerate(indices.shape):
        x = x if axis == dim % x.ndim else c.graph.slice(x, axis, range(size))
    return c.graph.add("gather", [x, indices], indices.shape, axis=dim % x.ndim)


def _take_rows(c: Call, table: Operand, indices: Operand) -> Operand:
    """Gives [indices, columns] from the matrix `table`."""
    if not isinstance(indices, Value):
        return c.graph.take(table, 0, indices.flatten())
    shape = [indices.numel(), table.shape[1]]
    if not c.graph.value(table).batched:
        return c.graph.add("embedding", [c.graph.reshape(indices, [-1]), table], shape)
    return c.graph.add("gather", [table, c.graph.reshape(indices, [-1, 1])], shape, axis=0)


def _row_numbers(c: Call, indices: Sequence[Operand], sizes: Sequence[int]) -> Operand:
    """Joins indices on several axes into one. Any that is out of range makes it NaN."""
    if not any(isinstance(index, Value) for index in indices):
        return torch.arange(math.prod(sizes)).reshape(list(sizes))[tuple(indices)]
    rows: Operand = 0
    for index, size in zip(indices, sizes, strict=True):
        is_valid = c.graph.map("eq", index, c.graph.map("clamp", index, -size, size - 1))
        index = c.graph.map("where", is_valid, c.graph.map("remainder", index, size), math.nan)
        rows = c.graph.map("mul_add", rows, size, index)
    return c.graph.map("whole", rows)


@translates("index", "_unsafe_index")
def _index(c: Call, x: Operand, indices: Sequence[Operand | None]) -> Operand:
    indexed = [axis for axis, index in enumerate(indices) if index is not None]
    others = [axis for axis in range(x.ndim) if axis not in indexed]
    sizes = [x.shape[axis] for axis in indexed]
    rows = _row_numbers(c, [indices[axis] for axis in indexed], sizes)
    table = c.graph.reshape(c.graph.permute(x, indexed + others), [math.prod(sizes), -1])
    # The indices' axes come first, unless the indexed axes were neighbours.
    before = indexed[0] if indexed[-1] - indexed[0] < len(indexed) else 0
    leading = math.prod(x.shape[:before])
    picked = c.graph.reshape(_take_rows(c, table, rows), [rows.numel(), leading, -1])
    return c.graph.permute(picked, [1, 0, 2])


@translates("index_select")
def _index_select(c: Call, x: Operand, dim: int, indices: Operand) -> Operand:
    return _index(c, x, [None] * (dim % x.ndim) + [indices])


@translates("index_put")
def _index_put(
    c: Call, x: Operand, indices: Sequence[Operand | None], new: Operand, accumulates: bool
) -> Operand:
    if accumulates:
        raise Unsupported("with accumulate")
    masks: Any = c.node.args[1]
    if len(masks) == 1 and masks[0].meta["val"].dtype == torch.bool and new.numel() == 1:
        mask = c.graph.value(indices[0])
        mask = c.graph.reshape(mask, mask.shape + (1,) * (x.ndim - mask.ndim))
        return c.graph.map("where", mask, c.graph.reshape(new, []), x)
    if any(isinstance(index, Value) for index in indices):
        raise Unsupported("at computed places")
    places = torch.ops.aten.index(torch.arange(x.numel()).reshape(x.shape), indices)
    return c.graph.put(x, places, c.graph.expand(new, places.shape))


@translates("tril", "triu")
def _triangle(c: Call, x: Operand, diagonal: int) -> Operand:
    kept = getattr(torch, name_of(c.node.target))(torch.ones(x.shape[-2:]), diagonal)
    return c.graph.map("where", kept, x, 0)


@translates("one_hot")
def _one_hot(c: Call, x: Operand, classes: int) -> Operand:
    ids = c.graph.reshape(x, [*x.shape, 1])
    is_valid = c.graph.map("eq", ids, c.graph.map("clamp", ids, 0, classes - 1))
    return c.graph.map("where", is_valid, c.graph.map("eq", ids, torch.arange(classes)), math.nan)


@translates("embedding")
def _embedding(c: Call, table: Operand, ids: Operand, *_: Any) -> Operand:
    if c.arguments["scale_grad_by_freq"]:
        raise Unsupported("with scale_grad_by_freq")
    padding = c.arguments.get("padding_idx")
    attrs = {} if padding is None or padding < 0 else {"padding_idx": padding}
    return c.graph.add("embedding", [ids, table], [*ids.shape, table.shape[1]], **attrs)


@translates("embedding_bag")
def _embedding_bag(c: Call, table: Operand, ids: Operand, offsets: Operand, *_: Any) -> Any:
    bags, mode = c.shape[0], ("sum", "mean", "max")[c.arguments["mode"]]
    starts = torch.arange(0, ids.numel(), ids.numel() // bags)
    if isinstance(offsets, Value) or not torch.equal(offsets[:bags].long(), starts):
        raise Unsupported("with bags of different sizes; give it a padded matrix of ids")
    rows = _embedding(c, table, c.graph.reshape(ids, [bags, -1]))
    if (weights := c.arguments["per_sample_weights"]) is not None:
        rows = c.graph.map("mul", rows, c.graph.reshape(weights, [bags, -1, 1]))
    padding = c.arguments.get("padding_idx")
    counts = c.graph.map(
        "ne", c.graph.reshape(ids, [bags, -1, 1]), -1 if padding is None else padding
    )
    if padding is not None:
        rows = c.graph.map("where", counts, rows, -math.inf if mode == "max" else 0)
    joined = c.graph.reduce("max" if mode == "max" else "sum", rows, [1])
    count = c.graph.reduce("sum", counts, [1])
    if mode == "mean":
        joined = c.graph.map("div", joined, c.graph.map("maximum", count, 1))
    return c.graph.map("where", count, joined, 0), *[c.lacking("bookkeeping")] * 3
