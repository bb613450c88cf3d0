"""Emits the instructions that compute values. Each element of a buffer is written once."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ..sizes import typical
from .dtypes import HALVES, INTEGERS, computed_in, is_read_exactly, widest, with_number
from .instructions import (
    COMPARISONS,
    FOR_INTEGERS,
    MOST_RANK,
    Check,
    Constants,
    Instruction,
    Positions,
)
from .values import MIXES_ROWS, Axis, UnsupportedError, Value
from .views import Buffer, Role, Shape, Span, View, dense_strides, replaced

# Torch's arithmetic on truth values is logic.
_FOR_TRUTHS = {"add": "or", "mul": "and", "sum": "amax", "prod": "amin"}


def broadcast(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*[(1,) * (rank - len(shape)) + shape for shape in shapes], strict=True)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in columns)


def scratch(shape: Shape, dtype: torch.dtype, like: Sequence[View] = ()) -> View:
    """Laid out as the fullest of `like` is, so that both are read in order."""
    order = list(range(len(shape)))
    if like:
        strides = min((view.strides for view in like), key=lambda strides: strides.count(0))
        moving = [dim for dim in order if strides[dim] != 0]
        outermost_first = sorted(moving, key=lambda dim: -abs(typical(strides[dim])))
        for place, dim in zip(moving, outermost_first, strict=True):
            order[place] = dim
    return View(Buffer(Role.SCRATCH, shape, dtype), 0, shape, dense_strides(shape, order))


def copying(result: View, source: View) -> Instruction:
    return Instruction("copy", computed_in(result.buffer.dtype), result, (source,))


class Builder:
    def __init__(self, batch: int, is_interpreted: bool) -> None:
        """Only the interpreter has `pick`."""
        self.batch, self.is_interpreted = batch, is_interpreted
        self.instructions: list[Instruction] = []
        self._pools: dict[torch.dtype, Buffer] = {}
        self._results: dict[Any, Any] = {}  # so that nothing is made twice
        self._factors: dict[View, tuple[View, ...]] = {}

    def row_shape(self, shape: Shape, axis: Axis | None) -> Shape:
        return shape if axis is None else replaced(shape, axis.dim, shape[axis.dim] // self.batch)

    def outside(self, buffer: Buffer, guess: Axis | None = None) -> Value:
        dtype = computed_in(buffer.dtype)
        return Value(self, buffer.whole(), dtype, buffer.shape, guess, whole=True)

    def constant(self, number: Any, dtype: torch.dtype) -> Value:
        key = ("constant", repr(number), dtype)
        if key not in self._results:
            pool = self._pools.setdefault(dtype, Buffer(Role.FIXED, (0,), dtype, Constants([])))
            self._results[key] = View(pool, pool.width, (), ())
            pool.owner.numbers.append(number)
            pool.shape = (pool.width + 1,)
        return Value(self, self._results[key], computed_in(dtype), (), None, whole=True)

    def positions(self, shape: Shape) -> Value:
        """The numbers from 0 upwards. They are floats, since vectors of those are quicker."""
        if (count := math.prod(shape)) > 2**24:
            raise UnsupportedError("is not native for more than 2^24 positions")
        buffer = Buffer(Role.FIXED, (count,), torch.float32, Positions(count))
        return self.outside(buffer).reshape(shape)

    def emit(self, operation: str, dtype: torch.dtype, result: View, *inputs: View) -> None:
        if len(result.shape) > MOST_RANK:
            raise UnsupportedError(f"has more than {MOST_RANK} dimensions")
        if dtype in INTEGERS and operation not in FOR_INTEGERS:
            raise UnsupportedError("is not native for integers")
        self.instructions.append(Instruction(operation, dtype, result, inputs))

    def write(self, target: View, value: Value) -> None:
        """The value must fit the target's dtype as it is."""
        self.emit("copy", computed_in(target.buffer.dtype), target, value.view)

    def check(self, failed: Value, failure: str) -> None:
        """Fails the run if any element is true. Rows may count one element again and again."""
        view = failed.split(failed.axis).view
        total = Buffer(Role.TOTAL, (), torch.float32, Check(failure))
        total = self._results.setdefault(("check", failure), total)
        self.emit("sum", torch.float32, total.whole().expand(view.shape), view)

    def aligned(self, *operands: Any) -> list[Any]:
        """Brings the values among the operands to one rank, and splits them along one axis."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        rank = max(len(value.shape) for value in values)
        ranked = {
            value: value.expand((1,) * (rank - len(value.shape)) + value.shape) for value in values
        }
        by_certainty = sorted(ranked.values(), key=lambda value: value.whole)
        axis = next((value.axis for value in by_certainty if value.axis), None)
        return [ranked[o].split(axis) if isinstance(o, Value) else o for o in operands]

    def spread(self, *operands: Value) -> tuple[list[View], Shape, Axis | None]:
        """Their views for one row, broadcast to one shape; that shape for the batch; the axis."""
        values = self.aligned(*operands)
        shape = broadcast([value.shape for value in values])
        axis = next((value.axis for value in values if value.axis), None)
        return [value.view.expand(self.row_shape(shape, axis)) for value in values], shape, axis

    def promoted(self, *operands: Any) -> list[Value]:
        """Makes the operands, which may include Python's numbers, values of one dtype."""
        dtypes = [operand.dtype for operand in operands if isinstance(operand, Value)]
        dtype = widest(dtypes or [torch.bool])
        for number in operands:
            dtype = dtype if isinstance(number, Value) else with_number(dtype, number)
        return [o.to(dtype) if isinstance(o, Value) else self.constant(o, dtype) for o in operands]

    def _compute(
        self,
        operation: str,
        dtype: torch.dtype,
        stored: torch.dtype,
        views: Sequence[View],
        kept: Shape,
    ) -> View:
        key = (operation, dtype, stored, tuple(views), kept)
        if key not in self._results:
            result = scratch(kept, stored, views)
            self.emit(operation, dtype, result.expand(views[0].shape), *views)
            self._results[key] = result
        return self._results[key]

    def _elementwise(
        self, operation: str, dtype: torch.dtype, stored: torch.dtype, operands: Sequence[Value]
    ) -> Value:
        views, shape, axis = self.spread(*operands)
        # Along a dimension where no operand moves, one element will do.
        least = broadcast([view.without_repeats().shape for view in views])
        result = self._compute(
            operation, dtype, stored, [view._replace(shape=least) for view in views], least
        )
        if operation == "mul" and least == views[0].shape:
            self._factors[result] = tuple(views)
        return Value(self, result.expand(views[0].shape), computed_in(stored), shape, axis)

    def apply(self, operation: str, *operands: Any) -> Value:
        conditions = [operands[0].to(torch.bool)] if operation == "where" else []
        values = self.promoted(*operands[len(conditions) :])
        dtype = values[0].dtype
        if dtype == torch.bool:
            operation = _FOR_TRUTHS.get(operation, operation)
        stored = torch.bool if operation in COMPARISONS else dtype
        return self._elementwise(operation, dtype, stored, [*conditions, *values])

    def convert(self, value: Value, dtype: torch.dtype) -> Value:
        """Rounds or wraps it to a dtype, unless its buffer shows that it fits already."""
        buffer = value.view.buffer
        if is_read_exactly(buffer.dtype, dtype):
            wanted = computed_in(dtype)
            return value if value.dtype == wanted else replace(value, dtype=wanted)
        if dtype in HALVES and not is_read_exactly(buffer.dtype, torch.float32):
            return value.to(torch.float32).to(dtype)  # torch rounds twice too
        if buffer.role is Role.FIXED and buffer.dtype == getattr(buffer.owner, "dtype", None):
            # A fixed tensor is converted once, on its way in.
            key = ("converted", buffer.owner, dtype)
            buffer = self._results.setdefault(key, replace(buffer, dtype=dtype))
            return replace(value, view=value.view._replace(buffer=buffer), dtype=computed_in(dtype))
        if dtype == torch.bool:
            return self.apply("ne", value, 0)
        return self._elementwise("convert", computed_in(dtype), dtype, [value])

    def summands(self, value: Value) -> tuple[str, tuple[View, ...]]:
        """A sum of products is a contraction, which need not store them."""
        factors = self._factors.get(value.view) if value.view.buffer.dtype == value.dtype else None
        return ("contract", factors) if factors else ("sum", (value.view,))

    def fold(self, operation: str, value: Value, dims: Sequence[int]) -> Value:
        """The result keeps the dimensions."""
        value = value.split(value.axis)
        if value.axis and value.axis.dim in dims:
            raise UnsupportedError(MIXES_ROWS)
        if all(value.shape[dim] == 1 for dim in dims):
            return value
        views: tuple[View, ...] = (value.view,)
        if value.dtype == torch.bool:
            operation = _FOR_TRUTHS.get(operation, operation)
        if operation == "sum":
            operation, views = self.summands(value)
        shape = tuple(1 if dim in dims else size for dim, size in enumerate(value.shape))
        kept = self.row_shape(shape, value.axis)
        result = self._compute(operation, value.dtype, value.dtype, views, kept)
        return Value(self, result, value.dtype, shape, value.axis)

    def pick(self, lines: Value, index: Value) -> Value:
        """The result keeps the last dimension, in which the index has one element."""
        views, shape, axis = self.spread(lines, index)
        if axis and axis.dim == len(shape) - 1:
            raise UnsupportedError(MIXES_ROWS)
        kept, stored = (*views[0].shape[:-1], 1), lines.view.buffer.dtype
        result = self._compute("pick", lines.dtype, stored, views, kept)
        return Value(self, result, lines.dtype, (*shape[:-1], 1), axis)

    def dense_copy(self, value: Value) -> Value:
        if value.whole and value.view.buffer.role is Role.FIXED:
            raise UnsupportedError("copies a tensor that is the same at every step")
        value = value.split(value.axis)
        key = ("dense", value.view)
        if key not in self._results:
            copy = scratch(value.view.shape, value.view.buffer.dtype)
            self.write(copy, value)
            self._results[key] = copy
        return Value(self, self._results[key], value.dtype, value.shape, value.axis)

    def assemble(self, shape: Shape, dim: int, pieces: Sequence[tuple[Span, Value]]) -> Value:
        """Joins pieces along `dim`, which they must cover without overlap."""
        pieces = [piece for piece in pieces if piece[0].length]
        values = self.aligned(*self.promoted(*[value for _, value in pieces]))
        axis = next((value.axis for value in values if value.axis), None)
        if axis and axis.dim == dim:
            raise UnsupportedError(MIXES_ROWS)
        stored = widest(value.view.buffer.dtype for value in values)
        result = scratch(self.row_shape(shape, axis), stored)
        for (span, _), value in zip(pieces, values, strict=True):
            self.write(result.narrow(dim, span), value)
        return Value(self, result, values[0].dtype, shape, axis)
