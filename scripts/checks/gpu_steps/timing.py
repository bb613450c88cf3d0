"""Times contenders in turns, and sums their ratios up against targets."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from . import Entries

_ROUNDS, _ROUND_SECONDS = 3, 0.01


def _seconds_a_call(run: Callable[[], Any], device: str, calls: int) -> float:
    """With the host's time, and the wait for the device."""
    start = time.perf_counter()
    for _ in range(calls):
        run()
    if device == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def microseconds(
    runs: Mapping[str, Callable[[], Any]], device: str, cycle: int = 1
) -> dict[str, float]:
    """The runs take turns. Each may go round a `cycle` of inputs, and is timed on whole ones."""
    # The first calls repeat the first-use check.
    first = {
        name: min(_seconds_a_call(run, device, cycle) for _ in range(4 if cycle == 1 else 2))
        for name, run in runs.items()
    }
    calls = {name: cycle * max(1, int(_ROUND_SECONDS / s / cycle)) for name, s in first.items()}
    rounds = [
        {name: _seconds_a_call(runs[name], device, calls[name]) for name in runs}
        for _ in range(_ROUNDS)
    ]
    return {name: round(statistics.median(r[name] for r in rounds) * 1e6, 1) for name in runs}


def with_summaries(entries: Entries, targets: Mapping[str, tuple[float, float]]) -> Entries:
    """A summary follows each entry, so that a timeout leaves one of what had been measured.

    A target is the least geometric mean of the ratios of its name, and the least of any.
    """
    ratios: dict[str, list[float]] = {}
    failed = []
    for key, found in entries:
        yield key, found
        failed += [key] * isinstance(found, str)
        for peer, ratio in found["ratios"].items() if isinstance(found, dict) else ():
            ratios.setdefault(peer, []).append(max(ratio, 0.01))
            mean, worst = round(statistics.geometric_mean(ratios[peer]), 2), min(ratios[peer])
            summary = {"cases": len(ratios[peer]), "geometric mean": mean, "worst": worst}
            yield (
                f"against {peer}",
                summary | {"targets": targets.get(peer.removesuffix(", kernels on"), (1, 1))},
            )
    if failed:
        sys.exit(f"These raised: {'; '.join(failed)}")
