"""Buffers, strided views of them, and the instructions between those."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

MOST_RANK = 6
Shape = tuple[int, ...]


class Kind(IntEnum):
    """As in csrc/cpu/scan/program.h. A new scratch buffer is a BLOCK."""

    FIXED = 0
    STREAM = 1
    RESULT = 2
    RESERVE = 3
    ROW_TOTAL = 4
    TOTAL = 5
    MATRIX_TOTAL = 6
    STEP = 7
    BLOCK = 8
    STATE = 9
    NEXT_STATE = 10


@dataclass(eq=False)
class Buffer:
    kind: Kind
    shape: Shape  # of a step for the whole batch; for scratch, of one row
    owner: Any = None  # says which tensor lies behind it

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    def whole(self) -> "View":
        return View(self, 0, self.shape, dense_strides(self.shape))


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Shape:
    """`order` lists the dimensions from the outermost to the innermost."""
    strides, stride = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = stride if shape[dim] > 1 else 0
        stride *= shape[dim]
    return tuple(strides)


def replaced(items: Shape, index: int, item: int) -> Shape:
    return (*items[:index], item, *items[index + 1 :])


class View(NamedTuple):
    """A dimension of size 1 has the stride 0."""

    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape
    row_stride: int = 0  # within a tensor; the rows of scratch lie side by side

    def permute(self, order: Sequence[int]) -> "View":
        shape, strides = (
            tuple(items[dim] for dim in order) for items in (self.shape, self.strides)
        )
        return self._replace(shape=shape, strides=strides)

    def expand(self, shape: Shape) -> "View":
        return self._replace(
            shape=shape, strides=(0,) * (len(shape) - len(self.shape)) + self.strides
        )

    def narrow(self, dim: int, indices: range) -> "View":
        stride = self.strides[dim]
        return self._replace(
            offset=self.offset + indices.start * stride,
            shape=replaced(self.shape, dim, len(indices)),
            strides=replaced(self.strides, dim, stride * indices.step if len(indices) > 1 else 0),
        )

    def reshape(self, shape: Shape) -> "View | None":
        """None if it would take a copy."""
        runs = [
            [size, stride]
            for size, stride in zip(self.shape, self.strides, strict=True)
            if size > 1
        ]
        strides = [0] * len(shape)
        for dim in reversed(range(len(shape))):
            if (size := shape[dim]) == 1:
                continue
            while runs[-1][0] % size:
                inner_size, inner_stride = runs.pop()
                if not runs or runs[-1][1] != inner_size * inner_stride:
                    return None
                runs[-1] = [runs[-1][0] * inner_size, inner_stride]
            strides[dim] = runs[-1][1]
            runs[-1] = [runs[-1][0] // size, runs[-1][1] * size]
            if runs[-1][0] == 1:
                runs.pop()
        return self._replace(shape=shape, strides=tuple(strides))


class Instruction(NamedTuple):
    """Its views have one shape. The result stands still along the dimensions that are summed."""

    operation: str
    result: View
    inputs: tuple[View, ...]
