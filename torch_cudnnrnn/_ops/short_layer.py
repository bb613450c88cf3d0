"""A plain eager call of a layer on the CPU engine: a full batch, and only torch.nn's options.

`rnn` would cost a small call several times its arithmetic, so this path has operators of its own.
Its tensors are the input, any states and the weights. Its form is the rest of the call.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.arguments import Call
from .._core.cells import CELLS
from .._core.kept_inputs import safe_to_keep
from .._core.native import ops
from .._core.private import quick_call
from .autograd import general_gradients
from .call_template import STEP_COUNT, CallTemplate
from .watchers import is_plain_backward, needs_gradient

# The cell's place in the table, hidden_size, num_layers, bidirectional, bias and proj_size.
Form = tuple[int, int, int, bool, bool, int]

_forward, _backward = quick_call(ops.layer_forward.default), quick_call(ops.layer_backward.default)


def run_short(tensors: list[Tensor], states: int, form: Form) -> Sequence[Tensor]:
    """Returns the output and the final states, given that many initial ones.

    The caller has made sure that there is no watcher and no autocast.
    """
    if not needs_gradient(tensors):
        return _forward(tensors, *form, False)  # type: ignore[no-any-return]
    tensors[0] = safe_to_keep(tensors[0], tensors[1 + states])
    for i in range(1, 1 + states):
        tensors[i] = safe_to_keep(tensors[i], tensors[2 + states])
    return ShortForward.apply((states, form), *tensors)  # type: ignore[no-any-return]


class ShortForward(torch.autograd.Function):
    """It saves the same tensors as Forward, since a checkpoint's two passes may take one each."""

    @staticmethod
    def forward(ctx: Any, layout: tuple[int, Form], *tensors: Tensor) -> tuple[Tensor, ...]:
        *results, reserve_space, host_reserved = _forward(tensors, *layout[1], True)
        ctx.layout = layout
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(reserve_space, host_reserved, *tensors)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, grad_output: Any, grad_h: Any, grad_c: Any = None) -> tuple[Any, ...]:
        reserve_space, host_reserved, *tensors = ctx.saved_tensors
        (states, form), needs = ctx.layout, ctx.needs_input_grad[1:]
        grads = (grad_output, grad_h, grad_c)
        if not is_plain_backward(grads):
            template = CallTemplate(_call(tensors, states, form))
            saved = (None, reserve_space, host_reserved, *tensors, *[None] * STEP_COUNT)
            return None, *general_gradients(ctx, template, saved, needs, grads, False)

        wants_states, wants_weights = True in needs[1 : 1 + states], True in needs[1 + states :]
        found = _backward(
            tensors, *form, reserve_space, *grads, needs[0], wants_states, wants_weights
        )
        if not needs[0]:
            found.insert(0, None)
        if not wants_states:
            found[1:1] = [None] * states
        return None, *found, *[None] * (len(needs) - len(found))


def _call(tensors: list[Tensor], states: int, form: Form) -> Call:
    given = tensors[0], tensors[1 : 1 + states], tensors[1 + states :], None, None, None
    return Call(*given, [*CELLS][form[0]], *form[1:], False, None, None, False, "auto")
