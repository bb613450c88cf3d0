"""A new thread is free of the caller's modes, hooks and transforms, and leaves them be."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


def on_new_thread(
    function: Callable[[], Result], stand_by: Callable[[], Result] | None = None
) -> Result:
    """`stand_by` runs here if no thread can start, as in some Pythons once the main one has ended.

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
