"""Repeats a frozen scan without looking for its plan, which takes longer than a frame's arithmetic.

A repeat gives None unless the general path would find the same pass. That path then serves the
call, or says what is wrong with it.
"""

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..._core import private
from ..._core.listening import is_listening
from ..errors import NotNativeError
from ..trees import Tensors
from .planned import Job

_KIND = operator.attrgetter("__class__", "dtype")
_NEEDS_GRADIENT = operator.attrgetter("requires_grad")


class Repeat:
    """It serves any number of steps, on states and inputs that are otherwise like the first."""

    def __init__(self, job: Job, inputs: Tensors, source: Any) -> None:
        assert job.frozen
        states, xs, fixed = job.setting.parts(inputs)
        self._fixed, weights = [*fixed], [inputs[index] for index in job.frozen.indices]
        self._kinds = [*map(_KIND, (*states, *xs))]
        self._trace_holds: Callable[[], bool] = source.check_of_its_trace()
        self._weights_hold = functools.partial(job.frozen.witness.holds_for, weights)
        self._run = job.frozen.runner(inputs, job.reverse, job.planned.sizes)

    def run(self, given: list[Tensor]) -> list[Tensor] | None:
        """Takes the states and then the one input. Returns the final states, then the outputs."""
        try:
            if [*map(_KIND, given)] != self._kinds or not self._trace_holds():
                return None
            if torch.is_grad_enabled() and any(map(_NEEDS_GRADIENT, given + self._fixed)):
                return None
            return self._run(given) if self._weights_hold() else None
        except (NotNativeError, RuntimeError, IndexError, AttributeError):
            return None


def nothing_watches() -> bool:
    return not (
        private.dispatch_modes()
        or private.any_autocast()
        or private.transforms_active()
        or private.is_tracing()
        or private.dual_level_is_open()
        or private.has_function_mode()
        or private.any_global_hook()
        or is_listening()
    )


class _ThisThread(threading.local):
    found: list[Repeat | None] | None = None


_this_thread = _ThisThread()


@contextlib.contextmanager
def collecting() -> Iterator[list[Repeat | None]]:
    """Gets an entry for each scan, which is None if it cannot be repeated."""
    before, _this_thread.found = _this_thread.found, []
    try:
        yield _this_thread.found
    finally:
        _this_thread.found = before


def decline() -> None:
    """Tells of a scan that gets no plan. The scans inside its step must not pass for it."""
    if (found := _this_thread.found) is not None:
        found.append(None)


def offer(job: Job, inputs: Tensors, source: Any) -> None:
    if (found := _this_thread.found) is None:
        return
    plan, setting = job.planned.plan, job.setting
    is_settled = job.frozen and plan.flowing in plan.passed and not plan.obstacle
    # A plan also depends on these, which only the general path looks at.
    reads_more = setting.step.operator_python or plan.forward.recording.read
    is_plain = setting.x_count == 1 and not setting.autocast and not setting.masks.are_used
    can_repeat = is_settled and is_plain and not reads_more and source.can_be_repeated
    found.append(Repeat(job, inputs, source) if can_repeat else None)
