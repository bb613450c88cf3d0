"""What autocast does to a call."""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor

from .._core.arguments import Call
from .._core.back_ends import back_end
from .._core.call import differentiable, map_differentiable, replace
from .._core.native import ops
from .._core.private import autocast_is_on, is_tracing

_MAY_ROUND_MATRICES = "bfloat16_autocast"  # It is kUnderAutocast in csrc/call.h.


def is_cast(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype != torch.float64


def cast_each(call: Call, dtype: torch.dtype) -> Call:
    return map_differentiable(call, lambda tensor: tensor.to(dtype))


def without_autocast(call: Call) -> list[Tensor]:
    device = call.input.device.type
    with (
        torch.autocast(device, enabled=False)
        if autocast_is_on(device)
        else contextlib.nullcontext()
    ):
        results: list[Tensor] = ops.rnn.default(*call)
    return results


def with_autocast(
    call: Call,
    run: Callable[[Call], list[Tensor]],
    cast: Callable[[Call, torch.dtype], Call] = cast_each,
) -> list[Tensor]:
    device = call.input.device.type
    if not autocast_is_on(device) or not all(map(is_cast, differentiable(call))):
        return run(call)  # where dtypes differ, validation names them as the caller gave them
    dtype = working = torch.get_autocast_dtype(device)
    if not back_end(call.input).computes_in_half:
        # Rounded weights would only be widened again, and every call would hold its own copy.
        alike = all(weight.dtype == dtype for weight in call.weights)
        working = dtype if alike else torch.float32
        if torch.is_grad_enabled() and call.input.dtype == working != dtype:
            # Torch keeps only its casts of these, so programs may write to them later.
            call = replace(call, input=call.input.clone(), states=[s.clone() for s in call.states])
        # A stored program may be moved to a GPU, which has no such algorithm.
        is_stored = torch.compiler.is_exporting() or is_tracing()
        if dtype == torch.bfloat16 != working and not is_stored:
            call = replace(call, algorithm=_MAY_ROUND_MATRICES)
    return [result.to(dtype) for result in run(cast(call, working))]
