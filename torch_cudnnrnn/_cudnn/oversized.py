"""Runs more steps or more elements than cuDNN takes in one call, as several calls."""

import torch
from torch import Tensor

from .._core.arguments import Call
from .._core.call import (
    batch_size,
    directions,
    named_weights,
    replace,
    result_shapes,
    through_stack,
)
from .._core.cells import CELLS
from .._core.native import ops
from .._core.sequences import mirrored, through_padding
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


def in_pieces(call: Call) -> list[Tensor]:
    call.input.new_empty(result_shapes(call)[0])  # an impossible size fails now, not hours later
    if call.batch_sizes is not None:
        return through_padding(call, call.batch_sizes, in_pieces)
    steps, batch = call.input.shape[0], batch_size(call)
    most = max(_most_slots(call) // min(steps, MOST_STEPS), 1)
    if batch <= most:
        return _pass_by_pass(call)
    parts = [ops.rnn.default(*_sequences(call, slice(i, i + most))) for i in range(0, batch, most)]
    return [torch.cat(results, 1) for results in zip(*parts, strict=True)]


def _sequences(call: Call, chosen: slice) -> Call:
    return replace(
        call,
        input=call.input[:, chosen],
        states=[state[:, chosen] for state in call.states],
        lengths=None if call.lengths is None else call.lengths[chosen],
        resets=None if call.resets is None else call.resets[:, chosen],
    )


def _pass_by_pass(call: Call) -> list[Tensor]:
    """Only a single direction of a single layer can be cut into runs of steps."""
    passes = named_weights(call)

    def run(index: int, reverse: bool, inputs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        one_way = replace(
            call,
            input=inputs[0],
            states=[state[index : index + 1] for state in call.states],
            weights=list(passes[index].values()),
            num_layers=1,
            bidirectional=False,
            skip_input="weight_ih" not in passes[index],
        )
        output, *finals = _backwards(one_way) if reverse else _forwards(one_way)
        return [output], [final[0] for final in finals]

    outputs, finals = through_stack(call, [call.input], run)
    return [*outputs, *finals]


def _forwards(call: Call) -> list[Tensor]:
    outputs, states = [], call.states
    most = min(MOST_STEPS, max(_most_slots(call) // max(batch_size(call), 1), 1))
    for start in range(0, call.input.shape[0], most):
        piece = call.input[start : start + most]
        lengths = (
            None if call.lengths is None else (call.lengths.long() - start).clamp(0, len(piece))
        )
        resets = None if call.resets is None else call.resets[start : start + most]
        output, *states = ops.rnn.default(
            *replace(call, input=piece, states=states, lengths=lengths, resets=resets)
        )
        outputs.append(output)
    return [torch.cat(outputs), *states]


def _backwards(call: Call) -> list[Tensor]:
    """Mirrors each sequence within its own length, and runs it forwards."""
    resets = None
    if call.resets is not None:
        # A reset lies between its step and the one before, which in the mirror comes after.
        resets = mirrored(call.resets.to(call.input.device), call.lengths).roll(1, 0)
        resets[0] = 0
    input = mirrored(call.input, call.lengths)
    output, *finals = _forwards(replace(call, input=input, resets=resets))
    return [mirrored(output, call.lengths), *finals]
