"""ATen's operations along dimensions. A rule takes the operator's arguments."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from .elementwise import absolute, equal, exp, log, power, sqrt, unequal, where
from .values import Value


def _dims(x: Value, dims: Any) -> list[int]:
    rank = len(x.shape)
    listed = [dims] if isinstance(dims, int) else dims or range(rank)
    return [dim % rank for dim in listed if rank]


def _fold(operation: str, x: Value, dims: Sequence[int]) -> Value:
    return x.builder.fold(operation, x, dims)


total, largest, least = (functools.partial(_fold, name) for name in ("sum", "amax", "amin"))


def _count(x: Value, dims: Sequence[int]) -> int:
    return math.prod(x.shape[dim] for dim in dims)


def _mean(x: Value, dims: Sequence[int]) -> Value:
    return total(x, dims) / _count(x, dims)


def _reduction(reduce: Callable[..., Any]) -> Callable[..., Any]:
    """From a function of a value and its dimensions, which keeps them."""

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


def _position_of(x: Value, best: Value, dims: Sequence[int]) -> Value:
    """The first, where NaN beats every number."""
    shape = tuple(size if dim in dims else 1 for dim, size in enumerate(x.shape))
    positions = x.builder.constant(range(math.prod(shape)), shape)
    return least(where(equal(x, best) + unequal(x, x), positions, math.inf), dims)


def _extreme(fold: Callable[..., Value]) -> Callable[..., Any]:
    def with_position(x: Value, dims: Sequence[int]) -> tuple[Value, Value]:
        return fold(x, dims), _position_of(x, fold(x, dims), dims)

    return lambda x, *args: _reduction(with_position if args else fold)(x, *args)


def _logsumexp(x: Value, dims: Sequence[int]) -> Value:
    shift = largest(x, dims)
    shift = where(equal(absolute(shift), math.inf), 0, shift)
    return log(total(exp(x - shift), dims)) + shift


def _norm(x: Value, order: float = 2, *args: Any, dtype: Any = None) -> Any:
    def reduce(x: Value, dims: Sequence[int]) -> Value:
        if math.isinf(order):
            return (largest if order > 0 else least)(absolute(x), dims)
        if order == 0:
            return total(unequal(x, 0), dims)
        return power(total(power(x if order == 2 else absolute(x), order), dims), 1 / order)

    return _reduction(reduce)(x, *args)


def _variance(x: Value, dims: Sequence[int], correction: Any = None) -> Value:
    centred = x - _mean(x, dims)
    freedom = max(0, _count(x, dims) - (1 if correction is None else correction))
    return total(centred * centred, dims) / freedom


def _softmax(x: Value, dim: int, half_to_float: bool = False, *, safe: bool = False) -> Value:
    dims = _dims(x, dim)
    powers = exp(x - largest(x, dims))
    found = powers * (1 / total(powers, dims))
    return where(equal(largest(x, dims), -math.inf), 0, found) if safe else found


def _log_softmax(x: Value, dim: int, half_to_float: bool) -> Value:
    shifted = x - largest(x, _dims(x, dim))
    return shifted - log(total(exp(shifted), _dims(x, dim)))


def _softmax_backward(grad: Value, y: Value, dim: int, dtype: Any) -> Value:
    grad, y = y.builder.aligned(grad, y)
    return y * (grad - total(grad * y, _dims(y, dim)))


def _log_softmax_backward(grad: Value, y: Value, dim: int, dtype: Any) -> Value:
    grad, y = y.builder.aligned(grad, y)
    return exp(y) * -total(grad, _dims(y, dim)) + grad


def _layer_norm(x: Value, shape: Any, gain: Any, bias: Any, eps: float) -> tuple[Value, ...]:
    dims = _dims(x, range(-len(shape), 0))
    mean = _mean(x, dims)
    centred = x - mean
    rstd = 1 / sqrt(total(centred * centred, dims) * (1 / _count(x, dims)) + eps)
    y = centred * rstd if gain is None else centred * rstd * gain
    return y if bias is None else y + bias, mean, rstd


def _layer_norm_backward(
    grad: Value, x: Value, shape: Any, mean: Value, rstd: Value, gain: Any, bias: Any, wanted: Any
) -> tuple[Value]:
    """Of the input alone."""
    grad, x, mean, rstd = x.builder.aligned(grad, x, mean, rstd)
    dims, normal = _dims(x, range(-len(shape), 0)), (x - mean) * rstd
    grad, count = grad if gain is None else grad * gain, _count(x, dims)
    centred = (grad - total(grad, dims) / count) * rstd
    return (normal * (total(grad * normal, dims) * (rstd / -count)) + centred,)


def _cumsum(x: Value, dim: int, *, dtype: Any = None) -> Value:
    """Each round doubles the stretch that an element has added up."""
    for dim in _dims(x, dim):  # noqa: B020
        length, reach = x.shape[dim], 1
        while reach < length:
            head, tail = range(reach), range(reach, length)
            sums = x.narrow(dim, tail) + x.narrow(dim, range(length - reach))
            x = x.builder.assemble(x.shape, dim, [(head, x.narrow(dim, head)), (tail, sums)])
            reach *= 2
    return x


REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": _reduction(total),
    "mean": _reduction(_mean),
    "prod": _reduction(functools.partial(_fold, "prod")),
    "amax": _reduction(largest),
    "amin": _reduction(least),
    "max": _extreme(largest),
    "min": _extreme(least),
    "argmax": _reduction(lambda x, dims: _position_of(x, largest(x, dims), dims)),
    "argmin": _reduction(lambda x, dims: _position_of(x, least(x, dims), dims)),
    "any": _reduction(lambda x, dims: largest(unequal(x, 0), dims)),
    "all": _reduction(lambda x, dims: least(unequal(x, 0), dims)),
    "logsumexp": _reduction(_logsumexp),
    "linalg_vector_norm": _norm,
    "var": _reduction(_variance),
    "std": _reduction(lambda *args, **options: sqrt(_variance(*args, **options))),
    "var_mean": _reduction(
        lambda x, dims, **options: (_variance(x, dims, **options), _mean(x, dims))
    ),
    "_softmax": _softmax,
    "_safe_softmax": lambda x, dim, dtype=None: _softmax(x, dim, safe=True),
    "_log_softmax": _log_softmax,
    "_softmax_backward_data": _softmax_backward,
    "_log_softmax_backward_data": _log_softmax_backward,
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "cumsum": _cumsum,
}
