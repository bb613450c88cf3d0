"""Every algorithm and dtype against float64, at sizes where cuDNN may change kernels."""

import itertools
import warnings
from typing import Any

import stand_in
import torch
from bench.workload import Workload, grad_mode

import torch_cudnnrnn as cr

from . import Entries, attempt

_BOUND = {"float32": 5e-3, "float16": 2e-2, "bfloat16": 1e-1}  # float32 multiplies in TF32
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
    hidden = [7, 8, 16, 24, 32, 33, 40, 48, 64, 72, 96, 100, 128, 160] if device == "cuda" else [8]
    wrong: dict[str, list[str]] = {name: [] for name in _CONTENDERS}
    caught: dict[str, list[str]] = {name: [] for name in _CONTENDERS}
    ran = dict.fromkeys(_CONTENDERS, 0)
    yield from {"beyond the bound": wrong, "replaced by our checks": caught}.items()
    for cell, size, (batch, layers), dtype, mode, name in itertools.product(
        ["LSTM", "GRU", "RNN_TANH"],
        hidden,
        [(3, 1), (32, 2)],
        _BOUND,
        ["infer", "train"],
        _CONTENDERS,
    ):
        workload = Workload("", cell, 6, batch, size, size, layers, dtype=dtype, device=device)
        stand_in.forget_algorithms()  # Each case then warns for itself.
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            error = attempt(_error, workload, mode, name)
        label = f"{cell} H={size} B={batch} L={layers} {dtype} {mode}"
        if any("torch_cudnnrnn" in str(warning.message) for warning in warned):
            caught[name].append(label)
            yield "replaced by our checks", caught
        if isinstance(error, float):
            ran[name] += 1
            yield "cases that ran", ran
            if not error <= _BOUND[dtype]:
                wrong[name].append(f"{label}: {error:.2g}")
                yield "beyond the bound", wrong
