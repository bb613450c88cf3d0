"""Second derivatives of the `rnn` operator, as one scan and its backward.

The first derivative maps the results' gradients g to J'g. Given a gradient v for that, its own
gradients are those of g'Jv, and Jv is a recurrence too: the cell with a tangent for each state.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import private
from .._core.arguments import Call
from .._core.call import (
    differentiable,
    initial_states,
    named_weights,
    replace,
    through_stack,
    with_differentiable,
)
from .._core.sequences import through_padding
from .._reference.cells import STEPS, Variation, input_product, plain
from .._reference.gradients import pull_back
from .._scan.capture.explicit import ExplicitStep, Operands
from .._scan.runtime.explicit import explicit_scan
from .watchers import watcher_of

# For fewer steps than this, the reference costs less than making a plan.
_LEAST_STEPS = 8
Maybe = Sequence[Tensor | None]


def _tangent_step(
    tensors: Sequence[Tensor], kind: Variation, roles: Any, moved: Any, widths: Any
) -> Any:
    """`tensors` are the weights with those roles, then the tangents of those that are `moved`.

    The `widths` only keep apart the plans of different layers.
    """

    def step(carried: Sequence[Tensor], xs: Sequence[Tensor]) -> Any:
        count = len(carried) // 2
        with torch.enable_grad():
            x, *states = (_tracked(tensor) for tensor in (xs[0], *carried[:count]))
            weights = {
                role: _tracked(t) if role in moved else t
                for role, t in zip(roles, tensors, strict=False)
            }
            new = STEPS[kind.cell](
                input_product(kind.cell, x, weights), states[0], states, weights, kind
            )
            # Forward mode by two reverse passes, since a dual level would be open for all threads.
            sources = [*states, *[x] * (len(xs) - 1), *[weights[role] for role in moved]]
            probes = [torch.zeros_like(state, requires_grad=True) for state in new]
            pulled = torch.autograd.grad(new, sources, probes, create_graph=True)
            given = [*carried[count:], *xs[1:], *tensors[len(roles) :]]
            tangents = torch.autograd.grad(pulled, probes, given, create_graph=True)
        return [*new, *tangents], [new[0], tangents[0]]

    return step


def _tracked(tensor: Tensor) -> Tensor:
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()


_TANGENT_STEP = ExplicitStep(_tangent_step)


def _push_forward(call: Call, tangents: Maybe) -> list[Tensor]:
    """Returns Jv for the output and the final states. A tangent of None stands for zeros."""
    along: Any = with_differentiable(call, tangents)  # type: ignore[arg-type]
    if call.batch_sizes is None:
        return _push_through_stack(call, along)
    # The tangent is padded beside the input.
    width = call.input.shape[-1]
    joined = call.input if along.input is None else torch.cat([call.input, along.input], -1)

    def run(padded: Call) -> list[Tensor]:
        x, *rest = padded.input.split(width, -1)
        return _push_through_stack(replace(padded, input=x), replace(along, input=(*rest, None)[0]))

    return through_padding(replace(call, input=joined), call.batch_sizes, run)


def _push_through_stack(call: Call, along: Any) -> list[Tensor]:
    starts = initial_states(call)
    given = along.states or [None] * len(starts)
    starts = [
        *starts,
        *[torch.zeros_like(s) if t is None else t for s, t in zip(starts, given, strict=True)],
    ]
    passes = list(zip(named_weights(call), named_weights(along), strict=True))

    def run(index: int, reverse: bool, inputs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        weights, tangents = passes[index]
        moved = {role: tangent for role, tangent in tangents.items() if tangent is not None}
        widths = inputs[0].shape[-1], call.hidden_size, call.proj_size
        operands = Operands(
            [*weights.values(), *moved.values()],
            (plain(call), tuple(weights), tuple(moved), widths),
        )
        states = [state[index] for state in starts]
        results = explicit_scan(
            _TANGENT_STEP, operands, states, inputs, call.lengths, call.resets, reverse
        )
        # The output flows on beside its tangent, but only the final states' tangents are wanted.
        return results[len(starts) :], results[len(starts) // 2 : len(starts)]

    inputs = [tensor for tensor in (call.input, along.input) if tensor is not None]
    (_, of_output), of_finals = through_stack(call, inputs, run)
    return [of_output, *of_finals]


def second_derivatives(
    call: Call, grads: Maybe, tangents: Maybe, needs: Sequence[bool]
) -> tuple[Maybe, Maybe] | None:
    """The gradients of `grads`, and of those of differentiable(call) that `needs` marks, given a
    tangent for each of the latter. None where the reference must serve."""
    tensors, dtype = differentiable(call), call.input.dtype
    steps = len(call.input if call.batch_sizes is None else call.batch_sizes)
    given = [t for t in (*tensors, *grads, *tangents) if t is not None]
    if (
        torch.is_grad_enabled()
        or steps < _LEAST_STEPS
        or not call.input.is_cpu
        or not call.input.numel()
        or watcher_of(given)
        or private.any_autocast()
        or any(map(private.is_legacy_batched, given))
        or private.lacking_for_plans()
    ):
        return None

    def widened(tensor: Any) -> Any:
        return tensor if tensor is None or dtype == torch.float64 else tensor.float()

    pushed: list[Tensor] = []

    def push(*aliases: Tensor) -> list[Tensor]:
        chosen = iter(aliases)
        own = [
            widened(next(chosen) if need else t.detach())
            for t, need in zip(tensors, needs, strict=True)
        ]
        along = [t if t is None else widened(t.detach()) for t in tangents]
        pushed.extend(
            result.to(dtype) for result in _push_forward(with_differentiable(call, own), along)
        )
        return [result for result, grad in zip(pushed, grads, strict=False) if grad is not None]

    wanted = [tensor for tensor, need in zip(tensors, needs, strict=True) if need]
    found = iter(pull_back(push, wanted, [g for g in grads if g is not None]) if wanted else push())
    of_grads = [None if grad is None else pushed[i].detach() for i, grad in enumerate(grads)]
    return of_grads, [next(found) if need else None for need in needs]
