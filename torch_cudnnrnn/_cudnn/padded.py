"""Runs a ragged call as full batches, which cuDNN's persistent algorithms can take."""

import torch
from torch import Tensor

from .._core.arguments import Call
from .._core.call import batch_size, directions, named_weights, replace, result_shapes, step_count
from .._core.cells import CELLS
from .._core.native import ops
from . import heuristic, holding, probe, runtime
from .algorithms import OUR_CHOICE
from .block import into_block
from .columns import Columns, columns_for
from .driver import CODES, STANDARD
from .passes import Run

# With fewer steps, the standard algorithm's launches cost about as much as the rearranging.
LEAST_STEPS = 32
_MOST_EXTRA_BYTES = 256 << 20  # So that a model that fits when packed is likely to fit still.


def is_possible(call: Call) -> bool:
    """Goes by the call's form alone. In padding a relu could overflow, and spoil the gradients."""
    return (
        not (call.batch_sizes is call.lengths is call.resets is None)
        and call.algorithm in OUR_CHOICE
        and call.cell != "rnn_relu"
        and not (call.proj_size or call.skip_input or call.clip_min is not None)
    )


def serves(call: Call, training: bool, at_any_size: bool) -> bool:
    """Takes a call whose lengths and resets are on the host."""
    if not is_possible(call):
        return False
    ops.check.default(*call)
    is_small = heuristic.fits_small_h(call, training)
    if not (at_any_size or (is_small and step_count(call) >= LEAST_STEPS)):
        return False
    # A graph would outlive the plan.
    if runtime.capturing_graph(call.input.device) or (plan := columns_for(call)) is None:
        return False
    extra_slots = plan.steps * plan.count - step_count(call) * batch_size(call)
    # A slot has its gates, its states, its output, and their gradients.
    per_slot = 2 * (CELLS[call.cell].gates + 3) * call.hidden_size * call.input.element_size()
    if extra_slots * per_slot * directions(call) * call.num_layers > _MOST_EXTRA_BYTES:
        return False
    return call.cell != "lstm" or _holds_memory(call, training, is_small)


def _holds_memory(call: Call, training: bool, is_small: bool) -> bool:
    """Asks of all that "auto" may give a layer by rule. A race has this test too."""
    device, dtype = call.input.device, call.input.dtype
    codes = [STANDARD, CODES[heuristic.SMALL_H], CODES["persist_static"]][: 2 if is_small else 3]
    return all(
        probe.holds_memory(device, each, code, runtime.math_type(each), training)
        for each in {dtype, torch.promote_types(dtype, torch.float32)}
        for code in codes
    )


def in_columns(call: Call, run: Run) -> list[Tensor]:
    """Goes layer by layer, since each one's last h must be picked from its output."""
    plan, ways, passes = columns_for(call), directions(call), named_weights(call)
    assert plan is not None
    full = replace(
        call, batch_sizes=None, lengths=None, resets=None, num_layers=1, algorithm="auto"
    )
    slots, finals = plan.input(call.input), []
    for first in range(0, len(passes), ways):
        given = [state[first : first + ways] for state in call.states]
        layer = replace(
            full,
            input=slots.reshape(plan.steps, plan.count, -1),
            states=[plan.initial(state).reshape(ways, plan.count, -1) for state in given],
            weights=[weight for named in passes[first : first + ways] for weight in named.values()],
        )
        slots, _, *memory = run(_holding(layer, plan) if call.cell == "lstm" else layer)
        by_direction = slots.view(-1, call.hidden_size)
        # An empty sequence keeps its initial state.
        finals.append([plan.last_output(by_direction, *given[:1])])
        finals[-1] += [plan.final(c, *given[1:]) for c in memory]
        if call.bidirectional and first + ways < len(passes):
            slots = plan.input(plan.output(by_direction).view(-1, 2 * call.hidden_size))
    # Programs call detach_ on final states, which a view refuses.
    by_pass = (ways, batch_size(call), call.hidden_size)
    states = [torch.cat([f.reshape(by_pass) for f in parts]) for parts in zip(*finals, strict=True)]
    return [plan.output(by_direction).view(result_shapes(call)[0]), *states]


def _holding(layer: Call, plan: Columns) -> Call:
    """cuDNN gives c only at the end of a column."""
    if (padding := plan.input.holes) is None:
        return layer
    x, weights = layer.input, [w if w.dim() == 2 else holding.bounded(w) for w in layer.weights]
    features = holding.extra_features(x.shape[-1])
    extra = holding.extra_input(padding, features, x.dtype).view(plan.steps, plan.count, -1)
    for i in range(0, len(weights), len(weights) // directions(layer)):
        weights[i] = torch.cat([weights[i], holding.extra_weights(weights[i], features)], 1)
    return into_block(replace(layer, input=torch.cat([x, extra], -1), weights=weights), x.dtype)
