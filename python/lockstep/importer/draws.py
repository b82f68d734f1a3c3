"""Translates the ops that draw random numbers.

Lockstep's draws are not PyTorch's, so the reference batch is computed without any on both sides:
no dropout drops anything, and every uniform or normal draw gives STAND_IN.
"""

from typing import Any

import torch

from lockstep.importer.calls import Call, arguments_of, name_of, translates
from lockstep.importer.graph import Operand, Unsupported

STAND_IN = 0.25  # core/infer/reference_batch.cc has the same.

_DROPOUTS = ("dropout", "feature_dropout")
_DRAWS = ("rand", "rand_like", "uniform", "randn", "randn_like", "normal", "bernoulli")
_RATES = {"scaled_dot_product_attention": "dropout_p"} | dict.fromkeys(
    ("lstm", "gru", "rnn_tanh", "rnn_relu"), "dropout"
)


def is_random(target: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


@translates(*_DROPOUTS)
def _dropout(c: Call, x: Operand, p: float, train: bool) -> Operand:
    if not train or p == 0:
        return x
    attrs = {"p": float(p), "per_sample": c.draws_for_each_sample()}
    if name_of(c.node.target) == "dropout":
        return c.graph.add("dropout", [x], x.shape, **attrs)
    channels = torch.ones(tuple(x.shape[:2]) + (1,) * (x.ndim - 2))
    return c.graph.map("mul", x, c.graph.add("dropout", [channels], channels.shape, **attrs))


def _scale_and_shift(arguments: dict[str, Any]) -> tuple[Any, Any]:
    if "from" in arguments:
        return arguments["to"] - arguments["from"], arguments["from"]
    return arguments.get("std", 1.0), arguments.get("mean", 0.0)


@translates(*_DRAWS)
def _draw(c: Call, *_: Any) -> Operand:
    name = name_of(c.node.target)
    if c.arguments.get("generator") is not None:
        raise Unsupported("with a generator of its own")
    kind = "normal" if name.startswith(("randn", "normal")) else "uniform"
    drawn = c.graph.add("random", [], c.shape, kind=kind, per_sample=c.draws_for_each_sample())
    if name == "bernoulli":
        return c.graph.map("lt", drawn, c.arguments.get("p", c.arguments["self"]))
    scale, shift = _scale_and_shift(c.arguments)
    return c.graph.map("detach", c.graph.map("mul_add", drawn, scale, shift))


def call_without_draws(target: Any, args: Any, kwargs: Any, stand_in: float = STAND_IN) -> Any:
    name = name_of(target)
    if name in _DROPOUTS:
        return args[0]
    if name == "view":  # Attention may now take another kernel, whose result has other strides.
        return args[0].reshape(args[1])
    if name in _RATES:
        return target(**arguments_of(target, args, kwargs) | {_RATES[name]: 0.0})
    if name not in _DRAWS:
        return target(*args, **kwargs)
    arguments = arguments_of(target, args, kwargs)
    if name == "bernoulli":
        value = torch.as_tensor(arguments.get("p", arguments["self"])) > stand_in
    else:
        scale, shift = _scale_and_shift(arguments)
        value = torch.as_tensor(stand_in * scale + shift)
    value = value.detach().clone()
    return target(*args, **kwargs).detach().copy_(value)
