"""Finds which values stay in a lane's registers, and where lanes must wait for each other.

A value stays if every lane reads just the element that it computed. Any other goes through memory,
with a barrier between its writing and its reading. Each task runs as early as that allows, so
independent tasks share their barriers.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...program.views import Buffer, Role
from .expressions import OUTPUT, TERM
from .tasks import Access, Task, moves


class Read(NamedTuple):
    """A task's use of an input. None stands for all the slots or terms of a loop."""

    task: Task
    input: int
    slot: int | None
    term: int | None

    @property
    def access(self) -> Access:
        return self.task.inputs[self.input]

    @property
    def is_outside_loops(self) -> bool:
        """Whether a lane reads one element, though it may do so from within a loop."""
        return (self.slot is not None or not moves(self.access.kept)) and (
            self.term is not None or not moves(self.access.folded)
        )

    def element(self, lane: Any, access: Access) -> Any:
        """Where it reads. `access` is its own, perhaps with expressions for its numbers."""
        output = OUTPUT if self.slot is None else self.task.output_of(lane, self.slot)
        return access.at(output, TERM if self.term is None else self.task.term_of(lane, self.term))


class Register(NamedTuple):
    task: Task
    slot: int | None  # None in a loop, where it lasts for one round


def reads_of(task: Task) -> Iterator[Read]:
    for index in range(len(task.inputs)):
        for slot in range(task.slots) or [None]:  # type: ignore[union-attr]
            for term in range(task.terms) or [None]:  # type: ignore[union-attr]
                if index != task.packed:
                    yield Read(task, index, slot, term)


def is_elementwise_loop(task: Task) -> bool:
    return not task.slots and not task.is_fold


class Exchange:
    """A step is a list of `levels`, with a barrier between each and the next."""

    def __init__(self, tasks: Sequence[Task], lanes: int) -> None:
        self._lane = np.arange(lanes)
        self._writers: dict[Buffer, list[Task]] = defaultdict(list)
        self._held: dict[tuple[Buffer, bytes], Register] = {}
        self.level_of: dict[Task, int] = {}
        self.registers: dict[Read, Register] = {}
        # For each buffer in memory, the levels from its first write to its last read.
        self.lives: dict[Buffer, range] = {}
        for task in tasks:
            self._add(task)
        self.levels: list[list[Task]] = [[] for _ in range(max([0, *self.level_of.values()]) + 1)]
        for task, level in self.level_of.items():
            self.levels[level].append(task)

    def _key(self, buffer: Buffer, elements: Any) -> tuple[Buffer, bytes]:
        return buffer, (elements + 0 * self._lane).tobytes()

    def _register(self, read: Read) -> Register | None:
        task, access = read.task, read.access
        if read.is_outside_loops and access.is_static:
            return self._held.get(self._key(access.buffer, read.element(self._lane, access)))
        for writer in self._writers[access.buffer] if is_elementwise_loop(task) else ():
            if is_elementwise_loop(writer) and writer.result == access:
                return Register(writer, None)
        return None

    def _add(self, task: Task) -> None:
        found = {
            read: self._register(read)
            for read in reads_of(task)
            if read.access.buffer.role in (Role.SCRATCH, Role.STATE)
        }
        level = self.level_of[task] = max(map(self._earliest, found, found.values()), default=0)
        for read, register in found.items():
            if register and (register.slot is not None or self.level_of[register.task] == level):
                self.registers[read] = register
                continue
            buffer = read.access.buffer
            uses = [level, *map(self.level_of.__getitem__, self._writers[buffer])]
            uses += self.lives.get(buffer, ())
            self.lives[buffer] = range(min(uses), max(uses) + 1)

        result = task.result
        self._writers[result.buffer].append(task)
        for slot in range(task.slots if result.is_static else 0):
            elements = result.at(task.result_at(self._lane, task.output_of(self._lane, slot)), 0)
            self._held[self._key(result.buffer, elements)] = Register(task, slot)

    def _earliest(self, read: Read, register: Register | None) -> int:
        if register:
            return self.level_of[register.task]
        return 1 + max(self.level_of[writer] for writer in self._writers[read.access.buffer])
