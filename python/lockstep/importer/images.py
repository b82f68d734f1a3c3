"""Translates convolutions, pools and resizing. A signal is an image with one row."""

from collections.abc import Sequence
from typing import Any

import torch

from lockstep.importer.calls import Call, name_of, translates
from lockstep.importer.graph import Operand, Unsupported, Value, resized
from lockstep.importer.indexing import pad


def _count_axes(c: Call, x: Operand) -> int:
    """Gives the number of axes that the op slides over."""
    name = name_of(c.node.target)
    count = 1 if "1d" in name else 2 if "2d" in name else x.ndim - 2
    if count > 2:
        raise Unsupported("over three axes")
    return count


def _as_images(shape: Sequence[int], axes: int) -> list[int]:
    """PyTorch lets the first axis be absent."""
    return [*(shape[: -axes - 1] or [1]), shape[-axes - 1], *[1] * (2 - axes), *shape[-axes:]]


def _window(c: Call, x: Operand, op: str, weights: Sequence[Operand], **attrs: Any) -> Value:
    """Adds a node. Each list among the attributes has one number, or one for each axis."""
    axes = _count_axes(c, x)
    for name, value in attrs.items():
        if isinstance(value, list | tuple):
            idle = 0 if name.endswith("padding") else 1
            attrs[name] = [idle] * (2 - axes) + list(value) * (axes // len(value))
    images = c.graph.reshape(x, _as_images(x.shape, axes))
    return c.graph.add(op, [images, *weights], _as_images(c.shape, axes), **attrs)


@translates("conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d", "convolution")
def _convolution(c: Call, x: Operand, filters: Operand, bias: Operand | None, *_: Any) -> Operand:
    axes = _count_axes(c, x)
    if any(c.graph.value(w).batched for w in (filters, bias) if w is not None):
        raise Unsupported("with filters that depend on the input")
    attrs = {name: c.arguments[name] for name in ("stride", "padding", "dilation", "groups")}
    attrs["kernel_size"] = filters.shape[2:]
    if attrs["padding"] == "valid":
        attrs["padding"] = [0]
    elif attrs["padding"] == "same":
        dilations = list(attrs["dilation"]) * (axes // len(attrs["dilation"]))
        spans = [step * (size - 1) for step, size in zip(dilations, filters.shape[2:], strict=True)]
        x = pad(c, x, [width for span in reversed(spans) for width in (0, span % 2)])
        attrs["padding"] = [span // 2 for span in spans]
    weights = [c.graph.reshape(filters, _as_images(filters.shape, axes))]
    if not c.arguments.get("transposed", "transpose" in name_of(c.node.target)):
        return _window(c, x, "conv2d", weights + ([] if bias is None else [bias]), **attrs)
    attrs["output_padding"] = c.arguments["output_padding"]
    y = _window(c, x, "conv_transpose2d", weights, **attrs)
    return y if bias is None else c.graph.map("add", y, c.graph.reshape(bias, [-1, 1, 1]))


def _pool(c: Call, x: Operand, size: Sequence[int], stride: Sequence[int]) -> Any:
    given = c.arguments
    attrs = {"kernel_size": size, "stride": stride, "padding": given.get("padding", [0])}
    attrs["ceil_mode"] = given.get("ceil_mode", False)
    if given.get("divisor_override") is not None:
        raise Unsupported("with divisor_override")
    if "avg" in name_of(c.node.target):
        counts = given.get("count_include_pad", True)
        return _window(c, x, "avg_pool2d", [], count_include_pad=counts, **attrs)
    y = _window(c, x, "max_pool2d", [], dilation=given.get("dilation", [1]), **attrs)
    return (y, c.lacking("indices")) if isinstance(c.node.meta["val"], list | tuple) else y


@translates(
    *("max_pool1d", "max_pool2d", "max_pool1d_with_indices", "max_pool2d_with_indices"),
    *("avg_pool1d", "avg_pool2d"),
)
def _fixed_pool(c: Call, x: Operand, size: Sequence[int], stride: Sequence[int], *_: Any) -> Any:
    return _pool(c, x, size, stride or size)


@translates(
    *("adaptive_avg_pool1d", "adaptive_avg_pool2d", "_adaptive_avg_pool2d"),
    *("adaptive_max_pool1d", "adaptive_max_pool2d"),
)
def _adaptive_pool(c: Call, x: Operand, *_: Any) -> Any:
    axes = _count_axes(c, x)
    pairs = list(zip(x.shape[-axes:], c.shape[-axes:], strict=True))
    if all(before % after == 0 for before, after in pairs):
        size = [before // after for before, after in pairs]
        return _pool(c, x, size, [before // after if after > 1 else 1 for before, after in pairs])
    if "max" in name_of(c.node.target):
        raise Unsupported("to a size that does not divide its input's")
    return _resize(c, x)


@translates(
    *("upsample_nearest1d", "upsample_nearest2d", "upsample_linear1d"),
    *("_upsample_nearest_exact1d", "_upsample_nearest_exact2d"),
    *("upsample_bilinear2d", "upsample_bicubic2d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
)
def _resize(c: Call, x: Operand, *_: Any) -> Operand:
    """These ops are a matrix on each axis, which the op itself gives for an identity matrix."""
    axes = _count_axes(c, x)
    target: Any = c.node.target
    for axis in reversed(range(axes)):
        size = x.shape[axis - axes]
        arguments = [
            [entry if i == axis else type(entry)(1) for i, entry in enumerate(argument)]
            if isinstance(argument, list | tuple)
            else argument
            for argument in list(c.arguments.values())[1:]
        ]
        identity = torch.eye(size).reshape(size, 1, *resized([1] * axes, axis, size))
        x = c.graph.resample(x, axis - axes, target(identity, *arguments).reshape(size, -1).T)
    return x
