"""A scan of a user's step, outside any compiler."""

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
