"""The CPU's target: the part of a loop that is one call of the interpreter."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ...._core.native import ops
from ...errors import NotNativeError
from ...graph.loop import Loop
from ...graph.nodes import Node
from ...program.dtypes import INTEGERS
from ...program.instructions import Check, Constants, Positions, Program
from ...program.views import Buffer, Role
from ...sizes import Size, Sizes, resolved, typical
from ..placement import Placement
from ..target import Values
from .encode import encode
from .fusion import fused
from .layout import is_better_across_rows, with_gathered_operands
from .memory import with_shared_scratch, without_copies
from .products import with_products
from .selection import real_type, with_interpreters_operations

# Off the cycle, larger weights are torch's: each of our threads would pack its own copy.
_MOST_WEIGHTS = 1 << 21
_MOST_SIZES_KEPT = 16
_READ = (Role.FIXED, Role.STREAM, Role.STATE)
_WRITTEN = (Role.RESULT, Role.RESERVE, Role.ROW_TOTAL, Role.TOTAL, Role.STATE)
_run_program = ops.run_program.default.op


def _has_large_weights(node: Node) -> bool:
    is_product = node.name in ("mm", "addmm")
    weights = (
        [node] if node.op == "total" else [n for n in node.inputs if is_product and not n.varying]
    )
    return any(typical(n.numel) > _MOST_WEIGHTS for n in weights)


def _for_interpreter(program: Program, real: torch.dtype) -> tuple[Program, bool]:
    """Runs the passes, and says whether the result is laid out across the rows."""
    selected = with_interpreters_operations(program, real)
    along = without_copies(fused(with_products(selected)), across_rows=False)
    along = with_shared_scratch(along, real)
    if not is_better_across_rows(along):
        return along, False
    across = without_copies(with_gathered_operands(fused(selected)), across_rows=True)
    return with_shared_scratch(across, real), True


class InterpretedLoop:
    runs_programs: ClassVar[bool] = True
    block_bytes: ClassVar[int] = 4 << 20  # so that torch's stages stay in cache
    launches, schedule = 0, ""
    sources: tuple[str, ...] = ()

    def __init__(self, loop: Loop, axes: Mapping[Node, Any]) -> None:
        placement = Placement(loop, axes, _has_large_weights)
        self.nodes, self.program = placement.nodes, placement.program
        self.axes: Mapping[Node, Any] = placement.axes
        self.dtype = real_type(self.program)
        self.summary = f"Native, in {str(self.dtype).removeprefix('torch.')}"
        final, across_rows = _for_interpreter(self.program, self.dtype)

        words = encode(final, across_rows)
        self._words = np.array([0 if isinstance(word, Size) else word for word in words], np.int64)
        self._places: dict[Size, list[int]] = {}
        for index, word in enumerate(words):
            if isinstance(word, Size):
                self._places.setdefault(word, []).append(index)
        self._by_sizes: dict[Sizes, tuple[Tensor, list[Any]]] = {}

        self._read = [buffer for buffer in final.buffers if buffer.role in _READ]
        self._written = [buffer for buffer in final.buffers if buffer.role in _WRITTEN]
        self.inputs, self.outputs = (
            [b.owner for b in buffers if b.is_tensor and isinstance(b.owner, Node)]
            for buffers in (self._read, self._written)
        )
        self._from_torch = [
            (index, buffer.owner, not buffer.is_tensor, buffer.dtype != buffer.owner.dtype)
            for index, buffer in enumerate(self._read)
            if isinstance(buffer.owner, Node)
        ]

    def at(self, sizes: Sizes) -> tuple[Tensor, list[Any]]:
        """The words, and the inputs that the program brings along, with None for the others."""
        if (found := self._by_sizes.get(sizes)) is None:
            words = self._words.copy()
            for size, places in self._places.items():
                words[places] = size.at(sizes)
            found = torch.from_numpy(words), [self._own(buffer, sizes) for buffer in self._read]
            if len(self._by_sizes) >= _MOST_SIZES_KEPT:
                self._by_sizes.clear()
            self._by_sizes[sizes] = found
        return found

    def _own(self, buffer: Buffer, sizes: Sizes) -> Tensor | None:
        stored = torch.int64 if buffer.dtype in INTEGERS else self.dtype
        if isinstance(buffer.owner, Constants):
            numbers = resolved(tuple(buffer.owner.numbers), sizes)
            return torch.tensor(numbers, dtype=buffer.dtype, device="cpu").to(stored)
        if isinstance(buffer.owner, Positions):
            return torch.arange(resolved(buffer.width, sizes), dtype=stored, device="cpu")
        return None

    def run(
        self, values: Values, states: dict[Node, Tensor], steps: int, reverse: bool, sizes: Sizes
    ) -> None:
        words, own = self.at(sizes)
        inputs = own.copy()
        for index, node, is_state, converted in self._from_torch:
            tensor = (states if is_state else values)[node]
            inputs[index] = tensor.to(self._read[index].dtype) if converted else tensor
        results = _run_program(words, inputs, steps, reverse, self.dtype is torch.float64)
        for buffer, result in zip(self._written, results, strict=True):
            node = buffer.owner
            if not isinstance(node, Check):
                found = result if result.dtype is node.dtype else result.to(node.dtype)
                (states if buffer.role is Role.STATE else values)[node] = found
            elif result.item():
                raise NotNativeError(node.failure, uncertain=True)
