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


def _told_of(owner: Any) -> set[str]:
    with contextlib.suppress(TypeError):  # It cannot be hashed, or weakly referenced.
        return _told.setdefault(owner, set())
    return set()


def is_news(owner: Any, problem: NotNativeError) -> bool:
    return not problem.quiet and str(problem) not in _told_of(owner)


def warn_once(
    owner: Any,
    problem: NotNativeError,
    in_full: NotNativeError | None = None,
    instead: str = "a Python loop",
) -> None:
    if is_news(owner, problem):
        _told_of(owner).add(str(problem))
        text = f"scan runs this step as {instead}: {in_full or problem}"
        warnings.warn(text, stacklevel=_users_depth())


def _users_depth() -> int:
    frame, depth = inspect.currentframe(), 0
    while frame and not is_users(frame.f_code.co_filename):
        frame, depth = frame.f_back, depth + 1
    return depth
