"""ATen's views, and the operations that only move elements. A rule takes the operator's arguments.

An empty tensor comes as None.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from .instructions import Shape, replaced
from .values import Value


def _indices(length: int, start: Any = None, end: Any = None, step: int = 1) -> range:
    return range(length)[start:end:step]


def _expand(x: Value, shape: Shape, *, implicit: bool = False) -> Value:
    own = (1,) * (len(shape) - len(x.shape)) + x.shape
    return x.expand(tuple(old if new < 0 else new for old, new in zip(own, shape, strict=True)))


def _slice(x: Value, dim: int = 0, *bounds: Any) -> Value:
    return x.narrow(dim % len(x.shape), _indices(x.shape[dim], *bounds))


def _select(x: Value, dim: int, index: int) -> Value:
    dim, index = dim % len(x.shape), index % x.shape[dim]
    return x.narrow(dim, range(index, index + 1)).reshape(x.shape[:dim] + x.shape[dim + 1 :])


def _flip(x: Value, dims: Sequence[int]) -> Value:
    for dim in dims if x.shape else ():
        x = x.narrow(dim % len(x.shape), range(x.shape[dim])[::-1])
    return x


def _unsqueezed(x: Value, dim: int) -> Value:
    dim %= len(x.shape) + 1
    return x.reshape((*x.shape[:dim], 1, *x.shape[dim:]))


def _cat(given: Sequence[Value | None], dim: int = 0) -> Value:
    pieces = [piece for piece in given if piece is not None]
    first, dim = pieces[0], dim % len(pieces[0].shape)
    if len(pieces) == 1:
        return first
    edges = [0, *itertools.accumulate(piece.shape[dim] for piece in pieces)]
    places = [range(*pair) for pair in itertools.pairwise(edges)]
    shape = replaced(first.shape, dim, edges[-1])
    return first.builder.assemble(shape, dim, list(zip(places, pieces, strict=True)))


def _slice_scatter(x: Value, piece: Value | None, dim: int = 0, *bounds: Any) -> Value:
    dim, length = dim % len(x.shape), x.shape[dim]
    if piece is None or len(places := _indices(length, *bounds)) == length:
        return x if piece is None else x.builder.aligned(x, piece)[1]  # type: ignore[no-any-return]
    first, last = places[0], places[-1]
    gaps = [range(first + i, last, places.step) for i in range(1, min(places.step, length))]
    rest = [
        (kept, x.narrow(dim, kept))
        for kept in (range(first), *gaps, range(last + 1, length))
        if kept
    ]
    return x.builder.assemble(x.shape, dim, [(places, piece), *rest])


def _select_scatter(x: Value, piece: Value, dim: int, index: int) -> Value:
    index %= x.shape[dim]
    return _slice_scatter(x, _unsqueezed(piece, dim), dim, index, index + 1)


def _filled(like: Value, shape: Shape, number: float = 0) -> Value:
    return like.builder.constant([number]).expand(shape)


def _pad(x: Value, amounts: Sequence[int], number: float = 0) -> Value:
    for back, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        dim = len(x.shape) - 1 - back
        x = x.narrow(dim, range(max(-before, 0), x.shape[dim] + min(after, 0)))
        edges = [
            _filled(x, replaced(x.shape, dim, n), number) if n > 0 else None
            for n in (before, after)
        ]
        x = _cat([edges[0], x, edges[1]], dim)
    return x


def _roll(x: Value, shifts: Sequence[int], dims: Sequence[int] = ()) -> Value:
    if not dims:
        return _roll(x.reshape((math.prod(x.shape),)), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        if cut := -shift % x.shape[dim]:
            x = _cat([_slice(x, dim, cut), _slice(x, dim, 0, cut)], dim)
    return x


MOVEMENTS: dict[str, Callable[..., Any]] = {
    "getitem": lambda results, index: results[index],
    "clone": lambda x, memory_format=None: x,
    "reshape": Value.reshape,
    "permute": Value.permute,
    "expand": _expand,
    "slice": _slice,
    "select": _select,
    "diagonal": lambda x, offset=0, a=0, b=1: x.diagonal(
        offset, a % len(x.shape), b % len(x.shape)
    ),
    "flip": _flip,
    "cat": _cat,
    "stack": lambda pieces, dim=0: _cat([_unsqueezed(piece, dim) for piece in pieces], dim),
    "slice_scatter": _slice_scatter,
    "select_scatter": _select_scatter,
    "slice_backward": lambda grad, shape, *place: _slice_scatter(
        _filled(grad, shape), grad, *place
    ),
    "select_backward": lambda grad, shape, *place: _select_scatter(
        _filled(grad, shape), grad, *place
    ),
    "constant_pad_nd": _pad,
    "roll": _roll,
}
