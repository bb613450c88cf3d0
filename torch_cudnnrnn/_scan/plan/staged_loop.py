"""A loop, staged and ready to run."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..graph.loop import Loop, stage
from ..graph.nodes import Node
from ..targets.in_torch import AllSteps, TorchLoop, Values, evaluate, over_steps
from ..targets.placement import NativeLoop
from .totals import add_up

# An operation that we cannot sum as it goes holds its result for this many elements at most.
_MOST_ELEMENTS_AT_ONCE = 1 << 24


class StagedLoop:
    def __init__(self, loop: Loop, axes: Mapping[Node, Any] | None) -> None:
        """`axes` says where given streams have their batch. With None, all runs in torch."""
        self.loop = loop
        self.inner = TorchLoop(loop) if axes is None else NativeLoop(loop, axes)
        self.stages = stages = stage(loop, self.inner.inputs, self.inner.outputs)
        self._summed = [used for total in stages.totals for used in total.inputs]
        self._after = AllSteps(stages.after, {*loop.streams, *self._summed})
        wanted = {*loop.streams, *self._summed, *self.inner.inputs, *self._after.inputs}
        self._before = AllSteps(stages.before, wanted)
        largest = max([node.numel for node in stages.after if node in self._summed], default=1)
        self._most_steps = max(1, _MOST_ELEMENTS_AT_ONCE // max(largest, 1))

    def run(self, values: Values, states: dict[Node, Tensor], steps: int, reverse: bool) -> None:
        """Adds to `values`, and replaces the `states` by the final ones."""
        stages = self.stages
        evaluate(stages.once, values)
        if stages.before:
            self._before.run(values, steps)
        self.inner.run(values, states, steps, reverse)
        if steps > self._most_steps:
            self._finish_in_pieces(values, steps)
        elif stages.after or stages.totals:
            self._finish(values, steps)
        evaluate(stages.final, values)

    def _finish(self, values: Values, steps: int) -> None:
        self._after.run(values, steps)
        for total in self.stages.totals:
            values[total] = add_up(total, lambda node: over_steps(values, node, steps))

    def _finish_in_pieces(self, values: Values, steps: int) -> None:
        streams: dict[Node, list[Tensor]] = {
            n: [] for n in self.stages.after if n in self.loop.streams
        }
        sums: Values = {}
        for first in range(0, steps, self._most_steps):
            span = slice(first, first + self._most_steps)
            piece = {node: value[span] if node.varying else value for node, value in values.items()}
            self._finish(piece, len(range(steps)[span]))
            sums = {total: piece[total] + sums.get(total, 0) for total in self.stages.totals}
            for node, parts in streams.items():
                parts.append(piece[node])
        values |= sums | {node: torch.cat(parts) for node, parts in streams.items()}
