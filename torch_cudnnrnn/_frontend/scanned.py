"""A stack of layers as scans, for the options that no built-in cell has."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.arguments import Call
from .._core.call import (
    directions,
    initial_states,
    map_differentiable,
    named_weights,
    replace,
    through_stack,
)
from .._core.native import ops
from .._core.private import autocast_is_on, compiling
from .._core.sequences import through_padding
from .._ops.autocast import is_cast
from .._reference.cells import Weights
from .._scan.masks import check_lengths
from .._scan.runtime.explicit import Request, explicit_scan, in_single_launches
from .._scan.targets.choice import generates_kernels
from .inputs import check_state_count
from .option_step import masks_if_zeros_will_do, scan_or_request
from .variants import PLAIN, Variant, check_rates

Scans = Callable[[Sequence[Request]], Sequence[list[Tensor]]]


class _NoKernelError(Exception):
    pass


def _in_any_way(requests: Sequence[Request]) -> Sequence[list[Tensor]]:
    may_overlap = len(requests) == 2 and generates_kernels(requests[0].xs[0])
    found = in_single_launches(requests) if may_overlap else None
    return found or [explicit_scan(*request) for request in requests]


def _only_in_single_launches(requests: Sequence[Request]) -> Sequence[list[Tensor]]:
    if found := in_single_launches(requests):
        return found
    raise _NoKernelError


def run_scanned(
    call: Call,
    variant: Variant,
    gains: list[Weights],
    training: bool,
    between: Callable[[Tensor], Tensor] | None,
    return_states: bool,
    scans: Scans = _in_any_way,
) -> list[Tensor]:
    """Returns the output and the final states, and then, if asked, each state after every step."""
    check_rates(variant)
    dtype, device = call.input.dtype, call.input.device.type
    run = functools.partial(_run_stack, variant, gains, training, between, return_states, scans)
    if autocast_is_on(device) and all(map(is_cast, [call.input, *call.states, *call.weights])):
        dtype, call = torch.get_autocast_dtype(device), map_differentiable(call, Tensor.float)
    check_state_count(call)
    if not compiling():
        _check_without_downloads(call)
    # As in the engine's own cells, a long sum in half precision is not worth its rounding.
    if call.input.dtype in (torch.float16, torch.bfloat16):
        call = map_differentiable(call, Tensor.float)
    if autocast_is_on(device):
        with torch.autocast(device, enabled=False):
            return [result.to(dtype) for result in run(call)]
    return [result.to(dtype) for result in run(call)]


def _check_without_downloads(call: Call) -> None:
    """Validation would copy lengths to the host, which a CUDA graph cannot."""
    lengths = call.lengths
    if lengths is None or lengths.is_cpu or lengths.is_meta:
        ops.check.default(*call)
        return
    ops.check.default(*replace(call, lengths=torch.zeros_like(lengths, device="cpu")))
    check_lengths(lengths, call.input.shape[0])


def in_kernels(call: Call) -> list[Tensor] | None:
    """Runs the built-in cells, unless a layer's steps cannot all go into one launch."""
    gains: list[Weights] = [{}] * (call.num_layers * directions(call))
    try:
        return run_scanned(call, PLAIN, gains, False, None, False, _only_in_single_launches)
    except _NoKernelError:
        return None


def _run_stack(
    variant: Variant,
    gains: list[Weights],
    training: bool,
    between: Any,
    return_states: bool,
    scans: Scans,
    call: Call,
) -> list[Tensor]:
    if call.batch_sizes is not None:
        settings = variant, gains, training, between, return_states, scans
        return through_padding(call, call.batch_sizes, functools.partial(_run_stack, *settings))
    starts, passes = initial_states(call), named_weights(call)
    count, ways = len(starts), directions(call)
    masks = masks_if_zeros_will_do(call, variant)
    waiting: list[list[Tensor]] = []

    def one_pass(index: int, x: Tensor) -> Any:
        weights = passes[index] | {role: gain.to(x.dtype) for role, gain in gains[index].items()}
        states, reverse = [state[index] for state in starts], index % ways == 1
        options = reverse, training, return_states, masks[reverse] if masks else None
        return scan_or_request(call, variant, weights, states, x, *options)

    def run(index: int, reverse: bool, inputs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        if not reverse:  # A layer's directions are started together.
            found = [one_pass(index + way, inputs[0]) for way in range(ways)]
            waiting.extend(found if isinstance(found[0], list) else scans(found))
        results = waiting.pop(0)
        return results[count : count + 1], results if return_states else results[:count]

    outputs, states = through_stack(call, [call.input], run, between)
    return [*outputs, *states]
