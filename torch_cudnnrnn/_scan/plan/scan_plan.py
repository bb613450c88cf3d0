"""A plan: the forward pass of a recorded step, and each backward pass that is asked of it."""

from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor

from ..errors import NotNativeError
from ..graph.record import Recording
from ..locks import planning
from ..sizes import Assumptions, FixedSizeNeededError, Size, Sizes, assuming
from ..targets.target import InnerLoop
from ..trees import Tensors
from .backward import BackwardPass
from .forward import ForwardPass
from .staged_loop import of_steps

Given = frozenset[int]  # the results that have a gradient


class Plan:
    def __init__(
        self, recording: Recording, needs: Sequence[bool], target: type[InnerLoop], sizes: Sizes
    ) -> None:
        with assuming(sizes) as self.assumptions:
            # Torch treats a dimension of 0 or 1 apart, so one that varies must not come to that.
            dims = {
                n for node in recording.nodes() for n in node.shape or () if isinstance(n, Size)
            }
            if any(n <= 1 for n in dims):
                raise FixedSizeNeededError("a dimension that varies has fewer than two elements")
            self.forward = ForwardPass(recording, needs, target)
        self.flowing = frozenset(i for i, flows in enumerate(self.forward.differentiable) if flows)
        self._backward: dict[tuple[Given, bool], list[tuple[Assumptions, BackwardPass]]]
        self._backward = defaultdict(list)
        # The first-use check keeps these: its tries by the gradients given, and what it found.
        self.checks_left: dict[Given, int] = {}
        self.passed: set[Given] = set()
        self.fault: NotNativeError | None = None
        self.batch_is_confirmed = False
        # Backward is planned now, while the step can still turn out not to be native.
        self.loops = [self.forward.staged]
        self.loops += [self.backward(self.flowing, sizes).staged] if self.flowing else []
        self.inners = [inner for loop in self.loops for inner in loop.inners]
        self.obstacle = next((inner.obstacle for inner in self.inners if inner.obstacle), None)

    def backward(self, given: Given, sizes: Sizes, spreads: bool = True) -> BackwardPass:
        for assumptions, found in self._backward[given, spreads]:
            if not sizes or assumptions.hold_at(sizes):
                return found
        with planning, assuming(sizes) as assumptions:
            found = BackwardPass(self.forward, given, spreads)
        if self._backward[given, spreads]:  # The checks that have passed were of another one.
            self.checks_left.clear()
            self.passed.clear()
        self._backward[given, spreads].append((assumptions, found))
        return found

    def passes(self, given: Given, sizes: Sizes) -> list[BackwardPass]:
        """Where zeros would not do for the gradient that a state lacks, backward goes one step at
        a time, as autograd would, until every such state has one. Then one pass takes the rest."""
        count, found = self.forward.state_count, list[BackwardPass]()
        while given:
            # A gradient that goes round the states for ever is given zeros in the end.
            if (rest := self.backward(given, sizes)).takes_zeros or len(found) > count:
                return [*found, rest]
            found.append(self.backward(given, sizes, spreads=False))
            given = frozenset([*found[-1].starts, *[i for i in given if i >= count]])
        return found

    def retire(self, fault: NotNativeError) -> None:
        """Later calls take another target, or the loop."""
        self.fault = fault
        self.passed.clear()

    def launches_more_than_the_loop(self) -> bool:
        """In torch, a write in place to a part of a tensor becomes several copies."""
        return sum(inner.launches for inner in self.inners) > self.forward.recording.loop_launches

    def gradients(
        self,
        inputs: Tensors,
        reserve: Tensors,
        grads: dict[int, Tensor],
        reverse: bool,
        sizes: Sizes,
    ) -> dict[int, Tensor]:
        """Takes the gradients by the index of a result, and gives them by that of an input."""
        count, values = self.forward.state_count, self.forward.known_to_backward(inputs, reserve)
        steps, passes = inputs[count].shape[0], self.passes(frozenset(grads), sizes)
        if passes[0].spreads:
            return passes[0].run(values, grads, steps, reverse, sizes)
        of_ys = {i: grad for i, grad in grads.items() if i >= count}
        of_states = {i: grad for i, grad in grads.items() if i < count}
        found: dict[int, Tensor] = {}
        for done, backward in enumerate(passes[:steps]):
            length = steps - done if backward.spreads else 1
            first = done if reverse else steps - done - length
            span = slice(first, first + length)
            piece = backward.run(
                of_steps(values, done, length, not reverse),
                of_states | {i: grad[span] for i, grad in of_ys.items()},
                *(length, reverse, sizes),
            )
            of_states = {i: piece.pop(i) for i in range(count) if i in piece}
            for i, grad in piece.items():
                if not self.forward.recording.inputs[i].varying:
                    found[i] = found[i] + grad if i in found else grad
                    continue
                if i not in found:
                    found[i] = grad.new_zeros(steps, *grad.shape[1:])
                found[i][span] = grad
        return found | of_states
