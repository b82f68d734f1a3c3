"""Translates the normalizations."""

from collections.abc import Sequence
from typing import Any

import torch

from lockstep.importer.calls import Call, batch_axes, translates
from lockstep.importer.graph import Operand, Unsupported, Value


def _affine(c: Call, shape: Sequence[int]) -> list[Value]:
    """Gives none, the scale, or the scale and the shift."""
    weight, bias = c.arguments["weight"], c.arguments.get("bias")
    if weight is None and bias is not None:
        weight = torch.ones(list(shape))
    values = [c.graph.value(tensor) for tensor in (weight, bias) if tensor is not None]
    if any(value.batched for value in values):
        raise Unsupported("with a weight or a bias that depends on the input")
    return values


@translates("layer_norm")
def _layer_norm(c: Call, x: Operand, shape: Sequence[int], *_: Any) -> Operand:
    attrs = {"axes": len(shape), "eps": c.arguments["eps"]}
    return c.graph.add("layer_norm", [x, *_affine(c, shape)], x.shape, **attrs)


@translates("rms_norm")
def _rms_norm(c: Call, x: Operand, shape: Sequence[int], _: Any, eps: float | None) -> Operand:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return c.graph.add("rms_norm", [x, *_affine(c, shape)], x.shape, axes=len(shape), eps=eps)


@translates("group_norm")
def _group_norm(c: Call, x: Operand, groups: int, *_: Any) -> Operand:
    affine: list[Operand] = _affine(c, x.shape[1:2])
    affine += [torch.ones(x.shape[1]), torch.zeros(x.shape[1])][len(affine) :]
    return c.graph.add("group_norm", [x, *affine], x.shape, groups=groups, eps=c.arguments["eps"])


@translates("instance_norm")
def _instance_norm(c: Call, x: Operand, *_: Any) -> Operand:
    if c.arguments["running_mean"] is not None:
        raise Unsupported("with track_running_stats")
    return _group_norm(c, x, x.shape[1])


@translates("batch_norm")
def _batch_norm(c: Call, x: Operand, *_: Any) -> Operand:
    given = c.arguments
    if 1 in batch_axes(c.result):
        raise Unsupported("with the batch among its channels")
    affine = _affine(c, x.shape[1:2])
    statistics = [given[key] for key in ("running_mean", "running_var") if given[key] is not None]
    if given["training"] and statistics:
        if not isinstance(statistics[0], Value) or statistics[0] not in c.counters:
            raise Unsupported("with running statistics that are not those of a BatchNorm module")
        statistics.append(c.counters[statistics[0]])
    return c.graph.add(
        "batch_norm",
        [x, *affine, *statistics],
        x.shape,
        eps=given["eps"],
        momentum=given["momentum"],
        affine_inputs=len(affine),
        fixed=not given["training"],
        over_batch=bool(batch_axes(c.result)),
    )
