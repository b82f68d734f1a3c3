"""Translates the ops that work on each element, and those that work along axes."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from lockstep.importer.calls import Call, name_of, translates
from lockstep.importer.graph import Operand, Unsupported, Value


@translates(
    *("abs", "sign", "exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "sin", "cos", "erf"),
    *("floor", "ceil", "trunc", "hardswish", "hardsigmoid", "relu", "silu", "tanh", "sigmoid"),
    *("detach", "eq", "ne", "lt", "le", "minimum", "maximum", "remainder"),
    *("leaky_relu", "hardtanh", "atan2"),
)
def _same_name(c: Call, *operands: Operand) -> Operand:
    return c.graph.map(name_of(c.node.target), *operands)


@translates("gt", "ge")
def _greater(c: Call, a: Operand, b: Operand) -> Operand:
    return c.graph.map("lt" if name_of(c.node.target) == "gt" else "le", b, a)


@translates("where")
def _where(c: Call, *operands: Operand) -> Operand:
    if len(operands) != 3:
        raise Unsupported("with a condition alone")
    return c.graph.map("where", *operands)


@translates("masked_fill")
def _masked_fill(c: Call, x: Operand, mask: Operand, value: Operand) -> Operand:
    return c.graph.map("where", mask, float(value) if isinstance(value, int) else value, x)


@translates("add", "sub", "rsub")
def _add(c: Call, a: Operand, b: Operand, *_: Any) -> Operand:
    name = name_of(c.node.target)
    a, b = (b, a) if name == "rsub" else (a, b)
    if c.arguments["alpha"] != 1:
        b = c.graph.map("mul", b, c.arguments["alpha"])
    return c.exact(c.graph.map("add" if name == "add" else "sub", a, b))


@translates("mul", "multiply")
def _mul(c: Call, a: Operand, b: Operand) -> Operand:
    return c.exact(c.graph.map("mul", a, b))


@translates("neg")
def _neg(c: Call, x: Operand) -> Operand:
    return c.exact(c.graph.map("mul", x, -1))


def divide(c: Call, a: Operand, b: Operand) -> Value:
    return c.graph.map("div", a, float(b) if isinstance(b, int) else b)


@translates("div", "true_divide", "floor_divide")
def _div(c: Call, a: Operand, b: Operand) -> Operand:
    floors = name_of(c.node.target) == "floor_divide"
    rounding = "floor" if floors else c.arguments.get("rounding_mode")
    if rounding == "floor":
        multiple = c.graph.map("sub", a, c.graph.map("remainder", a, b))
        return c.graph.map("round", divide(c, multiple, b))
    return c.graph.map(rounding, divide(c, a, b)) if rounding else divide(c, a, b)


@translates("reciprocal")
def _reciprocal(c: Call, x: Operand) -> Operand:
    return c.graph.map("div", 1, x)


@translates("pow", "square")
def _pow(c: Call, x: Operand, exponent: Operand = 2) -> Operand:
    return c.exact(c.graph.map("pow", x, exponent))


@translates("round")
def _round(c: Call, x: Operand) -> Operand:
    if c.arguments.get("decimals"):
        raise Unsupported("with decimals")
    return c.graph.map("round", x)


@translates("gelu")
def _gelu(c: Call, x: Operand) -> Operand:
    return c.graph.map("gelu_tanh" if c.arguments["approximate"] == "tanh" else "gelu", x)


@translates("relu6")
def _relu6(c: Call, x: Operand) -> Operand:
    return c.graph.map("hardtanh", x, 0, 6)


@translates("prelu")
def _prelu(c: Call, x: Operand, slopes: Operand) -> Operand:
    return c.graph.map("leaky_relu", x, c.graph.reshape(slopes, [-1] + [1] * (x.ndim - 2)))


@translates("softplus")
def _softplus(c: Call, x: Operand, beta: float, threshold: float) -> Operand:
    scaled = c.graph.map("mul", x, beta)
    smooth = divide(c, c.graph.map("softplus", scaled), beta)
    return c.graph.map("where", c.graph.map("lt", threshold, scaled), x, smooth)


@translates("elu", "celu", "selu")
def _elu(c: Call, x: Operand, *_: Any) -> Operand:
    """PyTorch's decomposition would overflow on the side that it does not take."""
    name = name_of(c.node.target)
    alpha = c.arguments.get("alpha", 1.6732632423543772)
    scale = c.arguments.get("scale", 1.0507009873554805 if name == "selu" else 1)
    inner = 1 / alpha if name == "celu" else c.arguments.get("input_scale", 1)
    curve = c.graph.map("expm1", c.graph.map("mul", c.graph.map("clamp", x, -math.inf, 0), inner))
    y = c.graph.map("where", c.graph.map("lt", 0, x), x, c.graph.map("mul", curve, alpha))
    return c.graph.map("mul", y, scale)


@translates("log2", "log10")
def _logarithm(c: Call, x: Operand) -> Operand:
    return divide(c, c.graph.map("log", x), math.log(int(name_of(c.node.target)[3:])))


@translates("exp2")
def _exp2(c: Call, x: Operand) -> Operand:
    return c.graph.map("pow", 2, x)


@translates("tan")
def _tan(c: Call, x: Operand) -> Operand:
    return c.graph.map("div", c.graph.map("sin", x), c.graph.map("cos", x))


@translates("atan")
def _atan(c: Call, x: Operand) -> Operand:
    return c.graph.map("atan2", x, 1)


@translates("asin", "acos")
def _arc(c: Call, x: Operand) -> Operand:
    square = c.graph.map("mul", c.graph.map("sub", 1, x), c.graph.map("add", 1, x))
    sides = [x, c.graph.map("sqrt", square)]
    return c.graph.map("atan2", *(sides if name_of(c.node.target) == "asin" else sides[::-1]))


@translates("sinh", "cosh")
def _hyperbolic(c: Call, x: Operand) -> Operand:
    power, join = ("expm1", "sub") if name_of(c.node.target) == "sinh" else ("exp", "add")
    return divide(c, c.graph.map(join, c.graph.map(power, x), c.graph.map(power, _neg(c, x))), 2)


@translates("log_sigmoid")
def _log_sigmoid(c: Call, x: Operand) -> Operand:
    return _neg(c, c.graph.map("softplus", _neg(c, x)))


@translates("clamp", "clip", "clamp_min", "clamp_max")
def _clamp(c: Call, x: Operand, *_: Operand) -> Operand:
    low, high = c.arguments.get("min"), c.arguments.get("max")
    return c.graph.map(
        "clamp", x, -math.inf if low is None else low, math.inf if high is None else high
    )


@translates("isnan")
def _isnan(c: Call, x: Operand) -> Operand:
    return c.graph.map("ne", x, x)


@translates(
    *(f"{prefix}{name}" for prefix in ("logical_", "bitwise_") for name in ("and", "or", "xor")),
    *("and", "or", "xor", "logical_not", "bitwise_not"),
)
def _logic(c: Call, *operands: Operand) -> Operand:
    if c.result.dtype != torch.bool:
        raise Unsupported("on the bits of whole numbers")
    name = name_of(c.node.target).rpartition("_")[2]
    if name == "not":
        return c.graph.map("eq", operands[0], 0)
    truths = [c.graph.map("ne", operand, 0) for operand in operands]
    return c.graph.map({"and": "minimum", "or": "maximum", "xor": "ne"}[name], *truths)


def cast(c: Call, x: Operand, source: Any) -> Operand:
    """Converts `x`, whose type is that of `source`, to the type of the call's result."""
    dtype = source.dtype if isinstance(source, torch.Tensor) else torch.as_tensor(source).dtype
    if c.result.is_complex():
        raise Unsupported("to complex numbers")
    if c.result.is_floating_point() or dtype in (c.result.dtype, torch.bool):
        return x
    if c.result.dtype == torch.bool:
        return c.graph.map("ne", x, 0)
    if dtype.is_floating_point:
        x = c.graph.map("whole", c.graph.map("trunc", x))
    limits = torch.iinfo(c.result.dtype)
    if limits.bits >= 32:
        return x
    wrapped = c.graph.map("remainder", c.graph.map("sub", x, limits.min), 2**limits.bits)
    return c.graph.map("add", wrapped, limits.min)


@translates("to", "_to_copy", "type_as", "prims.convert_element_type")
def to(c: Call, x: Operand, *_: Any) -> Operand:
    return cast(c, x, c.example(0))


@translates("copy", "fill")
def _copy(c: Call, _: Operand, source: Operand, *__: Any) -> Operand:
    if not isinstance(source, Value):
        return torch.as_tensor(source).to(c.result.dtype).expand(c.shape)
    return c.graph.expand(cast(c, source, c.example(1)), c.shape)


@translates(
    *("zero", "zeros_like", "new_zeros", "empty_like", "new_empty", "ones_like", "new_ones"),
    *("full_like", "new_full", "empty", "empty_strided", "new_empty_strided"),
)
def _filled(c: Call, *_: Any) -> Operand:
    value = c.arguments.get("fill_value", int("ones" in name_of(c.node.target)))
    return torch.full((), value, dtype=c.result.dtype).expand(c.shape)


def _axes(x: Operand, dim: int | Sequence[int] | None) -> list[int]:
    return [dim] if isinstance(dim, int) else list(dim or range(x.ndim))


@translates("sum", "prims.sum")
def _sum(c: Call, x: Operand, dim: Any = None, *_: Any) -> Operand:
    return c.exact(c.graph.reduce("sum", to(c, x), _axes(x, dim)))


@translates("prod")
def _prod(c: Call, x: Operand, *_: Any) -> Operand:
    """Multiplies halves, so that the gradient needs no division by a factor that may be 0."""
    x = c.graph.reshape(to(c, x), x.shape or [1])
    for axis in _axes(x, c.arguments.get("dim")):
        while (size := x.shape[axis]) > 1:
            half = size // 2
            parts = (range(half), range(half, 2 * half), range(2 * half, size))
            first, second, rest = (c.graph.slice(x, axis, part) for part in parts)
            x = c.graph.concat([c.graph.map("mul", first, second), rest], axis)
    return c.exact(x)


@translates("mean")
def _mean(c: Call, x: Operand, dim: Any = None, *_: Any) -> Operand:
    sums = c.graph.reduce("sum", x, _axes(x, dim))
    return divide(c, sums, x.numel() // sums.numel())


@translates("var", "std", "var_mean", "std_mean")
def _variance(c: Call, x: Operand, *_: Any) -> Any:
    name, dim = name_of(c.node.target), c.arguments.get("dim")
    correction = c.arguments.get("correction", c.arguments.get("unbiased"))
    mean = _mean(c, x, dim)
    deviations = c.graph.map("sub", x, mean)
    sums = c.graph.reduce("sum", c.graph.map("mul", deviations, deviations), _axes(x, dim))
    spread = divide(c, sums, x.numel() // sums.numel() - (1 if correction is None else correction))
    if name.startswith("std"):
        spread = _root(c, spread, 2)
    return (spread, mean) if name.endswith("mean") else spread


def _root(c: Call, x: Operand, degree: float) -> Value:
    """As in PyTorch's norms, the gradient at 0 is 0 rather than infinite."""
    is_zero = c.graph.map("eq", x, 0)
    safe = c.graph.map("where", is_zero, 1, x)
    root = c.graph.map("sqrt", safe) if degree == 2 else c.graph.map("pow", safe, 1 / degree)
    return c.graph.map("where", is_zero, 0, root)


@translates("linalg_vector_norm", "norm")
def _norm(c: Call, x: Operand, degree: float | None, dim: Any = None, *_: Any) -> Operand:
    degree, axes = 2 if degree is None else degree, _axes(x, dim)
    if degree == 0:
        return c.graph.reduce("sum", c.graph.map("ne", x, 0), axes)
    if degree == 2:
        return _root(c, c.graph.reduce("sum", c.graph.map("mul", x, x), axes), 2)
    sizes = c.graph.map("abs", x)
    if math.isinf(degree):
        return c.graph.reduce("max" if degree > 0 else "min", sizes, axes)
    return _root(c, c.graph.reduce("sum", c.graph.map("pow", sizes, degree), axes), degree)


@translates("amax", "amin")
def _extreme(c: Call, x: Operand, dim: Any, *_: Any) -> Operand:
    return c.graph.reduce(name_of(c.node.target)[1:], x, _axes(x, dim))


@translates("any", "all")
def _quantifier(c: Call, x: Operand, dim: Any = None, *_: Any) -> Operand:
    kind = "max" if name_of(c.node.target) == "any" else "min"
    return c.graph.reduce(kind, c.graph.map("ne", x, 0), _axes(x, dim))


@translates("argmax", "argmin")
def _place_of_extreme(c: Call, x: Operand, dim: int | None, *_: Any) -> Operand:
    x = c.graph.reshape(x, [-1]) if dim is None else x
    return c.graph.reduce(name_of(c.node.target), x, [dim or 0])


@translates("max", "min")
def _extreme_and_place(c: Call, x: Operand, *_: Any) -> Any:
    """Along an axis, only the first of several equal extremes gets the gradient."""
    kind = name_of(c.node.target)
    if "other" in c.arguments:
        return c.graph.map(f"{kind}imum", x, c.arguments["other"])
    if "dim" not in c.arguments:
        return c.graph.reduce(kind, x, range(x.ndim))
    axis = c.arguments["dim"] % x.ndim
    places = c.graph.reduce(f"arg{kind}", x, [axis])
    return c.graph.add("gather", [x, places], places.shape, axis=axis), places


@translates("cumsum")
def _cumsum(c: Call, x: Operand, dim: int) -> Operand:
    return c.exact(c.graph.add("cumsum", [to(c, x)], x.shape, axis=dim % x.ndim))


@translates("softmax", "_softmax", "log_softmax", "_log_softmax")
def _softmax(c: Call, x: Operand, dim: int, *_: Any) -> Operand:
    return c.graph.add(name_of(c.node.target).lstrip("_"), [x], x.shape, axis=dim % x.ndim)
