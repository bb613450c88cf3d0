"""Lowering rules for ATen's views, and for the operators that only move elements.

A rule takes the operator's arguments, with values for its tensors and None for an empty one.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from .values import QuickerInTorchError, Value
from .views import Shape, Span, between, replaced

_NO_END = 2**63 - 1


def _from_start(index: int, length: int) -> int:
    return index + length if index < 0 else index


def _span(length: int, start: Any = None, end: Any = None, step: int = 1) -> Span:
    first, stop = (
        default if bound in (None, _NO_END) else min(max(_from_start(bound, length), 0), length)
        for bound, default in ((start, 0 if start is None else length), (end, length))
    )
    return between(first, stop, step)


def expand(x: Value, shape: Shape, *, implicit: bool = False) -> Value:
    own = (1,) * (len(shape) - len(x.shape)) + x.shape
    return x.expand(tuple(old if new == -1 else new for old, new in zip(own, shape, strict=True)))


def slice_of(x: Value, dim: int = 0, *bounds: Any) -> Value:
    return x.narrow(dim % len(x.shape), _span(x.shape[dim], *bounds))


def select(x: Value, dim: int, index: int) -> Value:
    dim %= len(x.shape)
    piece = x.narrow(dim, Span(_from_start(index, x.shape[dim]), 1))
    return piece.reshape(x.shape[:dim] + x.shape[dim + 1 :])


def diagonal(x: Value, offset: int = 0, first: int = 0, second: int = 1) -> Value:
    return x.diagonal(offset, first % len(x.shape), second % len(x.shape))


def flip(x: Value, dims: Sequence[int]) -> Value:
    for dim in dims if x.shape else ():
        x = x.narrow(dim % len(x.shape), Span(x.shape[dim] - 1, x.shape[dim], -1))
    return x


def unsqueezed(x: Value, dim: int) -> Value:
    dim %= len(x.shape) + 1
    return x.reshape((*x.shape[:dim], 1, *x.shape[dim:]))


def cat(given: Sequence[Value | None], dim: int = 0) -> Value:
    pieces = [piece for piece in given if piece is not None]
    first, dim = pieces[0], dim % len(pieces[0].shape)
    if len(pieces) == 1:
        return first
    edges = [0, *itertools.accumulate(piece.shape[dim] for piece in pieces)]
    places = [between(*pair) for pair in itertools.pairwise(edges)]
    shape = replaced(first.shape, dim, edges[-1])
    return first.builder.assemble(shape, dim, list(zip(places, pieces, strict=True)))


def stack(pieces: Sequence[Value], dim: int = 0) -> Value:
    return cat([unsqueezed(piece, dim) for piece in pieces], dim)


def slice_scatter(x: Value, piece: Value, dim: int = 0, *bounds: Any) -> Value:
    dim, length = dim % len(x.shape), x.shape[dim]
    places = _span(length, *bounds)
    if places.length == length:
        return x.builder.aligned(x, piece)[1]
    first, last = places.start, places.start + (places.length - 1) * places.step
    gaps = [between(first + i, last, places.step) for i in range(1, min(places.step, length))]
    rest = [
        (kept, x.narrow(dim, kept))
        for kept in (between(0, first), *gaps, between(last + 1, length))
        if kept.length
    ]
    return x.builder.assemble(x.shape, dim, [(places, piece), *rest])


def select_scatter(x: Value, piece: Value, dim: int, index: int) -> Value:
    index = _from_start(index, x.shape[dim])
    return slice_scatter(x, unsqueezed(piece, dim), dim, index, index + 1)


def filled(like: Value, shape: Shape, number: float = 0) -> Value:
    return like.builder.promoted(like, number)[1].expand(shape)


def in_torch(*args: Any, **kwargs: Any) -> Value:
    """The rule of an operator that only torch can run as the loop would."""
    raise QuickerInTorchError


def slice_backward(grad: Value, shape: Shape, *place: Any) -> Value:
    return slice_scatter(filled(grad, shape), grad, *place)


def select_backward(grad: Value, shape: Shape, *place: Any) -> Value:
    return select_scatter(filled(grad, shape), grad, *place)


def pad(x: Value, amounts: Sequence[int], number: float = 0) -> Value:
    for back, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        dim = len(x.shape) - 1 - back
        kept = between(max(-before, 0), x.shape[dim] + min(after, 0))
        edges = [
            filled(x, replaced(x.shape, dim, n), number) if n > 0 else None for n in (before, after)
        ]
        x = cat([edges[0], x.narrow(dim, kept) if kept.length else None, edges[1]], dim)
    return x


def roll(x: Value, shifts: Sequence[int], dims: Sequence[int] = ()) -> Value:
    if not dims:
        return roll(x.reshape((math.prod(x.shape),)), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        length = x.shape[dim]
        if cut := -shift if -length < shift < length else -shift % length:
            x = cat([slice_of(x, dim, cut), slice_of(x, dim, 0, cut)], dim)
    return x
