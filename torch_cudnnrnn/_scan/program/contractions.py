"""Products of matrices, and the totals over steps that give weights their gradients."""

from collections.abc import Sequence

import torch

from .builder import Builder, scratch
from .dtypes import computed_in
from .values import MIXES_ROWS, Axis, UnsupportedError, Value
from .views import Buffer, Role, Shape, View

# The dimensions of a contraction that stands for a product of matrices.
GROUP, LINE, COLUMN, DEPTH = range(4)


def is_shared(view: View) -> bool:
    """Whether every row reads the same elements at every step."""
    return view.buffer.role is Role.FIXED and view.row_stride == 0


def _factors(left: Value, right: Value) -> list[Value]:
    groups, lines, depth = (1, *left.shape)[-3:]
    right = right.reshape((groups, 1, depth, right.shape[-1])).permute([GROUP, LINE, DEPTH, COLUMN])
    return left.builder.aligned(left.reshape((groups, lines, 1, depth)), right)


def _exchanged(value: Value) -> Value:
    return value.permute([GROUP, COLUMN, LINE, DEPTH])


def multiply(left: Value, right: Value, addend: Value | None = None) -> Value:
    """mm, bmm or addmm. Weights become the second operand, whichever side they came from."""
    builder, wanted = left.builder, (*left.shape[:-1], right.shape[-1])
    a, b = _factors(left, right)
    if exchange := is_shared(a.view) and not is_shared(b.view):
        a, b = _exchanged(b), _exchanged(a)
    views, shape, axis = builder.spread(a, b)
    if axis and axis.dim == DEPTH:
        raise UnsupportedError(MIXES_ROWS)
    result = scratch((*views[0].shape[:DEPTH], 1), a.dtype)
    operation = "mul" if shape[DEPTH] == 1 else "contract"
    builder.emit(operation, a.dtype, result.expand(views[0].shape), *views)
    product = Value(builder, result, a.dtype, (*shape[:DEPTH], 1), axis)
    product = _exchanged(product) if exchange else product
    if addend is not None:
        product = product + addend.reshape((*addend.shape, 1))
    return product.reshape(wanted)


class Total:
    """A sum over the steps. Its first term decides whether it is a sum over the rows too."""

    def __init__(self, builder: Builder, shape: Shape, dtype: torch.dtype, owner: object) -> None:
        self._builder, self._used = builder, False
        self._axis: Axis | None = None
        self.buffer = Buffer(Role.TOTAL, shape, computed_in(dtype), owner)

    def add_sum(self, value: Value, dims: Sequence[int]) -> None:
        value = value.split(value.axis)
        operation, views = self._builder.summands(value)
        target = self._target(value.shape, value.axis, dims)
        self._builder.emit(operation, self.buffer.dtype, target, *views)

    def add_product(self, left: Value, right: Value) -> None:
        views, shape, axis = self._builder.spread(*_factors(left, right))
        target = self._target(shape, axis, [DEPTH])
        self._builder.emit("contract", self.buffer.dtype, target, *views)

    def _target(self, shape: Shape, axis: Axis | None, dims: Sequence[int]) -> View:
        if axis is None and self._builder.batch != 1:
            raise UnsupportedError("is the same for every sequence")
        role = Role.ROW_TOTAL if axis and axis.dim not in dims else Role.TOTAL
        if self._used and (
            role is not self.buffer.role or (role is Role.ROW_TOTAL and axis != self._axis)
        ):
            raise UnsupportedError("adds up terms of different kinds")
        self.buffer.role, self._used, self._axis = role, True, axis
        kept = tuple(1 if dim in dims else size for dim, size in enumerate(shape))
        return self._builder.outside(self.buffer).reshape(kept).expand(shape).split(axis).view
