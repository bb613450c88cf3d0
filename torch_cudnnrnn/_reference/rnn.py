"""The `rnn` operator in plain PyTorch.

Slow, but differentiable to any order and in forward mode, on any device. It takes over wherever
the native kernels cannot serve, and the tests hold them against it.
"""

import torch
from torch import Tensor

from .._core.arguments import Call
from .._core.call import initial_states, map_differentiable, named_weights, through_stack
from .._core.private import autocast_is_on
from .._core.sequences import pinned_to_its_length, through_padding
from .cells import STEPS, Variation, input_product, plain


def reference(call: Call, kind: Variation | None = None) -> list[Tensor]:
    dtype, device = call.input.dtype, call.input.device.type
    if autocast_is_on(device):
        with torch.autocast(device, enabled=False):
            return reference(call, kind)
    if dtype in (torch.float16, torch.bfloat16):
        return [
            result.to(dtype) for result in reference(map_differentiable(call, Tensor.float), kind)
        ]
    if call.batch_sizes is not None:
        return through_padding(call, call.batch_sizes, lambda padded: reference(padded, kind))
    starts, passes = initial_states(call), named_weights(call)

    def run(index: int, reverse: bool, inputs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        states = [state[index] for state in starts]
        output, *finals = _direction(
            call, kind or plain(call), passes[index], inputs[0], states, reverse
        )
        return [output], finals

    outputs, finals = through_stack(call, [call.input], run)
    return [*outputs, *finals]


def step_masks(call: Call, reverse: bool) -> tuple[Tensor | None, Tensor | None]:
    """Where a step is inside its sequence, and where it starts from zero state."""
    device, inside, anew = call.input.device, None, None
    if call.lengths is not None:
        steps = torch.arange(call.input.shape[0], device=device)
        inside = (steps[:, None] < call.lengths.to(device, torch.int64))[..., None]
    if call.resets is not None:
        anew = (call.resets.to(device) != 0)[..., None]
        if inside is not None:
            anew = anew & inside
        if reverse:
            anew = torch.cat([anew[1:], torch.zeros_like(anew[:1])])
    return inside, anew


def _direction(
    call: Call,
    kind: Variation,
    weights: dict[str, Tensor],
    input: Tensor,
    states: list[Tensor],
    reverse: bool,
) -> list[Tensor]:
    inside, anew = step_masks(call, reverse)
    x = input if inside is None else torch.where(inside, input, 0)
    from_input = input_product(call.cell, x, weights)

    steps = list(enumerate(pinned_to_its_length(from_input).unbind()))
    outputs = []
    for t, step_input in steps[::-1] if reverse else steps:
        previous = states if anew is None else [torch.where(anew[t], 0, s) for s in states]
        new = STEPS[call.cell](step_input, previous[0], previous, weights, kind)
        if inside is not None:
            new = [torch.where(inside[t], n, s) for n, s in zip(new, states, strict=True)]
        states = new
        outputs.append(new[0])
    output = torch.stack(outputs[::-1] if reverse else outputs)
    return [output if inside is None else torch.where(inside, output, 0), *states]
