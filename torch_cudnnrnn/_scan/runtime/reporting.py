"""Tells the user that a step is not native."""

import contextlib
import inspect
import warnings
import weakref
from typing import Any

from ..errors import NotNativeError, is_users

_told: "weakref.WeakKeyDictionary[Any, set[str]]" = weakref.WeakKeyDictionary()


def refusal(problem: NotNativeError) -> RuntimeError:
    return RuntimeError(f"scan: strict=True, but the step cannot run natively: {problem}")


def warn_once(owner: Any, problem: NotNativeError) -> None:
    told: set[str] = set()
    with contextlib.suppress(TypeError):  # it cannot be hashed, or weakly referenced
        told = _told.setdefault(owner, told)
    if not problem.quiet and str(problem) not in told:
        told.add(str(problem))
        warnings.warn(f"scan runs this step as a Python loop: {problem}", stacklevel=_users_depth())


def _users_depth() -> int:
    frame, depth = inspect.currentframe(), 0
    while frame and not is_users(frame.f_code.co_filename):
        frame, depth = frame.f_back, depth + 1
    return depth
