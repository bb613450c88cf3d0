"""Divides each instruction among the threads of a row, which are its `lanes`.

An instruction has `outputs` results, each a fold over `depth` terms. Results go to the lanes in the
order of their memory, and a lane that is left over repeats another's work and stores nothing. So
every lane holds a true value, and the code has no branches but those round its stores.

The formulas for an index take an array with an entry for each lane, or an expression of C++. What
is planned with the first is therefore what is written with the second.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from ...graph.nodes import Node
from ...program.builder import scratch
from ...program.contractions import is_shared
from ...program.instructions import Instruction
from ...program.views import Buffer, Role, View
from ...sizes import typical

WARP, CHUNK_BYTES = 32, 16
FOLDS = frozenset(["sum", "prod", "amax", "amin", "contract"])
# With 256 threads each may have 255 registers, so they hold more weights than any larger block.
USUAL_LANES, _MOST_LANES = 256, 512
# A lane keeps up to so many results of an instruction in registers, and unrolls so many terms.
_MOST_SLOTS, _MOST_UNROLLED_TERMS = 4, 16
_MOST_SUMS = 8  # the slots of a product, which are short-lived
_SHUFFLE_COST, _BARRIER_COST = 4, 30  # in multiplications
_LEAST_TERMS = 8  # for a lane, below which a shuffle costs more than it saves
_MOST_COPIES, _SMALL_MATRIX = 4, 1 << 15

Dims = tuple[tuple[Any, Any], ...]  # sizes and strides, the outermost first


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


class Access(NamedTuple):
    """An operand, along the dimensions that are kept and those that are folded."""

    buffer: Buffer
    offset: Any
    row_stride: Any
    kept: Dims
    folded: Dims

    def at(self, output: Any, term: Any) -> Any:
        return _along(self.kept, output) + _along(self.folded, term) + self.offset

    def with_numbers(self, size: Callable[[Any], Any], stride: Callable[[Any], Any]) -> "Access":
        kept, folded = (
            tuple((size(n), stride(step)) for n, step in dims) for dims in (self.kept, self.folded)
        )
        return self._replace(offset=stride(self.offset), kept=kept, folded=folded)

    @property
    def is_weight(self) -> bool:
        buffer = self.buffer
        return buffer.role is Role.FIXED and self.row_stride == 0 and isinstance(buffer.owner, Node)

    @property
    def has_adjacent_terms(self) -> bool:
        """Whether a result's terms lie side by side, and the next result has others."""
        return moves(self.kept[-1:]) and [stride for _, stride in self.folded[-1:]] == [1]

    @property
    def is_static(self) -> bool:
        pairs = (*self.kept, *self.folded)
        return all(isinstance(n, int) for n in (self.offset, *[n for pair in pairs for n in pair]))


def moves(dims: Dims) -> bool:
    return any(stride != 0 for _, stride in dims)


def _along(dims: Dims, index: Any) -> Any:
    found, inner = 0, 1
    for place, (size, stride) in reversed([*enumerate(dims)]):
        if stride != 0:
            found = (index // inner % size if place else index // inner) * stride + found
        inner = inner * size
    return found


def _merged(view: View, order: Sequence[int]) -> Dims:
    dims: list[tuple[Any, Any]] = []
    for size, stride in [(view.shape[dim], view.strides[dim]) for dim in order]:
        if dims and dims[-1][1] == size * stride:
            size *= dims.pop()[0]
        dims.append((size, stride))
    return tuple(dims)


@dataclass(eq=False)
class Task:
    operation: str
    dtype: torch.dtype
    result: Access
    inputs: tuple[Access, ...]
    outputs: Any
    depth: Any
    lanes: int = 1
    group: int = 1  # the adjacent lanes that share a result
    packed: int | None = None  # which input is read in chunks that were laid out for this task

    @property
    def is_fold(self) -> bool:
        return self.operation in FOLDS

    @property
    def at_once(self) -> int:
        return self.lanes // self.group

    @property
    def rounds(self) -> int:
        return ceil_div(typical(self.outputs), self.at_once)

    @property
    def slots(self) -> int:
        """How many results a lane holds in registers. With 0 it goes through them in a loop."""
        most = _MOST_SLOTS if self.packed is None else _MOST_SUMS
        return self.rounds if isinstance(self.outputs, int) and self.rounds <= most else 0

    @property
    def terms(self) -> int:
        """How many terms of a result a lane has, written out. With 0 it has a loop for them."""
        if not self.is_fold:
            return 1
        if self.packed is not None or not self.slots or not isinstance(self.depth, int):
            return 0
        terms = ceil_div(self.depth, self.group)
        return terms if terms * self.slots <= _MOST_UNROLLED_TERMS else 0

    @property
    def warps(self) -> int:
        """A group of several warps gives a part of its result from each."""
        return ceil_div(self.group, WARP)

    def output_of(self, lane: Any, slot: Any) -> Any:
        period = power_of_two(self.outputs * self.group)
        found = (lane % period if period < self.lanes else lane) // self.group + slot * self.at_once
        last_slot = slot if isinstance(slot, int) else self.rounds - 1
        reach = min(period, self.lanes) // self.group + last_slot * self.at_once
        return found if reach <= self.outputs else found.clip(max=self.outputs - 1)

    def term_of(self, lane: Any, index: int) -> Any:
        found = self.place_in_group(lane) + index * self.group
        return found if (index + 1) * self.group <= self.depth else found.clip(max=self.depth - 1)

    def place_in_group(self, lane: Any) -> Any:
        return lane % self.group if self.group < self.lanes else lane

    def result_at(self, lane: Any, output: Any) -> Any:
        """Where a lane's result lies along the kept dimensions of `result`."""
        if self.warps == 1:
            return output
        return output * self.warps + self.place_in_group(lane) // WARP


def _undivided(instruction: Instruction) -> Task:
    result = instruction.result
    dims = [dim for dim, size in enumerate(result.shape) if size != 1]
    # The order of the terms follows whichever operand is not a weight, so that it is read in order.
    leader = min(instruction.inputs, key=is_shared)
    kept, folded = (
        sorted(chosen, key=lambda dim, view=view: -abs(typical(view.strides[dim])))  # type: ignore[misc]
        for chosen, view in (
            ([dim for dim in dims if result.strides[dim] != 0], result),
            ([dim for dim in dims if result.strides[dim] == 0], leader),
        )
    )
    first, *inputs = (
        Access(
            view.buffer, view.offset, view.row_stride, _merged(view, kept), _merged(view, folded)
        )
        for view in instruction.views
    )
    outputs, depth = (math.prod(result.shape[dim] for dim in part) for part in (kept, folded))
    assert not folded or instruction.operation in FOLDS
    return Task(*instruction[:2], first._replace(folded=()), tuple(inputs), outputs, depth)


def lanes_for(instructions: Iterable[Instruction]) -> int:
    tasks = [*map(_undivided, instructions)]
    widest = max((typical(task.outputs) for task in tasks), default=1)
    if widest > USUAL_LANES * _MOST_SLOTS:
        return _MOST_LANES
    busiest = max((typical(task.outputs * task.depth) for task in tasks), default=1)
    return min(USUAL_LANES, power_of_two(max(widest, busiest // _MOST_UNROLLED_TERMS)))


def divided(instructions: Iterable[Instruction], lanes: int, packs: bool) -> Iterator[Task]:
    for task in map(_undivided, instructions):
        task.lanes = lanes
        task.packed = _weights_of(task) if packs else None
        task.group = _group(task)
        if task.warps == 1:
            yield task
            continue
        # Warps cannot shuffle with each other, so a second task joins their parts.
        count, result = task.outputs * task.warps, task.result
        parts = scratch((count,), task.dtype).buffer
        task.result = Access(parts, 0, 0, ((count, 1),), ())
        kept = ((task.outputs, task.warps),) * (task.outputs != 1)
        source = Access(parts, 0, 0, kept, ((task.warps, 1),))
        join = "sum" if task.operation == "contract" else task.operation
        yield task
        yield Task(join, task.dtype, result, (source,), task.outputs, task.warps, lanes)


def _is_few(task: Task) -> bool:
    """Whether a lane's terms are so few that it can hold their weights as they come."""
    return bool(typical(task.outputs * task.depth) <= task.lanes * _MOST_UNROLLED_TERMS)


def _weights_of(task: Task) -> int | None:
    """The input that is a matrix for all rows and steps, if it is worth packing."""
    if task.operation != "contract" or _is_few(task):
        return None
    for index, found in enumerate(task.inputs):
        if found.is_weight and found.is_static and moves(found.kept) and moves(found.folded):
            # A row with several lines has a copy of the matrix for each.
            copies = math.prod(n for n, stride in (*found.kept, *found.folded) if stride == 0)
            is_small = copies <= _MOST_COPIES or task.outputs * task.depth <= _SMALL_MATRIX
            if is_small and found.buffer.dtype.is_floating_point:
                return index
    return None


def _cost_of_product(task: Task) -> tuple[bool, int]:
    """Lanes that are left over waste both time and room for weights, and groups can fill them."""
    joining = _SHUFFLE_COST * (task.group.bit_length() - 1)
    # A group's results do not lie where the next instruction wants them.
    cost = task.rounds * (ceil_div(task.depth, task.group) + joining) + _BARRIER_COST * bool(
        joining
    )
    return not task.slots, cost


def _group(task: Task) -> int:
    outputs, depth = typical(task.outputs), typical(task.depth)
    if outputs == 1:
        return min(task.lanes, power_of_two(depth))
    if task.packed is not None:
        groups = [1 << bit for bit in range(min(task.lanes, WARP).bit_length())]
        return min(groups, key=lambda group: _cost_of_product(replace(task, group=group)))
    group = 1
    while 2 * group * outputs <= task.lanes and depth >= 2 * group * _LEAST_TERMS:
        group *= 2
    if any(
        found.has_adjacent_terms for found in task.inputs if not (found.is_weight and _is_few(task))
    ):
        # If adjacent lanes took adjacent results, they would all wait for one bank of memory.
        return max(group, min(task.lanes, WARP, power_of_two(depth)))
    return group
