"""Layers in bfloat16 and under autocast: their speed, and their error beside torch.nn's."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import torch_cudnnrnn as cr

from .timing import Contender, heading, row, summary, time_in_turn
from .workload import Run, Workload, grad_mode

_SHAPES = [
    ("LSTM", 100, 32, 128),
    ("LSTM", 50, 128, 256),
    ("LSTM", 100, 1, 512),
    ("LSTM", 100, 8, 512),
    ("LSTM", 30, 32, 768),
    ("GRU", 30, 64, 512),
    ("GRU", 1, 16, 1024),
    ("RNN_TANH", 30, 128, 1024),
]


class _Widened(Workload):
    """Its weights and inputs are bfloat16 numbers in any dtype, so that one truth serves all."""

    def layer(self, package: Any, **options: Any) -> nn.RNNBase:
        return super().layer(package, **options).bfloat16().to(getattr(torch, self.dtype))

    def random(self, *shape: int) -> Tensor:
        return super().random(*shape).bfloat16().to(getattr(torch, self.dtype))


def _runner(workload: Workload, package: Any, mode: str) -> Run:
    layer = workload.layer(package)
    if workload.dtype == "float32":
        layer.forward = torch.autocast("cpu")(layer.forward)  # type: ignore[method-assign]
    return workload.runner(layer, mode)


def _error(found: Sequence[Tensor], truth: Sequence[Tensor]) -> float:
    pairs = zip(found, truth, strict=True)
    return max(((a.double() - b).norm() / b.norm()).item() for a, b in pairs)


def _measure(workload: Workload, mode: str, threads: int, rounds: int) -> tuple[float, float]:
    """Torch.nn's time over ours, and our error over its."""
    exact = _runner(dataclasses.replace(workload, dtype="float64"), nn, mode)
    ours, theirs = (_runner(workload, package, mode) for package in (cr, nn))
    contenders = {
        "ours": [Contender(ours, threads)],
        "theirs": [Contender(theirs, count) for count in {1, threads}],
    }
    with grad_mode(mode):
        truth = exact()
        errors = _error(ours(), truth) / _error(theirs(), truth)
        seconds = time_in_turn(contenders, rounds)
    return seconds["theirs"] / seconds["ours"], errors


def report_bfloat16(threads: int, rounds: int) -> None:
    settings = [(dtype, mode) for dtype in ("bfloat16", "float32") for mode in ("infer", "train")]
    columns = ("infer", "train", "autocast, infer", "autocast, train")
    heading("Wide bfloat16 layers against torch.nn", "shape", *columns, "error over torch.nn's")
    ratios: list[float] = []
    for cell, steps, batch, hidden in _SHAPES:
        name = f"{cell} T={steps} B={batch} H={hidden}"
        shape = (name, cell, steps, batch, hidden, hidden)
        found = [_measure(_Widened(*shape, dtype=d), mode, threads, rounds) for d, mode in settings]
        speeds, errors = zip(*found, strict=True)
        ratios += speeds
        row(name, *(f"{speed:.2f}x" for speed in speeds), f"at most {max(errors):.2f}")
    print(f"\nAgainst torch.nn: {summary(ratios)}.")
