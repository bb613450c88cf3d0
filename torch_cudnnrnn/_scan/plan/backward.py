"""The gradient of a recorded step, as a loop in the other direction."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ..graph.loop import Loop
from ..graph.nodes import Node, ancestors, descendants, full, sharing_memory
from ..graph.rewrite import split_parted_results, without_cotangents
from ..sizes import Sizes, resolved
from ..targets.in_torch import over_steps
from ..targets.target import Values
from .forward import ForwardPass
from .staged_loop import StagedLoop
from .totals import totals_of


class BackwardPass:
    def __init__(self, forward: ForwardPass, given: frozenset[int], spreads: bool) -> None:
        """`given` are the results that have a gradient. If it `spreads`, the gradient goes on from
        step to step to the states that had none. Otherwise the pass serves a single step."""
        recording, count = forward.recording, forward.state_count
        self.spreads, reached = spreads, set[int]()
        for _ in range(count + 1 if spreads else 1):
            for i in given | {state for state in reached if state < count}:
                reached |= recording.reach[i] & forward.live
        self._count, self.starts = count, [i for i in range(count) if i in reached]
        self._cotangents = cotangents = {
            i: recording.cotangents.get(i)
            or Node("cotangent", like=recording.inputs[i], varying=True)
            for i in sorted({*given, *self.starts})
        }
        flowing = {i for i in cotangents if forward.differentiable[i]} if spreads else given
        gradients = {i: forward.gradients[i] for i in sorted(reached) if i in forward.gradients}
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
        known = {*recording.inputs[count:], *forward.reserve, *ys.values()}
        carried = {n: gradients.get(i) or full(n, 0) for i, n in cotangents.items() if i < count}
        new = split_parted_results([*gradients.values()], carried, known)
        carried = {old: new.get(node, node) for old, node in carried.items()}
        wanted = {i: new.get(node, node) for i, node in gradients.items() if i >= count}
        self._streams = {i: node for i, node in wanted.items() if recording.inputs[i].varying}
        summed = {i: node for i, node in wanted.items() if i not in self._streams}
        totals = totals_of([*summed.values()], known)
        results = {i: totals[node] for i, node in summed.items()}
        streams, once = [*self._streams.values()], [*results.values()]
        loop = Loop(forward.batch, forward.device, carried, known, streams, once)
        self.staged = StagedLoop(loop, forward.target, forward.axes_for_backward(ys))
        self._wanted = self._streams | results
        # A parameter may adopt its gradient, and later add to it.
        self._copied = sharing_memory([*self._wanted.values()], known, self.staged.inner_outputs)

    def run(
        self, values: Values, grads: dict[int, Any], steps: int, reverse: bool, sizes: Sizes
    ) -> dict[int, Tensor]:
        """Takes the gradients by the index of a result, and gives them by that of an input."""
        states = {}
        for i, node in self._cotangents.items():
            if i >= self._count:
                values[node] = grads[i]
            elif i in grads:
                states[node] = grads[i]
            else:
                shape = resolved(node.shape, sizes) if sizes else node.shape
                states[node] = torch.zeros(shape, dtype=node.dtype, device=node.device)
        self.staged.run(values, states, steps, not reverse, sizes)
        found = {i: states[self._cotangents[i]] for i in self.starts}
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
        return node.row.keeps_zeros or (node.name == "add" and all(a in idle for a in node.args))

    return all(map(keeps_zeros, idle.difference(zeros)))
