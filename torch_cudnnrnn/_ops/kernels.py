"""The operators' kernels above the back ends: for autocast, autograd and torch.func."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._core import private
from .._core.arguments import Call, split_backward
from .._core.call import differentiable, initial_states, replace
from .._core.native import ops
from .._core.tangents import has_tangent
from .._reference.stand_by import checked_reference
from .autocast import with_autocast, without_autocast
from .autograd import TransformableForward, run_with_gradients, wanted_reference_gradients
from .call_template import CallTemplate, tensors_of
from .onnx import as_onnx_nodes
from .watchers import needs_gradient


def autocast_kernel(*arguments: Any) -> Sequence[Tensor]:
    return with_autocast(Call(*arguments), without_autocast)


def autograd_kernel(*arguments: Any) -> Sequence[Tensor]:
    call = Call(*arguments)
    # The ONNX exporter's flag is up for every thread.
    traced = type(call.input) is not Tensor and private.dispatch_modes()
    if traced and torch.onnx.is_in_onnx_export():
        return as_onnx_nodes(call)
    tensors = differentiable(call)
    # A jvp staticmethod would get a jvp of a jvp silently wrong.
    if has_tangent(tensors):
        return checked_reference(call)
    if needs_gradient(tensors) or private.below_autograd is None:
        return run_with_gradients(call)
    # AOTInductor turns an empty list into None, and stored programs may hold one.
    if traced and not call.states and call.batch_sizes is None and call.input.dim() == 3:
        arguments = replace(call, states=initial_states(call))
    with private.below_autograd():
        results: list[Tensor] = ops.rnn.default(*arguments)
    return results


def transform_kernel(*arguments: Any) -> Sequence[Tensor]:
    call = Call(*arguments)
    if has_tangent(differentiable(call)):
        return checked_reference(call)
    return list(TransformableForward.apply(CallTemplate(call), *tensors_of(call))[:-2])


def legacy_batched_backward_kernel(*arguments: Any) -> list[Tensor]:
    """Compiled graphs need it, since torch's older vmap cannot loop over lists of tensors."""
    call, backward = split_backward(arguments)[:2]
    grads = [backward.grad_output, backward.grad_h, backward.grad_c]
    wants = (backward.wants_input, backward.wants_states, backward.wants_weights)
    return wanted_reference_gradients(call, grads, wants)


def check_under_vmap(info: Any, in_dims: Sequence[Any], *arguments: Any) -> tuple[None, None]:
    template, call = CallTemplate(Call(*arguments)), Call(*arguments)
    pairs = list(zip(tensors_of(call), tensors_of(Call(*in_dims)), strict=True))
    # Samples differ only in their values, which matter for lengths and resets alone.
    values_differ = any(dim is not None for _, dim in pairs[len(differentiable(call)) :])
    for i in range(info.batch_size if values_differ else min(info.batch_size, 1)):
        ops.check.default(*template.call([t if d is None else t.select(d, i) for t, d in pairs]))
    return None, None


def snapshot_under_vmap(info: Any, in_dims: Sequence[int], tensor: Tensor) -> tuple[Tensor, int]:
    return ops.snapshot.default(tensor), in_dims[0]


def refuse_gradient(grad: Any = None, like: Any = None, message: str | None = None) -> NoReturn:
    raise RuntimeError(
        message or "cudnn_rnn has no gradient with is_training=False; pass is_training=True"
    )
