"""The main table: every workload beside its peers and the machine's FMA peak."""

import ctypes
import functools
import os
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from torch import nn

import torch_cudnnrnn as cr

from .peers import installed_peers, peer_runners
from .timing import Contender, heading, row, summary, time_in_turn
from .workload import Workload, check_values, grad_mode

OURS, TORCH = "ours", "torch.nn"
TITLES = {"infer": "Inference", "train": "Training", "ragged": "Training on packed sequences"}


class Result(NamedTuple):
    workload: str
    mode: str
    seconds: dict[str, float]

    def speed_up(self, peer: str) -> float:
        return self.seconds[peer] / self.seconds[OURS]

    def against_best(self) -> float:
        return min(self.speed_up(peer) for peer in self.seconds if peer != OURS)


@functools.cache
def _peak_library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("peak.cpp"), f"{folder}/peak.so"
        flags = [
            "-std=c++17",
            "-O3",
            "-march=native",
            "-ffp-contract=fast",
            "-shared",
            "-fPIC",
            "-pthread",
        ]
        subprocess.run(
            [os.environ.get("CXX", "c++"), *flags, str(source), "-o", library], check=True
        )
        loaded = ctypes.CDLL(library)
    loaded.burn.restype = ctypes.c_double
    return loaded


def torch_contenders(
    workload: Workload, mode: str, threads: int, tolerance: float = 1e-4
) -> dict[str, list[Contender]]:
    """Ours on `threads`, and torch.nn on that or on one, once their values agree."""
    ours, theirs = (workload.runner(workload.layer(package), mode) for package in (cr, nn))
    with grad_mode(mode):
        check_values(f"{workload.name} ({mode})", ours, theirs, tolerance)
    return {OURS: [Contender(ours, threads)], TORCH: [Contender(theirs, n) for n in {1, threads}]}


def _measure(workload: Workload, mode: str, peers: list[str], threads: int, rounds: int) -> Result:
    contenders = torch_contenders(workload, mode, threads)
    others = peer_runners(workload, peers if mode == "infer" else [], sorted({1, threads}))
    burn = functools.partial(_peak_library().burn, threads)
    with grad_mode(mode):
        for name, runs in others.items():
            for run in runs:
                check_values(f"{name} on {workload.name}", run, contenders[TORCH][0].run)  # type: ignore[arg-type]
            contenders[name] = [Contender(run) for run in runs]
        if mode == "train":
            infer = grad_mode("infer")(workload.runner(workload.layer(cr), "infer"))
            contenders["inference"] = [Contender(infer, threads)]
        seconds = time_in_turn({**contenders, "peak": [Contender(burn)]}, rounds)

    peak, rate = burn() / seconds.pop("peak"), workload.flops(mode) / seconds[OURS]
    over = [f"{seconds[OURS] / seconds.pop('inference'):.1f}"] if mode == "train" else []
    result = Result(workload.name, mode, seconds)
    ratios = [f"{result.speed_up(peer):.2f}x" for peer in seconds if peer != OURS]
    share = f"{rate / peak:.0%} of {peak / 1e9:.0f}"
    row(workload.name, f"{seconds[OURS] * 1e3:.4g}", *ratios, *over, f"{rate / 1e9:.0f}", share)
    return result


def report_speed(
    workloads: list[Workload], modes: list[str], threads: int, rounds: int, with_peers: bool
) -> list[Result]:
    peers = installed_peers() if with_peers else []
    results = []
    for mode in modes:
        chosen = [workload for workload in workloads if mode in workload.modes]
        if not chosen:
            continue
        names = [TORCH, *peers] if mode == "infer" else [TORCH]
        ratios_to = [f"vs {name}" for name in names] + ["over our inference"] * (mode == "train")
        heading(TITLES[mode], "shape", "ours, ms", *ratios_to, "GFLOP/s", "share of FMA peak")
        found = [_measure(workload, mode, peers, threads, rounds) for workload in chosen]
        print(f"\nAgainst torch.nn: {summary(result.speed_up(TORCH) for result in found)}.")
        for cell in sorted({workload.cell for workload in chosen}):
            pairs = zip(chosen, found, strict=True)
            ratios = [result.speed_up(TORCH) for workload, result in pairs if workload.cell == cell]
            mean = statistics.geometric_mean(ratios)
            print(f"{cell} alone: {mean:.2f}x, from {min(ratios):.2f}x to {max(ratios):.2f}x.")
        if len(names) > 1:
            print(
                f"Against the fastest peer: {summary(result.against_best() for result in found)}."
            )
        results += found
    return results
