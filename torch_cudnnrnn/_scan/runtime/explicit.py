"""Scans of our own steps, which need no Dynamo: they close over nothing that can change."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..capture.step_graph import Operands
from ..masks import Masks, with_masks
from ..python_loop import FlatStep, Tensors
from .run_plan import prepare, run_plan


class DirectStep:
    """Takes the place of a StepGraph. `make` builds the step from tensors and hashable settings."""

    def __init__(self, make: Callable[..., FlatStep]) -> None:
        self._make, self.plans = make, dict[Any, Any]()
        self.read: list[int] = []

    def check(self) -> None:
        """Nothing was traced, so nothing can have been missed."""

    def step(self, tensors: Tensors, numbers: Sequence[Any], report: Any = None) -> FlatStep:
        return self._make(tensors, *numbers)

    def scan(
        self,
        tensors: Tensors,
        settings: tuple[Any, ...],
        states: Tensors,
        xs: Tensors,
        lengths: Tensor | None,
        resets: Tensor | None,
        reverse: bool,
    ) -> list[Tensor]:
        """The final states, then the outputs."""
        xs = with_masks(states, xs, lengths, resets, reverse)
        masks = Masks(lengths is not None, resets is not None)
        setting, plan, inputs = prepare(self, Operands(list(tensors), settings), states, xs, masks)  # type: ignore[arg-type]
        return run_plan(setting, plan, inputs, reverse) if plan else setting.loop(inputs, reverse)
