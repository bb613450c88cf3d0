"""Products of matrices, and the totals over steps that give weights their gradients."""

import math
from collections.abc import Sequence

from .builder import Builder
from .instructions import Buffer, Kind, Shape, View, replaced
from .values import MIXES_ROWS, Axis, UnsupportedError, Value

# Each block of a block-diagonal product is an instruction.
_MOST_BLOCKS = 32
_GROUP, _LINE, _COLUMN, _DEPTH = range(4)


def _spread(left: Value, right: Value) -> tuple[list[View], Shape, Axis | None]:
    """Both sides over groups, lines, columns and depth."""
    groups, lines, depth = (1, *left.shape)[-3:]
    columns = right.shape[-1]
    right = right.reshape((groups, 1, depth, columns)).permute([0, 1, 3, 2])
    return left.builder.spread(left.reshape((groups, lines, 1, depth)), right)


def _exchanged(view: View) -> View:
    return view.permute([_GROUP, _COLUMN, _LINE, _DEPTH])


def _of_group(view: View, group: int, unit_dim: int | None = None) -> View:
    """The interpreter asks for the stride 1 along `unit_dim`, even if it has one element."""
    strides = view.strides if unit_dim is None else replaced(view.strides, unit_dim, 1)
    offset = view.offset + group * view.strides[_GROUP]
    return view._replace(offset=offset, shape=view.shape[1:], strides=strides[1:])


def _is_contiguous(view: View, dim: int) -> bool:
    return view.strides[dim] == 1 or view.shape[dim] == 1


def _contiguous(builder: Builder, view: View, dim: int, absent: int) -> View:
    """Along `dim`. The view does not move along `absent`."""
    if _is_contiguous(view, dim):
        return view
    order = [*[d for d in range(4) if d != dim], dim]
    copy = builder.dense(view.narrow(absent, range(1)).permute(order))
    return copy.permute([order.index(d) for d in range(4)]).expand(view.shape)


def _is_shared(view: View) -> bool:
    return view.buffer.kind == Kind.FIXED and not view.row_stride


def _is_weight(view: View) -> bool:
    groups, _, columns, depth = view.shape
    few_columns = columns <= 2 and depth >= 16 and view.strides[_DEPTH] == 1
    return (
        _is_shared(view)
        and 1 in view.strides[_COLUMN:]
        and groups <= _MOST_BLOCKS
        and depth > 1
        and not few_columns
    )


def multiply(left: Value, right: Value, addend: Value | None = None) -> Value:
    """mm, bmm or addmm."""
    builder = left.builder
    (a, b), shape, axis = _spread(left, right)
    if axis and axis.dim == _DEPTH:
        raise UnsupportedError(MIXES_ROWS)
    if not builder.across_rows and _is_weight(b) and not _is_shared(a):
        bias = _as_bias(addend, shape, axis)
        result = _with_weights(builder, a, b, bias)
        addend = None if bias else addend
    elif not builder.across_rows and _is_weight(_exchanged(a)):
        result = _exchanged(_with_weights(builder, _exchanged(b), _exchanged(a), None))
    else:
        result = builder.scratch((*a.shape[:_DEPTH], 1))
        builder.emit("dot" if shape[_DEPTH] > 1 else "mul", result.expand(a.shape), a, b)
    product = Value(builder, result, (*shape[:_DEPTH], 1), axis)
    product = product.reshape((*left.shape[:-1], right.shape[-1]))
    return product if addend is None else product + addend


def _as_bias(addend: Value | None, shape: Shape, axis: Axis | None) -> View | None:
    if addend is None or not addend.whole or not _is_shared(addend.view):
        return None
    view = addend.view.expand((*shape[:_DEPTH],))
    if view.strides != (0, 0, 1) or (axis and axis.dim == _COLUMN):
        return None
    return view._replace(strides=(0, 0, 1, 0))


def _with_weights(builder: Builder, left: View, weights: View, bias: View | None) -> View:
    left = _contiguous(builder, left, _DEPTH, _COLUMN)
    result = builder.scratch((*left.shape[:_DEPTH], 1))
    for group in range(left.shape[_GROUP]):
        inputs = [_of_group(left, group, _DEPTH), _of_group(weights, group)]
        inputs += [_of_group(bias._replace(shape=left.shape), group)] if bias else []
        target = _of_group(result.expand(left.shape), group, _COLUMN)
        builder.emit("affine" if bias else "product", target, *inputs)
    return result


class Total:
    """A sum over the steps. Its first term decides how the threads share it."""

    def __init__(self, builder: Builder, shape: Shape, owner: object) -> None:
        self._builder, self._used = builder, False
        self._axis: Axis | None = None
        self.buffer = Buffer(Kind.TOTAL, shape, owner)

    def _target(self, shape: Shape, axis: Axis | None, dims: Sequence[int], kind: Kind) -> View:
        if axis and axis.dim not in dims:
            kind = Kind.ROW_TOTAL
        if self._used and (
            kind != self.buffer.kind or (kind == Kind.ROW_TOTAL and axis != self._axis)
        ):
            raise UnsupportedError("adds up terms of different kinds")
        self.buffer.kind, self._used, self._axis = kind, True, axis
        kept = tuple(1 if dim in dims else size for dim, size in enumerate(shape))
        return self._builder.outside(self.buffer).reshape(kept).expand(shape).split(axis).view

    def add_sum(self, value: Value, dims: Sequence[int]) -> None:
        value = value.split(value.axis)
        self._check_rows(value.axis)
        operation, views = self._builder.summands(value.view)
        self._builder.emit(
            operation, self._target(value.shape, value.axis, dims, Kind.TOTAL), *views
        )

    def add_count(self, truths: Value) -> None:
        """Only whether it stays 0 matters, so rows may count one element again and again."""
        view = truths.split(truths.axis).view
        self._builder.emit("sum", self.buffer.whole().expand(view.shape), view)

    def add_product(self, left: Value, right: Value) -> None:
        builder = self._builder
        (a, b), shape, axis = _spread(left, right)
        self._check_rows(axis)
        over_rows = axis is None or axis.dim == _DEPTH
        if (
            not over_rows
            or builder.across_rows
            or shape[_GROUP] > _MOST_BLOCKS
            or math.prod(shape[_LINE:_DEPTH]) in shape[_LINE:_DEPTH]
        ):
            builder.emit("dot", self._target(shape, axis, [_DEPTH], Kind.TOTAL), a, b)
            return
        total = self._target(shape, axis, [_DEPTH], Kind.MATRIX_TOTAL)
        a, b = _contiguous(builder, a, _LINE, _COLUMN), _contiguous(builder, b, _COLUMN, _LINE)
        for group in range(shape[_GROUP]):
            views = [_of_group(view, group).permute([2, 0, 1]) for view in (total, a, b)]
            builder.emit("outer", *views)

    def _check_rows(self, axis: Axis | None) -> None:
        if axis is None and self._builder.batch > 1:
            raise UnsupportedError("is the same for every sequence")
