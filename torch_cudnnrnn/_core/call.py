"""What follows from a call's arguments, and ways to rearrange them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .arguments import STEP_TENSORS, BackwardArguments, Call
from .cells import CELLS

ALGORITHMS = (
    "auto",
    "standard",
    "persist_static",
    "persist_static_small_h",
    "persist_dynamic",
    "autotune",
)


def weight_roles(has_input_matrix: bool, bias: bool, projected: bool) -> list[str]:
    """The weights of one layer and direction, in torch.nn's order."""
    return (
        (["weight_ih"] if has_input_matrix else [])
        + ["weight_hh"]
        + (["bias_ih", "bias_hh"] if bias else [])
        + (["weight_hr"] if projected else [])
    )


class Layout(NamedTuple):
    """What decides the shapes of a stack's weights."""

    cell: str
    num_layers: int
    hidden_size: int
    input_size: int
    bidirectional: bool
    proj_size: int
    skip_input: bool


def weight_shapes(layout: Layout) -> list[tuple[str, tuple[int, ...]]]:
    """The role and shape of every weight and bias, in torch.nn's order."""
    count, hidden = 2 if layout.bidirectional else 1, layout.hidden_size
    rows = CELLS[layout.cell].gates * hidden
    state = state_widths(layout.cell, hidden, layout.proj_size)[0]
    found = []
    for index in range(layout.num_layers * count):
        first_layer = index < count
        matrices: dict[str, tuple[int, ...]] = {
            "weight_ih": (rows, layout.input_size if first_layer else count * state),
            "weight_hh": (rows, state),
            "weight_hr": (state, hidden),
        }
        roles = weight_roles(not (first_layer and layout.skip_input), True, layout.proj_size > 0)
        found += [(role, matrices.get(role, (rows,))) for role in roles]
    return found


def layout_of(call: Call) -> Layout:
    sizes = (call.num_layers, call.hidden_size, call.input.shape[-1], call.bidirectional)
    return Layout(call.cell, *sizes, call.proj_size, call.skip_input)


def plain_call(layout: Layout, input: Tensor, states: list[Tensor], weights: list[Tensor]) -> Call:
    """Makes a call on a full batch, with biases and without clipping."""
    cell, layers, hidden, _, bidirectional, proj_size, skip_input = layout
    options = (cell, hidden, layers, bidirectional, True, proj_size, skip_input, None, None, False)
    return Call(input, states, weights, None, None, None, *options, "standard")


def state_widths(cell: str, hidden_size: int, proj_size: int) -> list[int]:
    return [proj_size or hidden_size, hidden_size][: CELLS[cell].states]


def options(call: Call) -> tuple[Any, ...]:
    """The call with None in place of its tensors."""
    values: list[Any] = [None, None, None, *call[3:]]
    for i in STEP_TENSORS:
        values[i] = None
    return tuple(values)


def replace(call: Call, **changes: Any) -> Call:
    # Not Call._replace, which torch.compile cannot follow in every release.
    values: list[Any] = [changes.get(name, call[i]) for i, name in enumerate(Call._fields)]
    return Call(*values)


def directions(call: Call) -> int:
    return 2 if call.bidirectional else 1


def differentiable(call: Call) -> list[Tensor]:
    return [call.input, *call.states, *call.weights]


def with_differentiable(call: Call, tensors: Sequence[Tensor]) -> Call:
    first_weight = 1 + len(call.states)
    return Call(tensors[0], list(tensors[1:first_weight]), list(tensors[first_weight:]), *call[3:])


def map_differentiable(call: Call, function: Callable[[Tensor], Tensor]) -> Call:
    return with_differentiable(call, [function(tensor) for tensor in differentiable(call)])


def batch_size(call: Call) -> int:
    return call.input.shape[1] if call.batch_sizes is None else call.states[0].shape[1]


def step_count(call: Call) -> int:
    return (call.input if call.batch_sizes is None else call.batch_sizes).shape[0]


def state_shapes(call: Call, batch: int) -> list[tuple[int, int, int]]:
    widths = state_widths(call.cell, call.hidden_size, call.proj_size)
    return [(call.num_layers * directions(call), batch, width) for width in widths]


def result_shapes(call: Call) -> list[tuple[int, ...]]:
    states = state_shapes(call, batch_size(call))
    return [(*call.input.shape[:-1], directions(call) * states[0][2]), *states]


def initial_states(call: Call) -> list[Tensor]:
    if call.states:
        return call.states
    return [call.input.new_zeros(shape) for shape in state_shapes(call, batch_size(call))]


def wanted_shapes(call: Call, backward: BackwardArguments) -> list[tuple[int, ...]]:
    """The shapes of what `rnn_backward` returns."""
    return [
        *([tuple(call.input.shape)] if backward.wants_input else []),
        *(state_shapes(call, batch_size(call)) if backward.wants_states else []),
        *(tuple(weight.shape) for weight in call.weights if backward.wants_weights),
    ]


def named_weights(call: Call) -> list[dict[str, Tensor]]:
    """The weights of each layer and direction."""
    passes, start = [], 0
    for index in range(call.num_layers * directions(call)):
        has_input_matrix = index >= directions(call) or not call.skip_input
        roles = weight_roles(has_input_matrix, call.bias, call.proj_size > 0)
        passes.append({role: call.weights[start + i] for i, role in enumerate(roles)})
        start += len(roles)
    return passes


def through_stack(
    call: Call,
    inputs: list[Tensor],
    run: Callable[[int, bool, list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]],
    between: Callable[[Tensor], Tensor] | None = None,
    whole_layers: bool = False,
) -> tuple[list[Tensor], list[Tensor]]:
    """The loop over a stack's passes, each of which is one direction of one layer.

    `run(index, reverse, inputs)` returns a pass's outputs and its states. A layer's outputs are
    joined side by side, go through `between`, and are the next layer's inputs. The states of all
    passes are stacked in front of their last two dimensions, which are the batch and the units.

    With `whole_layers`, one call of `run` serves every direction of a layer. It gets the index of
    the first, and returns states that are already stacked.
    """
    count, all_states = directions(call), []
    for layer in range(call.num_layers):
        if layer and between is not None:
            inputs = [between(input) for input in inputs]
        all_outputs = []
        for direction in range(1 if whole_layers else count):
            outputs, states = run(layer * count + direction, direction == 1, inputs)
            all_outputs.append(outputs)
            all_states.append(states)
        inputs = [
            parts[0] if len(parts) == 1 else torch.cat(list(parts), -1)
            for parts in zip(*all_outputs, strict=True)
        ]
    return inputs, [
        torch.cat(list(parts)) if whole_layers else torch.stack(list(parts), -3)
        for parts in zip(*all_states, strict=True)
    ]


def layer_by_layer(
    call: Call,
    run_layer: Callable[[Call], Sequence[Tensor]],
    between: Callable[[Tensor], Tensor] | None = None,
) -> list[Tensor]:
    """Runs a stack as single-layer calls, with `between` applied from one to the next."""
    passes = named_weights(call)

    def run(first: int, reverse: bool, inputs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        end = first + directions(call)
        output, *finals = run_layer(
            replace(
                call,
                input=inputs[0],
                states=[state[first:end] for state in call.states],
                weights=[weight for named in passes[first:end] for weight in named.values()],
                num_layers=1,
                skip_input=call.skip_input and first == 0,
            )
        )
        return [output], finals

    outputs, finals = through_stack(call, [call.input], run, between, whole_layers=True)
    return [*outputs, *finals]
