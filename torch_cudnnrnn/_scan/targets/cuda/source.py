"""Writes a layout as CUDA C++, which depends on neither the length nor the batch.

One kernel takes rows through all their steps. A block has `blockDim.y` rows at a time, each with
its own lanes and scratch. Another lays out the weights for it beforehand.
"""

import functools
from collections.abc import Iterable
from importlib import resources

from ...program.views import Buffer, Role
from .expressions import CHUNK, LANE, ROUND, STORED_TYPES, TERM, Index, from_word, type_of
from .layout import Layout, is_by_value
from .memory import dtype_in_scratch
from .operands import LEADING_WORDS, Operands
from .statements import Lines, Statements, block
from .tasks import WARP

PACKING_THREADS = 256
RUN, PACK = "cudnnrnn_scan", "cudnnrnn_pack"  # as a profiler shows them


@functools.cache
def prelude() -> str:
    return resources.files(__package__).joinpath("prelude.cuh").read_text(encoding="utf-8")


class Source:
    def __init__(self, layout: Layout) -> None:
        self._layout, self.operands = layout, Operands(layout)
        self._names = self.operands.names
        self._barrier = "__syncthreads();" if layout.lanes > WARP else "__syncwarp();"
        # The numbers are known only once the statements have been written.
        rows, packing = [*self._weights(), *self._rows()], [*self._packing()]
        self.words = len(LEADING_WORDS) + len(layout.arguments)
        self.words += len(self.operands.timed) + len(self.operands.numbers)
        lines = [f"constexpr int kLanes = {layout.lanes};", ""]
        lines += [f"struct Arguments {{ Int words[{self.words}]; }};"]
        lines += self._kernel(PACK, PACKING_THREADS, packing) if packing else []
        lines += self._kernel(RUN, layout.threads, rows)
        self.text = prelude() + "\n" + "\n".join(lines) + "\n"

    def _kernel(self, name: str, threads: int, body: Iterable[str]) -> list[str]:
        head = f'extern "C" __global__ void __launch_bounds__({threads}, 1) {name}(Arguments given)'
        return ["", *block(head, [*self._arguments(), *body])]

    def _arguments(self) -> Lines:
        words = (f"given.words[{index}]" for index in range(self.words))
        for name in LEADING_WORDS:
            yield f"const Int {name} = {next(words)};"
        for buffer in self._layout.arguments:
            if is_by_value(buffer):
                value = from_word(next(words), buffer.dtype)
            else:
                use = "input" if buffer.role in (Role.FIXED, Role.STREAM) else "output"
                value = f"{use}<{STORED_TYPES[buffer.dtype]}>({next(words)})"
            yield f"const auto {self._names[buffer]} = {value};"
        for buffer in self.operands.timed:
            yield f"const Int {self._names[buffer]}_step = {next(words)};"
        for number in self.operands.numbers:
            yield f"const Int {self.operands.number(number)} = {next(words)};"

    def _packing(self) -> Lines:
        for matrix in self._layout.distinct_matrices:
            task, source, width = matrix.task, matrix.source, matrix.per_chunk
            term = (CHUNK * task.group + task.place_in_group(LANE)) * width + Index("i") % width
            index = self.operands.in_source(source).at(task.output_of(LANE, ROUND), TERM)
            stored, count = STORED_TYPES[source.buffer.dtype], matrix.chunks * matrix.stride * width
            body = [
                f"const int lane = i / {width} % kLanes, chunk = i / {width * matrix.stride};",
                f"const int round = i / {width} / kLanes % {task.rounds}, d = {term};",
                f"const auto weight = d < {task.depth} ? "
                f"{self._names[source.buffer]}.load({index}) : 0;",
                f"output<{stored}>(packed + {matrix.packed_offset}).store(i, weight);",
            ]
            first, stride = "blockIdx.x * blockDim.x + threadIdx.x", "gridDim.x * blockDim.x"
            yield from block(f"for (int i = {first}; i < {count}; i += {stride})", body)

    def _weights(self) -> Lines:
        yield "const int lane = threadIdx.x & (kLanes - 1);"
        for number, matrix in enumerate(self._layout.distinct_matrices):
            far, held = f"far{number}", matrix.in_registers * matrix.task.rounds
            yield f"const auto {far} = input<Chunk>(packed + {matrix.packed_offset});"
            if held:
                yield f"Chunk held{number}[{held}];"
                yield "#pragma unroll"
                copy = f"held{number}[i] = {far}.raw(i * kLanes + lane);"
                yield from block(f"for (int i = 0; i < {held}; ++i)", [copy])
            if count := matrix.in_shared * matrix.stride:
                start = f"shared_memory + {matrix.shared_offset}"
                yield f"const auto near{number} = scratch<Chunk>({start}, {count});"
                first, stride = "threadIdx.y * kLanes + lane", "blockDim.y * kLanes"
                copy = f"near{number}.store(i, {far}.raw(i + {held * self._layout.lanes}));"
                yield from block(f"for (int i = {first}; i < {count}; i += {stride})", [copy])
        if self._layout.shared_weights:
            yield "__syncthreads();"

    def _scratch(self, buffer: Buffer) -> str:
        place = self._layout.places[buffer]
        start = f"{'own_shared' if place.is_shared else 'own_global'} + {place.offset}"
        start += f" + n % 2 * {place.bytes}" * (place.copies == 2)
        made = f"scratch<{STORED_TYPES[dtype_in_scratch(buffer)]}>({start}, {place.elements})"
        return f"const auto {self._names[buffer]} = {made};"

    def _rows(self) -> Lines:
        layout = self._layout
        if layout.shared_per_row:
            start = f"{layout.shared_weights} + threadIdx.y * {layout.shared_per_row}"
            yield f"char* const own_shared = shared_memory + {start};"
        if layout.global_per_row:
            start = f"(Int(blockIdx.x) * blockDim.y + threadIdx.y) * {layout.global_per_row}"
            yield f"char* const own_global = (char*)workspace + {start};"
        first, stride = "Int(blockIdx.x) * blockDim.y", "Int(gridDim.x) * blockDim.y"
        yield from block(f"for (Int tile = {first}; tile < batch; tile += {stride})", self._row())

    def _row(self) -> Lines:
        layout, statements = self._layout, Statements(self._layout, self.operands)
        yield "// A row beyond the batch repeats the last, so that it reaches every barrier."
        yield "const bool live = tile + threadIdx.y < batch;"
        yield "const Int row = live ? tile + threadIdx.y : batch - 1;"
        for task in layout.first:
            carry = task.result.buffer
            if names := [f"{self._names[carry]}_{slot}" for slot in range(task.slots)]:
                yield f"{type_of(carry.dtype)} {', '.join(names)};"
            else:
                yield self._scratch(carry)
        yield from statements.of(layout.first)

        step = [self._scratch(buffer) for buffer in layout.exchange.lives]
        for number, tasks in enumerate(layout.exchange.levels):
            step += [*[self._barrier] * (number > 0), *statements.of(tasks)]
        if layout.loops:
            yield "const Int first = reverse ? steps - 1 : 0, onward = reverse ? -1 : 1;"
            yield from statements.before_steps
            times = "const Int t = first + n * onward, ahead = n + 1 < steps ? t + onward : t;"
            yield "#pragma unroll 1"
            head = "for (Int n = 0; n < steps; ++n)"
            yield from block(head, [times, *statements.before_each_step, *step])
        else:
            yield from ["constexpr int n = 0;", *step]
        yield from statements.of(layout.last)
        if any(place.copies == 2 for place in layout.places.values()):
            yield self._barrier  # The next row starts with the first copy, which may be in use.
