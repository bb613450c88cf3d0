"""A scan of a user's step, outside any compiler."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from ..._core import private
from ..._core.copying import for_a_trial
from ..._core.listening import listening
from ..call import ScanCall
from ..capture.slots import Snapshot
from ..errors import NotNativeError
from ..graph.gradients import undisturbed
from ..graph.trial_noise import TrialNoise
from ..masks import Masks, still_running
from ..python_loop import Flattened, code_of, run_loop
from ..trees import FlatStep, Tensors, rebuild
from .flat_scan import Fallback, flat_scan, in_the_loop, loop_step
from .masked_slots import SlotFinder
from .planned import Job
from .settling import Lifted
from .users_step import UsersStep

_MOST_FIRST_STEPS, _STEPS_BETWEEN_TRIES = 2, 3000
_rehearsed: set[Any] = set()  # the code of steps that have settled on a copy


class _Start:
    """Takes a scan's first steps in Python, one at a time."""

    under: Any = contextlib.nullcontext  # makes the context of each
    is_cut_short = False

    def __init__(
        self, call: ScanCall, step: FlatStep, finder: SlotFinder, states: Tensors, xs: Tensors
    ) -> None:
        self._call, self._step, self._finder = call, finder.masked(step), finder
        self.states, self.xs = states, xs
        self._outputs: list[Tensors] = []

    def settled(self, problem: NotNativeError, insist: bool) -> Lifted | NotNativeError:
        # A cache may have been filled for good since the problem was found.
        needs_a_change = not (problem.writes_its_state or problem.has_settled)
        while problem.settling and len(self._outputs) < _MOST_FIRST_STEPS:
            if len(self.xs[0]) < 2 or self.have_all_ended():
                self.is_cut_short = True
                break
            snapshot = Snapshot(self._call.step)
            with self.under():
                self._take_one()
            if (slots := snapshot.changed_slots()) is None and needs_a_change:
                break
            if self._finder.steps_left:
                needs_a_change = False
                continue
            rows, masks = self._finder.rows, self._finder.masks
            lifted = Lifted(self._call, slots or [], rows, self.states, self.xs, masks)
            try:
                lifted.settle(insist)
                return lifted
            except NotNativeError as raised:
                problem, needs_a_change = raised.anew(problem.line), True
        return problem

    def have_all_ended(self) -> bool:
        if not (self._finder.masks.until and self._outputs):
            return False
        return not still_running(self._finder.masks, self.states, [x[0] for x in self.xs]).any()

    def with_zeros(self) -> list[Tensor]:
        rest = [y.new_zeros(len(self.xs[0]), *y.shape) for y in self._outputs[0]]
        return self.with_outputs([*self.states, *rest])

    def _take_one(self) -> None:
        first, rest = (-1, slice(-1)) if self._call.reverse else (0, slice(1, None))
        self.states, ys = self._step(self.states, [x[first] for x in self.xs])
        self.xs = [x[rest] for x in self.xs]
        self._outputs.append(ys)

    def with_outputs(self, results: list[Tensor]) -> list[Tensor]:
        if not self._outputs:
            return results
        count, order = len(self.states), slice(None, None, -1 if self._call.reverse else 1)
        heads = [[y.unsqueeze(0) for y in ys] for ys in self._outputs]
        columns = zip(*heads, results[count:], strict=True)
        return [*results[:count], *[torch.cat(parts[order]) for parts in columns]]


def rehearsed(
    call: ScanCall, problem: NotNativeError, states: Tensors, xs: Tensors, masks: Masks
) -> tuple[Job, str]:
    """Settles a copy of the step. Returns its job and what was lifted, or raises NotNativeError."""
    if not problem.settling or (step := for_a_trial(call.step)) is None:
        raise problem.anew()
    call, steps = call._replace(step=step), _MOST_FIRST_STEPS + 2
    xs = [torch.cat([x[:steps]] * steps)[:steps] for x in xs]
    finder, states = SlotFinder(step, masks, call.reverse), [state.clone() for state in states]
    start = _Start(call, Flattened(*call[:3]), finder, states, xs)
    with listening(None), undisturbed():
        start.under = TrialNoise
        found = start.settled(problem, insist=True)
        if isinstance(found, NotNativeError):
            raise found
        return found.prepared(call.reverse), found.lifting


class _Settling(UsersStep):
    _finder: SlotFinder
    can_be_repeated = True

    def masked_for_loop(self, step: FlatStep, masks: Masks) -> FlatStep:
        return self._finder.masked(step)

    def instead(self, fallback: Fallback) -> list[Tensor]:
        problem, states, xs, masks, _, reverse, strict = fallback
        self._finder = SlotFinder(self.call.step, masks, reverse)
        if (history := problem.settling) is None:
            return in_the_loop(self, fallback)
        if history.futile and history.steps_until_next_try > 0 and not strict:
            history.steps_until_next_try -= len(xs[0])
            return in_the_loop(self, fallback._replace(problem=history.futile))
        if strict and (code := code_of(self.call.step)) not in _rehearsed:
            try:  # A refusal must leave the user's modules as they were.
                job = rehearsed(self.call, problem, states, xs, masks)[0]
            except NotNativeError as raised:
                return in_the_loop(self, fallback._replace(problem=raised.anew()))
            if obstacle := job.planned.plan.obstacle:
                return in_the_loop(self, fallback._replace(problem=obstacle.anew()))
            _rehearsed.add(code)
        step = loop_step(self, fallback)
        start = _Start(self.call, step, self._finder, states, xs)
        found = start.settled(problem, strict)
        if start.have_all_ended():
            return start.with_zeros()
        if isinstance(found, Lifted):
            history.has_worked, history.futile = True, None
            try:
                return start.with_outputs(found.run(reverse, strict))
            except NotNativeError as raised:
                found = raised.anew()
        elif start.is_cut_short:  # Nothing is left that a plan could save.
            return start.with_outputs(
                run_loop(self._finder.masked(step), start.states, start.xs, reverse, masks)
            )
        elif found.settling:
            history.has_worked, history.futile = False, found
            history.steps_until_next_try = _STEPS_BETWEEN_TRIES
        rest = fallback._replace(problem=found, states=start.states, xs=start.xs)
        return start.with_outputs(in_the_loop(self, rest, step))


def _eager_scan(call: ScanCall, states: Tensors, xs: Tensors) -> Any:
    source = _Settling(call, xs[0].shape[0])
    results = flat_scan(source, states, xs, *call[3:])
    return results[: len(states)], rebuild(source.y, iter(results[len(states) :]))


# Given the leaves of init and xs, it returns those of the final state, and the outputs.
eager_scan = private.outside_dynamo(_eager_scan)
