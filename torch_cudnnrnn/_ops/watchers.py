"""Tells plain eager calls from those that some part of torch is recording or transforming."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.private import (
    any_autocast,
    dispatch_modes,
    dual_level_is_open,
    is_tracing,
    transforms_active,
)
from .._core.tangents import has_tangent

_PLAIN = frozenset([Tensor, torch.nn.Parameter, type(None)])


def is_plain(tensors: Sequence[Tensor | None]) -> bool:
    """Whether only reverse-mode autograd can be watching these tensors."""
    return is_unwatched(tensors) and not any_autocast()


def is_unwatched(tensors: Sequence[Tensor | None]) -> bool:
    """As `is_plain`, for tensors that autocast is done with."""
    return not (
        torch.compiler.is_dynamo_compiling()
        or not _PLAIN.issuperset(map(type, tensors))
        or dispatch_modes()
        or transforms_active()
        or is_tracing()
        or (dual_level_is_open() and has_tangent(tensors))
    )


def needs_gradient(tensors: Sequence[Tensor | None]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False
