"""Why a step is not native."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import torch

CHANGES_OUTSIDE = "changes a tensor from outside the step"
WRITES_ITS_STATE = f"{CHANGES_OUTSIDE}: the state"
ONE_WAY = "it branches on a tensor's value, and not always the same way"
USES_TORCH_FUNC = "it uses torch.func"
_TORCH, _OURS = (
    os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__))
)


@dataclasses.dataclass
class Settling:
    """What has come of taking a first step in Python, for all the copies of one problem."""

    has_worked: bool = False
    futile: "NotNativeError | None" = None  # what stopped it
    steps_until_next_try: int = 0


class NotNativeError(RuntimeError):
    def __init__(
        self,
        reason: str,
        line: str = "",
        *,
        uncertain: bool = False,
        quiet: bool = False,
        is_fault: bool = False,
        may_settle: bool = False,
    ) -> None:
        """It is `uncertain` if the step may itself raise on this input, which the loop then shows.

        It is `quiet` if the step is not to blame, so that there is no warning and no refusal.
        It `is_fault` if something failed that should have worked, which is worth a warning even
        where another target takes over. It `may_settle` if a first step in Python could remove it.
        """
        self.reason, self.line = reason, line
        self.uncertain, self.quiet, self.is_fault = uncertain, quiet, is_fault
        self.settling = Settling() if may_settle else None
        super().__init__(f"{reason}, at {line}" if line else reason)

    def anew(self, line: str = "") -> "NotNativeError":
        """A copy has no traceback, which would keep a call's tensors alive in a cache.

        It gets the `line` if it has none.
        """
        flags = {"uncertain": self.uncertain, "quiet": self.quiet, "is_fault": self.is_fault}
        copy = NotNativeError(self.reason, self.line or line, **flags)
        copy.settling = self.settling
        return copy

    @property
    def has_settled(self) -> bool:
        return self.settling is not None and self.settling.has_worked

    @property
    def writes_its_state(self) -> bool:
        return self.reason.endswith(WRITES_ITS_STATE)


class KernelError(RuntimeError):
    """A generated kernel could not be compiled, loaded or launched."""


def is_ours(file: str) -> bool:
    return file.startswith(_OURS)


def is_users(file: str) -> bool:
    return not file.startswith((_TORCH, _OURS))


def users_line(frames: Sequence[tuple[str, Any]]) -> str:
    """The innermost of the files and lines that is not torch's or ours."""
    return next((f"{file}:{line}" for file, line in reversed(frames) if is_users(file)), "")
