"""Writes a program as the words that csrc/cpu/scan/program.cpp reads."""

import functools
from enum import IntEnum
from typing import Any

from ...._core.native import ops
from ...program.dtypes import INTEGERS
from ...program.instructions import Program
from ...program.views import Buffer
from .memory import ON_CYCLE


class Kind(IntEnum):
    """These match csrc/cpu/scan/program.h: the roles, and two that only the interpreter has."""

    FIXED = 0
    STREAM = 1
    RESULT = 2
    RESERVE = 3
    ROW_TOTAL = 4
    TOTAL = 5
    MATRIX_TOTAL = 6
    STEP = 7
    SCRATCH = 8
    STATE = 9
    NEXT_STATE = 10


@functools.cache
def _operation_numbers() -> dict[str, int]:
    return {name: number for number, name in enumerate(ops.program_operations())}


def encode(program: Program, across_rows: bool) -> list[Any]:
    """Some of the words may be sizes that vary."""
    matrices = {found.result.buffer for found in program.instructions if found.operation == "outer"}

    def kind_of(buffer: Buffer) -> Kind:
        if buffer in matrices:
            return Kind.MATRIX_TOTAL
        return Kind.STEP if buffer.owner is ON_CYCLE else Kind[buffer.role.name]

    numbers = {buffer: number for number, buffer in enumerate(program.buffers)}
    words: list[Any] = [program.batch, across_rows, len(numbers)]
    for buffer in numbers:
        words += [kind_of(buffer), buffer.dtype in INTEGERS, len(buffer.shape), *buffer.shape]
    for found, phase in zip(program.instructions, program.phases, strict=True):
        shape = found.result.shape
        words += [_operation_numbers()[found.operation], phase, len(shape), *shape]
        for view in found.views:
            words += [numbers[view.buffer], view.offset, view.row_stride, *view.strides]
    return words
