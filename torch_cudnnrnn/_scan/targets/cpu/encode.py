"""Writes a program as the words that csrc/cpu/scan/program.cpp reads."""

import functools
from enum import IntEnum
from typing import Any, NamedTuple

from torch import Tensor

from ...._core.native import ops
from ...._core.precisions import PRECISIONS
from ...program.dtypes import INTEGERS
from ...program.instructions import Program
from ...program.views import Buffer
from .memory import ON_CYCLE


class Kind(IntEnum):
    """These match csrc/cpu/scan/program.h: the roles, and three that only the interpreter has."""

    FIXED = 0
    PACKED = 1
    STREAM = 2
    RESULT = 3
    RESERVE = 4
    ROW_TOTAL = 5
    TOTAL = 6
    MATRIX_TOTAL = 7
    STEP = 8
    SCRATCH = 9
    STATE = 10
    NEXT_STATE = 11


class Packed(NamedTuple):
    """Owns the buffer of a product's frozen matrix and bias."""

    strips: Tensor
    format: str


@functools.cache
def _operation_numbers() -> dict[str, int]:
    return {name: number for number, name in enumerate(ops.program_operations())}


def encode(program: Program, across_rows: bool) -> list[Any]:
    """Some of the words may be sizes that vary."""
    matrices = {found.result.buffer for found in program.instructions if found.operation == "outer"}

    def kind_of(buffer: Buffer) -> Kind:
        if buffer in matrices:
            return Kind.MATRIX_TOTAL
        if isinstance(buffer.owner, Packed):
            return Kind.PACKED
        return Kind.STEP if buffer.owner is ON_CYCLE else Kind[buffer.role.name]

    numbers = {buffer: number for number, buffer in enumerate(program.buffers)}
    words: list[Any] = [program.batch, across_rows, len(numbers)]
    for buffer in numbers:
        is_packed = isinstance(buffer.owner, Packed)
        element = PRECISIONS.index(buffer.owner.format) if is_packed else buffer.dtype in INTEGERS
        words += [kind_of(buffer), element, len(buffer.shape), *buffer.shape]
    for found, phase in zip(program.instructions, program.phases, strict=True):
        shape = found.result.shape
        words += [_operation_numbers()[found.operation], phase, len(shape), *shape]
        for view in found.views:
            words += [numbers[view.buffer], view.offset, view.row_stride, *view.strides]
    return words
