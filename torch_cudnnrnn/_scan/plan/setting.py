"""All that a call of a captured step has beside its tensors."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core import private
from ..capture.explicit import ExplicitStep, Listener
from ..masks import Masks, masked
from ..python_loop import run_loop
from ..trees import FlatStep, Tensors

Autocast = tuple[str, torch.dtype] | None


def autocast_of(tensor: Tensor) -> Autocast:
    if not private.any_autocast() or not private.autocast_is_on(device := tensor.device.type):
        return None
    return device, torch.get_autocast_dtype(device)


def autocast_as(autocast: Autocast) -> Any:
    # A cast in the cache would be missing from a recording.
    return torch.autocast(*autocast, cache_enabled=False) if autocast else contextlib.nullcontext()


class Setting(NamedTuple):
    """Its inputs are the states, then the xs and their masks, then the step's fixed tensors."""

    step: ExplicitStep
    numbers: tuple[Any, ...]
    masks: Masks
    autocast: Autocast
    state_count: int
    x_count: int

    def parts(self, inputs: Tensors) -> tuple[Tensors, Tensors, Tensors]:
        varying = self.state_count + self.x_count
        return inputs[: self.state_count], inputs[self.state_count : varying], inputs[varying:]

    def bound(self, fixed: Tensors, listener: Listener | None = None) -> FlatStep:
        return masked(self.step.bind(fixed, self.numbers, listener), self.masks)

    def loop(self, inputs: Tensors, reverse: bool, step: FlatStep | None = None) -> list[Tensor]:
        """Runs the Python loop. The captured step, unlike the user's, cannot have changed since."""
        states, xs, fixed = self.parts(inputs)
        with autocast_as(self.autocast):
            flat = self.bound(fixed) if step is None else masked(step, self.masks)
            return run_loop(flat, states, xs, reverse)
