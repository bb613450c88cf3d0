"""Lowering rules for factoring and solving with small matrices, unrolled by columns.

A pivot that rounding could have made zero fails the run, so only torch calls a matrix singular.
"""

import torch

from .builder import broadcast
from .elementwise import absolute, equal, sqrt, unequal, where
from .movements import cat, pad
from .reductions import largest, position_of, total
from .values import QuickerInTorchError, Value
from .views import Span, between

_MOST_ORDER = 16


def _rows(x: Value, start: int, stop: int) -> Value:
    return x.narrow(len(x.shape) - 2, between(start, stop))


def _columns(x: Value, start: int, stop: int) -> Value:
    return x.narrow(len(x.shape) - 1, between(start, stop))


def _element(x: Value, index: int) -> Value:
    return _columns(_rows(x, index, index + 1), index, index + 1)


def _transposed(x: Value, condition: bool = True) -> Value:
    return x.permute([*range(len(x.shape) - 2), -1, -2]) if condition else x


def _order(a: Value) -> int:
    if a.shape[-1] != a.shape[-2] or a.shape[-1] > _MOST_ORDER:
        raise QuickerInTorchError
    return a.shape[-1]


def _check_pivots(pivots: list[Value], scales: Value) -> Value:
    """Takes a row of scales, and returns torch's `info` for a success."""
    found = cat(pivots, -1)
    is_safe = found > scales * (4 * len(pivots) * torch.finfo(found.dtype).eps)
    found.builder.check(is_safe ^ True, "a matrix is singular or indefinite, or nearly so")
    return unequal(pivots[0], pivots[0]).reshape(found.shape[:-2])


def cholesky(a: Value, *, upper: bool = False, check_errors: bool = False) -> tuple[Value, Value]:
    order, rest, columns, pivots = _order(a), _transposed(a, upper), [], []
    for done in range(order):
        pivots.append(_element(rest, 0))
        column = _columns(rest, 0, 1) / sqrt(pivots[-1])
        columns.append(pad(column, [0, 0, done, 0]))
        if (left := order - done) > 1:
            below = _rows(column, 1, left)
            rest = _columns(_rows(rest, 1, left), 1, left) - below * _transposed(below)
    diagonal = a.diagonal(0, len(a.shape) - 2, len(a.shape) - 1)
    info = _check_pivots(pivots, absolute(diagonal).reshape((*a.shape[:-2], 1, order)))
    return _transposed(cat(columns, -1), upper), info


def solve_triangular(
    a: Value, b: Value, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Value:
    if not left:
        options = {"upper": not upper, "unitriangular": unitriangular}
        return _transposed(solve_triangular(_transposed(a), _transposed(b), **options))
    order, solved = _order(a), {}
    rest = b.expand((*broadcast([a.shape[:-2], b.shape[:-2]]), *b.shape[-2:]))
    for index in reversed(range(order)) if upper else range(order):
        count = rest.shape[-2]
        row = _rows(rest, count - 1, count) if upper else _rows(rest, 0, 1)
        solved[index] = row = row if unitriangular else row / _element(a, index)
        if count > 1:
            factors = _rows(a, 0, index) if upper else _rows(a, index + 1, order)
            rest = _rows(rest, not upper, count - upper) - _columns(factors, index, index + 1) * row
    return cat([solved[index] for index in range(order)], -2)


def triangular_solve(
    b: Value, a: Value, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Value, Value]:
    given = _transposed(a, transpose)
    found = solve_triangular(given, b, upper=upper != transpose, unitriangular=unitriangular)
    found, a = a.builder.aligned(found, a)
    return found, a.expand((*found.shape[:-2], *a.shape[-2:]))


def cholesky_solve(b: Value, factor: Value, upper: bool = False) -> Value:
    lower = _transposed(factor, upper)
    return solve_triangular(_transposed(lower), solve_triangular(lower, b, upper=False), upper=True)


def _identity(a: Value) -> Value:
    line = a.builder.positions((_order(a),))
    return equal(line, line.reshape((_order(a), 1))).to(a.dtype)


def cholesky_inverse(factor: Value, upper: bool = False) -> Value:
    diagonal = factor.diagonal(0, len(factor.shape) - 2, len(factor.shape) - 1)
    factor.builder.check(equal(diagonal, 0), "a matrix is singular")
    return cholesky_solve(_identity(factor), factor, upper)


def _row_at(x: Value, place: Value) -> tuple[Value, Value]:
    """Returns that row, and a column that marks it."""
    marks = equal(x.builder.positions((x.shape[-2], 1)), place)
    chosen = where(marks, x, 0)
    return total(chosen, [len(chosen.shape) - 2]), marks


def lu_factor(a: Value, *, pivot: bool = True, check_errors: bool = False) -> tuple[Value, ...]:
    if not pivot:
        raise QuickerInTorchError
    order, rest, dims = _order(a), a, [len(a.shape) - 2]
    rows, places, pivots = [], [], []
    for index in range(order):
        sizes = absolute(_columns(rest, index, index + 1))
        pivots.append(largest(sizes, dims))
        place = position_of(sizes, pivots[-1], dims)
        row, marks = _row_at(rest, place)
        rows.append(row)
        places.append(place + (index + 1))
        if (count := order - index) > 1:
            rest = where(_rows(marks, 1, count), _rows(rest, 0, 1), _rows(rest, 1, count))
            factors = _columns(rest, index, index + 1) / _columns(row, index, index + 1)
            right = _columns(rest, index + 1, order) - factors * _columns(row, index + 1, order)
            rest = cat([_columns(rest, 0, index) if index else None, factors, right], -1)
    info = _check_pivots(pivots, largest(absolute(a), dims))
    return cat(rows, -2), cat(places, -1).reshape(a.shape[:-1]), info


def _with_swaps(b: Value, places: Value, backwards: bool) -> Value:
    order = places.shape[-1]
    places = (places.to(torch.float32) - 1).reshape((*places.shape[:-1], 1, order))
    for index in range(order)[:: -1 if backwards else 1]:
        row, marks = _row_at(b, places.narrow(len(places.shape) - 1, Span(index, 1)))
        is_own = equal(b.builder.positions((order, 1)), index)
        b = where(is_own, row, where(marks, _rows(b, index, index + 1), b))
    return b


def lu_solve(
    both: Value, places: Value, b: Value, *, left: bool = True, adjoint: bool = False
) -> Value:
    if not left:
        return _transposed(lu_solve(both, places, _transposed(b), adjoint=not adjoint))
    if adjoint:
        b = solve_triangular(_transposed(both), b, upper=False)
        b = solve_triangular(_transposed(both), b, upper=True, unitriangular=True)
        return _with_swaps(b, places, backwards=True)
    b = solve_triangular(both, _with_swaps(b, places, False), upper=False, unitriangular=True)
    return solve_triangular(both, b, upper=True)


def inverse(a: Value, *, check_errors: bool = False) -> tuple[Value, Value]:
    both, places, info = lu_factor(a)
    return lu_solve(both, places, _identity(a)), info
