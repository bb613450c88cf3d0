"""A scan in an exported program is torch's own, so that ours never becomes a stored format."""

from __future__ import annotations  # Dynamo cannot evaluate those of inner functions

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._core import private
from ..call import ScanCall
from ..masks import masked, masks_for, with_masks
from ..python_loop import call_step, python_scan
from ..trees import Tensors, leaves, rebuild

_HALF = 2**32
_torch_scan = private.for_scan("scan")


def _fresh(tensor: Tensor) -> Tensor:
    """Torch's scan refuses aliases, and a state whose strides change."""
    return tensor.clone(memory_format=torch.contiguous_format)


def _carried(tensor: Tensor) -> Tensor:
    """With gradients on, torch's scan can only carry reals. These hold every integer exactly."""
    if not torch.is_grad_enabled() or tensor.is_floating_point() or tensor.is_complex():
        return _fresh(tensor)
    if tensor.dtype != torch.int64:
        return _fresh(tensor.to(torch.float64 if tensor.dtype == torch.int32 else torch.float32))
    low = tensor % _HALF
    return torch.stack([(tensor - low) // _HALF, low], -1).double()


def _restored(carried: Tensor, dtype: torch.dtype) -> Tensor:
    if carried.dtype == dtype or dtype.is_floating_point:
        return carried
    if dtype != torch.int64:
        return carried.to(dtype)
    return carried[..., 0].long() * _HALF + carried[..., 1].long()


def _all_restored(carried: Tensors, dtypes: list[torch.dtype]) -> list[Tensor]:
    return [_restored(carried[i], dtype) for i, dtype in enumerate(dtypes)]


def exported_scan(call: ScanCall) -> Any:
    """Returns the leaves of the final state, and the outputs."""
    step, init, xs, lengths, resets, reverse, _, until = call
    states = leaves("init", init)
    masks = masks_for(states, lengths, resets, until)
    inputs = with_masks(states, leaves("xs", xs), lengths, resets, reverse, masks)
    if not states:
        return python_scan(call)

    def flat_step(states: Tensors, x: Tensors) -> tuple[Tensors, Tensors]:
        new, y = call_step(step, init, rebuild(init, iter(states)), rebuild(xs, iter(x)))
        return new, leaves("y", y)

    dtypes = [state.dtype for state in states]

    def body(carried: Tensors, x: Tensors) -> Any:
        given = _all_restored(carried, dtypes)
        new, ys = masked(flat_step, masks)(given, x)
        # Autocast may have narrowed a state.
        new = [t.to(old.dtype) for t, old in zip(new, given, strict=True)]
        return [_carried(state) for state in new], [_carried(y) for y in ys or new[:1]]

    # This step is run only for the structure of y.
    y = call_step(
        step, init, rebuild(init, iter(states)), rebuild(xs, iter([x[0] for x in inputs]))
    )[1]
    given = [x.flip(0) if reverse else _fresh(x) for x in inputs]
    with contextlib.nullcontext() if is_dynamo_compiling() else private.sizes_as_given():
        finals, ys = _torch_scan(body, [_carried(state) for state in states], given)
    ys = _all_restored(ys, [leaf.dtype for leaf in leaves("y", y)])
    return _all_restored(finals, dtypes), rebuild(
        y, iter([y.flip(0) if reverse else y for y in ys])
    )
