"""Times contenders in turn, on a noisy machine."""

import statistics
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch


class Contender(NamedTuple):
    run: Callable[[], object]
    torch_threads: int = 1


def wait_until_idle() -> None:
    """Thread pools spin for a while after their work, which would slow the next contender."""
    for _ in range(500):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return


def _one_round(contender: Contender, seconds: float) -> float:
    torch.set_num_threads(contender.torch_threads)
    wait_until_idle()
    samples: list[float] = []
    start = now = time.perf_counter()
    while len(samples) < 2 or now - start < seconds:
        contender.run()
        before, now = now, time.perf_counter()
        samples.append(now - before)
    return statistics.median(samples[1:])  # the first call finds cold caches and sleeping threads


def time_in_turn(
    contenders: dict[str, list[Contender]], rounds: int, seconds: float = 0.05
) -> dict[str, float]:
    """Seconds per call: the median over rounds, for each name's best variant."""
    variants = [(name, variant) for name, listed in contenders.items() for variant in listed]
    samples = [[_one_round(variant, seconds) for _, variant in variants] for _ in range(rounds)]
    best: dict[str, float] = {}
    for (name, _), times in zip(variants, zip(*samples, strict=True), strict=True):
        best[name] = min(best.get(name, float("inf")), statistics.median(times))
    return best


def summary(ratios: Iterable[float]) -> str:
    listed = list(ratios)
    return f"geometric mean {statistics.geometric_mean(listed):.2f}x, worst {min(listed):.2f}x"


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(title: str, *columns: str) -> None:
    print(f"\n## {title}\n")
    row(*columns)
    row(*["---"] * len(columns))
