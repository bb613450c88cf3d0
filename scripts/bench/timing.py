"""Times contenders in turn, on a noisy machine."""

import random
import statistics
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch

_TURNS_PER_ROUND = 5


class Contender(NamedTuple):
    run: Callable[[], object]
    torch_threads: int = 1
    setting: Callable[[], AbstractContextManager[object]] = nullcontext  # around each turn


def wait_until_idle() -> None:
    """Thread pools spin for a while after their work, which would slow the next contender."""
    for _ in range(500):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return


def _one_turn(contender: Contender, seconds: float) -> float:
    torch.set_num_threads(contender.torch_threads)
    samples: list[float] = []
    with contender.setting():
        wait_until_idle()
        start = now = time.perf_counter()
        while len(samples) < 2 or now - start < seconds:
            contender.run()
            before, now = now, time.perf_counter()
            samples.append(now - before)
    return statistics.median(samples[1:])  # the first call finds cold caches and sleeping threads


def _at_usual_pace(laps: list[list[float]]) -> list[float]:
    """Each contender's median, once what slowed a whole lap has been taken out of that lap."""
    paces = [statistics.geometric_mean(lap) for lap in laps]
    usual = statistics.median(paces)
    return [
        usual
        * statistics.median(seconds / pace for seconds, pace in zip(turns, paces, strict=True))
        for turns in zip(*laps, strict=True)
    ]


def time_in_turn(
    contenders: dict[str, list[Contender]], rounds: int, seconds: float = 0.05
) -> dict[str, float]:
    """Seconds per call, for each name's best variant.

    The machine's speed drifts within a second, so short calls take each round in several laps.
    """
    variants = [(name, variant) for name, listed in contenders.items() for variant in listed]
    laps: list[list[float]] = []
    while len(laps) < rounds * _TURNS_PER_ROUND:
        # A contender inherits the caches and the heap of the one before it.
        order = random.Random(len(laps)).sample(range(len(variants)), len(variants))
        turns = {i: _one_turn(variants[i][1], seconds / _TURNS_PER_ROUND) for i in order}
        laps.append([turns[i] for i in range(len(variants))])
        if len(laps) >= rounds and sum(map(statistics.mean, laps)) > rounds * seconds:
            break
    best: dict[str, float] = {}
    for (name, _), usual in zip(variants, _at_usual_pace(laps), strict=True):
        best[name] = min(best.get(name, float("inf")), usual)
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
