"""ATen's elementwise operations, in terms of the interpreter's functions.

A rule takes the operator's arguments, with values for its tensors. Those that are missing here
take torch's own decomposition.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from .values import Value


def call(function: str, *operands: Any) -> Value:
    builder = next(operand.builder for operand in operands if isinstance(operand, Value))
    return builder.apply(function, *operands)


def _function(name: str) -> Callable[..., Value]:
    return functools.partial(call, name)


where, exp, log, log1p = map(_function, ["where", "exp", "log", "log1p"])
sigmoid, tanh, erf, sqrt = map(_function, ["sigmoid", "tanh", "erf", "sqrt"])
absolute, floor, maximum, minimum = map(_function, ["abs", "floor", "maximum", "minimum"])
equal, unequal = _function("eq"), _function("ne")


def _scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor


def truncated(x: Value) -> Value:
    return call("copysign", floor(absolute(x)), x)


def _remainder(a: Any, b: Any) -> Value:
    rest = call("fmod", a, b)
    return where(unequal(rest, 0) * unequal(rest < 0, b < 0), rest + b, rest)


def _floor_divide(a: Any, b: Any) -> Value:
    """The rounded quotient could lie on the wrong side of a whole number."""
    rest = call("fmod", a, b)
    quotient = call("round", (a - rest) / b) - unequal(rest, 0) * unequal(rest < 0, b < 0)
    return where(equal(b, 0) if isinstance(b, Value) else float(b == 0), a / b, quotient)


def _div(a: Any, b: Any, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return _floor_divide(a, b)
    return truncated(a / b) if rounding_mode else a / b  # type: ignore[no-any-return]


_POWERS: dict[float, Callable[[Value], Value]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
    0.5: sqrt,
    -0.5: lambda x: 1 / sqrt(x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


def power(x: Any, exponent: Any) -> Value:
    return _POWERS[exponent](x) if exponent in _POWERS else call("pow", x, exponent)


def _clamp(x: Value, min: Any = None, max: Any = None) -> Value:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def _lerp(start: Value, end: Value, weight: Any) -> Value:
    """From the nearer end, so that both are exact."""
    if not isinstance(weight, Value):
        return (
            start + weight * (end - start)
            if abs(weight) < 0.5
            else end + (weight - 1) * (end - start)
        )  # type: ignore[no-any-return]
    far = absolute(weight) >= 0.5
    return (weight - far) * (end - start) + where(far, end, start)


def _softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    scaled = _scaled(x, beta)
    return where(scaled > threshold, x, _scaled(log1p(exp(scaled)), 1 / beta))


def _softplus_backward(grad: Value, x: Value, beta: float, threshold: float) -> Value:
    scaled = _scaled(x, beta)
    return where(scaled > threshold, grad, grad * sigmoid(scaled))


def _gelu(x: Value, *, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return x * sigmoid((x * x * 0.044715 + 1) * x * math.sqrt(8 / math.pi))
    return x * (erf(x * math.sqrt(0.5)) * 0.5 + 0.5)


def _silu_backward(grad: Value, x: Value) -> Value:
    gate = sigmoid(x)
    return grad * gate * (x * (1 - gate) + 1)


_AS_THEY_ARE = [
    *["neg", "abs", "sqrt", "floor", "exp", "expm1", "log", "log1p", "sigmoid", "tanh", "erf"],
    *["erfc", "sin", "cos", "tan", "asin", "acos", "atan", "asinh", "acosh", "mul", "maximum"],
    *["minimum", "lt", "le", "eq", "ne", "fmod", "atan2", "copysign", "where"],
    *["sigmoid_backward", "tanh_backward"],
]

ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: _function(name) for name in _AS_THEY_ARE},
    "add": lambda a, b, alpha=1: a + _scaled(b, alpha),
    "sub": lambda a, b, alpha=1: a - _scaled(b, alpha),
    "rsub": lambda a, b, alpha=1: b - _scaled(a, alpha),
    "div": _div,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "addcmul": lambda x, a, b, *, value=1: x + _scaled(a, value) * b,
    "addcdiv": lambda x, a, b, *, value=1: x + _scaled(a, value) / b,
    "lerp": _lerp,
    "pow": power,
    "reciprocal": _POWERS[-1],
    "rsqrt": _POWERS[-0.5],
    "exp2": lambda x: call("pow", 2, x),
    "log2": lambda x: log(x) / math.log(2),
    "log10": lambda x: log(x) / math.log(10),
    "sinh": lambda x: (call("expm1", x) - call("expm1", -x)) * 0.5,
    "cosh": lambda x: (exp(x) + exp(-x)) * 0.5,
    "atanh": lambda x: (log1p(x) - log1p(-x)) * 0.5,
    "round": lambda x: call("round", x),
    "ceil": lambda x: -floor(-x),
    "trunc": truncated,
    **dict.fromkeys(["sign", "sgn"], lambda x: (x > 0) - (x < 0)),
    "signbit": lambda x: call("copysign", 1, x) < 0,
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "isnan": lambda x: unequal(x, x),
    "logical_not": lambda x: equal(x, 0),
    "logical_and": lambda a, b: unequal(a, 0) * unequal(b, 0),
    "logical_or": lambda a, b: maximum(unequal(a, 0), unequal(b, 0)),
    "logical_xor": lambda a, b: unequal(unequal(a, 0), unequal(b, 0)),
    # Lowering lets only truth values reach these four.
    "bitwise_not": lambda x: 1 - x,
    "bitwise_and": _function("mul"),
    "bitwise_or": maximum,
    "bitwise_xor": unequal,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "clamp": _clamp,
    "clamp_min": maximum,
    "clamp_max": minimum,
    "hardtanh": lambda x, min_val=-1, max_val=1: _clamp(x, min_val, max_val),
    "relu": lambda x: maximum(x, 0),
    "threshold_backward": lambda grad, x, threshold: where(x <= threshold, 0, grad),
    "silu": lambda x: x * sigmoid(x),
    "silu_backward": _silu_backward,
    "gelu": _gelu,
    "softplus": _softplus,
    "softplus_backward": _softplus_backward,
    # Its second result only serves torch's own backward, which is never recorded.
    "log_sigmoid_forward": lambda x: (minimum(x, 0) - log1p(exp(-absolute(x))), x),
}
