"""Has Dynamo trace a step as the body of a higher-order operator, between two markers.

Such a body may have no side effects, and whatever it closes over becomes an operand.
"""

from __future__ import annotations  # Dynamo cannot evaluate those of inner functions

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..call import ScanCall
from ..python_loop import call_step
from ..trees import leaves, rebuild


@torch.compiler.allow_in_graph
def enter(states: Any, xs: Any, *options: Any) -> Any:
    """Marks a scan's arguments, and gives stand-ins for one step's.

    Every state's stand-in needs a gradient, since Dynamo drops a custom backward whose inputs need
    none, and a first state often does not.
    """
    grad = torch.is_grad_enabled()
    stand_ins = [s.new_zeros(s.shape, requires_grad=grad and s.is_floating_point()) for s in states]
    slices = [x[0] for x in xs]
    return tuple(t.clone(memory_format=torch.contiguous_format) for t in (*stand_ins, *slices))


@torch.compiler.allow_in_graph
def leave(new: Any, ys: Any, x: Tensor) -> Any:
    """Marks a step's results, and gives stand-ins for the scan's."""
    stacked = [y.expand(x.shape[0], *y.shape) for y in ys]
    return tuple(t.clone(memory_format=torch.contiguous_format) for t in (*new, *stacked))


def marked_scan(operator: Any, call: ScanCall, eagerly: Callable[..., Any] | None) -> Any:
    """Returns the leaves of the final state, and the outputs."""
    step, init, xs, *options = call
    states, inputs = leaves("init", init), leaves("xs", xs)

    def body() -> Any:
        if eagerly is not None and not is_dynamo_compiling():  # the graph broke here
            return eagerly(call, states, inputs)
        given = iter(enter(states, inputs, *options))
        new, y = call_step(step, init, rebuild(init, given), rebuild(xs, given))
        results = leave(new, leaves("y", y), inputs[0])
        return list(results[: len(new)]), rebuild(y, iter(results[len(new) :]))

    return operator(body)
