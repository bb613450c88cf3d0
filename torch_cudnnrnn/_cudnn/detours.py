"""Calls that one cuDNN call cannot serve.

A detour is a differentiable function of the call. It keeps no reserve, so backward runs it again.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .._core.arguments import BackwardArguments, Call
from .._core.call import differentiable, initial_states, map_differentiable, replace
from .._core.listening import note
from .._core.native import ops
from .._core.private import autograd_inside_kernel
from .._reference.rnn import reference
from .._reference.stand_by import torch_can_express, warn_off_cudnn, without_back_end
from . import oversized, probe, runtime
from .driver import CELLS, STANDARD

Detour = Callable[[Call], list[Tensor]]


def find_detour(call: Call, math_type: int, training: bool) -> Detour | None:
    failure = runtime.load_failure()
    if failure or not torch.backends.cudnn.enabled:
        return _off_cudnn(call, failure or "torch.backends.cudnn.enabled is False", True)
    if call.cell not in CELLS or call.proj_size == call.hidden_size:
        ops.check.default(*call)
        lacking = "projection to the full width" if call.cell in CELLS else f"cell {call.cell}"
        return _off_cudnn(call, f"cuDNN has no {lacking}", False)
    if call.input.dtype == torch.bfloat16 and not runtime.supports_bfloat16(call.input.device):
        note("Takes a detour through float32, since this GPU or this cuDNN has no bfloat16.")
        return _in_float32
    if fault := probe.fault(call, STANDARD, math_type, training):
        # Torch's own kernels call cuDNN too, so they must pass the same test.
        return _off_cudnn(call, fault, probe.torch_is_right(call, training))
    if oversized.is_too_large(call):
        note("Takes a detour in pieces, since it is larger than one cuDNN call can be.")
        return oversized.in_pieces
    return None


def _off_cudnn(call: Call, reason: str, torch_may_serve: bool) -> Detour:
    warn_off_cudnn(reason)
    on_torch = torch_may_serve and torch_can_express(call)
    runner = "torch's own kernels" if on_torch else "a loop in plain PyTorch"
    note(f"Takes a detour through {runner}, since {reason}.")
    return without_back_end if on_torch else reference


def _in_float32(call: Call) -> list[Tensor]:
    results = ops.rnn.default(*map_differentiable(call, Tensor.float))
    return [result.to(call.input.dtype) for result in results]


def run_detour(detour: Detour, call: Call) -> list[Tensor]:
    ops.check.default(*call)
    with torch.no_grad(), torch.autocast(call.input.device.type, enabled=False):
        return [result.contiguous() for result in detour(call)]


def detour_gradients(call: Call, backward: BackwardArguments) -> list[Tensor]:
    # Torch's switches may have changed since forward; any route gives the same function.
    detour = find_detour(call, runtime.math_type(call.input.dtype), training=True)
    detour = detour or (lambda call: ops.rnn.default(*call))
    with autograd_inside_kernel(), torch.autocast(call.input.device.type, enabled=False):
        call = map_differentiable(replace(call, states=initial_states(call)), Tensor.detach)
        wants = [backward.wants_input] + [backward.wants_states] * len(call.states)
        wants += [backward.wants_weights] * len(call.weights)
        leaves = [
            t.requires_grad_() for t, want in zip(differentiable(call), wants, strict=True) if want
        ]
        if not leaves:
            return []
        results = detour(call)
        given = zip(results, (backward.grad_output, backward.grad_h, backward.grad_c), strict=False)
        grads = [torch.zeros_like(result) if grad is None else grad for result, grad in given]
        found = torch.autograd.grad(results, leaves, grads, materialize_grads=True)
    return [grad.clone(memory_format=torch.contiguous_format) for grad in found]
