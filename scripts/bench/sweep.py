"""Looks for losses to torch.nn among shapes that nothing was tuned on."""

import random

from .speed import OURS, TORCH, torch_contenders
from .timing import heading, row, summary, time_in_turn
from .workload import Workload, grad_mode

_HIDDEN = [8, 16, 33, 64, 100, 128, 200, 256, 512, 650, 1024, 2048]
_BATCHES = [1, 2, 3, 5, 8, 16, 32, 50, 128, 512]
_MOST_PRODUCTS = 3e9  # in one forward, which keeps the sweep to minutes
_TOLERANCE = {"float32": 1e-3, "float64": 1e-9, "bfloat16": 0.2}
_LOSS = 0.95


def _draw(generator: random.Random, hidden: int, dtype: str) -> Workload:
    cell = generator.choice(["LSTM", "LSTM", "GRU", "RNN_TANH", "RNN_RELU"])
    layers, bidirectional = generator.choice([1, 1, 2]), generator.random() < 0.3
    width = generator.choice([hidden, hidden, 10, 80, 300])
    per_token = 4 * hidden * (hidden + width) * layers * (1 + bidirectional)
    batch = generator.choice([b for b in _BATCHES if b == 1 or b * per_token <= _MOST_PRODUCTS])
    steps = min(
        generator.choice([1, 7, 30, 100, 100]), max(1, int(_MOST_PRODUCTS / batch / per_token))
    )
    batch_first = generator.random() < 0.3
    dropout = 0.2 if layers > 1 and generator.random() < 0.5 else 0.0
    proj = hidden // 3 if cell == "LSTM" and generator.random() < 0.2 else 0
    options = {
        "bi": bidirectional,
        "batch_first": batch_first,
        "dropout": dropout,
        f"P={proj}": proj,
    }
    name = f"{cell} T={steps} B={batch} I={width} H={hidden} L={layers}"
    return Workload(
        " ".join([name, *(option for option, used in options.items() if used)]),
        *(cell, steps, batch, width, hidden, layers, bidirectional),
        batch_first=batch_first,
        dropout=dropout,
        proj=proj,
        dtype=dtype,
    )


def _speed_up(workload: Workload, mode: str, threads: int, rounds: int) -> float:
    # Rounding flips relu's gradient for units near 0.
    tolerance = _TOLERANCE[workload.dtype] * (10 if workload.cell == "RNN_RELU" else 1)
    contenders = torch_contenders(workload, mode, threads, tolerance)
    with grad_mode(mode):
        seconds = time_in_turn(contenders, 1, 0.01)
        if seconds[TORCH] < 1.3 * seconds[OURS]:  # close enough to need more care
            seconds = time_in_turn(contenders, rounds, 0.03)
    return seconds[TORCH] / seconds[OURS]


def report_sweep(threads: int, rounds: int, seed: int = 0) -> None:
    generator, losses = random.Random(seed), []
    heading("Sweep against torch.nn", "dtype", "threads", "cases", "speed", f"below {_LOSS}x")
    settings = [
        ("float32", threads, 5),
        ("float32", 1, 3),
        ("float64", threads, 2),
        ("bfloat16", threads, 2),
    ]
    for dtype, count, draws in settings:
        workloads = [_draw(generator, hidden, dtype) for hidden in _HIDDEN for _ in range(draws)]
        found = [
            (_speed_up(w, mode, count, rounds), w, mode) for w in workloads for mode in w.modes
        ]
        lost = [
            f"{r:.2f}x: {w.name}, {mode}, {dtype}, {count} thread(s)"
            for r, w, mode in found
            if r < _LOSS
        ]
        row(dtype, count, len(found), summary(ratio for ratio, *_ in found), len(lost))
        losses += lost
    print("".join(f"\n- {loss}" for loss in sorted(losses)))
