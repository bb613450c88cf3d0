"""Lowering rules for ATen's operators that take indices. One out of range fails the run.

Reading is a `pick`. Writing compares every position with every index, which needs no order among
the writes.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..sizes import typical
from .builder import broadcast
from .elementwise import equal, scaled, where
from .movements import unsqueezed
from .reductions import largest, total
from .values import QuickerInTorchError, UnsupportedError, Value
from .views import Span, replaced

_MOST_COMPARISONS = 1 << 13  # for the writes along one line


def _checked(index: Value, length: int, wraps: bool = False) -> Value:
    """The index as a float, since vectors of those are quicker."""
    if index.dtype != torch.int64 or length > 2**24:
        raise UnsupportedError("is not native for these indices")
    found = index.to(torch.float32)
    found.builder.check((found < -length * wraps) | (found >= length), "an index is out of range")
    return where(found < 0, found + length, found) if wraps else found


def _to_the_end(x: Value, dim: int) -> Value:
    return x.permute([*[d for d in range(len(x.shape)) if d != dim], dim])


_MOST_SELECTIONS = 200_000  # for all the rows and lines


def _ranked(x: Value) -> Value:
    return x if x.shape else x.reshape((1,))


def pick(lines: Value, index: Value) -> Value:
    """Takes one element of each line, which is the last dimension. The rest broadcasts."""
    index, length = unsqueezed(index, -1), lines.shape[-1]
    if lines.builder.is_interpreted:
        found = lines.builder.pick(lines, index)
    elif typical(length) > 256:
        raise QuickerInTorchError
    else:
        places, index = lines.builder.positions((length,)), index.to(torch.float32)
        chosen = where(equal(places, where(index < 0, index + length, index)), lines, False)
        found = total(chosen, [len(chosen.shape) - 1])
    return found.reshape(found.shape[:-1])


def _take(x: Value, dim: int, index: Value) -> Value:
    """The index's dimensions take the place of `dim`."""
    before, after = x.shape[:dim], x.shape[dim + 1 :]
    lines = _to_the_end(x, dim).reshape((*before, *[1] * len(index.shape), *after, x.shape[dim]))
    return pick(lines, index.reshape((*index.shape, *[1] * len(after))))


def embedding(table: Value, index: Value, *for_the_gradient: Any) -> Value:
    _checked(index, table.shape[0])
    return _take(table, 0, index)


def index_select(x: Value, dim: int, index: Value) -> Value:
    source = _ranked(x)
    _checked(index, source.shape[dim])
    found = _take(source, dim % len(source.shape), _ranked(index))
    return found if x.shape else found.reshape(())


def gather(x: Value, dim: int, index: Value, *, sparse_grad: bool = False) -> Value:
    x, places = _ranked(x), _ranked(index)
    dim %= len(x.shape)
    _checked(places, x.shape[dim])
    for other, size in enumerate(places.shape):
        x = x if other == dim else x.narrow(other, Span(0, size))
    return pick(unsqueezed(_to_the_end(x, dim), dim), places).reshape(index.shape)


def _flattened(x: Value, indices: Sequence[Value | None]) -> tuple[Value, list[int], int, Value]:
    """Merges the indexed dimensions where torch puts the result's.

    Returns the tensor, the order of the dimensions before merging, the merged one, and its index.
    """
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    dims, others = [*given], [dim for dim in range(len(x.shape)) if dim not in given]
    first = dims[0] if dims[-1] - dims[0] < len(dims) else 0
    order, flat = [*others[:first], *dims, *others[first:]], None
    for dim, index in given.items():
        own = _checked(index, x.shape[dim], wraps=True)
        flat = own if flat is None else flat * x.shape[dim] + own
    shape = [x.shape[dim] for dim in others]
    shape.insert(first, math.prod(x.shape[dim] for dim in dims))
    if shape[first] > 2**24 or flat is None:
        raise UnsupportedError("is not native for these indices")
    only = given[dims[0]] if len(dims) == 1 else flat.to(torch.int64)
    return x.permute(order).reshape(tuple(shape)), order, first, only


def index(x: Value, indices: Sequence[Value | None]) -> Value:
    merged, _, dim, flat = _flattened(x, indices)
    return _take(merged, dim, flat)


def _written(x: Value, dim: int, places: Value, values: Any, adds: bool) -> Value:
    """The floats `places` and the values broadcast to x's shape, but for their length in `dim`."""
    length, count = x.shape[dim], places.shape[dim]
    if typical(count) > 1 and typical(count) * typical(length) > _MOST_COMPARISONS:
        raise QuickerInTorchError
    if typical(count) > 4 and typical(count * math.prod(x.shape)) > _MOST_SELECTIONS:
        raise QuickerInTorchError
    if not isinstance(values, Value):
        number = torch.full((), values, dtype=x.dtype, device="cpu").item()
        values = x.builder.constant(number, x.dtype).expand((1,) * len(x.shape))
    # The writes lie along `dim`, and the positions along the one after it.
    line = x.builder.positions((length, *[1] * (len(x.shape) - dim - 1)))
    hits = equal(unsqueezed(places, dim + 1), line)
    old, values = unsqueezed(x, dim), unsqueezed(values, dim + 1)
    if adds:
        found = old + total(where(hits, values, False), [dim])
    elif values.shape[dim] == 1:
        found = where(largest(hits, [dim]), values, old)
    else:  # As in torch on a CPU, the last write stays.
        turns = x.builder.positions((count, *[1] * (len(x.shape) - dim)))
        last = largest(where(hits, turns, -1), [dim])
        found = where(last < 0, old, total(where(equal(turns, last), values, False), [dim]))
    return found.reshape(x.shape)


def _scatter(x: Value, dim: int, index: Value, source: Any, adds: bool) -> Value:
    target, index = _ranked(x), _ranked(index)
    dim %= len(target.shape)
    if replaced(index.shape, dim, 1) != replaced(target.shape, dim, 1):
        raise UnsupportedError("is not native for an index that is smaller than its tensor")
    for each, size in enumerate(index.shape if isinstance(source, Value) else ()):
        source = _ranked(source).narrow(each, Span(0, size))
    return _written(target, dim, _checked(index, target.shape[dim]), source, adds).reshape(x.shape)


def scatter(x: Value, dim: int, index: Value, source: Any) -> Value:
    return _scatter(x, dim, index, source, adds=False)


def scatter_add(x: Value, dim: int, index: Value, source: Value) -> Value:
    return _scatter(x, dim, index, source, adds=True)


def _along(x: Value, dim: int, places: Value, source: Any, adds: bool) -> Value:
    if not x.shape:
        raise UnsupportedError("is not native for a tensor of no dimensions")
    dim, ones = dim % len(x.shape), (1,) * len(x.shape)
    if isinstance(source, Value) and not source.shape:
        source = source.reshape(ones)
    places = places.reshape(replaced(ones, dim, math.prod(places.shape)))
    return _written(x, dim, places, source, adds)


def index_add(x: Value, dim: int, index: Value, source: Value, *, alpha: Any = 1) -> Value:
    return _along(x, dim, _checked(index, _ranked(x).shape[dim]), scaled(source, alpha), True)


def index_copy(x: Value, dim: int, index: Value, source: Value) -> Value:
    return _along(x, dim, _checked(index, _ranked(x).shape[dim]), source, False)


def index_fill(x: Value, dim: int, index: Value, value: Any) -> Value:
    value = value.to(x.dtype) if isinstance(value, Value) else value
    return _along(x, dim, _checked(index, _ranked(x).shape[dim], wraps=True), value, False)


def index_put(
    x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False
) -> Value:
    merged, order, dim, flat = _flattened(x, indices)
    shape = (*merged.shape[:dim], *flat.shape, *merged.shape[dim + 1 :])
    values = values.expand(broadcast([shape, values.shape]))
    values = values.reshape(replaced(merged.shape, dim, math.prod(flat.shape)))
    places = flat.to(torch.float32)
    places = where(places < 0, places + merged.shape[dim], places)
    found = _along(merged, dim, places, values, accumulate)
    found = found.reshape(tuple(x.shape[dim] for dim in order))
    return found.permute([order.index(dim) for dim in range(len(order))])
