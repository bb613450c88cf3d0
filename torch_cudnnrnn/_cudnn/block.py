"""Lays weights out in one block as cuDNN reads them, so that calls need not copy them."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core.arguments import Call
from .._core.call import Layout, layout_of, plain_call, replace, weight_shapes
from .._core.native import ops
from .._core.private import copy_all
from .._ops.autocast import cast_each
from . import driver, runtime
from .homes import Home, mark


class Block(NamedTuple):
    home: Home
    shapes: list[tuple[int, ...]]
    offsets: list[int]
    elements: int

    def filled(self, weights: Sequence[Tensor]) -> list[Tensor]:
        """Copies of the weights, as views of a new block."""
        make = weights[0].new_empty if self.home.bias else weights[0].new_zeros
        memory = make(self.elements, dtype=self.home.dtype)
        mark(memory.untyped_storage(), self.home)
        views = [
            memory.as_strided(shape, (shape[1], 1) if len(shape) == 2 else (1,), offset)
            for shape, offset in zip(self.shapes, self.offsets, strict=True)
        ]
        copy_all(views, list(weights))
        return views


@functools.lru_cache(256)
def shapes_of(layout: Layout, bias: bool) -> list[tuple[int, ...]]:
    return [shape for _, shape in weight_shapes(layout) if bias or len(shape) == 2]


@functools.lru_cache(256)
def _ask_cudnn(home: Home, device: torch.device) -> Block | None:
    layout, bias, dtype = home
    shapes, one = shapes_of(layout, bias), torch.empty((), dtype=dtype, device=device)
    call = plain_call(layout, one.expand(1, 1, layout.input_size), [], [*map(one.expand, shapes)])
    try:
        offsets = ops.cudnn_weight_offsets.default(
            *replace(call, bias=bias), driver.STANDARD, runtime.DEFAULT_MATH
        )
    except RuntimeError as error:
        if not driver.is_refusal(error):
            raise
        return None
    return Block(home, shapes, offsets[:-1], offsets[-1]) if offsets else None


@functools.lru_cache(256)
def _ask_torch(home: Home, device: torch.device) -> Block | None:
    """Without our library torch's kernels run the layer, and they warn unless it is flat."""
    (cell, layers, hidden, width, bidirectional, proj_size, skip_input), bias, dtype = home
    if skip_input:
        return None
    stock = nn.RNNBase(
        *(cell.upper(), width, hidden, layers, bias),
        bidirectional=bidirectional,
        proj_size=proj_size,
        device="meta",
        dtype=dtype,
    )
    weights = list(stock.to_empty(device=device).parameters())  # That flattens them, if it can.
    if len({weight.untyped_storage().data_ptr() for weight in weights}) > 1:
        return None
    elements = weights[0].untyped_storage().nbytes() // dtype.itemsize
    offsets = [int(weight.storage_offset()) for weight in weights]
    return Block(home, shapes_of(home.layout, bias), offsets, elements)


def block_for(weights: Sequence[Tensor], home: Home) -> Block | None:
    """Returns None for weights that cuDNN would not run, or not in place."""
    device, (layout, bias, dtype) = weights[0].device, home
    if (
        not runtime.enabled()
        or layout.cell not in driver.CELLS
        or layout.proj_size >= layout.hidden_size
        or dtype not in driver.DTYPES
        or (dtype == torch.bfloat16 and not runtime.supports_bfloat16(device))
        or [weight.shape for weight in weights] != shapes_of(layout, bias)
        or any(weight.device != device or weight.layout != torch.strided for weight in weights)
    ):
        return None
    return (_ask_torch if runtime.load_failure() else _ask_cudnn)(home, device)


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, block: Block, *weights: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        return tuple(block.filled(weights))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, *grads  # autograd gives each its weight's dtype


def into_block(call: Call, dtype: torch.dtype) -> Call:
    """Casts the call, with copies of its weights that forward and backward both read in place."""
    block = block_for(call.weights, Home(layout_of(call), call.bias, dtype))
    if block is None:
        return cast_each(call, dtype)
    weights = list(_Cast.apply(block, *call.weights))
    states = [state.to(dtype) for state in call.states]
    return replace(call, input=call.input.to(dtype), states=states, weights=weights)


def cast_into_block(call: Call, dtype: torch.dtype) -> Call:
    """A cast copies the weights anyway, so the copies may as well lie where cuDNN reads them."""
    needed = call.input.dim() > 0 and any(weight.dtype != dtype for weight in call.weights)
    return into_block(call, dtype) if needed else cast_each(call, dtype)
