"""Has every way refuse the changes in place that cuDNN's backward refuses.

Otherwise a program that makes one would run until a race, or some batch, changed the way.
"""

from typing import Any

import torch
from torch import Tensor

from .._core.arguments import Call
from .._core.call import differentiable


def refusing_changes(call: Call, results: list[Tensor]) -> list[Tensor]:
    if not results[0].requires_grad:
        return results
    return [_Kept.apply(results[0], differentiable(call)), *results[1:]]


class _Kept(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, inputs: list[Tensor]) -> Tensor:
        ctx.save_for_backward(alias := output.detach(), *[t.detach() for t in inputs])
        return alias

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        _ = ctx.saved_tensors  # Autograd compares their versions here.
        return grad, None
