"""Says which part of torch, if any, is recording or transforming a call."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core.private import dispatch_modes, dual_level_is_open, is_tracing, transforms_active
from .._core.tangents import has_tangent

_ORDINARY_TYPES = frozenset([Tensor, torch.nn.Parameter, type(None)])


def watcher_of(tensors: Sequence[Tensor | None]) -> str | None:
    """Names what must see the operators that are called on these tensors.

    Where there is nothing, a shortcut past the dispatcher is safe. Reverse-mode autograd and
    autocast do not count, since each shortcut deals with those two itself.
    """
    if is_dynamo_compiling():
        return "torch.compile"
    for tensor in tensors:
        if type(tensor) not in _ORDINARY_TYPES:
            return "a tensor subclass"
    if dispatch_modes():
        return "a dispatch mode"
    if transforms_active():
        return "a torch.func transform"
    if is_tracing():
        return "torch.jit.trace"
    if dual_level_is_open() and has_tangent(tensors):
        return "forward-mode differentiation"
    return None


def needs_gradient(tensors: Sequence[Tensor | None]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False
