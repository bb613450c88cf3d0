"""A program as the interpreter takes it, with the tensors that it reads and writes."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...._core.native import ops
from ...errors import NotNativeError
from ...graph.nodes import Node
from ...program.dtypes import INTEGERS
from ...program.instructions import Check, Constants, Positions, Program
from ...program.views import Buffer, Role
from ...sizes import Size, Sizes, resolved
from .encode import Packed, encode
from .fusion import fused
from .layout import is_better_across_rows, with_gathered_operands
from .memory import with_shared_scratch, without_copies
from .products import with_products
from .selection import real_type, with_interpreters_operations

_MOST_SIZES_KEPT = 16
_READ = (Role.FIXED, Role.STREAM, Role.STATE)
_WRITTEN = (Role.RESULT, Role.RESERVE, Role.ROW_TOTAL, Role.TOTAL, Role.STATE)
_run_program = ops.run_program.default.op


def _for_interpreter(program: Program, real: torch.dtype) -> tuple[Program, bool]:
    """Runs the passes, and says whether the result is laid out across the rows."""
    selected = with_interpreters_operations(program, real)
    along = without_copies(fused(with_products(selected)), across_rows=False)
    along = with_shared_scratch(along, real)
    if not is_better_across_rows(along):
        return along, False
    across = without_copies(with_gathered_operands(fused(selected)), across_rows=True)
    return with_shared_scratch(across, real), True


class Executable:
    """Its `inputs` and `outputs` are the buffers that stand for nodes."""

    def __init__(self, program: Program) -> None:
        self.dtype = real_type(program)
        final, self._across_rows = _for_interpreter(program, self.dtype)
        self._load(final)

    def with_program(self, final: Program) -> "Executable":
        """Takes a variant of its own `final` program."""
        other = copy.copy(self)
        other._load(final)
        return other

    def _load(self, final: Program) -> None:
        self.final, words = final, encode(final, self._across_rows)
        self._words = np.array([0 if isinstance(word, Size) else word for word in words], np.int64)
        self._places: dict[Size, list[int]] = {}
        for index, word in enumerate(words):
            if isinstance(word, Size):
                self._places.setdefault(word, []).append(index)
        self._by_sizes: dict[Sizes, tuple[Tensor, list[Any]]] = {}

        self._read = [buffer for buffer in final.buffers if buffer.role in _READ]
        self._written = [buffer for buffer in final.buffers if buffer.role in _WRITTEN]
        self.inputs, self.outputs = (
            [buffer for buffer in buffers if isinstance(buffer.owner, Node)]
            for buffers in (self._read, self._written)
        )
        self._from_torch = [
            (index, buffer.dtype != buffer.owner.dtype)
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
        if isinstance(buffer.owner, Packed):
            return buffer.owner.strips
        return buffer.owner if isinstance(buffer.owner, Tensor) else None

    def runner(
        self, sources: Sequence[int | Tensor], timed: int, reverse: bool, sizes: Sizes
    ) -> Callable[[list[Tensor]], list[Tensor]] | None:
        """Works as `run`, with less Python, if there is nothing to convert or to check.

        Each of the `inputs` has a source: a tensor, or an index into the runner's argument. The one
        at `timed` there gives the steps.
        """
        is_plain = self.outputs == self._written and not any(c for _, c in self._from_torch)
        if not is_plain or any(buffer.owner.dtype != self.dtype for buffer in self.outputs):
            return None
        (words, own), is_wide = self.at(sizes), self.dtype is torch.float64
        filled, places = own.copy(), []
        for (index, _), source in zip(self._from_torch, sources, strict=True):
            if isinstance(source, int):
                places.append((index, source))
            else:
                filled[index] = source

        def run(given: list[Tensor]) -> list[Tensor]:
            inputs = filled.copy()
            for index, source in places:
                inputs[index] = given[source]
            return _run_program(words, inputs, given[timed].size(0), reverse, is_wide)  # type: ignore[no-any-return]

        return run

    def run(self, given: Sequence[Tensor], steps: int, reverse: bool, sizes: Sizes) -> list[Tensor]:
        words, own = self.at(sizes)
        inputs, found = own.copy(), []
        for (index, converted), tensor in zip(self._from_torch, given, strict=True):
            inputs[index] = _as_buffer(tensor, self._read[index]) if converted else tensor
        results = _run_program(words, inputs, steps, reverse, self.dtype is torch.float64)
        for buffer, result in zip(self._written, results, strict=True):
            node = buffer.owner
            if not isinstance(node, Check):
                found.append(result if result.dtype is node.dtype else _as_node(result, buffer))
            elif result.item():
                raise NotNativeError(node.failure, uncertain=True)
        return found


def _planes_dim(buffer: Buffer) -> int:
    """Where the real and imaginary parts of a complex tensor lie apart, in front of the rest."""
    return 0 if buffer.role in (Role.FIXED, Role.TOTAL, Role.ROW_TOTAL) else 1


def _as_buffer(tensor: Tensor, buffer: Buffer) -> Tensor:
    if tensor.is_complex():
        tensor = torch.stack([tensor.real, tensor.imag], _planes_dim(buffer))
    return tensor.to(buffer.dtype)


def _as_node(result: Tensor, buffer: Buffer) -> Tensor:
    if buffer.owner.dtype.is_complex:
        result = torch.complex(*result.unbind(_planes_dim(buffer)))
    return result.to(buffer.owner.dtype)
