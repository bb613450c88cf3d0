"""A generated kernel as the host sees it: its tensors, and its launch."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...errors import KernelError, NotNativeError
from ...overlap import take_partner
from ...program.instructions import Program
from ...program.views import Buffer, Role, View
from ...sizes import Sizes, resolved
from . import gpu
from .expressions import as_word
from .layout import Layout, is_by_value
from .source import PACK, PACKING_THREADS, RUN, Source
from .tasks import ceil_div

_MOST_WORDS = 4096 // 8  # of a kernel's parameters
_MOST_SIZES_KEPT = 16


class _Sized(NamedTuple):
    batch: int
    geometry: gpu.Geometry
    shapes: dict[Buffer, tuple[int, ...]]
    numbers: list[int]


class Kernel:
    def __init__(self, program: Program, device: torch.device, loops: bool) -> None:
        """If it `loops`, its streams have time in front. Otherwise it takes a single step."""
        self._device, self._gpu = device, gpu.gpu_of(device)
        self.limits = self._gpu.limits
        self.layout = layout = Layout(program, self.limits, loops)
        self.inputs = [b for b in layout.arguments if b.role in (Role.FIXED, Role.STREAM)]
        self.outputs = [buffer for buffer in layout.arguments if buffer not in self.inputs]
        self.source = Source(layout)
        if self.source.words > _MOST_WORDS:
            raise NotNativeError("it has more tensors than a kernel can take")
        self._timed = self.source.operands.timed
        self._by_sizes: dict[Sizes, _Sized] = {}

    @functools.cached_property
    def _run(self) -> Any:
        return self._gpu.function(self.source.text, RUN)

    @functools.cached_property
    def _pack(self) -> Any:
        return self._gpu.function(self.source.text, PACK)

    def _at(self, sizes: Sizes) -> _Sized:
        if (found := self._by_sizes.get(sizes)) is None:
            layout, batch = self.layout, resolved(self.layout.batch, sizes)
            _check_bounds(layout, batch, sizes)
            found = _Sized(
                batch,
                self._geometry(batch),
                {buffer: resolved(buffer.shape, sizes) for buffer in layout.arguments},
                [resolved(number, sizes) for number in self.source.operands.numbers],
            )
            if len(self._by_sizes) >= _MOST_SIZES_KEPT:
                self._by_sizes.clear()
            self._by_sizes[sizes] = found
        return found

    def _geometry(self, batch: int) -> gpu.Geometry:
        """Rows share a block only once they outnumber the multiprocessors."""
        layout, least = self.layout, self.layout.least_rows
        rows = min(layout.most_rows, ceil_div(batch, self.limits.multiprocessors * least) * least)
        shared = layout.shared_weights + rows * layout.shared_per_row
        at_once = self._gpu.blocks_at_once(self._run, layout.lanes * rows, shared)
        return gpu.Geometry(min(ceil_div(batch, rows), at_once), layout.lanes, rows, shared)

    def empty(self, buffer: Buffer, sizes: Sizes, steps: int | None = None) -> Tensor:
        shape = self._at(sizes).shapes[buffer]
        shape = shape if steps is None else (steps, *shape)
        return torch.empty(shape, dtype=buffer.dtype, device=self._device)

    def launch(
        self,
        inputs: Sequence[Tensor],
        sizes: Sizes,
        steps: int = 1,
        reverse: bool = False,
        outputs: Sequence[Tensor] | None = None,
    ) -> Sequence[Tensor]:
        """Returns the outputs. Any that are given must be made by `empty`."""
        layout, (batch, geometry, shapes, numbers) = self.layout, self._at(sizes)
        if outputs is None:
            outputs = [
                self.empty(b, sizes, steps if b in self._timed else None) for b in self.outputs
            ]
        given: dict[Buffer, Any] = dict(zip(self.outputs, outputs, strict=True))
        for buffer, tensor in zip(self.inputs, inputs, strict=True):
            given[buffer] = self._readable(buffer, tensor, shapes[buffer], steps)
        # Torch's allocator keeps these from any other use until the stream has passed the launch.
        workspace = self._words(geometry.blocks * geometry.rows * layout.global_per_row)
        packed = self._words(layout.packed_bytes)
        words = [batch, steps, int(reverse), workspace, packed]
        words += [given[buffer] for buffer in layout.arguments]
        words += [*[given[buffer].stride(0) for buffer in self._timed], *numbers]
        if layout.packed_bytes:
            blocks = ceil_div(layout.packed_bytes, 16 * PACKING_THREADS)
            self._gpu.launch(self._pack, gpu.Geometry(blocks, PACKING_THREADS, 1, 0), words)
        if partner := take_partner():
            with self._gpu.side_stream() as stream:
                self._gpu.launch(self._run, geometry, words, stream)
                partner()
        else:
            self._gpu.launch(self._run, geometry, words)
        return outputs

    def _words(self, size: int) -> Tensor | int:
        return torch.empty(size // 2, dtype=torch.int16, device=self._device) if size else 0

    def _readable(self, buffer: Buffer, tensor: Tensor, shape: Any, steps: int) -> Tensor | int:
        """A stream's steps may lie at any distance. All else must be dense."""
        if tensor.dtype is not buffer.dtype:
            tensor = tensor.to(buffer.dtype)
        if is_by_value(buffer):
            return as_word(tensor.item(), buffer.dtype)
        is_timed = buffer in self._timed
        if (
            tensor.shape != ((steps, *shape) if is_timed else shape)
            or tensor.device != self._device
        ):
            raise KernelError(f"a kernel was given {list(tensor.shape)} on {tensor.device}")
        if tensor.is_neg() or not tensor.data_ptr():  # Its memory does not hold its values.
            return tensor.clone(memory_format=torch.contiguous_format)
        if tensor.is_contiguous() or (is_timed and tensor[0].is_contiguous()):
            return tensor
        return tensor.contiguous()


def _check_bounds(layout: Layout, batch: int, sizes: Sizes) -> None:
    """A bad access would end all work on the GPU, so each view is checked before any launch."""
    views: list[View] = [v for part in layout.sections for found in part for v in found.views]
    for view in views:
        moves = [*zip(view.shape, view.strides, strict=True), (batch, view.row_stride)]
        reaches = [(size - 1) * stride for size, stride in resolved(tuple(moves), sizes)]
        offset, width = resolved((view.offset, view.buffer.width), sizes)
        first = offset + sum(reach for reach in reaches if reach < 0)
        last = offset + sum(reach for reach in reaches if reach > 0)
        place = layout.places.get(view.buffer)
        if first < 0 or last >= width or (place and width > place.elements):
            raise KernelError(f"a program reaches {first} to {last} of a buffer of {width}")
