"""Guesses which way a step's branches on tensors go. Each guess becomes a check at every step."""

import contextlib
import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.private import assert_in_graph
from ..errors import ONE_WAY

Place = tuple[str, int]  # a file and a line
_PLUMBING = ("__torch_function__", "handle_torch_function", "__bool__")


def assume(condition: Tensor, outcome: bool, is_a_guess: bool) -> bool:
    """Dynamo traces it in the place of the condition."""
    holds = condition.bool() if outcome else ~condition.bool()
    assert_in_graph(holds.reshape(()), ONE_WAY if is_a_guess else "a check in the step failed")
    return outcome


def _ends_in_raise(names: Sequence[str]) -> bool:
    ends = (name for name in names if name.startswith(("RAISE", "RETURN")) or "JUMP" in name)
    return next(ends, "").startswith("RAISE")


class _Outcomes(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.found: dict[Place, list[bool]] = defaultdict(list)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if getattr(function, "__name__", "") == "__bool__":
            frame: Any = inspect.currentframe()
            while frame.f_code.co_name in _PLUMBING:
                frame = frame.f_back
            self.found[frame.f_code.co_filename, frame.f_lineno].append(result)
        return result


class Guesser:
    """Serves one trace. `trial` runs a copy of the step on the call's first values."""

    def __init__(self, trial: Callable[[], object]) -> None:
        self._trial = trial
        self._outcomes: dict[Place, list[bool]] | None = None
        self._asked = Counter[Place]()
        self.is_needed = False  # whether the trace has stopped for want of a trial

    def __call__(
        self, place: Place, if_false: Sequence[str], if_true: Sequence[str]
    ) -> tuple[bool, bool] | None:
        """Takes the names of the instructions on each side. Returns the arguments of `assume`."""
        self._asked[place] += 1
        raises = _ends_in_raise(if_false), _ends_in_raise(if_true)
        if any(raises):
            return raises[0], False
        self.is_needed = self._outcomes is None
        found = (self._outcomes or {}).get(place)
        # Dynamo may go through a step again. Any guess is safe, since it is checked.
        return (found[(self._asked[place] - 1) % len(found)], True) if found else None

    def start_again(self) -> None:
        self._asked.clear()

    def learn(self) -> None:
        with _Outcomes() as outcomes, contextlib.suppress(Exception):  # The loop will raise it.
            self._trial()
        self._outcomes, self.is_needed = outcomes.found, False
        self.start_again()
