"""Says which part of torch, if any, is recording or transforming a call."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core.private import (
    any_autocast,
    dispatch_modes,
    dual_level_is_open,
    is_legacy_batched,
    tracer_is_on,
    transforms_active,
)
from .._core.tangents import has_tangent

_ORDINARY_TYPES = frozenset([Tensor, torch.nn.Parameter, type(None)])


def watcher_of(tensors: Sequence[Tensor | None]) -> str | None:
    """Names what must see the operators that are called on these tensors.

    Where there is nothing, a shortcut past the dispatcher is safe. Reverse-mode autograd and
    autocast do not count, since each shortcut deals with those two itself.
    """
    if is_dynamo_compiling():
        return "torch.compile"
    if not _ORDINARY_TYPES.issuperset(map(type, tensors)):
        return "a tensor subclass"
    if dispatch_modes():
        return "a dispatch mode"
    if transforms_active():
        return "a torch.func transform"
    if tracer_is_on():
        return "torch.jit.trace"
    if dual_level_is_open() and has_tangent(tensors):
        return "forward-mode differentiation"
    return None


def is_plain_backward(grads: Sequence[Tensor | None]) -> bool:
    """Whether a short operator may take these: nothing differentiates, batches or watches them."""
    if torch.is_grad_enabled() or any_autocast() or watcher_of(grads):
        return False
    for grad in grads:  # noqa: SIM110  (a generator would add to every small step's time)
        if grad is not None and is_legacy_batched(grad):
            return False
    return True


def needs_gradient(tensors: Sequence[Tensor | None]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False
