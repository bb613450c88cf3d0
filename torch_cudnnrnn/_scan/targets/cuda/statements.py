"""Writes the statements that carry out tasks."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from ...program.dtypes import HALVES, INTEGERS, computed_in
from ...program.instructions import Constants, Positions
from ...program.views import Buffer, Role
from ...sizes import Size
from .exchange import Read, Register, is_elementwise_loop
from .expressions import CHUNK, LANE, OUTPUT, ROUND, STORED_TYPES, Index, literal, type_of
from .layout import Layout, identity_of, is_by_value
from .memory import dtype_in_scratch
from .operands import Operands
from .tasks import WARP, Task
from .weights import Matrix

Lines = Iterator[str]
_JOINS = {"sum": "add", "contract": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}
_RENAMED = {"and": "bit_and", "or": "bit_or", "xor": "bit_xor"}
# So many chunks of weights in L2 are asked for before the first is used.
_LOADS_IN_FLIGHT = 8


def block(head: str, body: Iterable[str]) -> Lines:
    yield f"{head} {{".lstrip()
    yield from (f"  {line}" for line in body)
    yield "}"


def _identity(operation: str, dtype: torch.dtype) -> str:
    if operation not in ("amax", "amin"):
        return literal(int(operation == "prod"), dtype)
    ends: Any = (False, True) if dtype == torch.bool else (-math.inf, math.inf)
    if dtype in INTEGERS:
        ends = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return literal(ends[operation == "amin"], dtype)


def _cast(text: str, source: torch.dtype, wanted: torch.dtype) -> str:
    if computed_in(source) == wanted:
        return text
    if source.is_floating_point and wanted in INTEGERS:
        return f"truncated({text})"
    return f"{type_of(wanted)}({text})"


class Statements:
    def __init__(self, layout: Layout, operands: Operands) -> None:
        self._layout, self._operands, self._names = layout, operands, operands.names
        self._variables: dict[Any, str] = {}
        self._counts: dict[Buffer, Any] = defaultdict(itertools.count)
        # The loads that run ahead: those for the start of a row, and those for each step's start.
        self.before_steps: list[str] = []
        self.before_each_step: list[str] = []

    def of(self, tasks: Sequence[Task]) -> Lines:
        """No barrier lies between these tasks. Loops of the same length become one."""
        loops = defaultdict(list)
        for task in tasks:
            if is_elementwise_loop(task):
                loops[task.outputs].append(task)
            elif task.is_fold:
                yield from self._fold(task) if task.slots else self._fold_in_rounds(task)
            else:
                for slot in range(task.slots):
                    yield from self._elementwise(task, slot)
        for outputs, fused in loops.items():
            head = f"for (int o = lane; o < {self._operands.size(outputs)}; o += kLanes)"
            yield from block(head, [s for task in fused for s in self._elementwise(task, None)])

    def _variable(self, key: Any, buffer: Buffer) -> str:
        if key not in self._variables:
            self._variables[key] = f"{self._names[buffer]}_{next(self._counts[buffer])}"
        return self._variables[key]

    def _index(self, read: Read) -> Any:
        return read.element(LANE, self._operands.in_source(read.access))

    def _load(self, read: Read, time: str = "t") -> str:
        buffer, row_stride = read.access.buffer, self._operands.in_source(read.access).row_stride
        index = self._operands.complete(buffer, row_stride, self._index(read), time)
        return f"{self._names[buffer]}.load({index})"

    def _loaded_early(self, read: Read) -> str:
        buffer, is_new = read.access.buffer, identity_of(read) not in self._variables
        name, kind = self._variable(identity_of(read), buffer), type_of(buffer.dtype)
        if is_new and buffer.role is Role.FIXED:
            self.before_steps.append(f"const {kind} {name} = {self._load(read)};")
        elif is_new:
            self.before_steps.append(f"{kind} next_{name} = {self._load(read, 'first')};")
            self.before_each_step.append(f"const {kind} {name} = next_{name};")
            self.before_each_step.append(f"next_{name} = {self._load(read, 'ahead')};")
        return name

    def _operand(self, read: Read, wanted: torch.dtype) -> str:
        buffer = read.access.buffer
        dtype = buffer.dtype
        if isinstance(buffer.owner, Constants):
            number = buffer.owner.numbers[read.access.offset]
            if isinstance(number, Size):
                text = self._fitted(
                    _cast(self._operands.number(number), torch.int64, computed_in(dtype)), dtype
                )
            else:
                text = literal(number, dtype)
        elif isinstance(buffer.owner, Positions):
            text = f"float({self._index(read)})"
        elif is_by_value(buffer):
            text = self._names[buffer]
        elif register := self._layout.exchange.registers.get(read):
            text = self._variables[register]
        elif buffer.role is Role.NEXT_STATE and read.slot is not None:
            text = f"{self._names[buffer]}_{read.slot}"
        elif read.is_outside_loops and identity_of(read) in self._layout.early:
            text = self._loaded_early(read)
        else:
            text, dtype = self._load(read), dtype if buffer.is_tensor else dtype_in_scratch(buffer)
        return _cast(text, dtype, wanted)

    @staticmethod
    def _fitted(text: str, dtype: torch.dtype) -> str:
        is_narrow = dtype in HALVES or (dtype in INTEGERS and dtype != torch.int64)
        return f"fitted<{STORED_TYPES[dtype]}>({text})" if is_narrow else text

    def _elementwise(self, task: Task, slot: int | None) -> Lines:
        operation, buffer = task.operation, task.result.buffer
        dtypes = [task.dtype] * len(task.inputs)
        if operation == "where":
            dtypes[0] = torch.bool
        given = [self._operand(Read(task, i, slot, 0), dtype) for i, dtype in enumerate(dtypes)]
        if operation in ("copy", "convert"):
            value = self._fitted(given[0], buffer.dtype) if operation == "convert" else given[0]
        else:
            value = f"op::{_RENAMED.get(operation, operation)}({', '.join(given)})"
        if buffer.role is Role.NEXT_STATE and slot is not None:
            yield f"{self._names[buffer]}_{slot} = {value};"
            return
        if not buffer.is_tensor and buffer.role is not Role.NEXT_STATE:
            name = self._variable(Register(task, slot), buffer)
            yield f"const {type_of(buffer.dtype)} {name} = {value};"
            value = name
        yield from self._store(task, slot, value)

    def _store(self, task: Task, slot: int | None, value: str) -> Lines:
        """Of the lanes that hold a result, the first stores it."""
        buffer, access = task.result.buffer, self._operands.in_source(task.result)
        if not buffer.is_tensor and buffer not in self._layout.places:
            return
        conditions = ["live"] * buffer.is_tensor
        if slot is not None:
            if (owners := (task.outputs - slot * task.at_once) * task.group) < task.lanes:
                conditions.append(f"lane < {owners}")
        elif task.is_fold:
            conditions.append("is_new")
        if task.group > 1:
            conditions.append(f"lane % {min(task.group, WARP)} == 0")
        output = OUTPUT if slot is None else task.output_of(LANE, slot)
        index = access.at(task.result_at(LANE, output), 0)
        index = self._operands.complete(buffer, access.row_stride, index, "t")
        guard = f"if ({' && '.join(conditions)}) " if conditions else ""
        yield f"{guard}{self._names[buffer]}.store({index}, {value});"

    def _fold_in_rounds(self, task: Task) -> Lines:
        """Every lane makes every round, since all of a warp must take part in a shuffle."""
        outputs = self._operands.size(task.outputs)
        output = ROUND * task.at_once + LANE // task.group
        start = [f"const bool is_new = {output} < {outputs};"]
        start += [f"const int o = is_new ? {output} : 0;"]
        head = f"for (int round = 0; {ROUND * task.at_once} < {outputs}; ++round)"
        yield from block(head, [*start, *self._fold(task)])

    def _fold(self, task: Task) -> Lines:
        slots: Sequence[Any] = range(task.slots) or [None]
        sums = {slot: self._variable(Register(task, slot), task.result.buffer) for slot in slots}
        for name in sums.values():
            yield f"{type_of(task.dtype)} {name} = {_identity(task.operation, task.dtype)};"
        place = task.place_in_group(LANE)
        if task.packed is not None:
            yield from block("", self._product(task, self._layout.matrices[task], sums))
        elif task.terms:
            for term, (slot, name) in itertools.product(range(task.terms), sums.items()):
                left = task.depth - term * task.group
                guard = f"if ({place} < {left}) " * (left < task.group)
                yield guard + self._added(task, slot, term, name)
        else:
            head = (
                f"for (int d = {place}; d < {self._operands.size(task.depth)}; d += {task.group})"
            )
            yield "#pragma unroll 4"
            yield from block(head, [self._added(task, s, None, name) for s, name in sums.items()])
        for slot, name in sums.items():
            for bit in range(min(task.group, WARP).bit_length() - 1):
                other = f"neighbours({name}, {1 << bit})"
                yield f"{name} = op::{_JOINS[task.operation]}({name}, {other});"
            yield from self._store(task, slot, name)

    def _added(self, task: Task, slot: Any, term: int | None, name: str, weight: str = "") -> str:
        given = [
            weight if i == task.packed else self._operand(Read(task, i, slot, term), task.dtype)
            for i in range(len(task.inputs))
        ]
        if task.operation == "contract":
            return f"{name} = op::fma({given[0]}, {given[1]}, {name});"
        return f"{name} = op::{_JOINS[task.operation]}({name}, {given[0]});"

    def _product(self, task: Task, matrix: Matrix, sums: dict[Any, str]) -> Lines:
        """Odd and even terms have a sum each, so that no multiplication waits for the last."""
        number = self._layout.distinct_matrices.index(matrix)
        stored, on_chip = matrix.source.buffer.dtype, matrix.in_registers + matrix.in_shared
        whole = task.depth // (task.group * matrix.per_chunk)

        def weights_at(first: int, slot: Any) -> str:
            round_ = ROUND if slot is None else slot
            if first < matrix.in_registers:
                return f"held{number}[{CHUNK * task.rounds + round_}]"
            index = (CHUNK * task.rounds + round_) * task.lanes + LANE
            if first < on_chip:
                return f"near{number}.raw({index + -matrix.in_registers * matrix.stride})"
            return f"far{number}.raw({index})"

        def of_a_chunk(first: int) -> Lines:
            for slot, name in sums.items():
                yield f"const Chunk {name}_weights = {weights_at(first, slot)};"
            term = (CHUNK * task.group + task.place_in_group(LANE)) * matrix.per_chunk + Index("e")
            body = [f"const int d = {term};"]
            for slot, name in sums.items():
                weight = f"element<{STORED_TYPES[stored]}>({name}_weights, e)"
                added = self._added(
                    task, slot, None, f"{name}_parts[e % 2]", _cast(weight, stored, task.dtype)
                )
                body.append(f"if (d < {task.depth}) " * (first >= whole) + added)
            yield "#pragma unroll"
            yield from block(f"for (int e = 0; e < {matrix.per_chunk}; ++e)", body)

        for name in sums.values():
            yield f"{type_of(task.dtype)} {name}_parts[2] = {{}};"
        edges = sorted({0, matrix.in_registers, on_chip, whole, matrix.chunks})
        for first, stop in itertools.pairwise(edges):
            at_once = max(1, (_LOADS_IN_FLIGHT if first >= on_chip else 4) // len(sums))
            yield "#pragma unroll" + f" {at_once}" * (first >= matrix.in_registers)
            yield from block(
                f"for (int chunk = {first}; chunk < {stop}; ++chunk)", of_a_chunk(first)
            )
        for name in sums.values():
            yield f"{name} = {name}_parts[0] + {name}_parts[1];"
