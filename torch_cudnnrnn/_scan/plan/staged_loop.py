"""A loop, staged and ready to run.

Torch's stages take a block of steps at a time, so that only what is returned or kept for backward
grows with the length.
"""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from ..graph.loop import Loop
from ..graph.nodes import Node
from ..sizes import Sizes, resolved
from ..targets.in_torch import evaluate, inputs_of
from ..targets.target import InnerLoop, Values
from .parts import Axes, parts_of

_ALL_STEPS = 1 << 62
# Random operators take turns block by block, so with one of torch's every block has this length.
_STEPS_AMONG_RANDOM_OPERATORS = 8


def _bytes(nodes: Iterable[Node]) -> Any:
    return sum(_own_bytes(node) for node in nodes if not node.row.view)


def _own_bytes(node: Node) -> Any:
    if node.name == "expand":
        return _own_bytes(node.args[0])
    return 0 if node.shape is None else node.numel * node.dtype.itemsize


def _steps_within(budget: int, step_bytes: int) -> int:
    """It is a power of two, so that the shorter of two such lengths divides the longer."""
    return 1 << (max(1, budget // step_bytes).bit_length() - 1) if step_bytes else _ALL_STEPS


class StagedLoop:
    def __init__(self, loop: Loop, target: type[InnerLoop], axes: Axes) -> None:
        self.loop, self._block_bytes = loop, target.block_bytes
        self.parts = parts = parts_of(loop, target, axes)
        self.inners = [part.inner for part in parts]
        self.inner_outputs = [node for inner in self.inners for node in inner.outputs]
        self.known: Values = {}  # what is the same in every call, and so not among `once`
        self.once = [*dict.fromkeys(node for part in parts for node in part.stages.once)]
        self._final = parts[-1].stages.final

        in_torch = [node for part in parts for node in (*part.stages.before, *part.stages.after)]
        made = [*in_torch, *loop.draws, *[node for node in self.inner_outputs if node.varying]]
        self._streams = [node for node in made if node in loop.streams]
        self._totals = [node for part in parts for node in part.stages.totals]
        self._totals += [node for node in self.inner_outputs if not node.varying]
        self._temporary_bytes = _bytes(node for node in made if node not in loop.streams)
        read = [*[node for inner in self.inners for node in inner.inputs], *inputs_of(in_torch)]
        fixed = {node for node in read if not node.varying}
        self._weight_bytes = sum(map(_own_bytes, {*fixed, *self._totals}))
        self._noise_bytes = _bytes(loop.draws)
        self._has_random_operators = any(node.is_random for node in in_torch)
        self._latest: tuple[Sizes | None, tuple[int, int]] = None, (0, 0)

    def _lengths_at(self, sizes: Sizes) -> tuple[int, int]:
        if (latest := self._latest)[0] != sizes:
            latest = self._latest = sizes, self._lengths(sizes)
        return latest[1]

    def _lengths(self, sizes: Sizes) -> tuple[int, int]:
        """The steps in a block, and those for which noise is drawn at once.

        A checkpoint runs forward without gradients and then with them, on two different plans. They
        must draw the same numbers, so the order of the draws depends on the noise alone.
        """
        if self._has_random_operators:
            return _STEPS_AMONG_RANDOM_OPERATORS, _STEPS_AMONG_RANDOM_OPERATORS
        budget = self._block_bytes
        drawn = _steps_within(2 * budget, resolved(self._noise_bytes, sizes))
        # Each block reads the weights and adds to the totals, which must not outweigh its own work.
        budget = max(budget, 2 * resolved(self._weight_bytes, sizes))
        return min(drawn, _steps_within(budget, resolved(self._temporary_bytes, sizes))), drawn

    def run(
        self,
        values: Values,
        states: dict[Node, Tensor],
        steps: int,
        reverse: bool,
        sizes: Sizes,
        unwanted: Collection[Node] = (),
    ) -> None:
        """Adds the streams and results to `values`, and replaces the `states` by the last ones."""
        values |= self.known
        evaluate(self.once, values, sizes)
        block, drawn = self._lengths_at(sizes)
        if steps <= block:
            if self.loop.draws:
                values |= self._draw(steps, sizes)
            self._run_block(values, states, steps, reverse, sizes)
        else:
            streams = [node for node in self._streams if node not in unwanted]
            values |= self._in_blocks(values, states, streams, steps, block, drawn, reverse, sizes)
        evaluate(self._final, values, sizes)

    def _draw(self, steps: int, sizes: Sizes) -> Values:
        return {node: draw.for_steps(steps, sizes) for node, draw in self.loop.draws.items()}

    def _run_block(
        self, values: Values, states: dict[Node, Tensor], steps: int, reverse: bool, sizes: Sizes
    ) -> None:
        for part in self.parts:
            part.run(values, states, steps, reverse, sizes)

    def _in_blocks(
        self,
        values: Values,
        states: dict[Node, Tensor],
        streams: Collection[Node],
        steps: int,
        block: int,
        drawn: int,
        reverse: bool,
        sizes: Sizes,
    ) -> Values:
        found = {
            n: torch.empty((steps, *resolved(n.shape, sizes)), dtype=n.dtype, device=n.device)
            for n in streams
        }
        noise: Values = {}
        for done in range(0, steps, block):
            length = min(block, steps - done)
            if done % drawn == 0:
                noise = self._draw(min(drawn, steps - done), sizes)
            piece = of_steps(values, done, length, reverse)
            piece |= of_steps(noise, done % drawn, length, reverse)
            self._run_block(piece, states, length, reverse, sizes)
            for node in streams:
                _steps_of(found[node], done, length, reverse).copy_(piece[node])
            for node in self._totals:
                # A sum in half precision would stop growing, or overflow on the way.
                part = piece[node].to(torch.promote_types(node.dtype, torch.float32))
                found[node] = found[node].add_(part) if done else part
        return found | {node: found[node].to(node.dtype) for node in self._totals}


def _steps_of(stream: Tensor, done: int, length: int, reverse: bool) -> Tensor:
    return stream.narrow(0, len(stream) - done - length if reverse else done, length)


def of_steps(values: Values, done: int, length: int, reverse: bool) -> Values:
    """The values for the `length` steps that a loop takes after its first `done`."""
    return {
        node: _steps_of(value, done, length, reverse) if node.varying else value
        for node, value in values.items()
    }
