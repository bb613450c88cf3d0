"""The one place that runs a scan on a plan if it can, and otherwise as the Python loop."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..._core import private
from ..._core.kept_inputs import check_not_freed
from ..._core.listening import is_listening, listening, note
from ..capture.explicit import ExplicitStep, Operands
from ..errors import ONE_WAY, KernelError, NotNativeError
from ..masks import Masks, masked, masks_for, with_masks
from ..observe.obstacles import Obstacles
from ..plan.cache import plan_for
from ..plan.first_use import check_before_use
from ..plan.frozen import frozen_for, frozen_marks
from ..plan.setting import Setting, autocast_of
from ..python_loop import Flattened, run_loop
from ..targets.choice import targets_for
from ..trees import FlatStep, Tensors
from .description import describe_loop, describe_plan
from .planned import Job, run_planned
from .repeats import decline, offer
from .reporting import is_news, refusal, warn_once
from .watching import (
    PLAIN,
    confirm_batch,
    may_be_watched,
    under_masks,
    watcher_of,
    with_all_obstacles,
    with_batch_followed,
)


class Fallback(NamedTuple):
    """A call that got no plan. Its xs have the masks' inputs."""

    problem: NotNativeError
    states: Tensors
    xs: Tensors
    masks: Masks
    lengths: Tensor | None
    reverse: bool
    strict: bool


class Source:
    """Where a step comes from. This one has an explicit step at hand."""

    before_backward: Sequence[Callable[[], None]] = ()  # Each raises if the trace no longer holds.
    is_ours = False  # our own steps are few, so a new plan is always worth its cost
    can_be_repeated = False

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

    def masked_for_loop(self, step: FlatStep, masks: Masks) -> FlatStep:
        return masked(step, masks)

    def instead(self, fallback: Fallback) -> list[Tensor]:
        return in_the_loop(self, fallback)

    def check_of_its_trace(self) -> Callable[[], bool]:
        """It tells later whether `capture` would give the very same step and operands."""
        return lambda: True


def prepare(
    source: Source, states: Tensors, xs: Tensors, masks: Masks, reverse: bool, insist: bool
) -> tuple[Job, list[Tensor]]:
    """Returns a job whose plan has been checked, and its inputs. Or it raises NotNativeError."""
    if lacking := private.lacking_for_plans():
        raise NotNativeError(f"this torch lacks {lacking}")
    if watcher := watcher_of([*states, *xs]):
        raise NotNativeError(f"{watcher} must see each operation", quiet=True)
    for state in states:
        if not state.numel() and not state.shape[0]:
            raise NotNativeError("the batch is empty", quiet=True)
    step, (tensors, numbers) = source.capture(insist)
    if not states:
        raise NotNativeError("it has no state")
    if not PLAIN.issuperset(map(type, tensors)):
        raise NotNativeError("a tensor subclass must see each operation", quiet=True)
    if step.obstacle:
        raise step.obstacle.anew()
    if not insist and step.wrong_guesses.advise_the_loop():
        raise NotNativeError(ONE_WAY, uncertain=True)
    inputs = [*states, *xs, *tensors]
    check_not_freed(inputs)
    setting = Setting(step, numbers, masks, autocast_of(states[0]), len(states), len(xs))
    marks = frozen_marks(inputs, len(tensors))
    targets, passed_over = targets_for(states[0], bool(marks)), None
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
        if masks.are_used and not source.is_ours:
            confirm_batch(setting, inputs)
        plan.batch_is_confirmed = True
    checks = [*source.before_backward]
    if step.operator_python:
        checks.append(step.operator_python.check_before_backward)
    frozen = frozen_for(planned, inputs, marks) if marks else None
    return Job(planned, setting, reverse, checks, passed_over, frozen), inputs


def on_a_plan(*call: Any) -> list[Tensor]:
    """Takes the arguments of `prepare`."""
    if is_explained := is_listening():
        with listening(None):
            job, inputs = prepare(*call)
    else:
        job, inputs = prepare(*call)
    if (obstacle := job.planned.plan.obstacle) and call[-1]:  # The call is strict.
        raise obstacle.anew()
    try:
        results = run_planned(job, inputs)
    except KernelError as error:
        job.planned.plan.retire(NotNativeError(str(error), is_fault=True))
        return on_a_plan(*call)
    except NotNativeError as problem:
        if problem.reason == ONE_WAY:
            job.setting.step.wrong_guesses.add()
        raise
    offer(job, inputs, call[0])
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
    until: bool = False,
) -> list[Tensor]:
    """Returns the final states, then the outputs."""
    masks = masks_for(states, lengths, resets, until)
    if masks.are_used and not source.is_ours:
        masks = with_batch_followed(
            masks, source.capture, source.step_for_trial, states, xs, lengths, resets
        )
    xs = with_masks(states, xs, lengths, resets, reverse, masks)
    try:
        return on_a_plan(source, states, xs, masks, reverse, strict)
    except NotNativeError as raised:
        problem = raised.anew()
    decline()
    return source.instead(Fallback(problem, states, xs, masks, lengths, reverse, strict))


def loop_step(source: Source, fallback: Fallback) -> FlatStep:
    step = source.step_for_loop(fallback.problem)
    if source.is_ours:
        return step
    return under_masks(step, fallback.states, fallback.masks, fallback.lengths)


def in_the_loop(source: Source, fallback: Fallback, step: FlatStep | None = None) -> list[Tensor]:
    problem, states, xs, masks, _, reverse, strict = fallback
    if strict and not problem.quiet:
        if problem.uncertain:  # The step's own error says more, if it has one.
            tried = source.step_for_trial() or source.step_for_loop(problem)
            run_loop(masked(tried, masks), [*map(Tensor.clone, states)], xs, reverse, masks)
        raise refusal(with_all_obstacles(problem, source.step_for_trial(), states, xs, masks))
    step = step or loop_step(source, fallback)
    is_told = not problem.quiet and (is_listening() or is_news(source.owner, problem))
    obstacles = Obstacles(step, trial=False) if is_told and may_be_watched() else None
    if isinstance(step, Flattened) and not (masks.are_used or obstacles):
        results = step.run_on_trees(states, xs, reverse)
    else:
        results = run_loop(
            source.masked_for_loop(obstacles or step, masks), states, xs, reverse, masks
        )
    if is_told:
        in_full = obstacles.beside(problem) if obstacles else problem
        note(describe_loop(in_full))
        warn_once(source.owner, problem, in_full)
    else:
        note(describe_loop(problem))
    return results
