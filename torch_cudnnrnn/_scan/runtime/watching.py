"""Says when someone else must see a step's operations, and watches a real step where we may."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._core import private
from ..._core.listening import listening
from ..capture.explicit import ExplicitStep, Operands
from ..errors import NotNativeError
from ..graph.trial_noise import TrialNoise
from ..masks import Masks, masked
from ..observe.batch import following_the_batch, with_batch_found
from ..observe.obstacles import Obstacles
from ..plan.setting import Setting
from ..python_loop import run_loop, starting_from
from ..trees import FlatStep, Tensors
from ..value_checks import is_captured

PLAIN = frozenset([Tensor, torch.nn.Parameter])


def watcher_of(tensors: Tensors) -> str:
    """Names what must see the real loop: anything but autocast and reverse-mode autograd."""
    if not PLAIN.issuperset(map(type, tensors)):
        return "a tensor subclass"
    if private.dispatch_modes() or private.is_tracing():
        return "a dispatch mode or a tracer"
    if private.has_function_mode():
        return "a function mode"
    if private.transforms_active() or private.dual_level_is_open():
        return "torch.func or forward mode"
    return "a global module hook" if private.any_global_hook() else ""  # Dynamo has no guard for it


def _following(step: FlatStep, states: Tensors, masks: Masks) -> FlatStep:
    if not masks.are_used or not states or private.lacking_for_plans() or watcher_of(states):
        return step
    return following_the_batch(step, masks)


_followed: "weakref.WeakKeyDictionary[ExplicitStep, dict[Any, Masks]]" = weakref.WeakKeyDictionary()


def with_batch_followed(
    masks: Masks,
    capture: Callable[[bool], tuple[ExplicitStep, Operands]],
    step_for_trial: Callable[[], FlatStep | None],
    states: Tensors,
    xs: Tensors,
    lengths: Tensor | None,
    resets: Tensor | None,
) -> Masks:
    """Where several dimensions of a state are as long as the batch, one step shows which it is."""
    batch = (resets if lengths is None else lengths).shape[-1]  # type: ignore[union-attr]
    unsure = [state for state in states if state.shape.count(batch) > 1]
    if batch < 2 or not unsure or private.lacking_for_plans() or watcher_of([*states, *xs]):
        return masks

    def follow(step: FlatStep | None) -> Masks:
        if step is None or is_captured(xs[0]):
            return masks
        with contextlib.suppress(Exception), torch.no_grad(), listening(None), TrialNoise():
            given = [state.clone() for state in states], [x[0].clone() for x in xs]
            return with_batch_found(step, masks, batch, *given)
        return masks

    try:
        step, operands = capture(False)
    except NotNativeError:
        # Copying the step at each call would cost too much for as many units as sequences.
        return follow(step_for_trial()) if any(state.dim() > 2 for state in unsure) else masks
    known, key = _followed.setdefault(step, {}), (masks, *[state.shape for state in states])
    if key not in known:
        known[key] = follow(step.bind(*operands))
    return known[key]


def confirm_batch(setting: Setting, inputs: Tensors) -> None:
    states, xs, fixed = setting.parts(inputs)
    step = _following(setting.step.bind(fixed, setting.numbers), states, setting.masks)
    with torch.no_grad(), TrialNoise():
        setting.loop([*states, *[x[:1] for x in xs], *fixed], False, step)


def may_be_watched() -> bool:
    """Under a mode torch may save other tensors, and a checkpoint needs the same ones twice."""
    if private.lacking_for_plans():
        return False
    return not private.has_saved_tensor_hooks() and not private.in_backward_pass()


def with_all_obstacles(
    problem: NotNativeError, step: FlatStep | None, states: Tensors, xs: Tensors, masks: Masks
) -> NotNativeError:
    """Tries one step, if there is one to try. That may raise an error of its own."""
    if step is None or problem.quiet or private.lacking_for_plans():
        return problem
    obstacles = Obstacles(step, trial=True)
    try:
        with torch.no_grad(), listening(None):
            run_loop(masked(obstacles, masks), states, [x[:1] for x in xs], False)
    except Exception:
        if not obstacles.has_dropped_a_write:  # Otherwise the trial itself may be to blame.
            raise
    return obstacles.beside(problem)


def under_masks(step: FlatStep, states: Tensors, masks: Masks, lengths: Tensor | None) -> FlatStep:
    """Readies a user's step for a masked Python loop."""
    step = _following(step, states, masks)
    if lengths is None or masks.resets or watcher_of([lengths]) or lengths.is_meta:
        return step
    if is_captured(lengths):  # The host cannot read them.
        return step
    # An empty sequence must start from the state that it borrows.
    return starting_from(states, step) if lengths.all() else step
