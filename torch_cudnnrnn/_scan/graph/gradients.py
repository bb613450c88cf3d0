"""Asks autograd about a trial step, without disturbing the caller's own graph."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core import private


def undisturbed() -> Any:
    """Keeps a trial step from the caller's checkpoint, whose hooks count what autograd saves."""
    if not private.has_saved_tensor_hooks():
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), lambda t: t)


class _Root(torch.autograd.Function):
    """A scalar whose backward hands out the cotangents."""

    @staticmethod
    def forward(ctx: Any, cotangents: Sequence[Tensor], *outputs: Tensor) -> Tensor:
        ctx.cotangents = cotangents
        return torch.zeros((), dtype=torch.float32, device=outputs[0].device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, *ctx.cotangents


def gradients(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], cotangents: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    """Given cotangents of its own, autograd.grad would spend half a second importing SymPy."""
    # A GPU's autograd thread may be waiting for the lock that our caller holds.
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.grad(_Root.apply(cotangents, *outputs), inputs, allow_unused=True)


def graph_behind(stack: list[Any], seen: set[Any]) -> Iterator[Any]:
    """The nodes of autograd that these lead to, without passing those that were `seen`."""
    while stack:
        node = stack.pop()
        if node is not None and node not in seen:
            seen.add(node)
            stack += [earlier for earlier, _ in node.next_functions]
            yield node
