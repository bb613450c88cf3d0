"""Lowering rules for ATen's operators along dimensions. A rule takes the operator's arguments."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from .elementwise import absolute, equal, exp, log, power, sqrt, unequal, where
from .values import Value
from .views import Span


def _dims(x: Value, dims: Any) -> list[int]:
    rank = len(x.shape)
    listed = [dims] if isinstance(dims, int) else dims or range(rank)
    return [dim % rank for dim in listed if rank]


def _fold(operation: str, x: Value, dims: Sequence[int]) -> Value:
    return x.builder.fold(operation, x, dims)


total, product, largest, least = (
    functools.partial(_fold, name) for name in ("sum", "prod", "amax", "amin")
)


def _count(x: Value, dims: Sequence[int]) -> int:
    return math.prod(x.shape[dim] for dim in dims)


def mean(x: Value, dims: Sequence[int]) -> Value:
    return total(x, dims) / _count(x, dims)


def reduction(reduce: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a rule of a function that takes a value and its dimensions, and keeps those."""

    def rule(
        x: Value, dim: Any = None, keepdim: bool = False, *, dtype: Any = None, **options: Any
    ) -> Any:
        dims = _dims(x, dim)
        shape = tuple(size for d, size in enumerate(x.shape) if d not in dims)
        found = reduce(x, dims, **options)
        parts = [
            part if keepdim else part.reshape(shape)
            for part in (found if isinstance(found, tuple) else [found])
        ]
        return tuple(parts) if isinstance(found, tuple) else parts[0]

    return rule


def position_of(x: Value, best: Value, dims: Sequence[int]) -> Value:
    """Finds the first element that equals `best`. As in torch, NaN beats every number."""
    shape = tuple(size if dim in dims else 1 for dim, size in enumerate(x.shape))
    found = equal(x, best) | unequal(x, x) if x.dtype.is_floating_point else equal(x, best)
    return least(where(found, x.builder.positions(shape), math.inf), dims)


def position(fold: Callable[..., Value]) -> Callable[..., Any]:
    return reduction(lambda x, dims: position_of(x, fold(x, dims), dims))


def extreme(fold: Callable[..., Value]) -> Callable[..., Any]:
    def with_position(x: Value, dims: Sequence[int]) -> tuple[Value, Value]:
        return fold(x, dims), position_of(x, fold(x, dims), dims)

    return lambda x, *args: reduction(with_position if args else fold)(x, *args)


def logsumexp(x: Value, dims: Sequence[int]) -> Value:
    shift = largest(x, dims)
    shift = where(equal(absolute(shift), math.inf), 0, shift)
    return log(total(exp(x - shift), dims)) + shift


def norm(x: Value, order: float = 2, *args: Any, dtype: Any = None) -> Any:
    def reduce(x: Value, dims: Sequence[int]) -> Value:
        if math.isinf(order):
            return (largest if order > 0 else least)(absolute(x), dims)
        if order == 0:
            return total(unequal(x, 0).to(x.dtype), dims)
        return power(total(power(x if order == 2 else absolute(x), order), dims), 1 / order)

    return reduction(reduce)(x, *args)


def _centred(x: Value, dims: Sequence[int]) -> tuple[Value, Value]:
    """Returns x less its mean, and the mean. A large mean would be rounded by more than a small
    spread, so the sum is taken of the differences from the first element."""
    first = x
    for dim in dims:
        first = first.narrow(dim, Span(0, 1))
    shifted = x - first
    rest = mean(shifted, dims)
    return shifted - rest, first + rest


def variance(x: Value, dims: Sequence[int], correction: Any = None) -> Value:
    centred = _centred(x, dims)[0]
    freedom = max(0, _count(x, dims) - (1 if correction is None else correction))
    return total(centred * centred, dims) / freedom


def deviation(x: Value, dims: Sequence[int], correction: Any = None) -> Value:
    return sqrt(variance(x, dims, correction))


def variance_and_mean(x: Value, dims: Sequence[int], correction: Any = None) -> tuple[Value, Value]:
    centre = _centred(x, dims)[1]
    return variance(x, dims, correction), where(equal(centre, centre), centre, mean(x, dims))


def softmax(x: Value, dim: int, half_to_float: bool = False) -> Value:
    dims = _dims(x, dim)
    powers = exp(x - largest(x, dims))
    return powers * (1 / total(powers, dims))


def safe_softmax(x: Value, dim: int, dtype: Any = None) -> Value:
    return where(equal(largest(x, _dims(x, dim)), -math.inf), 0, softmax(x, dim))


def log_softmax(x: Value, dim: int, half_to_float: bool) -> Value:
    shifted = x - largest(x, _dims(x, dim))
    return shifted - log(total(exp(shifted), _dims(x, dim)))


def softmax_backward(grad: Value, y: Value, dim: int, dtype: Any) -> Value:
    grad, y = y.builder.aligned(grad, y)
    return y * (grad - total(grad * y, _dims(y, dim)))


def log_softmax_backward(grad: Value, y: Value, dim: int, dtype: Any) -> Value:
    grad, y = y.builder.aligned(grad, y)
    return exp(y) * -total(grad, _dims(y, dim)) + grad


def layer_norm(x: Value, shape: Any, gain: Any, bias: Any, eps: float) -> tuple[Value, ...]:
    dims = _dims(x, range(-len(shape), 0))
    centred, centre = _centred(x, dims)
    rstd = 1 / sqrt(total(centred * centred, dims) * (1 / _count(x, dims)) + eps)
    y = centred * rstd if gain is None else centred * rstd * gain
    return y if bias is None else y + bias, centre, rstd


def layer_norm_backward(
    grad: Value, x: Value, shape: Any, mean: Value, rstd: Value, gain: Any, bias: Any, wanted: Any
) -> tuple[Value]:
    """The gradient of the input alone: recording has split off those of the weights."""
    grad, x, mean, rstd = x.builder.aligned(grad, x, mean, rstd)
    dims, normal = _dims(x, range(-len(shape), 0)), (x - mean) * rstd
    grad, count = grad if gain is None else grad * gain, _count(x, dims)
    centred = (grad - total(grad, dims) / count) * rstd
    return (normal * (total(grad * normal, dims) * (rstd / -count)) + centred,)


def cumsum(x: Value, dim: int, *, dtype: Any = None) -> Value:
    """Each round doubles the stretch that an element has added up."""
    for dim in _dims(x, dim):  # noqa: B020
        length, reach = x.shape[dim], 1
        while reach < length:
            head, tail = Span(0, reach), Span(reach, length - reach)
            sums = x.narrow(dim, tail) + x.narrow(dim, Span(0, length - reach))
            x = x.builder.assemble(x.shape, dim, [(head, x.narrow(dim, head)), (tail, sums)])
            reach *= 2
    return x
