"""Why a step is not native."""

import os
from collections.abc import Sequence
from typing import Any

import torch

CHANGES_OUTSIDE = "changes a tensor from outside the step"
USES_TORCH_FUNC = "it uses torch.func"
_LIBRARIES = tuple(
    os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__))
)


class NotNativeError(RuntimeError):
    def __init__(
        self,
        reason: str,
        line: str = "",
        *,
        uncertain: bool = False,
        quiet: bool = False,
        is_fault: bool = False,
    ) -> None:
        """It is `uncertain` if the step may itself raise on this input, which the loop then shows.

        It is `quiet` if the step is not to blame, so that there is no warning and no refusal.
        It `is_fault` if something failed that should have worked, which is worth a warning even
        where another target takes over.
        """
        self.reason, self.line = reason, line
        self.uncertain, self.quiet, self.is_fault = uncertain, quiet, is_fault
        super().__init__(f"{reason}, at {line}" if line else reason)

    def anew(self) -> "NotNativeError":
        """A copy has no traceback, which would keep a call's tensors alive in a cache."""
        flags = {"uncertain": self.uncertain, "quiet": self.quiet, "is_fault": self.is_fault}
        return NotNativeError(self.reason, self.line, **flags)


class KernelError(RuntimeError):
    """A generated kernel could not be compiled, loaded or launched."""


def is_users(file: str) -> bool:
    return not file.startswith(_LIBRARIES)


def users_line(frames: Sequence[tuple[str, Any]]) -> str:
    """The innermost of the files and lines that is not torch's or ours."""
    return next((f"{file}:{line}" for file, line in reversed(frames) if is_users(file)), "")
