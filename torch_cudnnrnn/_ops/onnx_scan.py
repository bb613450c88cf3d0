"""Writes a layer as ONNX's Scan, for what its recurrent nodes cannot express."""

from typing import Any

import torch
from torch import Tensor

from .._core import private
from .._core.arguments import Call
from .._core.call import initial_states, named_weights, through_stack
from .._reference.cells import STEPS, Variation, Weights, input_product
from .._reference.rnn import reference, step_masks


def as_onnx_scans(call: Call, kind: Variation) -> list[Tensor]:
    """The TorchScript exporter has no Scan, and gets the loop at its present length."""
    if private.is_tracing() or private.for_scan("scan_op") is None:
        return reference(call, kind)
    starts, passes = initial_states(call), named_weights(call)

    def run(index: int, reverse: bool, inputs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        states = [state[index] for state in starts]
        *finals, output = _direction(call, kind, passes[index], inputs[0], states, reverse)
        return [output], finals

    outputs, finals = through_stack(call, [call.input], run)
    return [*outputs, *finals]


def _direction(
    call: Call, kind: Variation, weights: Weights, x: Tensor, states: list[Tensor], reverse: bool
) -> list[Tensor]:
    """Returns the final states, then the output."""
    inside, anew = step_masks(call, reverse)
    xs = [input_product(call.cell, x, weights), *[m for m in (inside, anew) if m is not None]]
    roles, count = [role for role in weights if not role.endswith("_ih")], len(states)

    def body(*given: Tensor) -> list[Tensor]:
        old, (from_input, *masks) = list(given[:count]), given[count : count + len(xs)]
        own = dict(zip(roles, given[count + len(xs) :], strict=True))
        previous = old if anew is None else [torch.where(masks[-1], 0, state) for state in old]
        new = STEPS[call.cell](from_input, previous[0], previous, own, kind)
        if inside is None:
            return [*new, new[0].clone()]
        kept = [torch.where(masks[0], *pair) for pair in zip(new, old, strict=True)]
        return [*kept, torch.where(masks[0], new[0], 0)]

    def fresh(tensor: Tensor) -> Any:
        """Torch's scan refuses aliases. ONNX has no gradients, and with them it refuses masks."""
        return tensor.detach().clone(memory_format=torch.contiguous_format)

    *finals, output = private.for_scan("scan_op")(
        body,
        [*map(fresh, states)],
        [fresh(x.flip(0) if reverse else x) for x in xs],
        tuple(fresh(weights[role]) for role in roles),
    )
    return [*finals, output.flip(0) if reverse else output]
