"""The layers' options beside the plain layer, and gradient penalties beside torch.nn's."""

import statistics
from typing import Any

import torch
from torch import nn

import torch_cudnnrnn as cr

from .timing import Contender, heading, row, time_in_turn
from .workload import Run, Workload, check_values, load_workloads

_OPTIONS: dict[str, Any] = {
    "layer_norm": True,
    "recurrent_dropout": 0.2,
    "zoneout": 0.1,
    "activation": nn.functional.softsign,
    "recurrent_activation": nn.functional.hardsigmoid,
    "reset_after": False,
}


def _runs(workload: Workload) -> dict[str, Run]:
    runs = {"plain": workload.runner(workload.layer(cr), "train")}
    for name, value in _OPTIONS.items():
        if name != "reset_after" or workload.cell == "GRU":
            runs[name] = workload.runner(workload.layer(cr, **{name: value}), "train")
    runs["return_states"] = workload.runner(workload.layer(cr), "train", return_states=True)
    check_values(workload.name, runs["return_states"], runs["plain"])
    return runs


def report_options(threads: int, rounds: int) -> None:
    names = [*_OPTIONS, "return_states"]
    heading("Training time with one option, over the plain layer's", "shape", *names)
    ratios: dict[str, list[float]] = {name: [] for name in names}
    for workload in load_workloads():
        if "train" in workload.modes:
            runs = {name: [Contender(run, threads)] for name, run in _runs(workload).items()}
            seconds = time_in_turn(runs, rounds)
            for name in seconds.keys() & ratios.keys():
                ratios[name].append(seconds[name] / seconds["plain"])
            row(workload.name, *(f"{ratios[n][-1]:.2f}" if n in seconds else "" for n in names))
    row("**geometric mean**", *(f"{statistics.geometric_mean(ratios[n]):.2f}" for n in names))
    _report_penalties(threads, rounds)


def _penalty(workload: Workload, package: Any) -> Run:
    layer, x = workload.layer(package), workload.sequence(workload.input).requires_grad_()

    def run() -> Any:
        (slope,) = torch.autograd.grad(layer(x)[0].sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(layer.parameters()))

    return run


def _report_penalties(threads: int, rounds: int) -> None:
    heading("A gradient penalty with T=100, B=16, I=32, H=64", "cell", "ours, ms", "vs torch.nn")
    for cell in "LSTM", "GRU", "RNN_TANH":
        ours, theirs = (
            _penalty(Workload(cell, cell, 100, 16, 32, 64), package) for package in (cr, nn)
        )
        check_values(cell, ours, theirs)
        contenders = {
            "ours": [Contender(ours, threads)],
            "theirs": [Contender(theirs, n) for n in {1, threads}],
        }
        seconds = time_in_turn(contenders, rounds)
        row(cell, f"{seconds['ours'] * 1e3:.3g}", f"{seconds['theirs'] / seconds['ours']:.1f}x")
