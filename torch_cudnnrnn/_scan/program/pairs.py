"""Complex numbers as pairs of real values. A rule here takes pairs for an operator's operands."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .contractions import multiply
from .elementwise import absolute, call, equal, exp, maximum, sqrt, where
from .movements import filled, select, stack
from .values import UnsupportedError, Value


@dataclass(frozen=True, eq=False)
class Pair:
    """Its parts are values or numbers. An imaginary part of None is zero, and saves its work."""

    real: Any
    imag: Any = None

    @property
    def shape(self) -> Any:
        return self.real.shape

    @property
    def axis(self) -> Any:
        return self.real.axis or (self.imag and self.imag.axis)

    @property
    def parts(self) -> list[Value]:
        imag = filled(self.real, self.shape) if self.imag is None else self.imag
        return self.real.builder.aligned(self.real, imag)  # type: ignore[no-any-return]

    def map(self, function: Callable[[Any], Any]) -> "Pair":
        return Pair(function(self.real), None if self.imag is None else function(self.imag))

    def to(self, dtype: torch.dtype) -> "Pair":
        return self.map(lambda part: part.to(dtype.to_real()))


def as_pair(operand: Any) -> Pair:
    if isinstance(operand, complex):
        return Pair(operand.real, operand.imag or None)
    return operand if isinstance(operand, Pair) else Pair(operand)


def from_planes(planes: Value, dim: int) -> Pair:
    return Pair(select(planes, dim, 0), select(planes, dim, 1))


def _sum(a: Any, b: Any) -> Any:
    return a if b is None else b if a is None else a + b


def _broadcast(pair: Pair) -> Pair:
    """Gives both parts the shape that they broadcast to."""
    if pair.imag is None:
        return pair
    builder = next(part.builder for part in (pair.real, pair.imag) if isinstance(part, Value))
    parts = builder.aligned(*builder.promoted(pair.real, pair.imag))
    shape = builder.spread(*parts)[1]
    return Pair(*builder.aligned(*[part.expand(shape) for part in parts]))


def _bilinear(product: Callable[[Any, Any], Any], a: Any, b: Any) -> Pair:
    a, b = as_pair(a), as_pair(b)

    def term(left: Any, right: Any) -> Any:
        return None if left is None or right is None else product(left, right)

    real, both = product(a.real, b.real), term(a.imag, b.imag)
    return Pair(
        real if both is None else real - both, _sum(term(a.real, b.imag), term(a.imag, b.real))
    )


times = functools.partial(_bilinear, lambda a, b: a * b)


def plus(a: Any, b: Any, alpha: Any = 1) -> Pair:
    a, b = as_pair(a), as_pair(b) if alpha == 1 else times(b, alpha)
    return _broadcast(Pair(a.real + b.real, _sum(a.imag, b.imag)))


def conjugate(z: Pair) -> Pair:
    return z if z.imag is None else Pair(z.real, -z.imag)


def _scaled_down(z: Pair) -> tuple[Value, Value, Value]:
    """Returns the parts over the larger of their sizes, and that. Their squares then fit."""
    real, imag = z.parts
    scale = maximum(absolute(real), absolute(imag))
    scale = where(equal(scale, 0) | equal(scale, float("inf")), 1, scale)
    return real / scale, imag / scale, scale


def modulus(z: Pair) -> Value:
    real, imag, scale = _scaled_down(z)
    return sqrt(real * real + imag * imag) * scale


def divide(a: Any, b: Any) -> Pair:
    if isinstance(b, complex) and b:
        return times(a, 1 / b)
    if not isinstance(b, Pair):
        return as_pair(a).map(lambda part: part / (0 if isinstance(b, complex) else b))
    real, imag, scale = _scaled_down(b)
    divisor = (real * real + imag * imag) * scale
    return times(a, Pair(real, -imag)).map(lambda part: part / divisor)


def _polar(radius: Value, angle: Value) -> Pair:
    return Pair(radius * call("cos", angle), radius * call("sin", angle))


def _direction(z: Pair) -> Pair:
    size = modulus(z)
    return z.map(lambda part: where(equal(size, 0), 0, part / size))


def _power(z: Any, exponent: Any) -> Pair:
    if not isinstance(exponent, (int, float)) or exponent not in (1, 2, 3, -1, -2):
        raise UnsupportedError("is not native for this power of a complex number")
    found = functools.reduce(times, [z] * int(abs(exponent)))
    return found if exponent > 0 else divide(1, found)


def _masked_fill(z: Pair, mask: Value, number: Any) -> Pair:
    return _where(mask, number, z)


def _where(condition: Value, a: Any, b: Any) -> Pair:
    a, b = as_pair(a), as_pair(b)
    imag = [0.0 if z.imag is None else z.imag for z in (a, b)]
    return _broadcast(Pair(where(condition, a.real, b.real), where(condition, *imag)))


# An operator that is not here must be linear, and is then applied to each part.
RULES: dict[str, Callable[..., Any]] = {
    "add": plus,
    "sub": lambda a, b, alpha=1: plus(a, b, -alpha),
    "rsub": lambda a, b, alpha=1: plus(b, a, -alpha),
    "mul": times,
    "div": divide,
    "reciprocal": lambda z: divide(1, z),
    "pow": _power,
    "addcmul": lambda z, a, b, *, value=1: plus(z, times(a, b), value),
    "mm": functools.partial(_bilinear, multiply),
    "bmm": functools.partial(_bilinear, multiply),
    "addmm": lambda z, a, b: plus(_bilinear(multiply, a, b), z),
    "where": _where,
    "masked_fill": _masked_fill,
    "_conj": conjugate,
    "_conj_physical": conjugate,
    "complex": lambda real, imag: _broadcast(Pair(real, imag)),
    "polar": _polar,
    "view_as_real": lambda z: stack(z.parts, -1),
    "view_as_complex": lambda x: from_planes(x, -1),
    "abs": modulus,
    "sgn": _direction,
    "angle": lambda z: call("atan2", *z.parts[::-1]),
    "exp": lambda z: _polar(exp(z.parts[0]), z.parts[1]),
    "_to_copy": lambda z, **options: as_pair(z),
}
