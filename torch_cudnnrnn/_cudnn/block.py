"""Lays weights out in one block as cuDNN reads them, so that calls need not copy them."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core.arguments import Call
from .._core.back_ends import back_end
from .._core.call import Layout, layout_of, plain_call, replace, weight_shapes
from .._core.native import ops
from .._core.private import copy_all
from .._ops.autocast import cast_each
from .._ops.watchers import watcher_of
from . import driver, runtime


class Block(NamedTuple):
    shapes: list[tuple[int, ...]]
    offsets: list[int]
    elements: int

    def filled(self, weights: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """Copies of the weights, as views of a new block."""
        memory = weights[0].new_empty(self.elements, dtype=dtype)
        views = [
            memory.as_strided(shape, (shape[1], 1) if len(shape) == 2 else (1,), offset)
            for shape, offset in zip(self.shapes, self.offsets, strict=True)
        ]
        copy_all(views, list(weights))
        return views


@functools.lru_cache(256)
def _shapes(layout: Layout) -> list[tuple[int, ...]]:
    return [shape for _, shape in weight_shapes(layout)]


@functools.lru_cache(256)
def _ask_cudnn(layout: Layout, device: torch.device, dtype: torch.dtype) -> Block | None:
    shapes, one = _shapes(layout), torch.empty((), dtype=dtype, device=device)
    call = plain_call(layout, one.expand(1, 1, layout.input_size), [], [*map(one.expand, shapes)])
    try:
        offsets = ops.cudnn_weight_offsets.default(*call, driver.STANDARD, runtime.DEFAULT_MATH)
    except RuntimeError as error:
        if not driver.is_refusal(error):
            raise
        return None
    return Block(shapes, offsets, sum(map(math.prod, shapes))) if offsets else None


def _block_for(weights: Sequence[Tensor], layout: Layout, dtype: torch.dtype) -> Block | None:
    """Returns None for weights that cuDNN would not run, or not in place, as without biases."""
    device = weights[0].device
    if (
        runtime.load_failure()
        or not torch.backends.cudnn.enabled
        or layout.cell not in driver.CELLS
        or layout.proj_size >= layout.hidden_size
        or dtype not in driver.DTYPES
        or (dtype == torch.bfloat16 and not runtime.supports_bfloat16(device))
        or [weight.shape for weight in weights] != _shapes(layout)
        or any(weight.device != device or weight.layout != torch.strided for weight in weights)
    ):
        return None
    return _ask_cudnn(layout, device, dtype)


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, block: Block, dtype: torch.dtype, *weights: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        return tuple(block.filled(weights, dtype))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, None, *grads  # autograd gives each its weight's dtype


def cast_into_block(call: Call, dtype: torch.dtype) -> Call:
    """Autocast copies the weights anyway, so the copies may as well lie where cuDNN reads them."""
    needed = call.input.dim() > 0 and any(weight.dtype != dtype for weight in call.weights)
    block = _block_for(call.weights, layout_of(call), dtype) if needed else None
    if block is None:
        return cast_each(call, dtype)
    weights = list(_Cast.apply(block, dtype, *call.weights))
    states = [state.to(dtype) for state in call.states]
    return replace(call, input=call.input.to(dtype), states=states, weights=weights)


def move_into_block(weights: Sequence[Any], layout: Layout) -> None:
    """Changes where the parameters lie, unless something else may rely on that."""
    first = weights[0]
    if any(type(weight) is not nn.Parameter for weight in weights) or watcher_of(weights):
        return
    if not back_end(first).forward:
        return
    block = _block_for(weights, layout, first.dtype)
    if block is None or any(weight.dtype != first.dtype for weight in weights):
        return
    if _lie_in(block, weights):
        return
    size = first.element_size()
    tied = len({weight.data_ptr() for weight in weights}) < len(weights)
    owned = all(_owns_its_memory(weight, block.elements * size) for weight in weights)
    if tied or not owned or runtime.capturing_graph(first.device):
        return
    with torch.inference_mode(False), torch.no_grad():  # the layer may be trained later
        for weight, view in zip(weights, block.filled(weights, first.dtype), strict=True):
            weight.data = view


def _lie_in(block: Block, weights: Sequence[Tensor]) -> bool:
    """Being neighbours is not enough: a GPU's allocator puts small tensors end to end."""
    pairs = zip(weights, block.offsets, strict=True)
    starts = {(w.untyped_storage().data_ptr(), w.storage_offset() - offset) for w, offset in pairs}
    return len(starts) == 1 and all(weight.is_contiguous() for weight in weights)


def _owns_its_memory(weight: Tensor, block_bytes: int) -> bool:
    """Whether it lies alone or in an earlier block, not in a sharded model's or a shared buffer."""
    storage = weight.untyped_storage()
    fits = storage.nbytes() in (weight.nbytes, block_bytes)
    return fits and storage.resizable() and not weight.is_inference()
