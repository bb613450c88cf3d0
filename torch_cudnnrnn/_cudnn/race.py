"""Times the ways to run a problem that keeps recurring, at a bounded cost."""

import math
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from .._core.listening import listening
from .._core.private import has_saved_tensor_hooks
from . import runtime

# Takes whether those that must compile may enter. The favourite comes first.
Contenders = Callable[[bool], dict[Any, Callable[[], object]]]

CALLS_BEFORE_ROUND = (100, 1000)
_LAST_ROUND = len(CALLS_BEFORE_ROUND)
_TIMED_RUNS = 3
_HOPELESS = 3  # A run that takes this many times the best is not repeated.
_FAVOUR = 0.95  # Noise should not unseat the favourite.
_QUIET_FOR = 9  # times the length of a race, so that races take at most a tenth of the time
_MOST_REMEMBERED = 4096


class _ThisThread(threading.local):
    round = 0  # of the race that is timing this thread's calls


_this_thread = _ThisThread()
_track = threading.RLock()  # Two threads timing at once would spoil each other's figures.


class Standing:
    """How often one problem has come up, and what its races have found."""

    quiet_until = 0.0  # for all problems

    def __init__(self, at_once: bool) -> None:
        self.ranking: list[Any] = []  # those that work, the fastest first
        self._at_once, self._round = at_once, 0
        self._calls_left = 0.0 if at_once else CALLS_BEFORE_ROUND[0]

    def count_call(self) -> None:
        self._calls_left -= 1

    def is_due(self) -> bool:
        """A contender in a wider race must be timed at its best, so its own race cannot wait."""
        return self._calls_left <= 0 or _this_thread.round > self._round

    def race_if_due(self, contenders: Contenders, device: torch.device) -> bool:
        """Returns whether there is a new ranking."""
        if not self.is_due() or runtime.capturing_graph(device):
            return False
        if not (self._at_once or _this_thread.round) and time.monotonic() < Standing.quiet_until:
            self._calls_left = CALLS_BEFORE_ROUND[0]
            return False
        if not _track.acquire(blocking=False):
            return False
        outer, start = _this_thread.round, time.monotonic()
        number = _this_thread.round = _LAST_ROUND if self._at_once else outer or self._round + 1
        try:
            with listening(None):
                self.ranking = _ranked(contenders(number >= _LAST_ROUND), device)
        finally:
            _this_thread.round = outer
            _track.release()
        waits = (*CALLS_BEFORE_ROUND, math.inf)
        self._round = min(max(number, self._round), _LAST_ROUND)
        self._calls_left = waits[self._round] - waits[self._round - 1]
        end = time.monotonic()
        Standing.quiet_until = end + _QUIET_FOR * (end - start)
        return True


standings: dict[Any, Standing] = {}


def standing_of(problem: Any, at_once: bool) -> Standing:
    if (found := standings.get(problem)) is None:
        if len(standings) >= _MOST_REMEMBERED:
            standings.clear()
        found = standings[problem] = Standing(at_once)
    return found


def must_not_vary(training: bool) -> bool:
    """A checkpoint runs forward twice, and fails unless both runs keep the same tensors."""
    return runtime.deterministic() or (training and has_saved_tensor_hooks())


def _ranked(runs: dict[Any, Callable[[], object]], device: torch.device) -> list[Any]:
    if len(runs) < 2:
        return list(runs)
    times: dict[Any, float] = {}
    for name, run in runs.items():
        seconds = _seconds(run, device, _HOPELESS * min(times.values(), default=math.inf))
        times[name] = seconds if times else _FAVOUR * seconds
    return sorted((name for name in times if times[name] < math.inf), key=times.__getitem__)


def _seconds(run: Callable[[], object], device: torch.device, hopeless: float) -> float:
    """A run that cannot serve raises, or returns None."""
    best = math.inf
    try:
        if run() is None:  # The first run checks, compiles and loads the kernels.
            return math.inf
        runtime.wait_for(device)
        for _ in range(_TIMED_RUNS):
            start = time.perf_counter()
            run()
            runtime.wait_for(device)
            best = min(best, time.perf_counter() - start)
            if best > hopeless:
                break
    except RuntimeError:
        return math.inf
    return best
