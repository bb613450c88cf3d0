"""The gradient of a recorded step, as a loop in the other direction."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..graph.loop import Loop
from ..graph.nodes import VIEWS, Node, ancestors, descendants, full, sharing_memory
from ..graph.rewrite import split_parted_results, without_cotangents
from ..targets.in_torch import Values, over_steps
from .staged_loop import StagedLoop
from .totals import total_maker

if TYPE_CHECKING:
    from .forward import Plan

# They turn zeros into zeros, whatever else they are given.
_KEEP_ZEROS = VIEWS | {"neg", "clone", "_to_copy", "sum", "slice_backward", "select_backward"}


class Backward:
    """`given` are the results that have a gradient. Unless it `spreads` from step to step to the
    states that had none, it serves one step."""

    def __init__(self, plan: "Plan", given: frozenset[int], spreads: bool) -> None:
        recording, count = plan.recording, plan.state_count
        reached: set[int] = set()
        for _ in range(count + 1 if spreads else 1):
            for i in given | {state for state in reached if state < count}:
                reached |= recording.reach[i] & plan.live
        self._count, self._starts = count, [i for i in range(count) if i in reached]
        self._cotangents = cotangents = {
            i: recording.cotangents.get(i)
            or Node("cotangent", like=recording.inputs[i], varying=True)
            for i in sorted({*given, *self._starts})
        }
        flowing = {i for i in cotangents if plan.differentiable[i]} if spreads else given
        gradients = {i: plan.gradients[i] for i in sorted(reached) if i in plan.gradients}
        absent = [node for i, node in recording.cotangents.items() if i not in flowing]
        new = without_cotangents([*gradients.values()], recording.cotangents.values(), absent)
        gradients = {i: new[node] for i, node in gradients.items()}
        # At the last step, autograd would not run what only an unused state feeds.
        self.takes_zeros = _takes_zeros(
            ancestors(gradients.values()),
            [cotangents[i] for i in given],
            [cotangents[i] for i in flowing - given],
        )

        ys = {i: node for i, node in cotangents.items() if i >= count}
        known = {*recording.inputs[count:], *plan.reserve, *ys.values()}
        carried = {n: gradients.get(i) or full(n, 0) for i, n in cotangents.items() if i < count}
        new = split_parted_results([*gradients.values()], carried, known)
        carried = {old: new.get(node, node) for old, node in carried.items()}
        wanted = {i: new.get(node, node) for i, node in gradients.items() if i >= count}
        self._streams = {i: node for i, node in wanted.items() if recording.inputs[i].varying}
        total = total_maker(known)
        results = {i: total(node) for i, node in wanted.items() if i not in self._streams}
        loop = Loop(plan.batch, carried, known, [*self._streams.values()], [*results.values()])
        self.staged = StagedLoop(loop, plan.axes_for_backward(ys))
        self._wanted = self._streams | results
        # A parameter may adopt its gradient, and later add to it.
        self._copied = sharing_memory([*self._wanted.values()], known)

    def run(
        self, values: Values, grads: dict[int, Any], steps: int, reverse: bool
    ) -> dict[int, Tensor]:
        """From the gradients by result to those by input."""
        states = {}
        for i, node in self._cotangents.items():
            if i >= self._count:
                values[node] = grads[i]
            elif i in grads:
                states[node] = grads[i]
            else:
                states[node] = torch.zeros(node.shape, dtype=node.dtype, device=node.device)
        self.staged.run(values, states, steps, not reverse)
        found = {i: states[self._cotangents[i]] for i in self._starts}
        for (i, node), copied in zip(self._wanted.items(), self._copied, strict=True):
            grad = over_steps(values, node, steps) if i in self._streams else values[node]
            found[i] = grad.clone() if copied else grad
        return found


def _takes_zeros(nodes: Sequence[Node], given: Collection[Node], zeros: Collection[Node]) -> bool:
    """Whether zeros for these cotangents do what their absence does. They would not if they met an
    infinite derivative, or a custom one that adds a term of its own."""
    idle = descendants(nodes, zeros) - descendants(nodes, given)

    def keeps_zeros(node: Node) -> bool:
        if node.name == "where":
            return all(arg in idle or arg.name == "full" for arg in node.args[1:])
        return node.name in _KEEP_ZEROS or (
            node.name == "add" and all(a in idle for a in node.args)
        )

    return all(map(keeps_zeros, idle.difference(zeros)))


def run_backward(
    plan: "Plan", values: Values, grads: dict[int, Tensor], steps: int, reverse: bool
) -> dict[int, Tensor]:
    """Goes one step at a time until the gradient has reached every state that needs care."""
    count, whole = plan.state_count, plan.backward(frozenset(grads))
    if whole.takes_zeros:
        return whole.run(values, grads, steps, reverse)
    of_ys = {i: grad for i, grad in grads.items() if i >= count}
    of_states = {i: grad for i, grad in grads.items() if i < count}
    found: dict[int, Tensor] = {}
    done = 0
    while done < steps and (given := frozenset([*of_states, *of_ys])):
        # A gradient that goes round the states for ever is given zeros in the end.
        rest = plan.backward(given).takes_zeros or done > count
        length = steps - done if rest else 1
        first = done if reverse else steps - done - length
        span = slice(first, first + length)
        piece = plan.backward(given, rest).run(
            {node: value[span] if node.varying else value for node, value in values.items()},
            of_states | {i: grad[span] for i, grad in of_ys.items()},
            length,
            reverse,
        )
        of_states = {i: piece.pop(i) for i in range(count) if i in piece}
        for i, grad in piece.items():
            if not plan.recording.inputs[i].varying:
                found[i] = found[i] + grad if i in found else grad
                continue
            if i not in found:
                found[i] = grad.new_zeros(steps, *grad.shape[1:])
            found[i][span] = grad
        done += length
    return found | of_states
