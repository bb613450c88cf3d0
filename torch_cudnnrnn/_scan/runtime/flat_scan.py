"""The one place that runs a scan on a plan if it can, and otherwise as the Python loop."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._core import private
from ..._core.kept_inputs import check_not_freed
from ..._core.listening import is_listening, listening, note
from ..capture.explicit import ExplicitStep, Operands
from ..errors import NotNativeError
from ..graph.trial_noise import TrialNoise
from ..masks import Masks, masked, with_masks
from ..observe.batch import following_the_batch
from ..observe.obstacles import Obstacles
from ..plan.cache import plan_for
from ..plan.first_use import check_before_use
from ..plan.setting import Setting, autocast_of
from ..python_loop import run_loop, starting_from
from ..trees import FlatStep, Tensors
from .description import describe_loop, describe_plan
from .planned import Job, run_planned
from .reporting import is_news, refusal, warn_once

_PLAIN = frozenset([Tensor, torch.nn.Parameter])


class Source:
    """Where a step comes from. This one has an explicit step at hand."""

    before_backward: Callable[[], None] | None = None  # It raises if the trace no longer holds.
    is_ours = False  # our own steps are few, so a new plan is always worth its cost

    def __init__(self, step: ExplicitStep, operands: Operands) -> None:
        self._captured, self.owner = (step, operands), step

    def capture(self, insist: bool) -> tuple[ExplicitStep, Operands]:
        return self._captured

    def real_step(self) -> FlatStep | None:
        """Gives the user's own step, where the explicit one is a trace of it."""
        return None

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
    for state in states:
        if not state.numel() and not state.shape[0]:
            raise NotNativeError("the batch is empty", quiet=True)
    step, (tensors, numbers) = source.capture(insist)
    if not _PLAIN.issuperset(map(type, tensors)):
        raise NotNativeError("a tensor subclass must see each operation", quiet=True)
    if step.obstacle:
        raise step.obstacle.anew()
    inputs = [*states, *xs, *tensors]
    check_not_freed(inputs)
    setting = Setting(step, numbers, masks, autocast_of(states[0]), len(states), len(xs))
    planned = plan_for(setting, inputs, insist or source.is_ours)
    plan = planned.plan
    if plan.flowing not in plan.passed:
        check_before_use(planned, setting, inputs, reverse, plan.flowing, source.real_step())
    if not plan.batch_is_confirmed:
        if any(masks) and not source.is_ours:
            _confirm_batch(setting, inputs)
        plan.batch_is_confirmed = True
    return Job(planned, setting, reverse, source.before_backward), inputs


def _following(step: FlatStep, states: Tensors, masks: Masks) -> FlatStep:
    if not any(masks) or not states or private.lacking_for_plans() or _watcher(states):
        return step
    return following_the_batch(step, len(states[0]), "lengths" if masks.padded else "resets")


def _confirm_batch(setting: Setting, inputs: Tensors) -> None:
    states, xs, fixed = setting.parts(inputs)
    step = _following(setting.step.bind(fixed, setting.numbers), states, setting.masks)
    with torch.no_grad(), TrialNoise():
        setting.loop([*states, *[x[:1] for x in xs], *fixed], False, step)


def _none_is_empty(lengths: Tensor) -> bool:
    return not lengths.is_meta and bool(lengths.all())


def _may_be_watched() -> bool:
    """Under a mode torch may save other tensors, and a checkpoint needs the same ones twice."""
    if private.lacking_for_plans():
        return False
    return not private.has_saved_tensor_hooks() and not private.in_backward_pass()


def with_all_obstacles(
    problem: NotNativeError, step: FlatStep, states: Tensors, xs: Tensors, masks: Masks
) -> NotNativeError:
    """Tries one step, which may raise an error of its own."""
    if problem.quiet or private.lacking_for_plans():
        return problem
    obstacles = Obstacles(step, trial=True)
    with torch.no_grad(), listening(None):
        run_loop(masked(obstacles, masks), states, [x[:1] for x in xs], False)
    return obstacles.beside(problem)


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
        if not is_listening():
            return run_planned(*prepare(source, states, xs, masks, reverse, strict))
        with listening(None):
            job, inputs = prepare(source, states, xs, masks, reverse, strict)
        results = run_planned(job, inputs)
        note(describe_plan(job.planned))
        return results
    except NotNativeError as raised:
        problem = raised.anew()
    step = source.step_for_loop(problem)
    if strict and not problem.quiet:
        if problem.uncertain:  # The step's own error says more, if it has one.
            run_loop(masked(step, masks), states, xs, reverse)
        raise refusal(with_all_obstacles(problem, step, states, xs, masks))
    if not source.is_ours:
        step = _following(step, states, masks)
        if (
            masks.padded
            and not masks.resets
            and not _watcher([lengths])
            and _none_is_empty(lengths)
        ):
            step = starting_from(states, step)
    is_told = not problem.quiet and (is_listening() or is_news(source.owner, problem))
    obstacles = Obstacles(step, trial=False) if is_told and _may_be_watched() else None
    results = run_loop(masked(obstacles or step, masks), states, xs, reverse)
    in_full = obstacles.beside(problem) if obstacles else problem
    note(describe_loop(in_full))
    warn_once(source.owner, problem, in_full)
    return results
