"""Speed against torch on the same device, as its time over ours. The default comes first."""

import dataclasses
import statistics

import torch
from bench.workload import Run, Workload, check_values, grad_mode, load_workloads

import torch_cudnnrnn as cr

from . import Entries, attempt, seconds_a_call

_SHAPES = ["silero-vad-step", "dprnn", "recurrent-ppo", "deepar", "g2p-encoder"]
_STACK = Workload("stack", "LSTM", 70, 40, 650, 650, layers=3, modes=["train"])
_ROUNDS, _CALLS = 5, 4


def _ratio(slow: Run, fast: Run, device: str) -> float:
    rounds = [
        [seconds_a_call(run, device, _CALLS) for run in (slow, fast)] for _ in range(_ROUNDS + 1)
    ]
    return round(statistics.median(a / b for a, b in rounds[1:]), 2)


def _placed(workload: Workload, device: str, dtype: str = "float32") -> Workload:
    if device != "cuda":
        workload = dataclasses.replace(workload, steps=4, batch=2, input=4, hidden=8)
    return dataclasses.replace(workload, device=device, dtype=dtype)


def _ours(workload: Workload, mode: str, algorithm: str = "auto", flat: bool = True) -> Run:
    layer = workload.layer(cr, algorithm=algorithm)
    if flat:
        layer.flatten_parameters()
    return workload.runner(layer, mode)


def _speed_up(workload: Workload, mode: str, algorithm: str, flat: bool) -> float:
    ours = _ours(workload, mode, algorithm, flat)
    theirs = workload.runner(workload.layer(torch.nn), mode)
    with grad_mode(mode):
        if not workload.dropout:  # on a GPU the two draw different masks
            check_values(workload.name, ours, theirs, 0.1 if workload.dtype == "bfloat16" else 0.02)
        return _ratio(theirs, ours, workload.device)


def against_torch(device: str) -> Entries:
    settings = [("auto", dtype, True) for dtype in ("float32", "float16", "bfloat16")]
    settings += [("auto", "float32", False)]
    settings += [(name, "float32", True) for name in ("standard", "autotune")]
    for algorithm, dtype, flat in settings:
        for workload in [*load_workloads(_SHAPES), _STACK]:
            for mode in workload.modes:
                name = f"{algorithm}, {dtype}, {workload.name}, {mode}"
                found = attempt(_speed_up, _placed(workload, device, dtype), mode, algorithm, flat)
                yield name + ("" if flat else ", not flattened"), found


def dropout(device: str) -> Entries:
    """Ours makes a cuDNN call for each layer, where torch.nn makes one in all."""
    for workload in [_STACK, *load_workloads(["deepar"])]:
        plain = _placed(workload, device)
        dropping = dataclasses.replace(plain, dropout=0.3)
        yield f"{workload.name}, against torch.nn", _speed_up(dropping, "train", "auto", True)
        cost = _ratio(_ours(dropping, "train"), _ours(plain, "train"), device)
        yield f"{workload.name}, our time over ours without dropout", cost
