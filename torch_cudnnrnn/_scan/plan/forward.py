"""The forward pass of a recorded step, which also keeps what backward will need."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import ONE_WAY, NotNativeError
from ..graph.loop import Loop
from ..graph.nodes import Node, ancestors, sharing_memory
from ..graph.record import Recording
from ..graph.rewrite import split_joined_inputs
from ..sizes import Sizes
from ..targets.in_torch import over_steps
from ..targets.target import InnerLoop, Values
from ..trees import Tensors
from ..value_checks import require
from .parts import Axes
from .reserve import choose_reserve
from .staged_loop import StagedLoop


def _own(tensor: Tensor, shared: bool) -> Tensor:
    if shared or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor.detach()  # autograd forbids writes to a view that a Function made


class ForwardPass:
    def __init__(
        self, recording: Recording, needs: Sequence[bool], target: type[InnerLoop]
    ) -> None:
        self.recording, self.needs, self.target = recording, needs, target
        count = self.state_count = recording.state_count
        self._states, self._others = recording.inputs[:count], recording.inputs[count:]
        self.device = self._states[0].device
        roots = [*recording.outputs, *recording.gradients.values(), *recording.random]
        roots += recording.checks
        new = split_joined_inputs(roots, dict(zip(self._states, recording.outputs, strict=False)))
        self._outputs = [new[node] for node in recording.outputs]
        self.gradients = {i: new[node] for i, node in recording.gradients.items()}
        self.random = [new[node] for node in recording.random]
        self._checks = [new[node] for node in recording.checks]
        self._refuse_guesses_about_noise()
        self._find_differentiable()

        ys, wanted = self._outputs[count:], sorted(self.live.intersection(self.gradients))
        kept = choose_reserve(
            [*self._states, *self._outputs, *self.random],
            [self.gradients[i] for i in wanted],
            {*self._others, *self.random},
            thrifty=target.runs_programs,
        )
        self.reserve = [*dict.fromkeys([*self.random, *kept])]
        shown = [*ys, *[node for node in self._checks if node.varying]]
        self._hidden = [node for node in self.reserve if node.varying and node not in shown]
        loop = Loop(
            1,
            self.device,
            dict(zip(self._states, self._outputs, strict=False)),
            [*self._others, *recording.draws],
            [*shown, *self._hidden],
            [node for node in (*self.reserve, *self._checks) if not node.varying],
            self._hidden,
            recording.draws,
        )
        self.staged = StagedLoop(loop, target, {})
        self._copied = sharing_memory(ys, [*loop.given, *self.reserve], self.staged.inner_outputs)
        self.batch = self.staged.parts[-1].loop.batch

    def _refuse_guesses_about_noise(self) -> None:
        """After a wrong guess the loop draws again, which would favour the guessed branch."""
        carried = dict(zip(self._states, self._outputs, strict=False))
        for guess in [self._checks[index] for index in self.recording.guesses]:
            found = ancestors([guess])
            for _ in carried:
                found = ancestors([*found, *[carried[n] for n in found if n in carried]])
            if not {*found}.isdisjoint(self.random):
                raise NotNativeError("it branches on a random value", guess.line)

    def _find_differentiable(self) -> None:
        """A state needs a gradient once it depends on something that does."""
        reach = self.recording.reach
        self.live = {i for i, need in enumerate(self.needs) if need}
        for _ in self._states:
            self.live |= {i for i in range(self.state_count) if reach[i] & self.live}
        self.differentiable = [bool(reached & self.live) for reached in reach]

    def run(
        self, inputs: Tensors, reverse: bool, sizes: Sizes, keep: bool
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the final states and the outputs; and, if asked to `keep` it, the reserve.

        The reserve starts with the random numbers.
        """
        count = self.state_count
        steps = inputs[count].shape[0]
        states = dict(zip(self._states, inputs, strict=False))
        values: Values = dict(zip(self._others, inputs[count:], strict=True))
        self.staged.run(values, states, steps, reverse, sizes, () if keep else self._hidden)
        for index, node in enumerate(self._checks):
            is_guess = index in self.recording.guesses
            require(
                values[node],
                ONE_WAY if is_guess else "a check of a tensor's value failed",
                node.line,
            )
        results = [*states.values()]
        for node, copied in zip(self._outputs[count:], self._copied, strict=True):
            results.append(_own(over_steps(values, node, steps), copied or not node.varying))
        return results, [values[node] for node in self.reserve] if keep else []

    def results_of_its_program(self) -> list[Node] | None:
        """Gives the final states and the outputs, if one inner loop leaves torch nothing to do."""
        staged, ys = self.staged, self._outputs[self.state_count :]
        part = staged.parts[0]
        if len(staged.parts) > 1 or staged.once or staged.loop.draws or part.loop.dims:
            return None
        if part.stages.before or part.stages.after or self._checks or any(self._copied):
            return None
        return [*self._states, *ys] if {*ys} <= {*part.inner.outputs} else None

    def axes_for_backward(self, cotangents: dict[int, Node]) -> Axes:
        found: dict[Any, dict[Node, Any]] = {}
        for part in self.staged.parts:
            axes = found.setdefault(part.loop.batch, {})
            axes |= {node: axis for node, axis in part.inner.axes.items() if axis}
            axes |= {node: axes.get(self._outputs[i]) for i, node in cotangents.items()}
        return found

    def known_to_backward(self, inputs: Tensors, reserve: Tensors) -> Values:
        given = (*inputs[self.state_count :], *reserve)
        return dict(zip((*self._others, *self.reserve), given, strict=True))
