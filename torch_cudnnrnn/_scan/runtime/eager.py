"""A scan outside any compiler."""

from typing import Any

import torch
from torch import Tensor

from ..capture.dynamo import capture
from ..errors import NotNativeError
from ..masks import Masks, with_masks
from ..python_loop import Tensors
from ..trees import leaves, rebuild
from .fallback import python_scan
from .run_plan import are_plain, is_watched, prepare, run_plan


@torch.compiler.disable
def eager_scan(
    step: Any,
    init: Any,
    xs: Any,
    lengths: Tensor | None,
    resets: Tensor | None,
    reverse: bool,
    strict: bool,
) -> Any:
    """The leaves of the final state, and the outputs."""
    states, masks = leaves("init", init), Masks(lengths is not None, resets is not None)
    inputs = with_masks(states, leaves("xs", xs), lengths, resets, reverse)
    problem = None
    try:
        if planned := find_plan(step, init, xs, states, inputs, masks, strict):
            setting, plan, operands, y = planned
            results = run_plan(setting, plan, operands, reverse)
            return results[: len(states)], rebuild(y, iter(results[len(states) :]))
    except NotNativeError as found:
        problem = found
    return python_scan(step, init, xs, lengths, resets, reverse, strict, problem)


def find_plan(
    step: Any, init: Any, xs: Any, states: Tensors, inputs: Tensors, masks: Masks, retry: bool
) -> Any:
    """None if the step is not to blame for the loop."""
    if is_watched([*states, *inputs]) or any(state.shape[:1] == (0,) for state in states):
        return None
    if not states:
        raise NotNativeError("it has no state")
    graph, operands, y = capture(step, init, xs, retry)
    if not are_plain(operands.tensors):
        return None
    setting, plan, tensors = prepare(graph, operands, states, inputs, masks)
    return plan and (setting, plan, tensors, y)
