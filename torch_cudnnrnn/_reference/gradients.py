"""The reference's gradients, which can be differentiated again."""

import contextlib
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._core.arguments import Call
from .._core.call import differentiable, with_differentiable
from .._core.private import autocast_is_on, transforms_active
from .rnn import reference


def pull_back(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    grads: Sequence[Tensor | None],
) -> list[Tensor]:
    """The gradients of `inputs`, given those of the results. None stands for zeros."""

    def filled(results: Sequence[Tensor]) -> list[Tensor]:
        given = zip(results, grads, strict=False)
        return [torch.zeros_like(result) if grad is None else grad for result, grad in given]

    keep_graph, device = torch.is_grad_enabled(), inputs[0].device.type
    # Autocast would reach the derivatives' own products.
    exact = torch.autocast(device, enabled=False) if autocast_is_on(device) else None
    with exact or contextlib.nullcontext():
        # Aliases keep apart inputs that depend on each other, and shed the wrappers of torch.func
        # levels that have ended.
        if transforms_active():
            results, pull = torch.func.vjp(
                lambda *aliases: list(function(*aliases)), *[t.view_as(t) for t in inputs]
            )[:2]
            return list(pull(filled(results)))
        # Not torch.func here, since it refuses to run under saved-tensor hooks.
        with torch.inference_mode(False), torch.enable_grad():
            aliases = [_differentiable_alias(tensor) for tensor in inputs]
            results = function(*aliases)
            used = [
                (r, g) for r, g in zip(results, filled(results), strict=True) if r.requires_grad
            ]
            outputs, cotangents = zip(*used, strict=True)
            found = torch.autograd.grad(
                outputs, aliases, cotangents, create_graph=keep_graph, allow_unused=True
            )
        return [torch.zeros_like(t) if g is None else g for t, g in zip(inputs, found, strict=True)]


def _differentiable_alias(tensor: Tensor) -> Tensor:
    alias = tensor.view_as(tensor)
    return alias if alias.requires_grad else alias.clone().requires_grad_()


def reference_gradients(
    call: Call, grads: Sequence[Tensor | None], wanted: Sequence[bool]
) -> list[Tensor]:
    """The wanted gradients of differentiable(call), given those of the results."""
    tensors = differentiable(call)

    def run(*chosen: Tensor) -> list[Tensor]:
        aliases = iter(chosen)
        pairs = zip(tensors, wanted, strict=True)
        # A view, as in pull_back, since even a constant may be wrapped for a level that has ended.
        given = [next(aliases) if want else tensor.view_as(tensor) for tensor, want in pairs]
        return reference(with_differentiable(call, given))

    return pull_back(run, list(itertools.compress(tensors, wanted)), grads)
