"""All that is decided about a kernel before its source is written."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from ...graph.nodes import Node
from ...program.dtypes import computed_in
from ...program.instructions import Program
from ...program.views import Buffer, Role
from ...sizes import typical
from .exchange import Exchange, Read, reads_of
from .gpu import Limits
from .memory import places_for
from .sections import sections_of
from .tasks import USUAL_LANES, WARP, Task, divided, lanes_for, moves
from .weights import matrices_of

_MOST_REGISTERS = 255
# These are kept from the weights: for indices and a function's temporaries, and for each address.
_WORKING_REGISTERS, _ADDRESS_REGISTERS = 56, 2
# Of a lane's registers, this share may hold inputs ahead of their use.
_SHARE_FOR_INPUTS = 0.25


def is_by_value(buffer: Buffer) -> bool:
    """Torch takes a 0-d tensor on the host for a number, and so does a kernel."""
    owner = buffer.owner
    return buffer.role is Role.FIXED and isinstance(owner, Node) and owner.is_host_number


def is_argument(buffer: Buffer) -> bool:
    return buffer.is_tensor and (buffer.role is not Role.FIXED or isinstance(buffer.owner, Node))


def _words(buffer: Buffer) -> int:
    return max(1, computed_in(buffer.dtype).itemsize // 4)


def identity_of(read: Read) -> Any:
    """Reads with the same identity give each lane the same element."""
    task, access = read.task, read.access
    slot = read.slot if moves(access.kept) else None
    term = read.term if moves(access.folded) else None
    return access, task.group, slot, term


class Layout:
    def __init__(self, program: Program, limits: Limits, loops: bool) -> None:
        """Unless it `loops`, the kernel takes a single step, and nothing is worth holding."""
        self.batch, self.loops, self.sections = program.batch, loops, sections_of(program)
        self.lanes = lanes = lanes_for(self.sections.step)
        self.first, step, self.last = ([*divided(part, lanes, loops)] for part in self.sections)
        self.tasks = [*self.first, *step, *self.last]
        accesses = [access for task in self.tasks for access in (*task.inputs, task.result)]
        self.buffers = [*dict.fromkeys(access.buffer for access in accesses)]
        self.arguments = [buffer for buffer in self.buffers if is_argument(buffer)]

        self.exchange = Exchange(step, lanes)
        self.barriers = len(self.exchange.levels) - 1
        self.threads = max(lanes, USUAL_LANES)  # the most in a block
        self.least_rows = max(1, WARP // lanes)  # since shuffles need whole warps
        carries = [task.result.buffer for task in self.first if not task.slots]
        self.places = places_for(
            self.exchange.lives, carries, self.barriers, limits.shared_bytes // self.least_rows
        )
        self.shared_per_row, self.global_per_row = (
            max([0, *[place.end for place in self.places.values() if place.is_shared == shared]])
            for shared in (True, False)
        )

        registers = min(_MOST_REGISTERS, limits.registers // self.threads)
        self.early: set[Any] = set()
        spare = registers - self._registers_in_use(step)
        if loops:
            spare -= self._choose_early(step, min(spare, int(registers * _SHARE_FOR_INPUTS)))
        self.matrices = matrices_of(
            step,
            spare,
            limits.shared_bytes - self.least_rows * self.shared_per_row,
        )
        self.distinct_matrices = matrices = [*dict.fromkeys(self.matrices.values())]
        self.packed_bytes = sum(matrix.bytes_of(matrix.chunks) for matrix in matrices)
        self.shared_weights = sum(matrix.bytes_of(matrix.in_shared) for matrix in matrices)
        self.streamed_bytes = sum(
            matrix.bytes_of(matrix.chunks - matrix.in_registers - matrix.in_shared)
            for matrix in self.matrices.values()
        )
        self.most_rows = self.threads // lanes
        if self.shared_per_row:
            room = (limits.shared_bytes - self.shared_weights) // self.shared_per_row
            self.most_rows = min(self.most_rows, room // self.least_rows * self.least_rows)

    def _choose_early(self, tasks: Iterable[Task], registers: int) -> int:
        """Streams are loaded a step ahead, and fixed tensors once. Returns the registers taken."""
        reads = [
            read
            for task in tasks
            for read in reads_of(task)
            if read.is_outside_loops
            and is_argument(read.access.buffer)
            and not is_by_value(read.access.buffer)
        ]
        taken = 0
        for read in sorted(reads, key=lambda read: read.access.buffer.role is Role.FIXED):
            buffer = read.access.buffer
            cost = _words(buffer) * (1 + (buffer.role is Role.STREAM))
            if identity_of(read) not in self.early and taken + cost <= registers:
                self.early.add(identity_of(read))
                taken += cost
        return taken

    def _registers_in_use(self, tasks: list[Task]) -> int:
        """An estimate, from the values that are live at once if the tasks run in their order."""
        order = {task: i for i, task in enumerate(t for ts in self.exchange.levels for t in ts)}
        last_use: dict[Any, int] = {}
        for read, register in self.exchange.registers.items():
            last_use[register] = max(last_use.get(register, 0), order[read.task])
        live = Counter[int]()
        for register, last in last_use.items():
            for moment in range(order[register.task], last + 1):
                live[moment] += _words(register.task.result.buffer)
        carried = sum(task.slots * _words(task.result.buffer) for task in self.first)
        streams = [b for b in self.arguments if b.role in (Role.STREAM, Role.RESULT, Role.RESERVE)]
        values = carried + max(live.values(), default=0)
        return _WORKING_REGISTERS + _ADDRESS_REGISTERS * len(streams) + values

    @property
    def work(self) -> int:
        """The terms of a step that a row's lanes go through in loops, beside packed products."""
        return sum(
            typical(task.outputs * task.depth)
            for task in self.exchange.level_of
            if task.packed is None and not (task.slots and task.terms)
        )
