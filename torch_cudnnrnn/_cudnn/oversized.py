"""Runs more steps or more elements than cuDNN takes in one call, as several calls."""

import functools

import torch
from torch import Tensor

from .._core.arguments import Call
from .._core.call import batch_size, directions, replace, result_shapes
from .._core.cells import CELLS
from .._core.sequences import through_padding
from .passes import Run, pass_by_pass, some_steps
from .reserve_bound import MOST_SLOTS_PER_STEP

MOST_STEPS = 65535
MOST_ELEMENTS = 2**31 - 1  # cuDNN counts in 32 bits


def _most_slots(call: Call) -> int:
    """How large steps * batch may be. The gates inside cuDNN are usually its widest array."""
    per_unit = directions(call) * max(CELLS[call.cell].gates, call.num_layers)
    width = max(call.input.shape[-1], per_unit * call.hidden_size, 1)
    return max(MOST_ELEMENTS // width // (1 if call.resets is None else MOST_SLOTS_PER_STEP), 1)


def is_too_large(call: Call) -> bool:
    """A malformed call does not count as too large, so that validation gets to refuse it."""
    shape, sizes = call.input.shape, call.batch_sizes
    if sizes is None and len(shape) == 3:
        steps, batch = shape[0], shape[1]
    elif sizes is not None and sizes.dim() == 1 and shape and call.states:
        steps, batch = sizes.shape[0], call.states[0].shape[1] if call.states[0].dim() == 3 else 0
    else:
        return False
    return steps > MOST_STEPS or steps * batch > _most_slots(call)


def in_pieces(call: Call, run: Run) -> list[Tensor]:
    call.input.new_empty(result_shapes(call)[0])  # an impossible size fails now, not hours later
    if call.batch_sizes is not None:
        return through_padding(call, call.batch_sizes, functools.partial(in_pieces, run=run))
    steps, batch = call.input.shape[0], batch_size(call)
    most = max(_most_slots(call) // min(steps, MOST_STEPS), 1)
    if batch <= most:
        return pass_by_pass(call, functools.partial(_in_runs_of_steps, run=run))
    parts = [run(_sequences(call, slice(i, i + most))) for i in range(0, batch, most)]
    return [torch.cat(results, 1) for results in zip(*parts, strict=True)]


def _sequences(call: Call, chosen: slice) -> Call:
    return replace(
        call,
        input=call.input[:, chosen],
        states=[state[:, chosen] for state in call.states],
        lengths=None if call.lengths is None else call.lengths[chosen],
        resets=None if call.resets is None else call.resets[:, chosen],
    )


def _in_runs_of_steps(call: Call, run: Run) -> list[Tensor]:
    outputs, states = [], call.states
    most = min(MOST_STEPS, max(_most_slots(call) // max(batch_size(call), 1), 1))
    for start in range(0, call.input.shape[0], most):
        output, *states = run(some_steps(call, start, start + most, states))
        outputs.append(output)
    return [torch.cat(outputs), *states]
