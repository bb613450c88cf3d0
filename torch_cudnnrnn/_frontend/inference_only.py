"""Runs a call without a reserve space, and explains itself if a gradient is asked for later."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.arguments import Call
from .._core.call import map_differentiable
from .._core.native import ops
from .._core.tangents import has_tangent
from .._ops.kernels import refuse_gradient
from .stack import run_flat_call


class _GradientTrap(torch.autograd.Function):
    """A -0.0 that depends on its inputs. Adding it changes no value, but sets the trap."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor) -> Tensor:
        return tensor.new_full((), -0.0)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        refused: Tensor = ops.refuse_gradient.default(grad, ctx.saved_tensors[0])
        return refused


def run_for_inference(call: Call, sources: Sequence[Tensor]) -> list[Tensor]:
    """`sources` are the tensors that the call's were cut from."""
    if has_tangent(sources):
        refuse_gradient()
    if not torch.is_grad_enabled():
        return run_flat_call(call, None)
    results = run_flat_call(map_differentiable(call, Tensor.detach), None)
    traps = [_GradientTrap.apply(source) for source in sources if source.requires_grad]
    if not traps:
        return results
    trap = sum(traps[1:], traps[0])
    return [result + trap for result in results]
