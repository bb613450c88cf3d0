"""Runs torch's own kernels under autograd, and keeps higher derivatives, which theirs lack."""

from typing import Any

import torch
from torch import Tensor

from .._core import private
from .._core.arguments import Call
from .._core.tangents import has_tangent
from .._ops.call_template import STEP_COUNT, CallTemplate, tensors_of
from .._reference.gradients import reference_gradients
from .._reference.stand_by import without_back_end


def on_torchs_kernels(call: Call) -> list[Tensor]:
    results = without_back_end(call)
    if not results[0].requires_grad:
        return results
    return list(_Switch.apply(CallTemplate(call), results, *results, *tensors_of(call)))


class _Switch(torch.autograd.Function):
    """Passes plain gradients on to torch's backward, and takes all others to the reference."""

    @staticmethod
    def forward(ctx: Any, template: CallTemplate, results: list[Tensor], *tensors: Any) -> Any:
        ctx.template = template
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors[len(results) :])
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        given, needs = [g for g in grads if g is not None], ctx.needs_input_grad[2 + len(grads) :]
        is_mapped = private.transforms_active() or any(map(private.is_legacy_batched, given))
        if not (torch.is_grad_enabled() or is_mapped or has_tangent(given)):
            return None, None, *grads, *[None] * len(needs)
        call = ctx.template.call(ctx.saved_tensors)
        found = iter(reference_gradients(call, grads, needs[:-STEP_COUNT]))
        return None, None, *[None] * len(grads), *[next(found) if need else None for need in needs]
