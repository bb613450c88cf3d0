"""Lets `explain` hear, from any depth of a call, what runs it and why."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from torch.compiler import is_dynamo_compiling

Listener = Callable[[str], None]


class _ThisThread(threading.local):
    listener: Listener | None = None


_this_thread = _ThisThread()


def is_listening() -> bool:
    """Ask before composing a costly note. Dynamo traces a constant False, and so adds no guard."""
    return not is_dynamo_compiling() and _this_thread.listener is not None


def note(text: str) -> None:
    """Hands one or more lines to this thread's listener, if there is one."""
    if not is_dynamo_compiling() and (listener := _this_thread.listener) is not None:
        listener(text)


@contextlib.contextmanager
def listening(listener: Listener | None) -> Iterator[None]:
    """A listener of None mutes the notes, as suits a trial call that the user did not make."""
    before, _this_thread.listener = _this_thread.listener, listener
    try:
        yield
    finally:
        _this_thread.listener = before
