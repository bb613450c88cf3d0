"""Orders a builder's instructions, gives them memory, and writes them for csrc/cpu/scan."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._core.native import ops
from ...program.builder import Builder
from ...program.instructions import Buffer, Instruction, Kind, View, dense_strides

BEFORE, CYCLE, AFTER = range(3)
_READ = (Kind.FIXED, Kind.STREAM, Kind.STATE)
_UNSEEN = (Kind.FIXED, Kind.STREAM, Kind.STEP, Kind.BLOCK, Kind.NEXT_STATE)


class Program(NamedTuple):
    words: Tensor
    inputs: list[Any]  # the owners of the buffers that it reads, in order
    outputs: list[Buffer]
    instructions: list[tuple[int, Instruction]]  # with their phases


@functools.cache
def _operation_numbers() -> dict[str, int]:
    return {name: number for number, name in enumerate(ops.program_operations())}


def _needed(instructions: Sequence[Instruction], roots: Iterable[Buffer]) -> list[bool]:
    wanted, found = set(roots), []
    for instruction in reversed(instructions):
        found.append(instruction.result.buffer in wanted)
        wanted.update(view.buffer for view in instruction.inputs if found[-1])
    return found[::-1]


def _phases(instructions: Sequence[Instruction], next_states: Iterable[Buffer]) -> list[int]:
    stateful: set[Buffer] = set()
    phases = []
    for instruction, early in zip(instructions, _needed(instructions, next_states), strict=True):
        read = [view.buffer for view in instruction.inputs]
        if on_cycle := any(buffer.kind == Kind.STATE or buffer in stateful for buffer in read):
            stateful.add(instruction.result.buffer)
        phases.append((CYCLE if on_cycle else BEFORE) if early else AFTER)
    return phases


def _fills(view: View) -> bool:
    """Whether it covers its buffer, once."""
    order = sorted(range(len(view.shape)), key=lambda dim: -view.strides[dim])
    covered = functools.reduce(int.__mul__, view.shape, 1) == view.buffer.width
    return covered and view.strides == dense_strides(view.shape, order)


def _without_copies(
    phased: list[tuple[int, Instruction]], across_rows: bool
) -> list[tuple[int, Instruction]]:
    """A buffer that is copied whole is computed where the copy would go."""
    homes: dict[Buffer, View] = {}
    kept = []
    # A copy on the cycle costs the most.
    for index in sorted(range(len(phased)), key=lambda i: (phased[i][0] != CYCLE, i)):
        operation, result, (source, *_) = phased[index][1]
        movable = source.buffer.kind == Kind.BLOCK and source.buffer not in homes
        movable &= (
            not across_rows
            or result.buffer.kind >= Kind.STEP
            or source.buffer.width == result.row_stride == 1
        )
        if operation == "copy" and movable and source.strides == result.strides and _fills(source):
            homes[source.buffer] = result
        else:
            kept.append(index)

    def at_home(view: View) -> View:
        while home := homes.get(view.buffer):
            offset = view.offset + home.offset
            view = view._replace(buffer=home.buffer, offset=offset, row_stride=home.row_stride)
        return view

    return [
        (phase, _with_views(found, at_home)) for phase, found in (phased[i] for i in sorted(kept))
    ]


def _with_views(instruction: Instruction, change: Any) -> Instruction:
    operation, result, inputs = instruction
    return Instruction(operation, change(result), tuple(map(change, inputs)))


def _buffers_of(instruction: Instruction) -> dict[Buffer, None]:
    return dict.fromkeys(view.buffer for view in (instruction.result, *instruction.inputs))


def _sharing_memory(phased: list[tuple[int, Instruction]]) -> list[tuple[int, Instruction]]:
    """Scratch is taken over once it is dead, by a buffer of the same width so that rows agree."""
    last_use, outlives_step = {}, set()
    for index, (phase, instruction) in enumerate(phased):
        for buffer in _buffers_of(instruction):
            last_use[buffer] = index
            if phase != CYCLE:
                outlives_step.add(buffer)
    places: dict[Buffer, Buffer] = {}
    free: dict[Any, list[Buffer]] = defaultdict(list)
    for index, (_, instruction) in enumerate(phased):
        scratch = [buffer for buffer in _buffers_of(instruction) if buffer.kind == Kind.BLOCK]
        for buffer in scratch:
            if buffer not in places:
                kind, shape = Kind.BLOCK if buffer in outlives_step else Kind.STEP, (buffer.width,)
                places[buffer] = (
                    free[kind, shape].pop() if free[kind, shape] else Buffer(kind, shape)
                )
        for place in [places[buffer] for buffer in scratch if last_use[buffer] == index]:
            free[place.kind, place.shape].append(place)

    def placed(view: View) -> View:
        return view._replace(buffer=places.get(view.buffer, view.buffer))

    return [(phase, _with_views(instruction, placed)) for phase, instruction in phased]


def encode(builder: Builder, states: Mapping[Buffer, Buffer]) -> Program:
    instructions = builder.instructions
    roots = [i.result.buffer for i in instructions if i.result.buffer.kind != Kind.BLOCK]
    live = [
        i for i, needed in zip(instructions, _needed(instructions, roots), strict=True) if needed
    ]
    phased = _without_copies(
        list(zip(_phases(live, states.values()), live, strict=True)), builder.across_rows
    )
    phased = _sharing_memory(sorted(phased, key=lambda pair: pair[0]))

    buffers = dict.fromkeys(buffer for pair in states.items() for buffer in pair)
    for _, instruction in phased:
        buffers |= _buffers_of(instruction)
    numbers = {buffer: number for number, buffer in enumerate(buffers)}
    words = [builder.batch, builder.across_rows, len(buffers)]
    for buffer in buffers:
        words += [buffer.kind, len(buffer.shape), *buffer.shape]
    for phase, (operation, result, inputs) in phased:
        words += [_operation_numbers()[operation], phase, len(result.shape), *result.shape]
        for view in (result, *inputs):
            words += [numbers[view.buffer], view.offset, view.row_stride, *view.strides]
    return Program(
        torch.tensor([int(word) for word in words], device="cpu"),
        [buffer.owner for buffer in buffers if buffer.kind in _READ],
        [buffer for buffer in buffers if buffer.kind not in _UNSEEN],
        phased,
    )
