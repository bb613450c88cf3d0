"""Lets a second scan's work be issued while the first one's long kernel runs beside it.

Only that kernel goes to another stream, and it has been waited for before its launch returns. So
every tensor is made and freed on the caller's stream, as torch's allocator assumes.
"""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

_T = TypeVar("_T")


class _ThisThread(threading.local):
    partner: Callable[[], None] | None = None


_this_thread = _ThisThread()


def together(first: Callable[[], _T], second: Callable[[], _T]) -> tuple[_T, _T]:
    """The two must not depend on each other, nor draw random numbers."""
    outcome: list[Any] = []

    def partner() -> None:
        try:
            outcome.append(second())
        except Exception as error:  # It would be taken for the first one's.
            outcome.append(error)

    _this_thread.partner = partner
    try:
        found = first()
    finally:
        _this_thread.partner = None
    if not outcome:
        return found, second()
    if isinstance(outcome[0], Exception):
        raise outcome.pop()
    return found, outcome[0]


def take_partner() -> Callable[[], None] | None:
    """Whoever gets one must call it."""
    partner, _this_thread.partner = _this_thread.partner, None
    return partner
