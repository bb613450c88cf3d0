"""Moves a layer's parameters to where cuDNN reads them in place.

Each gets a storage of its own, which is a slice of the block's. So safetensors, torch.export and
whatever else refuses shared memory see ordinary tensors.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._core.back_ends import back_end
from .._core.call import Layout, state_widths, weight_shapes
from .._core.private import has_plain_storage, storage_slice
from .._ops.watchers import watcher_of
from . import runtime
from .block import Block, block_for, shapes_of
from .homes import Home, home_of, mark

# Inductor takes a parameter to be aligned so if its offset in its storage is, and never looks.
_ALIGNMENT = 16


def flatten(weights: Sequence[Any], layout: Layout, bias: bool, layer_by_layer: bool) -> None:
    """Changes where the parameters lie, unless something else may rely on that."""
    first = weights[0]
    if any(type(weight) is not nn.Parameter for weight in weights) or watcher_of(weights):
        return
    if not back_end(first).forward or not _can_move(weights, layout, bias):
        return
    for part, its_layout in (
        _layers(weights, layout, bias) if layer_by_layer else [(weights, layout)]
    ):
        if block := block_for(part, Home(its_layout, bias, first.dtype)):
            _move(part, block)


def _can_move(weights: Sequence[Tensor], layout: Layout, bias: bool) -> bool:
    kinds = {(w.dtype, w.device, w.layout, w.is_inference()) for w in weights}
    if len(kinds) > 1 or weights[0].layout != torch.strided:
        return False
    elements = sum(math.prod(shape) for _, shape in weight_shapes(layout))
    return (
        [weight.shape for weight in weights] == shapes_of(layout, bias)
        # Smaller ones' storages could start at one address, and torch.export would merge them.
        and all(weight.nbytes >= _ALIGNMENT for weight in weights)
        and len({weight.data_ptr() for weight in weights}) == len(weights)
        and all(_owns_its_memory(weight, elements) for weight in weights)
        and not runtime.capturing_graph(weights[0].device)
    )


def _owns_its_memory(weight: Tensor, block_elements: int) -> bool:
    """Whether it lies alone or in an earlier block, not in a sharded model's or a shared buffer."""
    storage = weight.untyped_storage()
    fits = storage.nbytes() in (weight.nbytes, block_elements * weight.element_size())
    return home_of(weight) is not None or (fits and storage.resizable())


def _layers(
    weights: Sequence[Tensor], layout: Layout, bias: bool
) -> Iterator[tuple[Sequence[Tensor], Layout]]:
    single = layout._replace(num_layers=1)
    width = state_widths(layout.cell, layout.hidden_size, layout.proj_size)[0]
    for _ in range(layout.num_layers):
        count = len(shapes_of(single, bias))
        yield weights[:count], single
        weights = weights[count:]
        single = single._replace(input_size=width * (1 + layout.bidirectional), skip_input=False)


def _move(weights: Sequence[Tensor], block: Block) -> None:
    if _lie_in(block, weights):
        return
    # An ordinary parameter may be trained later, whatever the mode is now.
    with torch.inference_mode(weights[0].is_inference()), torch.no_grad():
        for weight, view in zip(weights, block.filled(weights), strict=True):
            # Torch's own kernels look for the whole block in the first weight's storage.
            weight.data = view if runtime.load_failure() else _on_a_slice(view, _ALIGNMENT)
            mark(weight.untyped_storage(), block.home)


def _lie_in(block: Block, weights: Sequence[Tensor]) -> bool:
    """Being neighbours is not enough: a GPU's allocator puts small tensors end to end."""
    pairs = zip(weights, block.offsets, strict=True)
    starts = {weight.data_ptr() - offset * weight.element_size() for weight, offset in pairs}
    is_ours = all(home_of(weight) == block.home for weight in weights)
    is_torchs = block.home.bias and len({w.untyped_storage().data_ptr() for w in weights}) == 1
    are_aligned = all(w.untyped_storage().data_ptr() % _ALIGNMENT == 0 for w in weights)
    are_dense = all(weight.is_contiguous() for weight in weights)
    return len(starts) == 1 and (is_ours or is_torchs) and are_aligned and are_dense


def _on_a_slice(tensor: Tensor, alignment: int) -> Tensor:
    """The same memory, under a storage that ends with it and starts at most `alignment` before."""
    start = int(tensor.storage_offset()) * tensor.element_size()
    lead = start % alignment
    storage = storage_slice(tensor.untyped_storage(), start - lead, start + tensor.nbytes)
    offset = lead // tensor.element_size()
    return tensor.new_empty(0).set_(storage, offset, tensor.shape, tensor.stride())


def fill_its_storage(weight: Tensor) -> None:
    """Takes a state dict's alias of a weight, since safetensors refuses even a few spare bytes."""
    if not has_plain_storage(weight) or weight.is_meta or not weight.is_contiguous():
        return
    lead, home = weight.storage_offset() * weight.element_size(), home_of(weight)
    if 0 < lead < _ALIGNMENT and weight.untyped_storage().nbytes() == lead + weight.nbytes:
        with torch.inference_mode(weight.is_inference()):
            weight.data = _on_a_slice(weight, 1)
        if home:
            mark(weight.untyped_storage(), home)
