"""Writes a program as text. In an index, `row` counts the rows of the batch."""

from collections import Counter
from collections.abc import Iterable, Mapping

import torch

from .instructions import Check, Constants, Instruction, Phase, Positions, Program
from .views import Buffer, Role, View

_INDICES = "ijklmn"


def names_of(buffers: Iterable[Buffer]) -> dict[Buffer, str]:
    names, counts = {}, Counter[Role]()
    for buffer in buffers:
        stem = "t" if buffer.role is Role.SCRATCH else buffer.role.name.lower()
        names[buffer] = f"{stem}{counts[buffer.role]}"
        counts[buffer.role] += 1
    return names


def program_text(program: Program) -> str:
    names = names_of(program.buffers)
    lines = [f"batch {program.batch}"]
    lines += [_declaration(buffer, name) for buffer, name in names.items() if not _is_const(buffer)]
    for phase in Phase:
        pairs = zip(program.instructions, program.phases, strict=True)
        inside = [f"  {_statement(found, names)}" for found, own in pairs if own is phase]
        lines += [f"{phase.name.lower()}:", *inside] if inside else []
    return "\n".join(lines)


def _is_const(buffer: Buffer) -> bool:
    return isinstance(buffer.owner, Constants)


def _dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _declaration(buffer: Buffer, name: str) -> str:
    note = f"  {buffer.owner}" if isinstance(buffer.owner, (Check, Positions)) else ""
    return f"{name}: {_dtype(buffer.dtype)}{list(buffer.shape)}{note}"


def _operand(view: View, names: Mapping[Buffer, str]) -> str:
    if _is_const(view.buffer):
        return str(view.buffer.owner.numbers[view.offset])
    steps = zip(("row", *_INDICES), (view.row_stride, *view.strides), strict=False)
    terms = [index if n == 1 else f"{n}*{index}" for index, n in steps if n != 0]
    terms += [str(view.offset)] * (view.offset != 0 or not terms)
    return f"{names[view.buffer]}[{' + '.join(terms)}]"


def _statement(instruction: Instruction, names: Mapping[Buffer, str]) -> str:
    result, *inputs = (_operand(view, names) for view in instruction.views)
    sign = "+=" if instruction.result.buffer.role in (Role.TOTAL, Role.ROW_TOTAL) else "="
    call = f"{instruction.operation}.{_dtype(instruction.dtype)}({', '.join(inputs)})"
    bounds = zip(_INDICES, instruction.result.shape, strict=False)
    loops = ", ".join(f"{index} < {size}" for index, size in bounds if size != 1)
    return f"{result} {sign} {call}" + (f" for {loops}" if loops else "")
