"""Unusual calls on which a fast path could turn slow. Each runs in a process of its own."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import torch_cudnnrnn as cr

from .fresh import in_new_process
from .timing import heading, row, summary
from .workload import Run, Workload, check_values

_SECONDS = 0.5


def _plain(workload: Workload, mode: str, package: Any, transposed: bool = False) -> Run:
    layer = workload.layer(package)
    for weight in layer.parameters() if transposed else []:
        weight.data = weight.data.t().contiguous().t()
    if mode == "infer":
        return torch.inference_mode()(workload.runner(layer, mode))
    x, grad = workload.sequence(workload.input).requires_grad_(), workload.sequence(workload.hidden)

    def train() -> list[Any]:
        layer.zero_grad()
        x.grad = None
        layer(x)[0].backward(grad)  # accumulating is where a gradient's layout counts
        return [x.grad, layer.weight_ih_l0.grad]

    return train


def _frozen(workload: Workload, package: Any) -> Run:
    layer = workload.layer(package)
    served = cr.freeze(layer) if package is cr else layer
    return torch.inference_mode()(workload.runner(served, "infer"))


def _jacobian(workload: Workload, of_weights: bool, package: Any) -> Run:
    layer, x = workload.layer(package), workload.sequence(workload.input)

    def output(value: torch.Tensor) -> Any:
        if of_weights:
            return torch.func.functional_call(layer, {"weight_hh_l0": value}, (x,))[0]
        return layer(value)[0]

    at = layer.weight_hh_l0 if of_weights else x
    return lambda: [torch.autograd.functional.jacobian(output, at, vectorize=True)]


def _autocast_loop(workload: Workload, package: Any) -> Run:
    layer, x = workload.layer(package), workload.sequence(workload.input)

    def run() -> list[Any]:
        state = None
        with torch.autocast("cpu"):
            for step in x.split(1):
                state = layer(step, state)[1]
        return [state]

    return run


def _cases() -> dict[str, Callable[[Any], Run]]:
    def shape(cell: str, *sizes: int) -> tuple[str, Workload]:
        name = "{} T={} B={} I={} H={}".format(cell, *sizes)
        return name, Workload(name, cell, *sizes)  # type: ignore[arg-type]

    cases: dict[str, Callable[[Any], Run]] = {}
    for name, workload in shape("GRU", 1, 8, 1024, 1024), shape("GRU", 20, 16, 72, 128):
        cases[f"{name}, infer"] = functools.partial(_plain, workload, "infer")
    for mode in ("infer", "train"):
        for name, workload in shape("GRU", 1, 1, 1024, 1024), shape("LSTM", 1, 8, 256, 256):
            cases[f"{name}, transposed weights, {mode}"] = functools.partial(
                _plain, workload, mode, transposed=True
            )
        for name, workload in (
            shape("RNN_TANH", 20, 20000, 1, 1),
            shape("RNN_TANH", 20, 20000, 32, 1),
            shape("GRU", 1, 20000, 2, 2),
        ):
            cases[f"{name}, {mode}"] = functools.partial(_plain, workload, mode)
    for name, workload in shape("RNN_TANH", 20, 20000, 1, 1), shape("LSTM", 20, 2000, 4, 4):
        cases[f"{name}, frozen"] = functools.partial(_frozen, workload)
    for name, workload in (
        shape("LSTM", 10, 2, 8, 16),
        shape("LSTM", 50, 1, 32, 64),
        shape("GRU", 10, 2, 8, 16),
    ):
        cases[f"{name}, Jacobian"] = functools.partial(_jacobian, workload, False)
        cases[f"{name}, Jacobian by a weight"] = functools.partial(_jacobian, workload, True)
    name, workload = shape("GRU", 100, 1, 1024, 1024)
    cases[f"{name}, step by step under autocast"] = functools.partial(_autocast_loop, workload)
    return cases


def _seconds_here(name: str, ours: bool, threads: int) -> float:
    torch.set_num_threads(threads)
    run = _cases()[name](cr if ours else nn)
    run()  # Torch's first backward imports modules, which would use up all the time.
    samples: list[float] = []
    while len(samples) < 3 or sum(samples) < _SECONDS:
        start = time.perf_counter()
        run()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def report_cliffs(threads: int, rounds: int) -> None:
    heading("Unusual calls, each in a fresh process", "case", "ours, ms", "vs torch.nn")
    ratios = []
    for name, make in _cases().items():
        check_values(name, make(cr), make(nn), 0.05 if "autocast" in name else 1e-3)
        turns = [
            [in_new_process(_seconds_here, name, ours, threads) for ours in (True, False)]
            for _ in range(min(rounds, 3))  # each turn imports torch anew
        ]
        ours, theirs = map(statistics.median, zip(*turns, strict=True))
        ratios.append(theirs / ours)
        row(name, f"{ours * 1e3:.3g}", f"{ratios[-1]:.2f}x")
    print(f"\nAgainst torch.nn: {summary(ratios)}.")
