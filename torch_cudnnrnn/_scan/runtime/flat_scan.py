"""The one place that runs a scan on a plan if it can, and otherwise as the Python loop."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from ..._core import private
from ..._core.listening import is_listening, listening, note
from ..capture.explicit import ExplicitStep, Operands
from ..errors import NotNativeError
from ..masks import Masks, masked, with_masks
from ..plan.cache import plan_for
from ..plan.first_use import check_before_use
from ..plan.setting import Setting, autocast_of
from ..python_loop import run_loop
from ..trees import FlatStep, Tensors
from .description import describe_loop, describe_plan
from .planned import Job, run_planned
from .reporting import refusal, warn_once

_PLAIN = frozenset([Tensor, torch.nn.Parameter])


class Source:
    """Where a step comes from. This one has an explicit step at hand."""

    real_step: FlatStep | None = None  # the user's own, where the explicit one is a trace of it
    is_ours = False  # our own steps are few, so a new plan is always worth its cost

    def __init__(self, step: ExplicitStep, operands: Operands) -> None:
        self._captured, self.owner = (step, operands), step

    def capture(self, insist: bool) -> tuple[ExplicitStep, Operands]:
        return self._captured

    def step_for_loop(self, problem: NotNativeError) -> FlatStep:
        step, operands = self._captured
        return step.bind(*operands)


def _watcher(tensors: Tensors) -> str:
    """Names what must see the real loop: anything but autocast and reverse-mode autograd."""
    if not _PLAIN.issuperset(map(type, tensors)):
        return "a tensor subclass"
    if private.dispatch_modes() or private.is_tracing():
        return "a dispatch mode or a tracer"
    if private.has_function_mode():
        return "a function mode"
    if private.transforms_active() or private.dual_level_is_open():
        return "torch.func or forward mode"
    return "a global module hook" if private.any_global_hook() else ""  # Dynamo has no guard for it


def prepare(
    source: Source, states: Tensors, xs: Tensors, masks: Masks, reverse: bool, insist: bool
) -> tuple[Job, list[Tensor]]:
    """Returns a job whose plan has been checked, and its inputs. Or it raises NotNativeError."""
    if lacking := private.lacking_for_plans():
        raise NotNativeError(f"this torch lacks {lacking}")
    if watcher := _watcher([*states, *xs]):
        raise NotNativeError(f"{watcher} must see each operation", quiet=True)
    if not states:
        raise NotNativeError("it has no state")
    if any(state.shape[:1] == (0,) for state in states):
        raise NotNativeError("the batch is empty", quiet=True)
    step, (tensors, numbers) = source.capture(insist)
    if not _PLAIN.issuperset(map(type, tensors)):
        raise NotNativeError("a tensor subclass must see each operation", quiet=True)
    if step.obstacle:
        raise NotNativeError(step.obstacle)
    inputs = [*states, *xs, *tensors]
    setting = Setting(step, numbers, masks, autocast_of(states[0]), len(states), len(xs))
    planned = plan_for(setting, inputs, insist or source.is_ours)
    check_before_use(planned, setting, inputs, reverse, planned.plan.flowing, source.real_step)
    return Job(planned, setting, reverse, functools.partial(warn_once, step)), inputs


def flat_scan(
    source: Source,
    states: Tensors,
    xs: Tensors,
    lengths: Any,
    resets: Any,
    reverse: bool,
    strict: bool,
) -> list[Tensor]:
    """Returns the final states, then the outputs."""
    masks = Masks(lengths is not None, resets is not None)
    xs = with_masks(states, xs, lengths, resets, reverse)
    try:
        with listening(None) if is_listening() else contextlib.nullcontext():
            job, inputs = prepare(source, states, xs, masks, reverse, strict)
        results = run_planned(job, inputs)
        if is_listening():
            note(describe_plan(job.planned))
        return results
    except NotNativeError as raised:
        # Its traceback would hold every frame's tensors in a cycle.
        problem = raised.with_traceback(None)
    step, strict = source.step_for_loop(problem), strict and not problem.quiet
    if strict and not problem.uncertain:
        raise refusal(problem)
    note(describe_loop(problem))
    results = run_loop(masked(step, masks), states, xs, reverse)
    if strict:
        raise refusal(problem)
    warn_once(source.owner, problem)
    return results
