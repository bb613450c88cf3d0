"""Typed buffers, and strided views of them. Any size, stride or offset may be a `Size`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from ..sizes import quotient, typical

Shape = tuple[int, ...]


class Role(Enum):
    # Tensors that are read. Their shape is that of one step, for the whole batch.
    FIXED = auto()
    STREAM = auto()
    # Tensors that are written, likewise. A reserve is a result that never reaches the user.
    RESULT = auto()
    RESERVE = auto()
    ROW_TOTAL = auto()  # added up over the steps
    TOTAL = auto()  # added up over the steps and the rows
    # The shape of these is that of one row.
    SCRATCH = auto()
    STATE = auto()
    NEXT_STATE = auto()


@dataclass(eq=False)
class Buffer:
    role: Role
    shape: Shape
    dtype: torch.dtype
    owner: Any = None  # says which tensor lies behind it

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def is_tensor(self) -> bool:
        return self.role not in (Role.SCRATCH, Role.STATE, Role.NEXT_STATE)

    def whole(self) -> "View":
        return View(self, 0, self.shape, dense_strides(self.shape))


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Shape:
    """`order` lists the dimensions from the outermost to the innermost."""
    strides, stride = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = 0 if shape[dim] == 1 else stride
        stride *= shape[dim]
    return tuple(strides)


def replaced(items: Shape, index: int, item: int) -> Shape:
    return (*items[:index], item, *items[index + 1 :])


class Span(NamedTuple):
    """Evenly spaced indices. Unlike a range, it can be made of sizes that vary."""

    start: int
    length: int
    step: int = 1


def between(start: int, stop: int, step: int = 1) -> Span:
    return Span(start, max(0, (stop - start + step - 1) // step), step)


class View(NamedTuple):
    """A dimension of size 1 has the stride 0."""

    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape
    row_stride: int = 0  # within a tensor; every row has scratch of its own

    @property
    def fills_buffer(self) -> bool:
        """Whether it covers its buffer, once."""
        order = sorted(range(len(self.shape)), key=lambda dim: -typical(self.strides[dim]))
        covered = math.prod(self.shape) == self.buffer.width
        return covered and self.strides == dense_strides(self.shape, order)

    def permute(self, order: Sequence[int]) -> "View":
        shape, strides = (
            tuple(items[dim] for dim in order) for items in (self.shape, self.strides)
        )
        return self._replace(shape=shape, strides=strides)

    def expand(self, shape: Shape) -> "View":
        return self._replace(
            shape=shape, strides=(0,) * (len(shape) - len(self.shape)) + self.strides
        )

    def without_repeats(self) -> "View":
        """Keeps one element along each dimension in which the view stands still."""
        pairs = zip(self.shape, self.strides, strict=True)
        return self._replace(shape=tuple(1 if stride == 0 else size for size, stride in pairs))

    def narrow(self, dim: int, span: Span) -> "View":
        stride = self.strides[dim]
        return self._replace(
            offset=self.offset + span.start * stride,
            shape=replaced(self.shape, dim, span.length),
            strides=replaced(self.strides, dim, 0 if span.length == 1 else stride * span.step),
        )

    def reshape(self, shape: Shape) -> "View | None":
        """Gives None where the new shape would take a copy."""
        runs = [pair for pair in zip(self.shape, self.strides, strict=True) if pair[0] != 1]
        strides = [0] * len(shape)
        for dim in reversed(range(len(shape))):
            if (size := shape[dim]) == 1:
                continue
            length, stride = runs.pop()
            while (rest := quotient(length, size)) is None:
                if not runs or runs[-1][1] != length * stride:
                    return None
                length *= runs.pop()[0]
            strides[dim] = stride
            if rest != 1:
                runs.append((rest, stride * size))
        return self._replace(shape=shape, strides=tuple(strides))
