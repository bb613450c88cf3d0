"""The Python loop, which is what a scan means. Dynamo traces all but `run_loop`."""

import functools
import types
from typing import Any

import torch
from torch import Tensor

from .._core.private import autocast_is_on, compiling, transforms_active
from .._core.sequences import pinned_to_its_length
from .call import ScanCall
from .masks import Masks, masked, masks_for, still_running, with_masks
from .trees import FlatStep, Tensors, describe, is_flat, leaves, leaves_like, rebuild


def call_freely(step: Any, init: Any, state: Any, x: Any) -> tuple[list[Tensor], Any]:
    """The leaves of the new state, in the order of `init`, and y."""
    result = step(state, x)
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        raise TypeError(f"step: expected it to return (state, y), got {describe(result)}")
    return leaves_like("state", init, result[0]), result[1]


def call_step(step: Any, init: Any, state: Any, x: Any) -> tuple[list[Tensor], Any]:
    """Also checks that each state keeps its shape, device and dtype."""
    new, y = call_freely(step, init, state, x)
    for before, after in zip(leaves("init", init), new, strict=True):
        check_like("state", before, after)
    return new, y


def check_like(name: str, first: Tensor, later: Tensor) -> None:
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
            check_like("y", first, later)
        return new, ys

    def run_on_trees(self, states: Tensors, xs: Tensors, reverse: bool) -> list[Tensor]:
        """Does what `run_loop` does. Between its first and last steps it costs no more than the
        user's own loop would, and leaves the checks until the end."""
        order = slice(None, None, -1 if reverse else 1)
        columns = [pinned_to_its_length(x).unbind()[order] for x in xs]
        if len(xs[0]) < 4:
            return run_loop(self, states, xs, reverse)
        states, first = self(states, [column[0] for column in columns])
        state, step, outputs = rebuild(self.init, iter(states)), self.step, []
        if isinstance(self.xs, Tensor):
            middle: Any = columns[0][1:-1]
        else:
            middle = zip(*[column[1:-1] for column in columns], strict=True)
            middle = middle if is_flat(self.xs) else (rebuild(self.xs, iter(x)) for x in middle)
        y_is_fixed = self.y is None or isinstance(self.y, Tensor) or is_flat(self.y)
        for x in middle:
            state, y = step(state, x)
            outputs.append(y if y_is_fixed and type(y) is not list else leaves_like("y", self.y, y))
        states = leaves_like("state", self.init, state)
        for before, after in zip(self._starts, states, strict=True):
            check_like("state", before, after)
        states, last = self(states, [column[-1] for column in columns])
        return [*states, *self._stacked(first, outputs, last, order)]

    def _stacked(self, first: Tensors, middle: list[Any], last: Tensors, order: slice) -> Tensors:
        try:
            found: Any = [middle] if isinstance(self.y, Tensor) else zip(*middle, strict=True)
            rows = zip(first, found if first else (), last, strict=True)
            columns = [(a, *column, b)[order] for a, column, b in rows]
            if all(len({y.dtype for y in column}) == 1 for column in columns):
                return [*map(torch.stack, columns)]
        except (TypeError, ValueError, AttributeError, RuntimeError):
            pass  # The checks below say what is wrong.
        steps = [ys if type(ys) is list else leaves_like("y", self.y, ys) for ys in middle]
        for ys in steps:
            for a, later in zip(first, ys, strict=True):
                check_like("y", a, later)
        return [*map(torch.stack, zip(*[first, *steps, last][order], strict=True))]


def starting_from(init: Tensors, step: FlatStep) -> FlatStep:
    """Masks would give the first step an equal copy, but it may ask whether its state is init."""
    starts = [init]
    return lambda states, xs: step(starts.pop() if starts else states, xs)


def run_loop(
    step: FlatStep, states: Tensors, xs: Tensors, reverse: bool, masks: Masks | None = None
) -> list[Tensor]:
    """Returns the final states, then the outputs. It stops early if its `masks` allow that."""
    stops = masks is not None and masks.until and not compiling() and not transforms_active()
    inputs = list(zip(*[pinned_to_its_length(x).unbind() for x in xs], strict=True))
    outputs: list[Tensors] = []
    for x in reversed(inputs) if reverse else inputs:
        if outputs and stops and not still_running(masks, states, x).any():  # type: ignore[arg-type]
            outputs += [[*map(torch.zeros_like, outputs[0])]] * (len(inputs) - len(outputs))
            break
        states, ys = step(states, x)
        outputs.append(ys)
    in_order = reversed(outputs) if reverse else outputs
    return [*states, *map(torch.stack, zip(*in_order, strict=True))]


def python_scan(call: ScanCall) -> Any:
    """Returns the leaves of the final state, and the outputs."""
    step, init, xs, lengths, resets, reverse, _, until = call
    states, flattened = leaves("init", init), Flattened(step, init, xs)
    masks = masks_for(states, lengths, resets, until)
    inputs = with_masks(states, leaves("xs", xs), lengths, resets, reverse, masks)
    results = run_loop(masked(flattened, masks), states, inputs, reverse)
    return results[: len(states)], rebuild(flattened.y, iter(results[len(states) :]))


_WRAPPERS: set[Any] = set()


def wraps_a_step(function: Any) -> Any:
    """Marks a function of ours whose first argument is the user's step, in a partial."""
    _WRAPPERS.add(function)
    return function


def _is_wrapped(step: Any) -> bool:
    return (
        type(step) is functools.partial
        and type(step.func) is types.FunctionType
        and step.func in _WRAPPERS
    )


def code_of(step: Any) -> Any:
    """Steps that are equal in this share their traces."""
    if _is_wrapped(step):
        return step.func, code_of(step.args[0])
    return getattr(getattr(step, "func", step), "__code__", None), type(owner_of(step))


def owner_of(step: Any) -> Any:
    """What lasts from call to call, where the step is made anew for each."""
    if _is_wrapped(step):
        return owner_of(step.args[0])
    if isinstance(step, functools.partial):
        takes_a_module = step.args and isinstance(step.args[0], torch.nn.Module)
        return step.args[0] if takes_a_module else owner_of(step.func)
    return step.__self__ if isinstance(step, types.MethodType) else step
