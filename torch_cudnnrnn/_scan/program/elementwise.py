"""Lowering rules for ATen's elementwise operators, in terms of the program's functions.

A rule takes the operator's arguments, with values for its tensors.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from .values import UnsupportedError, Value


def call(operation: str, *operands: Any) -> Value:
    builder = next(operand.builder for operand in operands if isinstance(operand, Value))
    return builder.apply(operation, *operands)


def function(operation: str) -> Callable[..., Value]:
    return functools.partial(call, operation)


where, exp, log, log1p = map(function, ["where", "exp", "log", "log1p"])
sigmoid, erf, sqrt = map(function, ["sigmoid", "erf", "sqrt"])
absolute, maximum, minimum = map(function, ["abs", "maximum", "minimum"])
equal, unequal = function("eq"), function("ne")


def scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor


def _is_real(*operands: Any) -> bool:
    return any(isinstance(o, Value) and o.dtype.is_floating_point for o in operands)


def rounding(rule: Callable[[Value], Value]) -> Callable[[Value], Value]:
    """Integers are whole already."""
    return lambda x: rule(x) if _is_real(x) else x


def truncated(x: Value) -> Value:
    return call("copysign", call("floor", absolute(x)), x)


def sign(x: Value) -> Value:
    return (x > 0).to(x.dtype) - (x < 0)


def _checked_division(operation: str, a: Any, b: Any) -> Value:
    """Torch raises when it divides integers by zero."""
    if not _is_real(a, b):
        if isinstance(b, Value):
            b.builder.check(equal(b, 0), "an integer is divided by zero")
        elif b == 0:
            raise UnsupportedError("divides an integer by zero")
    return call(operation, a, b)


fmod = functools.partial(_checked_division, "fmod")


def _differs_in_sign(rest: Value, divisor: Any) -> Value:
    return unequal(rest, 0) & unequal(rest < 0, divisor < 0)


def remainder(a: Any, b: Any) -> Value:
    rest = fmod(a, b)
    return where(_differs_in_sign(rest, b), rest + b, rest)


def floor_divide(a: Any, b: Any) -> Value:
    rest = fmod(a, b)
    if not _is_real(a, b):
        return a / b - _differs_in_sign(rest, b)
    # The rounded quotient a / b could lie on the wrong side of a whole number.
    found = call("round", (a - rest) / b) - _differs_in_sign(rest, b)
    if isinstance(b, Value):
        return where(equal(b, 0), a / b, found)
    return a / b if b == 0 else found


def rounded_divide(a: Any, b: Any, *, rounding_mode: str | None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(a, b)
    found = _checked_division("div", a, b)
    return rounding(truncated)(found) if rounding_mode else found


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
    if exponent in _POWERS and (_is_real(x) or exponent > 0):
        return _POWERS[exponent](x)
    return call("pow", x, exponent)


def clamp(x: Value, min: Any = None, max: Any = None) -> Value:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def lerp(start: Value, end: Value, weight: Any) -> Value:
    """It starts from the nearer end, so that both ends are exact."""
    if isinstance(weight, Value):
        far = absolute(weight) >= 0.5
        return (weight - far) * (end - start) + where(far, end, start)
    if abs(weight) < 0.5:
        return start + weight * (end - start)
    return end + (weight - 1) * (end - start)


def softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    inner = scaled(x, beta)
    return where(inner > threshold, x, scaled(log1p(exp(inner)), 1 / beta))


def softplus_backward(grad: Value, x: Value, beta: float, threshold: float) -> Value:
    inner = scaled(x, beta)
    return where(inner > threshold, grad, grad * sigmoid(inner))


def gelu(x: Value, *, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return x * sigmoid((x * x * 0.044715 + 1) * x * math.sqrt(8 / math.pi))
    return x * (erf(x * math.sqrt(0.5)) * 0.5 + 0.5)


def silu_backward(grad: Value, x: Value) -> Value:
    gate = sigmoid(x)
    return grad * gate * (x * (1 - gate) + 1)


def log_sigmoid(x: Value) -> tuple[Value, Value]:
    """The second result only serves torch's own backward, which is never recorded."""
    return minimum(x, 0) - log1p(exp(-absolute(x))), x


def signbit(x: Value) -> Value:
    return (call("copysign", 1, x) if _is_real(x) else x) < 0
