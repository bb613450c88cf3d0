"""The cells in a decoder's loop, and torch.nn's own modules with and without `accelerate`."""

import dataclasses
import functools
import itertools
from typing import Any

import torch
from torch import nn

import torch_cudnnrnn as cr

from .timing import Contender, heading, row, summary, time_in_turn
from .workload import Run, Workload, check_values, grad_mode, load_workloads

_STEPS = 30
_CELLS = ["LSTMCell", "GRUCell", "RNNCell"]


def _decoder(package: Any, name: str, batch: int, hidden: int, mode: str) -> Run:
    """Each step's output is the next one's input."""
    torch.manual_seed(0)
    cell, first = getattr(package, name)(hidden, hidden), torch.randn(batch, hidden)

    def run() -> list[Any]:
        x, state, outputs = first, None, []
        for _ in range(_STEPS):
            state = cell(x, state)
            outputs.append(x := state[0] if name == "LSTMCell" else state)
        if mode == "infer":
            return [x]
        cell.zero_grad()
        torch.stack(outputs).square().sum().backward()
        return [x, cell.weight_hh.grad]

    return run


def report_cells(threads: int, rounds: int) -> None:
    heading(
        f"A {_STEPS}-step decoder loop against torch.nn's cells", "cell", "B", "H", "infer", "train"
    )
    for name, batch, hidden in itertools.product(_CELLS, (1, 16), (128, 256)):
        ratios = []
        for mode in ("infer", "train"):
            ours, theirs = (_decoder(p, name, batch, hidden, mode) for p in (cr, nn))
            contenders = {
                "ours": [Contender(ours, threads)],
                "theirs": [Contender(theirs, count) for count in {1, threads}],
            }
            with grad_mode(mode):
                check_values(name, ours, theirs)
                seconds = time_in_turn(contenders, rounds)
            ratios.append(f"{seconds['theirs'] / seconds['ours']:.2f}x")
        row(name, batch, hidden, *ratios)


def _gain(label: str, run: Run, mode: str, threads: int, rounds: int) -> float:
    def accelerated() -> Any:
        with cr.accelerate():
            return run()

    with grad_mode(mode):
        check_values(label, accelerated, run, 0.02 if "bfloat16" in label else 1e-3)
        contenders = {
            "on": [Contender(run, threads, cr.accelerate)],
            "off": [Contender(run, threads)],
        }
        seconds = time_in_turn(contenders, rounds)
    return seconds["off"] / seconds["on"]


def report_accelerate(threads: int, rounds: int) -> None:
    """Real shapes, then the smallest calls, where the switch's own cost shows."""
    tiny = [
        Workload(f"{cell} T={steps} B=1 H=8", cell, steps, 1, 8, 8)
        for cell in ("LSTM", "GRU", "RNN_TANH")
        for steps in (1, 4)
    ]
    half = dataclasses.replace(tiny[2], name=f"{tiny[2].name}, bfloat16", dtype="bfloat16")
    cases = {
        w.name: functools.partial(w.runner, w.layer(nn)) for w in [*load_workloads(), *tiny, half]
    }
    for name, hidden in itertools.product(_CELLS, (8, 128)):
        cases[f"{name} loop, B=1 H={hidden}"] = functools.partial(_decoder, nn, name, 1, hidden)

    heading("torch.nn with accelerate() against without", "case", "infer", "train")
    gains = []
    for label, make in cases.items():
        gains += [_gain(label, make(mode), mode, threads, rounds) for mode in ("infer", "train")]
        row(label, *(f"{gain:.2f}x" for gain in gains[-2:]))
    print(f"\nOverall: {summary(gains)}.")
