"""One step of a cell on the CPU engine, in plain eager mode.

A small step costs less than a call of `rnn` does in Python, so this path has operators of its own.
Its tensors are the input, h, c, the two matrices and the two biases, with None for those absent.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.arguments import Call
from .._core.cells import CELLS
from .._core.native import ops
from .._core.private import quick_call
from .._reference.gradients import pull_back
from .._reference.rnn import reference
from .watchers import is_plain_backward, needs_gradient

_forward, _backward = quick_call(ops.cell_forward.default), quick_call(ops.cell_backward.default)


def run_step(cell: str, tensors: Sequence[Any]) -> Sequence[Tensor]:
    """Returns the new states. The caller has made sure that there is no watcher and no autocast."""
    if needs_gradient(tensors):
        if tensors[3] is not None and not tensors[3].requires_grad:
            # Torch's cell keeps no input for such weights, so programs may write to it later.
            tensors = (tensors[0].clone(), *tensors[1:])
        if tensors[1] is not None and tensors[4] is not None and not tensors[4].requires_grad:
            tensors = (tensors[0], tensors[1].clone(), *tensors[2:])
        return _APPLY[cell](*tensors)  # type: ignore[no-any-return]
    return _forward(*tensors, cell, False)  # type: ignore[no-any-return]


def _function_for(cell: str) -> Any:
    """Each cell has its own, as an attribute on every ctx would keep the garbage collector busy."""

    class Step(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *tensors: Any) -> tuple[Tensor, ...]:
            results = _forward(*tensors, cell, True)
            ctx.save_for_backward(*tensors, results.pop())
            return tuple(results)

        @staticmethod
        def backward(ctx: Any, grad_h: Tensor, grad_c: Tensor | None = None) -> tuple[Any, ...]:
            saved, grads = ctx.saved_tensors, (grad_h, grad_c)
            if not is_plain_backward(grads):
                return tuple(_reference_gradients(cell, saved[:-1], grads))

            needs = ctx.needs_input_grad
            wants_input, wants_states = needs[0], needs[1] or needs[2]
            found = _backward(
                *saved[:-1], cell, saved[-1], *grads, wants_input, wants_states, True in needs[3:]
            )
            if not wants_input:
                found.insert(0, None)
            if not wants_states:
                found.insert(1, None)
            if not wants_states or grad_c is None:
                found.insert(2, None)
            return *found, *[None] * (len(needs) - len(found))

    return Step


_APPLY = {cell: _function_for(cell).apply for cell in CELLS}


def _reference_gradients(
    cell: str, tensors: Sequence[Any], grads: Sequence[Tensor | None]
) -> list[Tensor | None]:
    given = [tensor for tensor in tensors if tensor is not None]
    first_weight = 1 + sum(state is not None for state in tensors[1:3])

    def step(*aliases: Tensor) -> list[Tensor]:
        input, *states = (tensor[None] for tensor in aliases[:first_weight])
        weights = list(aliases[first_weight:])
        options = (cell, weights[1].shape[1], 1, False, len(weights) > 2, 0, False)
        call = Call(input, states, weights, None, None, None, *options, None, None, False, "auto")
        return [state[0] for state in reference(call)[1:]]

    found = iter(pull_back(step, given, grads))
    return [None if tensor is None else next(found) for tensor in tensors]
