"""A stack of layers as scans, for the options that no built-in cell has."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core.arguments import Call
from .._core.call import initial_states, map_differentiable, named_weights, through_stack
from .._core.native import ops
from .._core.private import autocast_is_on, compiling
from .._core.sequences import through_padding
from .._ops.autocast import is_cast
from .._reference.cells import Weights
from .option_step import scan_one_pass
from .stack import check_state_count
from .variants import Variant, check_rates


def run_scanned(
    call: Call,
    variant: Variant,
    gains: list[Weights],
    training: bool,
    between: Callable[[Tensor], Tensor] | None,
    return_states: bool,
) -> list[Tensor]:
    """Returns the output and the final states, and then, if asked, each state after every step."""
    check_rates(variant)
    dtype, device = call.input.dtype, call.input.device.type
    run = functools.partial(_run_stack, variant, gains, training, between, return_states)
    if autocast_is_on(device) and all(map(is_cast, [call.input, *call.states, *call.weights])):
        dtype, call = torch.get_autocast_dtype(device), map_differentiable(call, Tensor.float)
    check_state_count(call)
    if not compiling():
        ops.check.default(*call)
    # As in the engine's own cells, a long sum in half precision is not worth its rounding.
    if call.input.dtype in (torch.float16, torch.bfloat16):
        call = map_differentiable(call, Tensor.float)
    if autocast_is_on(device):
        with torch.autocast(device, enabled=False):
            return [result.to(dtype) for result in run(call)]
    return [result.to(dtype) for result in run(call)]


def _run_stack(
    variant: Variant,
    gains: list[Weights],
    training: bool,
    between: Any,
    return_states: bool,
    call: Call,
) -> list[Tensor]:
    if call.batch_sizes is not None:
        padded = functools.partial(_run_stack, variant, gains, training, between, return_states)
        return through_padding(call, call.batch_sizes, padded)
    starts, passes = initial_states(call), named_weights(call)

    def run(index: int, reverse: bool, inputs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        (x,) = inputs
        weights = passes[index] | {role: gain.to(x.dtype) for role, gain in gains[index].items()}
        states = [state[index] for state in starts]
        final, history = scan_one_pass(
            call, variant, weights, states, x, reverse, training, return_states
        )
        return history[:1], [*final, *history] if return_states else final

    outputs, states = through_stack(call, [call.input], run, between)
    return [*outputs, *states]
