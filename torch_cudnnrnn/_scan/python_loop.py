"""The Python loop, which is what a scan means. Dynamo traces all but `run_loop`."""

import functools
import types
from typing import Any

import torch
from torch import Tensor

from .._core.private import autocast_is_on
from .call import ScanCall
from .masks import Masks, masked, with_masks
from .trees import FlatStep, Tensors, describe, leaves, leaves_like, rebuild


def call_step(step: Any, init: Any, state: Any, x: Any) -> tuple[list[Tensor], Any]:
    """The leaves of the new state, in the order of `init`, and y."""
    result = step(state, x)
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        raise TypeError(f"step: expected it to return (state, y), got {describe(result)}")
    new = leaves_like("state", init, result[0])
    for before, after in zip(leaves("init", init), new, strict=True):
        _check_like("state", before, after)
    return new, result[1]


def _check_like(name: str, first: Tensor, later: Tensor) -> None:
    if later.shape != first.shape:
        raise ValueError(
            f"{name}: expected the shape {list(first.shape)} at every step, got {list(later.shape)}"
        )
    if later.device != first.device:
        raise ValueError(f"{name}: expected it on {first.device} at every step, got {later.device}")
    if later.dtype != first.dtype and not (
        first.is_floating_point()
        and later.is_floating_point()
        and autocast_is_on(first.device.type)
    ):
        raise TypeError(f"{name}: expected dtype {first.dtype} at every step, got {later.dtype}")


class Flattened:
    """The user's step as a FlatStep. It remembers the structure of y."""

    def __init__(self, step: Any, init: Any, xs: Any) -> None:
        self.step, self.init, self.xs = step, init, xs
        self.first_ys: list[Tensor] | None = None
        self.y: Any = None
        self._starts = leaves("init", init)

    def __call__(self, states: Tensors, xs: Tensors) -> tuple[Tensors, Tensors]:
        state, x = rebuild(self.init, iter(states)), rebuild(self.xs, iter(xs))
        if all(a is b for a, b in zip(states, self._starts, strict=True)):
            state = self.init  # A step may ask whether it is at the start.
        new, y = call_step(self.step, self.init, state, x)
        if self.first_ys is None:
            self.first_ys = leaves("y", y)
            self.y = rebuild(y, iter(self.first_ys))  # the step may refill its own container
        ys = leaves_like("y", self.y, y)
        for first, later in zip(self.first_ys, ys, strict=True):
            _check_like("y", first, later)
        return new, ys


def starting_from(init: Tensors, step: FlatStep) -> FlatStep:
    """Masks would give the first step an equal copy, but it may ask whether its state is init."""
    starts = [init]
    return lambda states, xs: step(starts.pop() if starts else states, xs)


def run_loop(step: FlatStep, states: Tensors, xs: Tensors, reverse: bool) -> list[Tensor]:
    """Returns the final states, then the outputs."""
    inputs = list(zip(*[x.unbind() for x in xs], strict=True))
    outputs = []
    for x in reversed(inputs) if reverse else inputs:
        states, ys = step(states, x)
        outputs.append(ys)
    in_order = reversed(outputs) if reverse else outputs
    return [*states, *map(torch.stack, zip(*in_order, strict=True))]


def python_scan(call: ScanCall) -> Any:
    """Returns the leaves of the final state, and the outputs."""
    step, init, xs, lengths, resets, reverse, _ = call
    states, flattened = leaves("init", init), Flattened(step, init, xs)
    inputs = with_masks(states, leaves("xs", xs), lengths, resets, reverse)
    masks = Masks(lengths is not None, resets is not None)
    results = run_loop(masked(flattened, masks), states, inputs, reverse)
    return results[: len(states)], rebuild(flattened.y, iter(results[len(states) :]))


def owner_of(step: Any) -> Any:
    """What lasts from call to call, where the step is made anew for each."""
    if isinstance(step, functools.partial):
        takes_a_module = step.args and isinstance(step.args[0], torch.nn.Module)
        return step.args[0] if takes_a_module else owner_of(step.func)
    return step.__self__ if isinstance(step, types.MethodType) else step
