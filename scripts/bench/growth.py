"""Peak memory, growth with size, and the cost of resets. Memory figures need Linux."""

import dataclasses

import torch

import torch_cudnnrnn as cr

from .fresh import in_new_process, peak_growth
from .timing import Contender, heading, row, time_in_turn
from .workload import Workload, grad_mode, load_workloads


def _peak_growth_here(workload: Workload, mode: str, ours: bool, threads: int) -> int:
    torch.set_num_threads(threads)
    package = cr if ours else torch.nn
    small = dataclasses.replace(workload, steps=2, batch=2)
    warm_up, run = (w.runner(w.layer(package), mode) for w in (small, workload))
    with grad_mode(mode):
        return peak_growth(warm_up, run)


def _peak_growth(workload: Workload, mode: str, ours: bool, threads: int) -> int:
    return in_new_process(_peak_growth_here, workload, mode, ours, threads)


def report_memory(threads: int, rounds: int) -> None:
    (shape,) = load_workloads(["neuralhydrology"])
    heading(
        f"Peak memory on {shape.name}, in floats per hidden unit and step",
        "case",
        "ours",
        "torch.nn",
    )
    for cell in ("LSTM", "GRU"):
        for mode in ("train", "infer"):
            workload = dataclasses.replace(shape, cell=cell)
            grown = [_peak_growth(workload, mode, ours, threads) for ours in (True, False)]
            row(
                f"{cell} {mode}",
                *(f"{g / 4 / (shape.steps * shape.batch * shape.hidden):.2f}" for g in grown),
            )


def report_scaling(threads: int, rounds: int) -> None:
    heading("Growth at ten times the size", "case", "time", "memory")
    for cell in ("LSTM", "GRU"):
        base = Workload("", cell, steps=100, batch=64, input=64, hidden=128)
        sizes = {
            "base": base,
            "steps": dataclasses.replace(base, steps=10 * base.steps),
            "batch": dataclasses.replace(base, batch=10 * base.batch),
        }
        for mode in ("train", "infer"):
            runs = {
                name: [Contender(w.runner(w.layer(cr), mode), threads)] for name, w in sizes.items()
            }
            with grad_mode(mode):
                seconds = time_in_turn(runs, rounds)
            memory = {name: _peak_growth(w, mode, True, threads) for name, w in sizes.items()}
            for name in ("steps", "batch"):
                row(
                    f"{cell} {mode}, {name}",
                    *(f"{v[name] / v['base']:.1f}x" for v in (seconds, memory)),
                )


def report_resets(threads: int, rounds: int) -> None:
    heading(
        "Time with an episode end every 20 steps, against a plain call", "shape", "infer", "train"
    )
    for workload in load_workloads(["recurrent-ppo", "deepar", "small-sensor-gru"]):
        resets = (
            torch.arange(workload.steps)[:, None] + 7 * torch.arange(workload.batch)
        ) % 20 == 0
        ratios = []
        for mode in ("infer", "train"):
            runs = {
                name: [Contender(workload.runner(workload.layer(cr), mode, resets=given), threads)]
                for name, given in (("plain", None), ("resets", resets))
            }
            with grad_mode(mode):
                seconds = time_in_turn(runs, rounds)
            ratios.append(f"{seconds['resets'] / seconds['plain']:.2f}x")
        row(workload.name, *ratios)
