"""What `scan` costs when shapes and numbers vary, and the memory that it keeps or holds at once."""

import gc
import math
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import torch_cudnnrnn as cr

from .fresh import in_new_process, peak_growth, resident_bytes
from .recurrences import loop
from .timing import heading, row

_CALLS, _STEPS, _MIB = 300, 20, 1 << 20
Scan = Callable[..., Any]


def _batch_sizes() -> list[Callable[[Scan], Tensor]]:
    cell = nn.GRUCell(16, 32)

    def call(batch: int) -> Callable[[Scan], Tensor]:
        init, xs = torch.zeros(batch, 32), torch.randn(_STEPS, batch, 16)
        return lambda scan: scan(lambda h, x: (cell(x, h),) * 2, init, xs)[1]

    return [call(batch) for batch in random.sample(range(1, _CALLS + 1), _CALLS)]


def _source_lengths() -> list[Callable[[Scan], Tensor]]:
    cell, init, xs = nn.GRUCell(48, 32), torch.zeros(8, 32), torch.randn(_STEPS, 8, 16)

    def call(memory: Tensor) -> Callable[[Scan], Tensor]:
        def step(h: Tensor, x: Tensor) -> Any:
            weights = torch.einsum("bsh,bh->bs", memory, h).softmax(1)
            return (cell(torch.cat([x, torch.einsum("bs,bsh->bh", weights, memory)], 1), h),) * 2

        return lambda scan: scan(step, init, xs)[1]

    lengths = random.sample(range(1, _CALLS + 1), _CALLS)
    return [call(torch.randn(8, length, 32, requires_grad=True)) for length in lengths]


def _annealed_leaks() -> list[Callable[[Scan], Tensor]]:
    cell, init, xs = nn.GRUCell(16, 32), torch.zeros(8, 32), torch.randn(_STEPS, 8, 16)

    def call(tau: float) -> Callable[[Scan], Tensor]:
        return lambda scan: scan(lambda h, x: (cell(x, h * math.exp(-1 / tau)),) * 2, init, xs)[1]

    return [call(5 + index / 100) for index in range(_CALLS)]


_VARYING = {
    "batch size": _batch_sizes,
    "source length": _source_lengths,
    "`math.exp(-1 / tau)`": _annealed_leaks,
}


def _passes(name: str, threads: int) -> list[float]:
    """Two passes' time in the loop over that in scan. They take turns call by call."""
    torch.set_num_threads(threads)
    random.seed(0)
    cr.scan(lambda h, x: (h + x, h), torch.zeros(1), torch.zeros(2, 1))  # this imports Dynamo
    calls, ratios = _VARYING[name](), []
    for _ in range(2):
        seconds: dict[Scan, float] = {cr.scan: 0.0, loop: 0.0}
        for call in calls:
            found = []
            for scan in seconds:
                start = time.perf_counter()
                found.append(call(scan))
                found[-1].sum().backward()
                seconds[scan] += time.perf_counter() - start
            torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)
        ratios.append(seconds[loop] / seconds[cr.scan])
    return ratios


def _kept_by_batch_sizes(threads: int) -> int:
    torch.set_num_threads(threads)
    layer, resident = cr.LSTM(512, 512, layer_norm=True), []
    for batch in range(2, 36):
        layer(torch.randn(2, batch, 512))[0].sum().backward()
        gc.collect()
        resident.append(resident_bytes())
    return resident[-1] - resident[-31]


def _frames(native: bool, steps: int, threads: int) -> tuple[int, float]:
    """The peak memory and the time of a convolutional encoder of each frame, under no_grad."""
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    encode = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
    cell, xs, scan = (
        nn.GRUCell(32, 32),
        torch.randn(steps, 8, 3, 32, 32),
        cr.scan if native else loop,
    )

    def step(h: Tensor, frame: Tensor) -> Any:
        return (cell(encode(frame).flatten(1), h),) * 2

    def run(length: int) -> float:
        start = time.perf_counter()
        scan(step, torch.zeros(8, 32), xs[:length])
        return time.perf_counter() - start

    peak = peak_growth(lambda: run(2), lambda: run(steps))
    return peak, statistics.median(run(steps) for _ in range(3))


def _first_call_of_an_option(threads: int) -> float:
    torch.set_num_threads(threads)
    layer, xs = cr.LSTM(64, 128, layer_norm=True, zoneout=0.1), torch.randn(50, 8, 64)
    start = time.perf_counter()
    layer(xs)[0].sum().backward()
    return time.perf_counter() - start


def report_scan_growth(threads: int, rounds: int) -> None:
    def medians(function: Callable[..., Any], *arguments: Any) -> list[float]:
        found = [in_new_process(function, *arguments, threads) for _ in range(min(rounds, 3))]
        return [*map(statistics.median, zip(*found, strict=True))]

    title = f"Training against the loop, over {_CALLS} calls of {_STEPS} steps that all differ"
    heading(title, "what varies", "first pass", "second pass")
    for name in _VARYING:
        row(name, *(f"{ratio:.1f}x" for ratio in medians(_passes, name)))
    heading("A convolution of each frame, under no_grad", "steps", "peak, MiB", "vs loop")
    for steps in 100, 1000:
        (peak, ours), (_, theirs) = (medians(_frames, native, steps) for native in (True, False))
        row(steps, f"{peak / _MIB:.0f}", f"{theirs / ours:.2f}x")
    kept = in_new_process(_kept_by_batch_sizes, threads) / _MIB
    print(f"\nTraining 8 MiB of weights at 30 more batch sizes keeps {kept:.0f} MiB more.")
    first = statistics.median(in_new_process(_first_call_of_an_option, threads) for _ in range(3))
    print(f"A process's first training call of a layer with options takes {first:.2f} s.")
