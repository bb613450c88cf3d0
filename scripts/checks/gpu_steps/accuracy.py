"""Every algorithm and dtype against float64, at sizes where cuDNN may change kernels."""

import itertools
import sys
import warnings
from typing import Any

import stand_in
import torch
from bench.workload import Workload, grad_mode

import torch_cudnnrnn as cr
from torch_cudnnrnn._cudnn import trials

from . import Entries, attempt

_BOUND = {"float32": 5e-3, "float16": 2e-2, "bfloat16": 1e-1}  # float32 multiplies in TF32
_BOUND_WITH_FLIPS = 0.2  # Rounding turns some of relu's units off, and their gradients with them.
_CONTENDERS = ["torch.nn", "auto", "standard", "persist_static", "persist_static_small_h"]


def _error(workload: Workload, mode: str, contender: str) -> float:
    stock = contender == "torch.nn"
    layer = workload.layer(torch.nn) if stock else workload.layer(cr, algorithm=contender)
    exact = workload.layer(torch.nn).double()
    x, states = workload.sequence(workload.input), workload.states()

    def run(layer: Any, x: Any, *states: Any) -> list[torch.Tensor]:
        with grad_mode(mode):
            output = layer(x, states if len(states) == 2 else states[0])[0]
        if mode == "infer":
            return [output]
        grad = workload.sequence(output.shape[-1]).to(output)
        return [output.detach(), *torch.autograd.grad(output, list(layer.parameters()), grad)]

    pairs = zip(
        run(layer, x, *states), run(exact, *(t.double() for t in (x, *states))), strict=True
    )
    return float(torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max())


def every_algorithm(device: str) -> Entries:
    hidden = [40, 32, 72, 128, 48, 7, 8, 16, 24, 33, 64, 96, 100, 160] if device == "cuda" else [8]
    wrong: dict[str, list[str]] = {name: [] for name in _CONTENDERS}
    caught: dict[str, list[str]] = {name: [] for name in _CONTENDERS}
    ran = dict.fromkeys(_CONTENDERS, 0)
    yield from {"beyond the bound": wrong, "replaced by our checks": caught}.items()
    for size, cell, (batch, layers, both), dtype, mode, name in itertools.product(
        hidden,
        ["LSTM", "GRU", "RNN_TANH", "RNN_RELU"],
        [(3, 1, False), (32, 2, False), (8, 2, True)],
        _BOUND,
        ["infer", "train"],
        _CONTENDERS,
    ):
        workload = Workload(
            "", cell, 6, batch, size, size, layers, both, dtype=dtype, device=device
        )
        stand_in.forget_algorithms()  # Each case then warns for itself.
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            error = attempt(_error, workload, mode, name)
        label = f"{cell} H={size} B={batch} L={layers}{' bidirectional' * both} {dtype} {mode}"
        is_wrong = trials.WRONG in trials.verdicts.values()
        if is_wrong or any("torch_cudnnrnn" in str(warning.message) for warning in warned):
            caught[name].append(label)
            yield "replaced by our checks", caught
        if isinstance(error, float):
            ran[name] += 1
            yield "cases that ran", ran
            flips = cell == "RNN_RELU" and mode == "train"
            if not error <= (_BOUND_WITH_FLIPS if flips else _BOUND[dtype]):
                wrong[name].append(f"{label}: {error:.2g}")
                yield "beyond the bound", wrong
        elif name in ("auto", "standard") or error.startswith("failed"):
            wrong[name].append(f"{label}: {error}")
            yield "beyond the bound", wrong
    if ours := [name for name in _CONTENDERS[1:] if wrong[name]]:
        sys.exit(f"These raised or gave wrong results: {', '.join(ours)}")
