"""Takes a call apart for an autograd.Function, which must be given its tensors one by one."""

from collections.abc import Sequence
from typing import Any

from .._core.arguments import STEP_TENSORS, Call
from .._core.call import options

Wants = tuple[bool, bool, bool]  # the gradients of the input, of the states, of the weights
STEP_COUNT = len(STEP_TENSORS)


def tensors_of(call: Call) -> list[Any]:
    """The differentiable tensors, then every other one."""
    return [call.input, *call.states, *call.weights, *[call[i] for i in STEP_TENSORS]]


class CallTemplate:
    """A call's options without its tensors, which `call` puts back in."""

    def __init__(self, call: Call) -> None:
        self._first_weight = 1 + len(call.states)
        self._options = options(call)

    def call(self, tensors: Sequence[Any]) -> Call:
        values = list(self._options)
        values[0], values[1] = tensors[0], list(tensors[1 : self._first_weight])
        values[2] = list(tensors[self._first_weight : -STEP_COUNT])
        for i, tensor in zip(STEP_TENSORS, tensors[-STEP_COUNT:], strict=True):
            values[i] = tensor
        return Call(*values)

    def wants(self, needs: Sequence[bool]) -> Wants:
        return needs[0], any(needs[1 : self._first_weight]), any(needs[self._first_weight :])

    def per_tensor(self, wants: Wants, count: int) -> list[bool]:
        """Which of a call's `count` differentiable tensors get a gradient."""
        states, weights = self._first_weight - 1, count - self._first_weight
        return [wants[0]] + [wants[1]] * states + [wants[2]] * weights
