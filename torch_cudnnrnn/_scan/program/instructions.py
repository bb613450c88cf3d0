"""A program: the instructions for one row of the batch and one step, in three phases.

An instruction computes in its `dtype`, which is bool, int64, float32 or float64. It reads narrower
operands of the same kind exactly, and a bool as the real number 0 or 1. Only `convert` can change
a value to make it fit its buffer, and it rounds or wraps as torch does.

| Operations | Meaning |
|---|---|
| `copy`, `convert`, `where` and the other functions | Elementwise |
| `lt`, `le`, `eq`, `ne` | Elementwise, with a bool as the result |
| `and`, `or`, `xor` | On truth values, or bitwise on integers |
| `sum`, `prod`, `amax`, `amin` | Over the dimensions along which the result stands still |
| `contract` | The sum, likewise, of the products of two operands |
| `pick` | Along the last dimension, the element at an index. A negative one counts from the end. |

A sum or a contraction whose result is a total adds to it.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from .views import Buffer, Role, View

MOST_RANK = 6
COMPARISONS = frozenset(["lt", "le", "eq", "ne"])
# No other operation is defined for integers. Their `div` and `fmod` round towards zero.
FOR_INTEGERS = COMPARISONS | {
    *["copy", "convert", "neg", "abs", "add", "sub", "mul", "div", "fmod", "maximum", "minimum"],
    *["where", "and", "or", "xor", "sum", "prod", "amax", "amin", "contract", "pick"],
}


class Constants(NamedTuple):
    """Owns a fixed buffer of numbers that the program brings along."""

    numbers: list[Any]


class Positions(NamedTuple):
    """Owns a fixed buffer that counts up from 0."""

    length: int


class Check(NamedTuple):
    """Owns a total that must stay 0. Otherwise the run has met what only torch can answer."""

    failure: str


class Instruction(NamedTuple):
    """Its views have one shape."""

    operation: str
    dtype: torch.dtype
    result: View
    inputs: tuple[View, ...]

    @property
    def views(self) -> tuple[View, ...]:
        return self.result, *self.inputs

    def with_views(self, change: Callable[[View], View]) -> "Instruction":
        return self._replace(result=change(self.result), inputs=tuple(map(change, self.inputs)))


class Phase(IntEnum):
    """Only the cycle must go one step at a time."""

    BEFORE = 0
    CYCLE = 1
    AFTER = 2


class Program(NamedTuple):
    batch: int
    states: Mapping[Buffer, Buffer]  # the next state of each
    instructions: list[Instruction]
    phases: list[Phase]  # of each instruction, in ascending order

    @property
    def buffers(self) -> list[Buffer]:
        """Each state comes directly before its next state."""
        states = [buffer for pair in self.states.items() for buffer in pair]
        used = [view.buffer for found in self.instructions for view in found.views]
        return [*dict.fromkeys([*states, *used])]

    def with_instructions(self, instructions: Sequence[Instruction]) -> "Program":
        return scheduled(self.batch, self.states, instructions)


def scheduled(
    batch: int, states: Mapping[Buffer, Buffer], instructions: Sequence[Instruction]
) -> Program:
    """Drops the instructions that nothing needs, and sorts the others into phases."""
    written = [i.result.buffer for i in instructions if i.result.buffer.role is not Role.SCRATCH]
    live = _needed(instructions, written)
    feeds_a_state = _needed(instructions, states.values())
    stateful, phased = set(states), []
    for index, instruction in enumerate(instructions):
        on_cycle = any(view.buffer in stateful for view in instruction.inputs)
        if on_cycle:
            stateful.add(instruction.result.buffer)
        if index in feeds_a_state:
            phased.append((Phase.CYCLE if on_cycle else Phase.BEFORE, index))
        elif index in live:
            phased.append((Phase.AFTER, index))
    phased.sort()
    return Program(batch, states, [instructions[i] for _, i in phased], [p for p, _ in phased])


def _needed(instructions: Sequence[Instruction], roots: Iterable[Buffer]) -> set[int]:
    wanted, found = set(roots), set()
    for index in reversed(range(len(instructions))):
        if instructions[index].result.buffer in wanted:
            found.add(index)
            wanted.update(view.buffer for view in instructions[index].inputs)
    return found
