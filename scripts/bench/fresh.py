"""Measurements in a new process, whose allocator has nothing to reuse. Memory needs Linux."""

import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

Result = TypeVar("Result")


def in_new_process(function: Callable[..., Result], *arguments: Any) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def resident_bytes() -> int:
    return _status_bytes("VmRSS")


def peak_growth(warm_up: Callable[[], object], run: Callable[[], object]) -> int:
    warm_up()  # loads code, which is not the call's memory
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = resident_bytes()
    run()
    return _status_bytes("VmHWM") - before
