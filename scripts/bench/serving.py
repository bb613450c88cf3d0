"""Frozen layers beside the runtimes that serve models: back to back, and as a stream."""

import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import torch_cudnnrnn as cr

from .peers import ONNX_RUNTIME_INT8, installed_peers, peer_arrays, peer_models, peer_runners
from .timing import Contender, heading, row, summary, time_in_turn, wait_until_idle
from .workload import Workload, check_values, grad_mode, load_workloads

TORCH, TORCH_INT8 = "torch.nn", "torch int8"
_TOLERANCES = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 2e-2, "int8": 5e-2}
_INT8_PEERS, _INT8_PEER_TOLERANCE = (TORCH_INT8, ONNX_RUNTIME_INT8), 0.2
_IDLE_SECONDS, _FRAMES_PER_ROUND = 0.01, 60


def torch_int8(model: nn.Module) -> Any:
    """None where torch has dropped quantize_dynamic."""
    quantize = getattr(getattr(torch.ao, "quantization", None), "quantize_dynamic", None)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return quantize and quantize(nn.Sequential(model).eval(), dtype=torch.qint8)[0]


def _modules(workload: Workload) -> dict[str, Any]:
    stock = workload.layer(nn).eval()
    found = {precision: cr.freeze(stock, precision=precision) for precision in _TOLERANCES}
    found |= {TORCH: stock, TORCH_INT8: torch_int8(stock)}
    return {name: module for name, module in found.items() if module is not None}


def _time(workload: Workload, threads: int, rounds: int) -> dict[str, float]:
    counts = sorted({1, threads})
    contenders = {
        name: [
            Contender(workload.runner(module, "infer"), count)
            for count in ([threads] if name in _TOLERANCES else counts)
        ]
        for name, module in _modules(workload).items()
    }
    for name, runs in peer_runners(workload, installed_peers(int8=True), counts).items():
        contenders[name] = [Contender(run) for run in runs]
    with grad_mode("infer"):
        for name, variants in contenders.items():
            tolerance = _INT8_PEER_TOLERANCE if name in _INT8_PEERS else _TOLERANCES.get(name, 1e-4)
            check_values(name, variants[-1].run, contenders[TORCH][0].run, tolerance)  # type: ignore[arg-type]
        return time_in_turn(contenders, rounds)


def report_frozen(workloads: list[Workload], threads: int, rounds: int) -> None:
    columns = ("float32, ms", "fastest peer", *_TOLERANCES, "fastest with int8 peers", "int8")
    heading("Frozen layers against the fastest peer", "shape", *columns)
    one_step, floats, integers = [], [], []
    for workload in workloads:
        seconds = _time(workload, threads, rounds)
        peers = sorted(seconds.keys() - _TOLERANCES.keys(), key=seconds.__getitem__)
        best = next(name for name in peers if name not in _INT8_PEERS)
        ratios = [seconds[best] / seconds[precision] for precision in _TOLERANCES]
        floats.append(ratios[0])
        one_step += ratios[:1] * (workload.steps == 1)
        integers.append(seconds[peers[0]] / seconds["int8"])
        cells = (best, *(f"{ratio:.2f}x" for ratio in ratios), peers[0], f"{integers[-1]:.2f}x")
        row(workload.name, f"{seconds['float32'] * 1e3:.4g}", *cells)
    print(f"\nfloat32: {summary(floats)}.")
    if one_step:
        print(f"float32, one step: {summary(one_step)}.")
    print(f"int8, against int8 peers too: {summary(integers)}.")


def _streams(workload: Workload, threads: int) -> dict[tuple[str, int], Callable[[], None]]:
    """By name and threads. Each call takes one frame, and feeds the state back."""
    x, states = workload.sequence(workload.input), workload.states()

    def of_module(module: Any) -> Callable[[], None]:
        hx = tuple(states) if len(states) == 2 else states[0]

        def frame() -> None:
            nonlocal hx
            hx = module(x, hx)[1]

        return frame

    def of_peer(model: Any) -> Callable[[], None]:
        arrays = peer_arrays(workload)

        def frame() -> None:
            arrays[1:] = model(arrays)[1:]

        return frame

    counts, modules = sorted({1, threads}), _modules(workload)
    names = [name for name in ("float32", "int8", TORCH, TORCH_INT8) if name in modules]
    found = {(name, count): of_module(modules[name]) for name in names for count in counts}
    for name, models in peer_models(workload, installed_peers(int8=True), counts).items():
        found |= {
            (name, count): of_peer(model) for count, model in zip(counts, models, strict=True)
        }
    return found


def report_stream(threads: int, rounds: int) -> None:
    workloads = [w for w in load_workloads() if w.steps == 1]
    workloads.append(Workload("2 x 512 LSTM", "LSTM", 1, 1, 512, 512, layers=2))
    table: dict[tuple[str, int], list[str]] = {}
    for workload in workloads:
        streams = _streams(workload, threads)
        samples: dict[tuple[str, int], list[float]] = {key: [] for key in streams}
        for (name, count), frame in [*streams.items()] * rounds:
            torch.set_num_threads(count)
            wait_until_idle()
            with grad_mode("infer"):
                frame()
                for _ in range(_FRAMES_PER_ROUND):
                    time.sleep(_IDLE_SECONDS)
                    start = time.perf_counter()
                    frame()
                    samples[name, count].append((time.perf_counter() - start) * 1e6)
        for key, times in samples.items():
            worst = statistics.quantiles(times, n=100)[-1]
            table.setdefault(key, []).append(f"{statistics.median(times):.0f} / {worst:.0f}")
    title = "A frame every 10 ms: median / 99th percentile, in microseconds"
    heading(title, "contender", "threads", *(workload.name for workload in workloads))
    for (name, count), cells in table.items():
        row(f"frozen {name}" if name in _TOLERANCES else name, count, *cells)
