"""The one place that runs a scan on a plan if it can, and otherwise as the Python loop."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._core import private
from ..._core.kept_inputs import check_not_freed
from ..._core.listening import is_listening, listening, note
from ..capture.explicit import ExplicitStep, Operands
from ..errors import KernelError, NotNativeError
from ..masks import Masks, masked, with_masks
from ..observe.obstacles import Obstacles
from ..plan.cache import plan_for
from ..plan.first_use import check_before_use
from ..plan.setting import Setting, autocast_of
from ..python_loop import run_loop
from ..targets.choice import targets_for
from ..trees import FlatStep, Tensors
from .description import describe_loop, describe_plan
from .planned import Job, run_planned
from .reporting import is_news, refusal, warn_once
from .watching import (
    PLAIN,
    confirm_batch,
    may_be_watched,
    under_masks,
    watcher_of,
    with_all_obstacles,
)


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

    def step_for_trial(self) -> FlatStep | None:
        """Gives a step that can be called without changing the user's modules, if there is one."""
        return self._captured[0].bind(*self._captured[1])

    def step_for_loop(self, problem: NotNativeError) -> FlatStep:
        step, operands = self._captured
        return step.bind(*operands)


def prepare(
    source: Source, states: Tensors, xs: Tensors, masks: Masks, reverse: bool, insist: bool
) -> tuple[Job, list[Tensor]]:
    """Returns a job whose plan has been checked, and its inputs. Or it raises NotNativeError."""
    if lacking := private.lacking_for_plans():
        raise NotNativeError(f"this torch lacks {lacking}")
    if watcher := watcher_of([*states, *xs]):
        raise NotNativeError(f"{watcher} must see each operation", quiet=True)
    if not states:
        raise NotNativeError("it has no state")
    for state in states:
        if not state.numel() and not state.shape[0]:
            raise NotNativeError("the batch is empty", quiet=True)
    step, (tensors, numbers) = source.capture(insist)
    if not PLAIN.issuperset(map(type, tensors)):
        raise NotNativeError("a tensor subclass must see each operation", quiet=True)
    if step.obstacle:
        raise step.obstacle.anew()
    inputs = [*states, *xs, *tensors]
    check_not_freed(inputs)
    setting = Setting(step, numbers, masks, autocast_of(states[0]), len(states), len(xs))
    targets, passed_over = targets_for(states[0]), None
    for target in targets:
        try:
            planned = plan_for(setting, inputs, target, insist or source.is_ours)
            plan = planned.plan
            if plan.flowing not in plan.passed:
                check_before_use(
                    planned, setting, inputs, reverse, plan.flowing, source.real_step()
                )
            break
        except NotNativeError as problem:
            if target is targets[-1]:
                raise
            passed_over = problem.anew()
    if passed_over and passed_over.is_fault:
        warn_once(source.owner, passed_over, instead="torch's operations")
    if not plan.batch_is_confirmed:
        if any(masks) and not source.is_ours:
            confirm_batch(setting, inputs)
        plan.batch_is_confirmed = True
    return Job(planned, setting, reverse, source.before_backward, passed_over), inputs


def _on_a_plan(*call: Any) -> list[Tensor]:
    """Takes the arguments of `prepare`."""
    if is_explained := is_listening():
        with listening(None):
            job, inputs = prepare(*call)
    else:
        job, inputs = prepare(*call)
    try:
        results = run_planned(job, inputs)
    except KernelError as error:
        job.planned.plan.retire(NotNativeError(str(error), is_fault=True))
        return _on_a_plan(*call)
    if is_explained:
        note(describe_plan(job))
    return results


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
        return _on_a_plan(source, states, xs, masks, reverse, strict)
    except NotNativeError as raised:
        problem = raised.anew()
    step = source.step_for_loop(problem)
    if strict and not problem.quiet:
        if problem.uncertain:  # The step's own error says more, if it has one.
            run_loop(masked(step, masks), states, xs, reverse)
        raise refusal(with_all_obstacles(problem, source.step_for_trial(), states, xs, masks))
    step = step if source.is_ours else under_masks(step, states, masks, lengths)
    is_told = not problem.quiet and (is_listening() or is_news(source.owner, problem))
    obstacles = Obstacles(step, trial=False) if is_told and may_be_watched() else None
    results = run_loop(masked(obstacles or step, masks), states, xs, reverse)
    in_full = obstacles.beside(problem) if obstacles else problem
    note(describe_loop(in_full))
    warn_once(source.owner, problem, in_full)
    return results
