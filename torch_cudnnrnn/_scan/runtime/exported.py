"""A scan in an exported program is torch's own, so that ours never becomes a stored format."""

from __future__ import annotations  # Dynamo cannot evaluate those of inner functions

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._core import private
from ..call import ScanCall
from ..masks import Masks, masked, with_masks
from ..python_loop import call_step, python_scan
from ..trees import Tensors, leaves, rebuild

_torch_scan = private.for_scan("scan")


def _fresh(tensor: Tensor) -> Tensor:
    """Torch's scan refuses aliases, and a state whose strides change."""
    return tensor.clone(memory_format=torch.contiguous_format)


def exported_scan(call: ScanCall) -> Any:
    """Returns the leaves of the final state, and the outputs."""
    step, init, xs, lengths, resets, reverse, _ = call
    states, masks = leaves("init", init), Masks(lengths is not None, resets is not None)
    inputs = with_masks(states, leaves("xs", xs), lengths, resets, reverse)
    if not states:
        return python_scan(call)

    def flat_step(states: Tensors, x: Tensors) -> tuple[Tensors, Tensors]:
        new, y = call_step(step, init, rebuild(init, iter(states)), rebuild(xs, iter(x)))
        return new, leaves("y", y)

    def body(states: Tensors, x: Tensors) -> Any:
        new, ys = masked(flat_step, masks)(states, x)
        # Autocast may have narrowed a state.
        return [_fresh(t.to(old.dtype)) for t, old in zip(new, states, strict=True)], [
            _fresh(y) for y in ys or new[:1]
        ]

    # This step is run only for the structure of y.
    y = call_step(
        step, init, rebuild(init, iter(states)), rebuild(xs, iter([x[0] for x in inputs]))
    )[1]
    given = [x.flip(0) if reverse else _fresh(x) for x in inputs]
    with contextlib.nullcontext() if is_dynamo_compiling() else private.sizes_as_given():
        finals, ys = _torch_scan(body, [_fresh(state) for state in states], given)
    return list(finals), rebuild(y, iter([y.flip(0) if reverse else y for y in ys]))
