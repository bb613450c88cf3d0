"""A recorded step, staged for forward and for each backward that is asked of it."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..graph.loop import Loop
from ..graph.nodes import VIEWS, Node, sharing_memory
from ..graph.record import Recording
from ..graph.rewrite import split_joined_inputs
from ..python_loop import Tensors
from ..targets.in_torch import Values, over_steps
from ..targets.placement import NativeLoop
from .backward import Backward
from .reserve import choose_reserve
from .staged_loop import StagedLoop

# Dynamo and dispatch modes keep some of their state for the whole process.
planning = threading.RLock()


def _own(tensor: Tensor, shared: bool) -> Tensor:
    if shared or not tensor.is_contiguous():
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor.detach()  # autograd forbids writes to a view that a Function made


class Plan:
    def __init__(self, recording: Recording, needs: Sequence[bool], native: bool) -> None:
        self.recording, self.native = recording, native
        count = self.state_count = recording.state_count
        self._states, self._others = recording.inputs[:count], recording.inputs[count:]
        self.batch = self._states[0].shape[0] if native else 0
        roots = [*recording.outputs, *recording.gradients.values(), *recording.random]
        carried = dict(zip(self._states, recording.outputs, strict=False))
        new = split_joined_inputs(roots, carried)
        self._outputs = [new[node] for node in recording.outputs]
        self.gradients = {i: new[node] for i, node in recording.gradients.items()}
        self._find_differentiable(needs)

        ys = self._outputs[count:]
        self.random = [new[node] for node in recording.random] if any(needs) else []
        wanted = [self.gradients[i] for i in sorted(self.live) if i in self.gradients]
        kept = choose_reserve(
            [*self._outputs, *self.random], wanted, {*self._others, *self.random}, native
        )
        self.reserve = [*dict.fromkeys([*self.random, *kept])]
        hidden = [node for node in self.reserve if node.varying and node not in ys]
        loop = Loop(
            self.batch,
            dict(zip(self._states, self._outputs, strict=False)),
            [*self._others, *recording.draws],
            [*ys, *hidden],
            [node for node in self.reserve if not node.varying],
            hidden,
        )
        self.forward = StagedLoop(loop, {} if native else None)
        self._copied = sharing_memory(ys, [*loop.given, *self.reserve])
        if isinstance(inner := self.forward.inner, NativeLoop):
            # The interpreter writes each to a tensor of its own.
            for i, y in enumerate(ys):
                if y in inner.outputs:
                    self._copied[i] = y in ys[:i] or y in self.reserve
        self._backward: dict[tuple[frozenset[int], bool], Backward] = {}
        # Now, while it can still turn out not to be native.
        self.loops = [
            self.forward,
            *([self.whole_backward.staged] if any(self.differentiable) else []),
        ]

    def _find_differentiable(self, needs: Sequence[bool]) -> None:
        """A state needs a gradient once it depends on something that does."""
        reach = self.recording.reach
        self.live = {i for i, need in enumerate(needs) if need}
        for _ in self._states:
            self.live |= {i for i in range(self.state_count) if reach[i] & self.live}
        self.differentiable = [bool(reached & self.live) for reached in reach]

    def run(self, inputs: Tensors, reverse: bool) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the final states and the outputs; and the reserve."""
        count, recording = self.state_count, self.recording
        steps = inputs[count].shape[0]
        states = dict(zip(self._states, inputs, strict=False))
        values: Values = dict(zip(self._others, inputs[count:], strict=True))
        for node, draw in recording.draws.items():
            values[node] = draw.for_steps(steps)
        self.forward.run(values, states, steps, reverse)
        results = [*states.values()]
        for node, copied in zip(self._outputs[count:], self._copied, strict=True):
            results.append(_own(over_steps(values, node, steps), copied or not node.varying))
        return results, [values[node] for node in self.reserve]

    def backward(self, given: frozenset[int], spreads: bool = True) -> Backward:
        if (given, spreads) not in self._backward:
            with planning:
                self._backward[given, spreads] = Backward(self, given, spreads)
        return self._backward[given, spreads]

    @property
    def whole_backward(self) -> Backward:
        return self.backward(frozenset(i for i, flows in enumerate(self.differentiable) if flows))

    def axes_for_backward(self, cotangents: dict[int, Node]) -> dict[Node, Any] | None:
        if not isinstance(inner := self.forward.inner, NativeLoop):
            return None
        return inner.axes | {n: inner.axes.get(self._outputs[i]) for i, n in cotangents.items()}

    def known_to_backward(self, inputs: Tensors, reserve: Tensors) -> Values:
        return dict(
            zip(
                (*self._others, *self.reserve), (*inputs[self.state_count :], *reserve), strict=True
            )
        )

    def launches_more_than_the_loop(self) -> bool:
        """Without an interpreter, a write in place to a part of a tensor becomes several copies."""
        ours = sum(_launches(node) for loop in self.loops for node in loop.inner.nodes)
        return ours > sum(map(_launches, self.recording.operations))


def _launches(node: Node) -> int:
    if node.name in VIEWS or node.name == "getitem" or getattr(node.op, "is_view", False):
        return 0
    return 2 if node.name.endswith("_scatter") else 1
