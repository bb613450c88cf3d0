"""A scan of a user's step, outside any compiler."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._core import private
from ..call import ScanCall
from ..capture.explicit import ExplicitStep, Operands
from ..errors import NotNativeError
from ..python_loop import Flattened, owner_of
from ..trees import FlatStep, leaves, rebuild
from .flat_scan import Source, flat_scan

_LACKING = private.lacking_for_dynamo()
if not _LACKING:
    from ..capture.dynamo import capture


def _unchanged(fetchers: Sequence[Callable[[Any], Any]], step: Any) -> Callable[[], None]:
    """Makes a check that the Python values that custom backwards read are still these."""
    before = [fetch(step) for fetch in fetchers]

    def check() -> None:
        for fetch, old in zip(fetchers, before, strict=True):
            if (new := fetch(step)) is not old and (isinstance(old, torch.Tensor) or new != old):
                raise RuntimeError(
                    f"scan: a custom backward in the step reads a Python value that was {old!r} "
                    f"in forward and is now {new!r}. Pass it to apply, or change it after backward."
                )

    return check


class UsersStep(Source):
    def __init__(self, call: ScanCall) -> None:
        self._call, self.owner = call, owner_of(call.step)
        self._flattened = self.real_step = Flattened(call.step, call.init, call.xs)

    @property
    def y(self) -> Any:
        """Something with the structure of the step's output."""
        return self._flattened.y

    def capture(self, insist: bool) -> tuple[ExplicitStep, Operands]:
        if _LACKING:
            raise NotNativeError(f"this torch lacks {_LACKING}")
        graph, operands, self._flattened.y = capture(*self._call[:3], insist)
        if graph.read_in_backward and torch.is_grad_enabled():
            self.before_backward = _unchanged(graph.read_in_backward, self._call.step)
        return graph, operands

    def step_for_loop(self, problem: NotNativeError) -> FlatStep:
        self._flattened = Flattened(*self._call[:3])  # the check's steps must leave no trace
        return self._flattened


@torch.compiler.disable
def eager_scan(call: ScanCall) -> Any:
    """Returns the leaves of the final state, and the outputs."""
    source, states = UsersStep(call), leaves("init", call.init)
    results = flat_scan(source, states, leaves("xs", call.xs), *call[3:])
    return results[: len(states)], rebuild(source.y, iter(results[len(states) :]))
