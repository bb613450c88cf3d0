"""Runs a few steps on a plan and in the Python loop, with the same noise and cotangents."""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._core import private
from ..errors import NotNativeError, is_users
from ..graph.gradients import gradients, graph_behind
from ..graph.replay import replaying
from ..trees import FlatStep, Tensors
from .cache import Planned
from .scan_plan import Given
from .setting import Setting

# A traced step would be told about stand-ins, which always need a gradient.
_QUESTIONS = ("requires_grad", "grad_fn", "is_leaf", "register_hook", "retain_grad")
_PLUMBING = ("_users_own_line", "__torch_function__", "handle_torch_function")


def _users_own_line() -> str:
    """Gives the line that has called into a function mode, unless it is one of torch's."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name in (*_QUESTIONS, *_PLUMBING):
        frame = frame.f_back
    is_own = frame and is_users(frame.f_code.co_filename)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame and is_own else ""


class _Substituted(torch.overrides.TorchFunctionMode):
    """Has the user's step compute with other tensors than those that it closes over.

    Autograd then never enters the caller's graph, nor runs a hook of the caller's.
    """

    def __init__(self, by_id: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._by_id = by_id

    def _replaced(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._replaced, value))
        return self._by_id.get(id(value), value)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(getattr(function, "__self__", function), "__name__", "")
        name = name if name in _QUESTIONS else getattr(function, "__name__", "")
        if name in _QUESTIONS and (line := _users_own_line()):
            raise NotNativeError(f"it uses {name}", line)
        named = {key: self._replaced(value) for key, value in (kwargs or {}).items()}
        return function(*self._replaced(args), **named)


class Trial:
    """Both ways give their results and gradients by the names that a message would use."""

    def __init__(
        self,
        planned: Planned,
        setting: Setting,
        inputs: Tensors,
        reverse: bool,
        given: Given,
        real_step: FlatStep | None,
    ) -> None:
        self._planned, self._setting, self._reverse = planned, setting, reverse
        self._given, self._real_step = sorted(given), real_step
        self._closed_over = setting.parts(inputs)[2] if real_step else []
        needs = planned.plan.forward.needs
        self._wanted = [i for i, need in enumerate(needs) if need and given]
        self._noise: Tensors = []

    def _cotangents(self, results: Tensors) -> dict[int, Tensor]:
        """They are NumPy's, since under TrialNoise torch would draw others each time."""
        generator = np.random.default_rng(0)
        drawn = {i: np.asarray(generator.standard_normal(results[i].shape)) for i in self._given}
        return {i: torch.from_numpy(numbers).to(results[i]) for i, numbers in drawn.items()}

    def _named(self, results: Tensors, grads: Mapping[int, Tensor]) -> dict[str, Tensor]:
        count, varying = (
            self._setting.state_count,
            self._setting.state_count + self._setting.x_count,
        )
        found = {
            f"state {i}" if i < count else f"output {i - count}": r.detach()
            for i, r in enumerate(results)
        }
        for i, grad in grads.items():
            owner = "state" if i < count else "input" if i < varying else "weight"
            first = 0 if i < count else count if i < varying else varying
            found[f"the gradient of {owner} {i - first}"] = grad
        return found

    def by_plan(self, sample: Tensors) -> dict[str, Tensor]:
        (plan, sizes), self._noise = self._planned, []
        with torch.no_grad(), private.no_autocast():
            results, reserve = plan.forward.run(sample, self._reverse, sizes, keep=True)
            self._noise, grads = reserve[: len(plan.forward.random)], {}
            if self._given:
                grads = plan.gradients(
                    sample, reserve, self._cotangents(results), self._reverse, sizes
                )
        return self._named(
            results,
            {i: grads[i] if i in grads else torch.zeros_like(sample[i]) for i in self._wanted},
        )

    def by_loop(self, sample: Tensors) -> dict[str, Tensor]:
        """It replays the noise that `by_plan` drew last."""
        leaves = [
            tensor.detach().requires_grad_(i in self._wanted) for i, tensor in enumerate(sample)
        ]
        first = len(leaves) - len(self._closed_over)
        substitutes = {id(tensor): leaves[first + i] for i, tensor in enumerate(self._closed_over)}
        with (
            torch.set_grad_enabled(torch.is_grad_enabled() or bool(self._given)),
            _Substituted(substitutes) if self._real_step else contextlib.nullcontext(),
            replaying(self._noise, self._reverse),
        ):
            results = self._setting.loop(leaves, self._reverse, self._real_step)
        # A weight that the step returns as it is has passed no function that could replace it.
        results = [substitutes.get(id(result), result) for result in results]
        cotangents = {
            i: c for i, c in self._cotangents(results).items() if results[i].requires_grad
        }
        outputs = [results[i] for i in cotangents]
        sources = self._sources(outputs, leaves)
        grads = {i: torch.zeros_like(sample[i]) for i, _ in sources}
        if outputs and sources:
            with torch.enable_grad(), private.no_autocast():
                found = gradients(outputs, [t for _, t in sources], [*cotangents.values()])
            for (i, _), grad in zip(sources, found, strict=True):
                grads[i] = grads[i] if grad is None else grads[i] + grad
        return self._named(results, grads)

    def _sources(self, outputs: Tensors, leaves: Tensors) -> list[tuple[int, Tensor]]:
        """The tensors to differentiate by, with the input that each stands for.

        A custom autograd function is handed the caller's own tensor, past the substitution. Such a
        weight is asked too if that disturbs nothing, and is otherwise left out of the comparison.
        """
        first = len(leaves) - len(self._closed_over)
        own = {i: self._closed_over[i - first] for i in self._wanted if i >= first}
        entries = {i: torch.autograd.graph.get_gradient_edge(t).node for i, t in own.items()}
        ours = list(graph_behind([output.grad_fn for output in outputs], set(entries.values())))
        ends = {earlier for node in ours for earlier, _ in node.next_functions}
        reached = {i: own[i] for i, node in entries.items() if node in ends}
        if all(tensor.is_leaf and not private.has_hooks(tensor) for tensor in reached.values()):
            return [*[(i, leaves[i]) for i in self._wanted], *reached.items()]
        return [(i, leaves[i]) for i in self._wanted if i not in reached]
