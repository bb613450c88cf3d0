"""A recorded step, staged for forward and for each backward that is asked of it."""

import threading
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from .graph import VIEWS, Node, full
from .in_torch import Values, over_steps
from .loop import Tensors
from .native.placement import NativeLoop
from .record import Recording
from .reserve import choose_reserve
from .rewrite import split_joined_inputs, split_parted_results, without_cotangents
from .stage import Loop
from .staged import StagedLoop
from .totals import total_maker

# Dynamo and dispatch modes keep some of their state for the whole process.
planning = threading.RLock()


def _base(node: Node) -> Node:
    return _base(node.args[0]) if node.name in VIEWS else node


def _shared(nodes: Sequence[Node], others: Collection[Node]) -> list[bool]:
    """Which of them could lie in the memory of an earlier one, or of one of `others`."""
    taken, found = {*others, *map(_base, others)}, []
    for node in nodes:
        found.append(node in taken or _base(node) in taken)
        taken.add(_base(node))
    return found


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
        self._gradients = {i: new[node] for i, node in recording.gradients.items()}
        self._find_differentiable(needs)

        ys = self._outputs[count:]
        self.random = [new[node] for node in recording.random] if any(needs) else []
        wanted = [self._gradients[i] for i in sorted(self._live) if i in self._gradients]
        kept = choose_reserve([*self._outputs, *self.random], wanted, self._others, native)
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
        self._copied = _shared(ys, [*loop.given, *self.reserve])
        if isinstance(inner := self.forward.inner, NativeLoop):
            # The interpreter writes each to a tensor of its own.
            for i, y in enumerate(ys):
                if y in inner.outputs:
                    self._copied[i] = y in ys[:i] or y in self.reserve
        self._backward: dict[tuple[bool, ...], _Backward] = {}
        if any(self.differentiable):
            self.backward(tuple(self.differentiable))

    def _find_differentiable(self, needs: Sequence[bool]) -> None:
        """A state needs a gradient once it depends on something that does."""
        reach = self.recording.reach
        self._needs, self._live = needs, {i for i, need in enumerate(needs) if need}
        for _ in self._states:
            self._live |= {i for i in range(self.state_count) if reach[i] & self._live}
        self.differentiable = [bool(reached & self._live) for reached in reach]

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

    def backward(self, given: tuple[bool, ...]) -> "_Backward":
        """`given` says which results have a gradient."""
        if given not in self._backward:
            with planning:
                self._backward[given] = self._stage_backward(given)
        return self._backward[given]

    def _stage_backward(self, given: tuple[bool, ...]) -> "_Backward":
        recording, count = self.recording, self.state_count
        seeds = {i for i, has in enumerate(given) if has and self.differentiable[i]}
        reached: set[int] = set()
        for _ in range(count + 1):
            for i in seeds | {state for state in reached if state < count}:
                reached |= recording.reach[i] & self._live
        carried = [i for i in range(count) if i in seeds or i in reached]
        cotangents = {
            i: recording.cotangents.get(i) or Node("cotangent", like=self._states[i], varying=True)
            for i in (*carried, *sorted(seeds))
        }
        flowing = {i for i in cotangents if self.differentiable[i]}
        absent = [node for i, node in recording.cotangents.items() if i not in flowing]
        gradients = {i: self._gradients[i] for i in sorted(reached) if i in self._gradients}
        new = without_cotangents([*gradients.values()], recording.cotangents.values(), absent)
        gradients = {i: new[node] for i, node in gradients.items()}

        ys = {i: node for i, node in cotangents.items() if i >= count}
        known = {*self._others, *self.reserve, *ys.values()}
        next_of = {cotangents[i]: gradients.get(i) or full(cotangents[i], 0) for i in carried}
        new = split_parted_results([*gradients.values()], next_of, known)
        next_of = {old: new.get(node, node) for old, node in next_of.items()}
        total = total_maker(known)
        wanted = {i: new.get(node, node) for i, node in gradients.items() if i >= count}
        streams = {i: node for i, node in wanted.items() if recording.inputs[i].varying}
        results = {i: total(node) for i, node in wanted.items() if i not in streams}
        loop = Loop(self.batch, next_of, known, [*streams.values()], [*results.values()])

        axes = None
        if isinstance(inner := self.forward.inner, NativeLoop):
            axes = inner.axes | {node: inner.axes.get(self._outputs[i]) for i, node in ys.items()}
        starts = [i for i in carried if self._needs[i] and i in reached]
        return _Backward(self, StagedLoop(loop, axes), cotangents, starts, streams, results)

    def known_to_backward(self, inputs: Tensors, reserve: Tensors) -> Values:
        return dict(
            zip(
                (*self._others, *self.reserve), (*inputs[self.state_count :], *reserve), strict=True
            )
        )

    def launches_more_than_the_loop(self) -> bool:
        """Without an interpreter, a write in place to a part of a tensor becomes several copies."""
        loops = [self.forward, *[backward.staged for backward in self._backward.values()]]
        ours = sum(_launches(node) for loop in loops for node in loop.inner.nodes)
        return ours > sum(map(_launches, self.recording.operations))


def _launches(node: Node) -> int:
    if node.name in VIEWS or node.name == "getitem" or getattr(node.op, "is_view", False):
        return 0
    return 2 if node.name.endswith("_scatter") else 1


class _Backward:
    def __init__(
        self,
        plan: Plan,
        staged: StagedLoop,
        cotangents: dict[int, Node],
        starts: list[int],
        streams: dict[int, Node],
        results: dict[int, Node],
    ) -> None:
        self.staged, self._count = staged, plan.state_count
        self._cotangents, self._starts = cotangents, starts
        self._streams, self._wanted = streams, streams | results
        # A parameter may adopt its gradient, and later add to it.
        self._copied = _shared([*self._wanted.values()], staged.loop.given)

    def run(
        self, values: Values, grads: Sequence[Any], steps: int, reverse: bool
    ) -> dict[int, Tensor]:
        """The gradients, by input."""
        states = {}
        for i, node in self._cotangents.items():
            if i >= self._count:
                values[node] = grads[i]
            elif grads[i] is None:
                states[node] = torch.zeros(node.shape, dtype=node.dtype, device=node.device)
            else:
                states[node] = grads[i]
        self.staged.run(values, states, steps, not reverse)
        found = {i: states[self._cotangents[i]] for i in self._starts}
        for (i, node), copied in zip(self._wanted.items(), self._copied, strict=True):
            grad = over_steps(values, node, steps) if i in self._streams else values[node]
            found[i] = grad.clone() if copied else grad
        return found
