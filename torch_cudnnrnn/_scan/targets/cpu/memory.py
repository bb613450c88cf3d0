"""Gives a program's scratch its places, so that little is copied and little is live."""

from collections import defaultdict
from typing import Any

import torch

from ...program.dtypes import INTEGERS
from ...program.instructions import Instruction, Phase, Program
from ...program.views import Buffer, Role, View

ON_CYCLE = "on the cycle"  # owns the scratch that holds one step, where the rest holds a block


def _can_move(copy: Instruction, across_rows: bool) -> bool:
    if copy.operation not in ("copy", "integer_copy"):
        return False
    result, source = copy.views
    # Across rows, scratch and tensors are laid out differently unless a row is one number.
    alike = not across_rows or not result.buffer.is_tensor
    return (
        source.buffer.role is Role.SCRATCH
        and (alike or source.buffer.width == result.row_stride == 1)
        and source.strides == result.strides
        and source.fills_buffer
    )


def without_copies(program: Program, across_rows: bool) -> Program:
    """A buffer that is copied whole is computed where the copy would go."""
    homes: dict[Buffer, View] = {}
    kept = []
    # A copy on the cycle costs the most, so it has the first choice.
    for index in sorted(range(len(program.phases)), key=lambda i: program.phases[i] != Phase.CYCLE):
        found = program.instructions[index]
        if _can_move(found, across_rows) and found.inputs[0].buffer not in homes:
            homes[found.inputs[0].buffer] = found.result
        else:
            kept.append(index)

    def at_home(view: View) -> View:
        while home := homes.get(view.buffer):
            offset = view.offset + home.offset
            view = view._replace(buffer=home.buffer, offset=offset, row_stride=home.row_stride)
        return view

    kept.sort()
    return program._replace(
        instructions=[program.instructions[i].with_views(at_home) for i in kept],
        phases=[program.phases[i] for i in kept],
    )


def with_shared_scratch(program: Program, real: torch.dtype) -> Program:
    """Scratch is taken over once it is dead, by a buffer of the same width so that rows agree."""
    used = [
        [*dict.fromkeys(view.buffer for view in found.views if view.buffer.role is Role.SCRATCH)]
        for found in program.instructions
    ]
    last_use = {buffer: index for index, buffers in enumerate(used) for buffer in buffers}
    phased = zip(used, program.phases, strict=True)
    outlives_step = {b for buffers, phase in phased if phase != Phase.CYCLE for b in buffers}
    places: dict[Buffer, Buffer] = {}
    free: dict[Any, list[Buffer]] = defaultdict(list)
    for index, buffers in enumerate(used):
        for buffer in buffers:
            if buffer not in places:
                dtype = torch.int64 if buffer.dtype in INTEGERS else real
                kind = (buffer.width,), dtype, None if buffer in outlives_step else ON_CYCLE
                places[buffer] = free[kind].pop() if free[kind] else Buffer(Role.SCRATCH, *kind)
        for place in [places[buffer] for buffer in buffers if last_use[buffer] == index]:
            free[place.shape, place.dtype, place.owner].append(place)

    def placed(view: View) -> View:
        return view._replace(buffer=places.get(view.buffer, view.buffer))

    return program._replace(
        instructions=[found.with_views(placed) for found in program.instructions]
    )
