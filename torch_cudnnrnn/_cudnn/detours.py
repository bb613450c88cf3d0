"""Calls that one cuDNN call cannot serve, or only slowly.

A detour is a differentiable function of the call, and of a function that runs simpler calls. Inside
an operator it keeps no reserve, so backward runs it again.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .._core.arguments import BackwardArguments, Call
from .._core.call import differentiable, initial_states, map_differentiable, replace
from .._core.listening import note
from .._core.native import ops
from .._core.private import any_autocast, autograd_inside_kernel
from .._core.sequences import through_padding
from .._reference.rnn import reference
from .._reference.stand_by import torch_can_express, warn_off_cudnn
from . import algorithms, clipping, oversized, padded, probe, runtime
from .block import cast_into_block
from .driver import CELLS, STANDARD
from .first_order import on_torchs_kernels
from .passes import Run, pass_by_pass, some_steps

Detour = Callable[[Call, Run], list[Tensor]]


class _ThisThread(threading.local):
    is_ruled_out = False


_this_thread = _ThisThread()


@contextlib.contextmanager
def ruled_out() -> Iterator[None]:
    """For a call that is known to need no detour."""
    before, _this_thread.is_ruled_out = _this_thread.is_ruled_out, True
    try:
        yield
    finally:
        _this_thread.is_ruled_out = before


def find_detour(
    call: Call, math_type: int, training: bool, pads: bool | None = None
) -> Detour | None:
    if _this_thread.is_ruled_out:
        return None
    failure = runtime.load_failure()
    if failure or not runtime.enabled():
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
    if algorithms.needs_float32(call, math_type, training):
        note("Takes a detour through float32, since cuDNN's fastest kernel is wrong at this size.")
        return _in_float32
    if call.clip_min is not None:
        return _for_clipping(call, training)
    if pads is not False and padded.serves(call, training, at_any_size=bool(pads)):
        note("Its stretches are padded to one full batch, which a persistent algorithm can take.")
        return padded.in_columns
    return None


def _off_cudnn(call: Call, reason: str, torch_may_serve: bool) -> Detour:
    warn_off_cudnn(reason)
    on_torch = torch_may_serve and torch_can_express(call)
    runner = "torch's own kernels" if on_torch else "a loop in plain PyTorch"
    note(f"Takes a detour through {runner}, since {reason}.")
    return lambda call, _: on_torchs_kernels(call) if on_torch else reference(call)


def _for_clipping(call: Call, training: bool) -> Detour | None:
    ops.check.default(*call)
    if call.resets is not None and clipping.clips_zero(call):
        return _off_cudnn(call, "cuDNN would clip the zeros that a reset leaves", False)
    if call.input.numel() and clipping.may_clip_on_entry(call, training):
        note("Takes its first step apart, since cuDNN might clip the initial c.")
        return _first_step_apart
    return None


def _first_step_apart(call: Call, run: Run) -> list[Tensor]:
    def forwards(one_way: Call) -> list[Tensor]:
        first, *states = reference(some_steps(one_way, 0, 1, one_way.states))
        if len(one_way.input) == 1:
            return [first, *states]
        with ruled_out():
            rest, *states = run(some_steps(one_way, 1, None, states))
        return [torch.cat([first, rest]), *states]

    if call.batch_sizes is None:
        return pass_by_pass(call, forwards)
    return through_padding(call, call.batch_sizes, lambda full: pass_by_pass(full, forwards))


def _in_float32(call: Call, run: Run) -> list[Tensor]:
    return [result.to(call.input.dtype) for result in run(cast_into_block(call, torch.float32))]


def take(detour: Detour, call: Call, run: Run) -> list[Tensor]:
    ops.check.default(*call)
    if not any_autocast():
        return detour(call, run)
    with torch.autocast(call.input.device.type, enabled=False):
        return detour(call, run)


def take_without_gradients(detour: Detour, call: Call, run: Run) -> list[Tensor]:
    with torch.no_grad():
        return [result.contiguous() for result in take(detour, call, run)]


def _through_the_operator(call: Call) -> list[Tensor]:
    results: list[Tensor] = ops.rnn.default(*call)
    return results


def detour_gradients(call: Call, backward: BackwardArguments) -> list[Tensor]:
    # Torch's switches may have changed since forward; any route gives the same function.
    detour = find_detour(call, runtime.math_type(call.input.dtype), training=True)
    with autograd_inside_kernel(), torch.autocast(call.input.device.type, enabled=False):
        call = map_differentiable(replace(call, states=initial_states(call)), Tensor.detach)
        wants = [backward.wants_input] + [backward.wants_states] * len(call.states)
        wants += [backward.wants_weights] * len(call.weights)
        leaves = [
            t.requires_grad_() for t, want in zip(differentiable(call), wants, strict=True) if want
        ]
        if not leaves:
            return []
        results = detour(call, _through_the_operator) if detour else _through_the_operator(call)
        given = zip(results, (backward.grad_output, backward.grad_h, backward.grad_c), strict=False)
        grads = [torch.zeros_like(result) if grad is None else grad for result, grad in given]
        found = torch.autograd.grad(results, leaves, grads, materialize_grads=True)
    return [grad.clone(memory_format=torch.contiguous_format) for grad in found]
