"""Lays out the matrices of products for their lanes, and keeps on the chip all that fits.

A lane reads its weights in chunks of 16 bytes, which lie as [chunk, round, lane]. Its first chunks
are in its registers, the next in shared memory, and the rest are read from L2 at every step. The
order of a sum is the same wherever they lie.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from .tasks import CHUNK_BYTES, Access, Task, ceil_div

REGISTERS_PER_CHUNK = 4


@dataclass(eq=False)
class Matrix:
    source: Access
    task: Task  # the first that reads it; any other has its shape and division
    in_registers: int = 0  # these two count chunks
    in_shared: int = 0
    packed_offset: int = 0  # these two count bytes
    shared_offset: int = 0

    @property
    def per_chunk(self) -> int:
        return CHUNK_BYTES // self.source.buffer.dtype.itemsize

    @property
    def chunks(self) -> int:
        return ceil_div(self.task.depth, self.task.group * self.per_chunk)

    @property
    def stride(self) -> int:
        """From one chunk of a lane to its next."""
        return self.task.rounds * self.task.lanes

    def bytes_of(self, chunks: int) -> int:
        return chunks * self.stride * CHUNK_BYTES


def matrices_of(tasks: Iterable[Task], registers: int, shared_bytes: int) -> dict[Task, Matrix]:
    """`registers` are those that a lane can spare. Tasks with the same weights share a matrix."""
    distinct: dict[tuple[Access, int], Matrix] = {}
    found = {}
    for task in tasks:
        if task.packed is not None:
            source = task.inputs[task.packed]
            found[task] = distinct.setdefault((source, task.group), Matrix(source, task))
    packed = shared = 0
    for matrix in distinct.values():
        if cost := matrix.task.slots * REGISTERS_PER_CHUNK:
            matrix.in_registers = max(0, min(matrix.chunks, registers // cost))
            registers -= matrix.in_registers * cost
        room = (shared_bytes - shared) // matrix.bytes_of(1)
        matrix.in_shared = min(matrix.chunks - matrix.in_registers, room)
        matrix.packed_offset, matrix.shared_offset = packed, shared
        packed += matrix.bytes_of(matrix.chunks)
        shared += matrix.bytes_of(matrix.in_shared)
    return found
