"""The kernels of `frozen_rnn` above the engine: its shapes, and its refusal of derivatives."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._core import private
from .._core.arguments import FrozenCall
from .._core.call import state_widths
from .._core.native import ops
from .._core.tangents import has_tangent
from .cache_tag import tag_compile_caches
from .watchers import needs_gradient

NO_GRADIENT = (
    "a frozen layer has no gradient with respect to its input or hx: "
    "use the model that freeze was given, or detach them"
)


def refuse_transform(*_: Any) -> NoReturn:
    raise RuntimeError(
        "a frozen layer cannot run under torch.func: use the model that freeze was given"
    )


class _WithoutGradient(torch.autograd.Function):
    """Only backward fails, so a model can be served without no_grad."""

    @staticmethod
    def forward(ctx: Any, call: FrozenCall, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.shapes = [tensor.shape for tensor in tensors]
        return tuple(ops.frozen_rnn.default(*call))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        # By an operator, so that a compiler can trace this and fail only if it runs.
        grad = sum((each.sum() for each in grads[1:]), grads[0].sum())
        return None, *[
            ops.refuse_gradient.default(grad, grad.expand(s), NO_GRADIENT) for s in ctx.shapes
        ]


def autograd_kernel(*arguments: Any) -> Sequence[Tensor]:
    call = FrozenCall(*arguments)
    tensors = [call.input, *call.states]
    if has_tangent(tensors):
        raise RuntimeError(NO_GRADIENT)
    if needs_gradient(tensors):
        return list(_WithoutGradient.apply(call, *tensors))
    with private.below_autograd():  # type: ignore[misc]
        results: list[Tensor] = ops.frozen_rnn.default(*call)
    return results


def shapes(*arguments: Any) -> list[Tensor]:
    tag_compile_caches()
    call = FrozenCall(*arguments)
    x, directions = call.input, 2 if call.bidirectional else 1
    for tensor in (call.packed_weights, x, *call.states):
        if tensor.is_meta:  # which sends a real call here, to return uninitialised memory
            raise RuntimeError("a frozen layer: expected CPU tensors, got one on the meta device")
    batch = x.shape[1] if call.batch_sizes is None else call.states[0].shape[1]
    widths = state_widths(call.cell, call.hidden_size, call.proj_size)
    finals = [x.new_empty(call.num_layers * directions, batch, width) for width in widths]
    return [x.new_empty(*x.shape[:-1], directions * widths[0]), *finals]
