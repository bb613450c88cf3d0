"""A user's step as a source, outside any compiler."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from ..._core import private
from ..._core.copying import for_a_trial
from ..._core.listening import listening
from ..call import ScanCall
from ..capture.explicit import ExplicitStep, Operands
from ..errors import WRITES_ITS_STATE, NotNativeError
from ..graph.trial_noise import TrialNoise
from ..python_loop import Flattened, owner_of
from ..trees import FlatStep, leaves
from .flat_scan import Source

_LACKING = private.lacking_for_dynamo()
if not _LACKING:
    from ..capture.dynamo import Request, capture, check_of_trace


def _are_equal(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, torch.Tensor):
        return (old.dtype, old.device) == (new.dtype, new.device) and torch.equal(old, new)
    return bool(old == new)


def _unchanged(fetchers: Sequence[Callable[[Any], Any]], step: Any) -> Callable[[], None]:
    """Makes a check that the Python values that custom backwards read are still these."""
    before = [fetch(step) for fetch in fetchers]

    def check() -> None:
        for fetch, old in zip(fetchers, before, strict=True):
            if not _are_equal(old, new := fetch(step)):
                raise RuntimeError(
                    f"scan: a custom backward in the step reads a Python value that was {old!r} "
                    f"in forward and is now {new!r}. Pass it to apply, or change it after backward."
                )

    return check


class UsersStep(Source):
    def __init__(self, call: ScanCall, steps: int) -> None:
        self.call, self._steps, self.owner = call, steps, owner_of(call.step)
        self._y: Any = None
        self._in_loop: Flattened | None = None

    @property
    def y(self) -> Any:
        """Something with the structure of the step's output."""
        return self._in_loop.y if self._in_loop else self._y

    def real_step(self) -> FlatStep | None:
        return Flattened(*self.call[:3])

    def capture(self, insist: bool) -> tuple[ExplicitStep, Operands]:
        graph, operands = self.traced(insist, ())
        if graph.written:
            raise NotNativeError(f"it {WRITES_ITS_STATE}", may_settle=True)
        return graph, operands

    def traced(self, insist: bool, may_change: Collection[int]) -> tuple[Any, Operands]:
        """The step `may_change` the objects with these ids."""
        if _LACKING:
            raise NotNativeError(f"this torch lacks {_LACKING}")
        graph, operands, self._y = capture(
            Request(*self.call[:3], self._steps, insist, may_change, self._try_once)
        )
        if graph.read_in_backward and torch.is_grad_enabled():
            self.before_backward = [_unchanged(graph.read_in_backward, self.call.step)]
        return graph, operands

    def check_of_its_trace(self) -> Callable[[], bool]:
        return check_of_trace(*self.call[:3])

    def _try_once(self) -> None:
        if step := self.step_for_trial():
            states, xs = leaves("init", self.call.init), leaves("xs", self.call.xs)
            with torch.no_grad(), listening(None), TrialNoise():
                step([state.clone() for state in states], [x[0].clone() for x in xs])

    def step_for_trial(self) -> FlatStep | None:
        step = for_a_trial(self.call.step)
        return None if step is None else Flattened(step, *self.call[1:3])

    def step_for_loop(self, problem: NotNativeError) -> FlatStep:
        self._in_loop = self._in_loop or Flattened(*self.call[:3])
        return self._in_loop
