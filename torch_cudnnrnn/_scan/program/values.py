"""Tensors as one row of the batch sees them.

The batch is followed through every operation, never recognised by its length. An operation that
would need another row raises `UnsupportedError`, so whatever is built here may be split by rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from ..sizes import quotient
from .views import Shape, Span, View, replaced


class UnsupportedError(Exception):
    """Its text completes a sentence that starts with an operator's name."""


class QuickerInTorchError(UnsupportedError):
    def __init__(self) -> None:
        super().__init__("is quicker in torch")


MIXES_ROWS = "mixes the sequences of the batch"


class Axis(NamedTuple):
    """Where the batch lies. A reshape may have merged it with other elements, before or after."""

    dim: int
    inner: int = 1  # elements of that dimension from one row to the next


@dataclass(frozen=True, eq=False)
class Value:
    builder: Any  # the Builder that made it, which emits the operations on it
    view: View
    dtype: torch.dtype  # of arithmetic on it; its buffer may be narrower
    shape: Shape  # for the whole batch
    axis: Axis | None
    # A tensor from outside may be split along any axis, and its own axis is only a guess.
    whole: bool = False

    def split(self, axis: Axis | None) -> "Value":
        """Puts the batch at `axis`, unless the value is the same for every row along it."""
        if axis is None or self.shape[axis.dim] == 1:
            if self.axis is not None and not self.whole:
                raise UnsupportedError(MIXES_ROWS)
            return replace(self, axis=None)
        if self.axis == axis and not self.whole:
            return self
        view, batch = self.view, self.builder.batch
        stride, size = view.strides[axis.dim], view.shape[axis.dim] // batch
        if not self.whole and (self.axis is not None or stride != 0):
            raise UnsupportedError(MIXES_ROWS)
        own_stride = 0 if size == 1 else stride * (batch if axis.inner == 1 else 1)
        view = view._replace(
            shape=replaced(view.shape, axis.dim, size),
            strides=replaced(view.strides, axis.dim, own_stride),
            row_stride=stride * axis.inner,
        )
        return Value(self.builder, view, self.dtype, self.shape, axis)

    def _leaving(self, *dims: int) -> Axis | None:
        """The axis, after an operation that must not touch it."""
        if self.axis is None or self.axis.dim not in dims:
            return self.axis
        if not self.whole:
            raise UnsupportedError(MIXES_ROWS)
        return None

    def permute(self, order: Sequence[int]) -> "Value":
        order = [dim % len(order) for dim in order]
        axis = self.axis and self.axis._replace(dim=order.index(self.axis.dim))
        shape = tuple(self.shape[dim] for dim in order)
        return replace(self, view=self.view.permute(order), shape=shape, axis=axis)

    def expand(self, shape: Shape) -> "Value":
        axis = self.axis and self.axis._replace(dim=self.axis.dim + len(shape) - len(self.shape))
        view = self.view.expand(shape if self.whole else self.builder.row_shape(shape, axis))
        return replace(self, view=view, shape=shape, axis=axis)

    def narrow(self, dim: int, span: Span) -> "Value":
        if span.length == self.shape[dim] and (span.step == 1 or span.length == 1):
            return self
        shape, axis = replaced(self.shape, dim, span.length), self._leaving(dim)
        return replace(self, view=self.view.narrow(dim, span), shape=shape, axis=axis)

    def diagonal(self, offset: int, first: int, second: int) -> "Value":
        self._leaving(first, second)
        rows, columns = max(-offset, 0), max(offset, 0)
        length = min(self.shape[first] - rows, self.shape[second] - columns)
        square = self.narrow(first, Span(rows, length))
        square = square.narrow(second, Span(columns, length))
        others = [dim for dim in range(len(self.shape)) if dim not in (first, second)]
        square = square.permute([*others, first, second])
        view = square.view
        strides = (*view.strides[:-2], sum(view.strides[-2:]))
        view = view._replace(shape=view.shape[:-1], strides=strides)
        axis = square._leaving(len(others), len(others) + 1)
        return replace(square, view=view, shape=square.shape[:-1], axis=axis)

    def unfold(self, dim: int, size: int, step: int) -> "Value":
        """`dim` then counts windows, whose elements lie along a new last dimension."""
        view, axis = self.view, self._leaving(dim)
        stride = view.strides[dim] if size != 1 else 0
        starts = self.narrow(dim, Span(0, (self.shape[dim] - size) // step + 1, step))
        view = starts.view._replace(
            shape=(*starts.view.shape, size), strides=(*starts.view.strides, stride)
        )
        return replace(starts, view=view, shape=(*starts.shape, size), axis=axis)

    def skewed(self, dim: int, margin: int, step: int) -> "Value":
        """Leaves out a margin of `dim`. Each step along the last dimension goes back into it."""
        self._leaving(len(self.shape) - 1)
        kept = self.narrow(dim, Span(margin, self.shape[dim] - margin))
        back = step * self.view.strides[dim] if self.shape[-1] != 1 else 0
        strides = (*kept.view.strides[:-1], kept.view.strides[-1] - back)
        return replace(kept, view=kept.view._replace(strides=strides))

    def reshape(self, shape: Shape) -> "Value":
        axis = self._axis_in(shape)
        view = self.view.reshape(shape if self.whole else self.builder.row_shape(shape, axis))
        if view is None:
            return self.builder.dense_copy(self).reshape(shape)
        return replace(self, view=view, shape=shape, axis=axis)

    def _axis_in(self, shape: Shape) -> Axis | None:
        if self.axis is None:
            return None
        batch, stride = (
            self.builder.batch,
            math.prod(self.shape[self.axis.dim + 1 :]) * self.axis.inner,
        )
        for dim, size in enumerate(shape):
            inner, own = quotient(stride, math.prod(shape[dim + 1 :])), quotient(size, batch)
            if own is not None and inner in (1, own):
                return Axis(dim, inner)
        return self._leaving(self.axis.dim)

    def to(self, dtype: torch.dtype) -> "Value":
        return self.builder.convert(self, dtype)

    def __add__(self, other: Any) -> "Value":
        return self.builder.apply("add", self, other)

    def __mul__(self, other: Any) -> "Value":
        return self.builder.apply("mul", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Any) -> "Value":
        return self.builder.apply("sub", self, other)

    def __rsub__(self, other: Any) -> "Value":
        return self.builder.apply("sub", other, self)

    def __truediv__(self, other: Any) -> "Value":
        return self.builder.apply("div", self, other)

    def __rtruediv__(self, other: Any) -> "Value":
        return self.builder.apply("div", other, self)

    def __and__(self, other: Any) -> "Value":
        return self.builder.apply("and", self, other)

    def __or__(self, other: Any) -> "Value":
        return self.builder.apply("or", self, other)

    def __xor__(self, other: Any) -> "Value":
        return self.builder.apply("xor", self, other)

    def __neg__(self) -> "Value":
        return self.builder.apply("neg", self)

    def __lt__(self, other: Any) -> "Value":
        return self.builder.apply("lt", self, other)

    def __le__(self, other: Any) -> "Value":
        return self.builder.apply("le", self, other)

    def __gt__(self, other: Any) -> "Value":
        return self.builder.apply("lt", other, self)

    def __ge__(self, other: Any) -> "Value":
        return self.builder.apply("le", other, self)
