"""Emits the instructions that compute values. Each element of a buffer is written once."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .instructions import MOST_RANK, Buffer, Instruction, Kind, Shape, View, dense_strides, replaced
from .values import MIXES_ROWS, Axis, UnsupportedError, Value

# An operation, the one that made an operand, and the function that does both.
_JOINED = {"add": ("mul", "muladd"), "mul": ("sub", "submul")}


def broadcast(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    return tuple(
        map(max, zip(*[(1,) * (rank - len(s)) + s for s in shapes], (1,) * rank, strict=True))
    )


class Builder:
    def __init__(self, batch: int, across_rows: bool) -> None:
        self.batch, self.across_rows = batch, across_rows
        self.instructions: list[Instruction] = []
        self.numbers: list[float] = []
        self.pool = Buffer(Kind.FIXED, (0,), "numbers")
        self._pooled: dict[str, int] = {}
        self._results: dict[Any, View] = {}
        self._origins: dict[Buffer, tuple[str, View, tuple[View, ...]]] = {}

    def row_shape(self, shape: Shape, axis: Axis | None) -> Shape:
        return shape if axis is None else replaced(shape, axis.dim, shape[axis.dim] // self.batch)

    def outside(self, buffer: Buffer, guess: Axis | None = None) -> Value:
        return Value(self, buffer.whole(), buffer.shape, guess, whole=True)

    def constant(self, numbers: Sequence[float], shape: Shape = ()) -> Value:
        key = repr([float(number) for number in numbers])
        if key not in self._pooled:
            self._pooled[key] = len(self.numbers)
            self.numbers += map(float, numbers)
            self.pool.shape = (len(self.numbers),)
        view = View(self.pool, self._pooled[key], shape, dense_strides(shape))
        return Value(self, view, shape, None, whole=True)

    def emit(self, operation: str, result: View, *inputs: View) -> None:
        if len(result.shape) > MOST_RANK:
            raise UnsupportedError(f"has more than {MOST_RANK} dimensions")
        self.instructions.append(Instruction(operation, result, inputs))

    def aligned(self, *operands: Any) -> list[Any]:
        """With the values among them at one rank, and split along one axis."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        rank = max(len(value.shape) for value in values)
        ranked = {
            value: value.expand((1,) * (rank - len(value.shape)) + value.shape) for value in values
        }
        by_certainty = sorted(ranked.values(), key=lambda value: value.whole)
        axis = next((value.axis for value in by_certainty if value.axis), None)
        return [self._near(ranked[o].split(axis)) if isinstance(o, Value) else o for o in operands]

    def _near(self, value: Value) -> Value:
        """Across rows, a tensor's elements are gathered once rather than at each use."""
        view = value.view
        if not self.across_rows or view.row_stride <= 1:
            return value
        moving = tuple(
            n if stride else 1 for n, stride in zip(view.shape, view.strides, strict=True)
        )
        return replace(value, view=self.dense(view._replace(shape=moving)).expand(view.shape))

    def spread(self, *operands: Any) -> tuple[list[View], Shape, Axis | None]:
        """Their views for one row, broadcast to one shape; that shape for the batch; the axis."""
        values = self.aligned(
            *[o if isinstance(o, Value) else self.constant([o]) for o in operands]
        )
        shape = broadcast([value.shape for value in values])
        axis = next((value.axis for value in values if value.axis), None)
        return [value.view.expand(self.row_shape(shape, axis)) for value in values], shape, axis

    def scratch(self, shape: Shape, like: Sequence[View] = ()) -> View:
        """Laid out as the fullest of `like` is, so that both are read in order."""
        order = list(range(len(shape)))
        if like:
            strides = max((view.strides for view in like), key=lambda s: sum(map(bool, s)))
            moving = [dim for dim in order if strides[dim]]
            for place, dim in zip(
                moving, sorted(moving, key=lambda d: -abs(strides[d])), strict=True
            ):
                order[place] = dim
        return View(Buffer(Kind.BLOCK, shape), 0, shape, dense_strides(shape, order))

    def _compute(self, operation: str, views: Sequence[View], kept: Shape) -> View:
        key = (operation, tuple(views), kept)
        if key not in self._results:
            result = self.scratch(kept, views)
            self.emit(operation, result.expand(views[0].shape), *views)
            self._results[key] = result
        return self._results[key]

    def apply(self, operation: str, *operands: Any) -> Value:
        views, shape, axis = self.spread(*operands)
        given = operation, tuple(views)
        inner, joined = _JOINED.get(operation, ("", ""))
        for first, second in (views, views[::-1]) if inner else ():
            if parts := self._operands_of(inner, first):
                operation, views = joined, [*parts, second]
                break
        # Along a dimension where no operand moves, one element will do.
        row = views[0].shape
        least = tuple(size if any(v.strides[d] for v in views) else 1 for d, size in enumerate(row))
        views = [view._replace(shape=least) for view in views]
        result = self._compute(operation, views, least)
        self._origins[result.buffer] = (
            given[0],
            result,
            tuple(v._replace(shape=least) for v in given[1]),
        )
        return Value(self, result.expand(row), shape, axis)

    def _operands_of(self, operation: str, view: View) -> tuple[View, ...]:
        """If it is the whole result of that operation, which is dropped if unneeded."""
        origin = self._origins.get(view.buffer)
        return origin[2] if origin and origin[:2] == (operation, view) else ()

    def summands(self, view: View) -> tuple[str, tuple[View, ...]]:
        factors = self._operands_of("mul", view)
        return ("dot", factors) if factors else ("sum", (view,))

    def fold(self, operation: str, value: Value, dims: Sequence[int]) -> Value:
        """Keeps the dimensions."""
        value = value.split(value.axis)
        if value.axis and value.axis.dim in dims:
            raise UnsupportedError(MIXES_ROWS)
        if all(value.shape[dim] == 1 for dim in dims):
            return value
        views: tuple[View, ...] = (value.view,)
        if operation == "sum":
            operation, views = self.summands(value.view)
        shape = tuple(1 if dim in dims else size for dim, size in enumerate(value.shape))
        result = self._compute(operation, views, self.row_shape(shape, value.axis))
        return Value(self, result, shape, value.axis)

    def dense(self, view: View) -> View:
        key = ("dense", view)
        if key not in self._results:
            self._results[key] = self.scratch(view.shape)
            self.emit("copy", self._results[key], view)
        return self._results[key]

    def dense_copy(self, value: Value) -> Value:
        if value.whole and value.view.buffer.kind == Kind.FIXED:
            raise UnsupportedError("copies a tensor that is the same at every step")
        value = value.split(value.axis)
        return Value(self, self.dense(value.view), value.shape, value.axis)

    def assemble(self, shape: Shape, dim: int, pieces: Sequence[tuple[range, Value]]) -> Value:
        """From pieces along `dim`, which must cover it without overlap."""
        pieces = [piece for piece in pieces if piece[0]]
        values = self.aligned(*[value for _, value in pieces]) if pieces else []
        axis = next((value.axis for value in values if value.axis), None)
        if axis and axis.dim == dim:
            raise UnsupportedError(MIXES_ROWS)
        result = self.scratch(self.row_shape(shape, axis))
        for (indices, _), value in zip(pieces, values, strict=True):
            self.emit("copy", result.narrow(dim, indices), value.view)
        return Value(self, result, shape, axis)
