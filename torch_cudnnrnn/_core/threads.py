"""Keeps what one thread does from the others."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

Result = TypeVar("Result")


def on_new_thread(
    function: Callable[[], Result], stand_by: Callable[[], Result] | None = None
) -> Result:
    """A new thread is free of the caller's modes, hooks and transforms, and leaves them be.

    `stand_by` runs here if no thread can start, as in some Pythons once the main one has ended.
    A ThreadPoolExecutor always refuses work by then.
    """
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    try:
        threading.Thread(target=run).start()
    except RuntimeError:
        if stand_by is None:
            raise
        return stand_by()
    return outcome.result()


@contextlib.contextmanager
def replaced_on_this_thread(owner: Any, name: str, other: Callable[..., Any]) -> Iterator[None]:
    """`other` is given the original function first. An owner that has none is left as it is."""
    if (stored := vars(owner).get(name)) is None:
        yield
        return
    original, threads = getattr(owner, name), {threading.get_ident()}

    def either(*arguments: Any, **keywords: Any) -> Any:
        if threading.get_ident() in threads:
            return other(original, *arguments, **keywords)
        return original(*arguments, **keywords)

    setattr(owner, name, either)
    try:
        yield
    finally:
        threads.clear()  # Someone may have kept a reference.
        setattr(owner, name, stored)
