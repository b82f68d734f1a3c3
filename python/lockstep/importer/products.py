"""Translates matrix products, attention and recurrent layers."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from lockstep.importer.calls import Call, name_of, translates
from lockstep.importer.graph import Builder, Operand, Unsupported, Value


@translates("matmul", "mm", "bmm", "mv", "dot", "linalg_matmul")
def matmul(c: Call, a: Operand, b: Operand) -> Value:
    g = c.graph
    a = g.reshape(a, [1, -1]) if a.ndim == 1 else a
    b = g.reshape(b, [-1, 1]) if b.ndim == 1 else g.value(b)
    stack = tuple(torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
    shape = (*stack, a.shape[-2], b.shape[-1])
    if not b.batched and math.prod(b.shape[:-2]) == 1:
        weight = g.transpose(g.reshape(b, b.shape[-2:]))
        return g.reshape(g.add("linear", [a, weight], (*a.shape[:-1], shape[-1])), shape)
    return g.add("matmul", [g.expand(x, stack + tuple(x.shape[-2:])) for x in (a, b)], shape)


@translates("linear")
def _linear(c: Call, x: Operand, weight: Operand, bias: Operand | None = None) -> Value:
    g = c.graph
    weights = [g.value(tensor) for tensor in (weight, bias) if tensor is not None]
    is_plain = [w.shape for w in weights[1:]] in ([], [weight.shape[:1]]) and weight.ndim == 2
    if is_plain and not any(w.batched for w in weights):
        return g.add("linear", [x, *weights], (*x.shape[:-1], weight.shape[0]))
    product = matmul(c, x, g.transpose(weight) if weight.ndim == 2 else weight)
    return product if bias is None else g.map("add", product, bias)


@translates("addmm", "baddbmm")
def _add_product(c: Call, addend: Operand, a: Operand, b: Operand) -> Value:
    alpha, beta = c.arguments["alpha"], c.arguments["beta"]
    if alpha == beta == 1 and b.ndim == 2:
        return _linear(c, a, c.graph.transpose(b), addend)
    product = c.graph.map("mul", matmul(c, a, b), alpha)
    return product if beta == 0 else c.graph.map("mul_add", addend, beta, product)


def _as_four_axes(g: Builder, x: Operand, stack: Sequence[int]) -> Value:
    """Gives [B, H, rows, columns], where B stands for all of `stack`, or is broadcast."""
    x = g.reshape(x, (1,) * (len(stack) + 3 - x.ndim) + tuple(x.shape))
    if math.prod(x.shape[:-3]) > 1:
        x = g.expand(x, (*stack, *x.shape[-3:]))
    return g.reshape(x, (-1, *x.shape[-3:]))


@translates("scaled_dot_product_attention")
def _attention(
    c: Call, q: Operand, k: Operand, v: Operand, mask: Operand | None, p: float, is_causal: bool
) -> Value:
    g = c.graph
    scale = 1 / math.sqrt(q.shape[-1]) if c.arguments["scale"] is None else c.arguments["scale"]
    causal = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).tril()
    if isinstance(mask, torch.Tensor) and mask.dtype != torch.bool:
        mask = mask == 0 if ((mask == 0) | (mask == -math.inf)).all() else mask
    if isinstance(mask, torch.Tensor) and mask.dtype == torch.bool:
        if mask.all() or (mask == causal).all():
            is_causal, mask = is_causal or not mask.all(), None
        else:
            mask = torch.where(mask, 0.0, -math.inf)
    elif isinstance(mask, Value) and c.example(3).dtype == torch.bool:
        mask = g.map("where", mask, 0, -math.inf)

    stack = c.shape[:-3]
    q, k, v = (_as_four_axes(g, x, stack) for x in (q, k, v))
    bias = [] if mask is None else [_as_four_axes(g, mask, stack)]
    per_sample = p > 0 and c.draws_for_each_sample()
    if (
        k.shape == v.shape == (q.shape[0], k.shape[1], *q.shape[2:])
        and q.shape[1] % k.shape[1] == 0
        and scale > 0
        and not any(one.learns for one in bias)
        and (p == 0 or (per_sample and q.shape[0] == 1))
    ):
        attrs = {"is_causal": bool(is_causal), "scale": float(scale), "p": float(p)}
        return g.add("attention", [q, k, v, *bias], q.shape, **attrs)

    if c.arguments["enable_gqa"]:
        heads = torch.arange(q.shape[1]) // (q.shape[1] // k.shape[1])
        k, v = g.take(k, 1, heads), g.take(v, 1, heads)
    scores = matmul(c, g.map("mul", q, scale), g.transpose(k))
    if is_causal:
        scores = g.map("where", causal, scores, -math.inf)
    if bias:
        # A query that may see no key gives zeros.
        sees_keys = g.map("ne", g.reduce("max", bias[0], [3]), -math.inf)
        scores = g.map("add", scores, g.map("where", sees_keys, bias[0], 0))
    weights = g.add("softmax", [scores], scores.shape, axis=3)
    if p > 0:
        weights = g.add("dropout", [weights], weights.shape, p=float(p), per_sample=per_sample)
    return g.map("mul", matmul(c, weights, v), sees_keys) if bias else matmul(c, weights, v)


@translates("lstm", "gru", "rnn_tanh", "rnn_relu")
def _recurrent(c: Call, x: Operand, states: Any, weights: Sequence[Operand], *_: Any) -> Any:
    g, cell, settings = c.graph, name_of(c.node.target), c.arguments
    if "batch_first" not in settings:
        raise Unsupported("on a packed sequence")
    directions, each = 1 + settings["bidirectional"], 4 if settings["has_biases"] else 2
    if len(weights) != settings["num_layers"] * directions * each:
        raise Unsupported("with proj_size")
    states = states if cell == "lstm" else [states]
    x = x if settings["batch_first"] else g.transpose(x, 0, 1)
    rows, steps, width = x.shape[0], x.shape[1], states[0].shape[-1]
    finals: list[list[Operand]] = [[] for _ in states]
    for layer in range(settings["num_layers"]):
        if layer > 0 and settings["train"] and settings["dropout"] > 0:
            attrs = {"p": settings["dropout"], "per_sample": c.draws_for_each_sample()}
            x = g.add("dropout", [x], x.shape, **attrs)
        outputs = []
        for direction in range(directions):
            at = layer * directions + direction
            input_weight, weight, *biases = weights[at * each : (at + 1) * each]
            gates = _linear(c, x, input_weight, *biases[:1])
            bias = biases[1] if biases else torch.zeros(weight.shape[0])
            first = [g.reshape(g.slice(one, 0, range(at, at + 1)), [rows, width]) for one in states]
            shape = (rows, steps + (cell == "lstm"), width)
            y = g.add(
                "recurrent", [gates, weight, bias, *first], shape, cell=cell, reverse=direction == 1
            )
            outputs.append(g.slice(y, 1, range(steps)))
            for final, step in zip(finals, (0 if direction else steps - 1, steps), strict=False):
                final.append(g.reshape(g.slice(y, 1, range(step, step + 1)), [1, rows, width]))
        x = g.concat(outputs, 2)
    x = x if settings["batch_first"] else g.transpose(x, 0, 1)
    return x, *(g.concat(final, 0) for final in finals)
