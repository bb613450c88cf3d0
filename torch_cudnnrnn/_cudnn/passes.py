"""Takes a stack apart into single directions of single layers, and those into runs of steps."""

from collections.abc import Callable

from torch import Tensor

from .._core.arguments import Call
from .._core.call import named_weights, replace, through_stack
from .._core.sequences import mirrored

Run = Callable[[Call], list[Tensor]]


def pass_by_pass(call: Call, forwards: Run) -> list[Tensor]:
    """Takes a call that is not packed. Each call of `forwards` has one layer and one direction."""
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
        output, *finals = _backwards(one_way, forwards) if reverse else forwards(one_way)
        return [output], [final[0] for final in finals]

    outputs, finals = through_stack(call, [call.input], run)
    return [*outputs, *finals]


def _backwards(call: Call, forwards: Run) -> list[Tensor]:
    """Mirrors each sequence within its own length, and runs it forwards."""
    resets = None
    if call.resets is not None:
        # A reset lies between its step and the one before, which in the mirror comes after.
        resets = mirrored(call.resets.to(call.input.device), call.lengths).roll(1, 0)
        resets[0] = 0
    input = mirrored(call.input, call.lengths)
    output, *finals = forwards(replace(call, input=input, resets=resets))
    return [mirrored(output, call.lengths), *finals]


def some_steps(call: Call, start: int, end: int | None, states: list[Tensor]) -> Call:
    piece, lengths = call.input[start:end], call.lengths
    if lengths is not None:
        lengths = (lengths.long() - start).clamp(0, len(piece))
    resets = None if call.resets is None else call.resets[start:end]
    return replace(call, input=piece, states=states, lengths=lengths, resets=resets)
