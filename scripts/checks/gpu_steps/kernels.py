"""Scan's generated kernels: under compute-sanitizer, and timed. The suite checks their values.

Run as a module, this file is the job that the sanitizer watches.
"""

import contextlib
import functools
import importlib.util
import os
import shutil
import subprocess
import sys
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any
from unittest import mock

import torch
from bench.recurrences import CASES, Case, loop
from bench.scan import JAX_SHAPES, MODES, make_case, runner
from bench.workload import Run, check_values

import torch_cudnnrnn as cr
from torch_cudnnrnn._scan import gpu_switch

from . import NEEDS_GPU, Entries, attempt
from .timing import microseconds, with_summaries

_native = functools.partial(cr.scan, strict=True)
# The least geometric mean, and the least of any case, of the peer's time over ours.
_TARGETS = {"loop": (20, 2), "loop in a graph": (4, 1), "jax": (3, 1)}
_TOOLS = "memcheck", "racecheck", "synccheck"


@contextlib.contextmanager
def with_kernels(device: str, on: bool = True) -> Iterator[None]:
    """A rehearsal runs them on the emulator."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, {gpu_switch.VARIABLE: str(int(on))}))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("error", "scan runs this step as")
        if device != "cuda":
            emulator, oracle = map(importlib.import_module, ("emulator", "scan_oracle"))
            stack.enter_context(emulator.installed() if on else oracle.without_interpreter())
        yield


def _grad_mode(mode: str) -> Any:
    """A graph captured in inference mode would leave the generator unfit for a later capture."""
    return torch.set_grad_enabled(mode == "train")


def _case(name: str, device: str, *sizes: int) -> Case:
    with torch.device(device):
        return make_case(name, *sizes) if device == "cuda" else make_case(name, 3, 2, 4, 8)


def _watched_job(device: str) -> None:
    """Every schedule, and rows that share a block or wait for one."""
    cases: list[Any] = [(make.__name__, 3, 3) for make in CASES]
    cases += [
        ("layer_norm_lstm", 2, 2, 4, 1024),
        ("attentional_gru", 2, 3001),
        ("stock_cell", 2, 300),
    ]
    with with_kernels(device):
        for name, *sizes in cases:
            runner(_native, _case(name, device, *sizes), "train")()
    if device == "cuda":
        torch.cuda.synchronize()


def _under_sanitizer(tool: str) -> str:
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9"]
    command += ["--kernel-name", "kns=cudnnrnn_", "--report-api-errors", "no"]
    # In torch's large blocks, an access beyond a tensor would go unseen.
    variables = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    done = subprocess.run(
        [*command, sys.executable, "-m", __name__], env=variables, capture_output=True, text=True
    )
    return (done.stdout[:2000] + done.stderr[-2000:]) if done.returncode else "passed"


def sanitized(device: str) -> Entries:
    if device != "cuda":
        _watched_job(device)
        yield "answer", NEEDS_GPU
        return
    if not shutil.which("compute-sanitizer"):
        yield "answer", "compute-sanitizer is not installed"
        return
    failed = False
    with ThreadPoolExecutor() as pool:
        tools = {pool.submit(_under_sanitizer, tool): tool for tool in _TOOLS}
        for done in as_completed(tools):
            if "Device not supported" in done.result():
                yield tools[done], "it does not work on this machine"
            else:
                yield tools[done], done.result()
                failed |= done.result() != "passed"
    if failed:
        sys.exit("compute-sanitizer failed")


def _graphed(run: Run) -> Any:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph, stream=stream):
        run()
    return graph.replay


def _check(name: str, mode: str, device: str, *sizes: int) -> None:
    """On a few steps, since some of the cells are chaotic."""
    short = _case(name, device, 4, *sizes[1:])
    check_values(name, runner(_native, short, mode), runner(loop, short, mode), 1e-3)


def _against_loops(name: str, mode: str, device: str) -> dict[str, Any]:
    case = _case(name, device)
    with _grad_mode(mode), with_kernels(device):
        _check(name, mode, device)
        runs = {"ours": runner(_native, case, mode), "loop": runner(loop, case, mode)}
        if device == "cuda":
            runs |= {f"{key} in a graph": _graphed(run) for key, run in runs.items()}
        found = microseconds(runs, device)
    with _grad_mode(mode), with_kernels(device, on=False):
        found |= microseconds({"without kernels": runner(cr.scan, case, mode)}, device)
    ratios = {key: round(found[key] / found["ours"], 2) for key in found.keys() & _TARGETS}
    ratios["loop, without kernels"] = round(found["loop"] / found["without kernels"], 2)
    return {"microseconds": found, "ratios": ratios}


def _against_jax(sizes: tuple[int, ...], mode: str, device: str) -> dict[str, Any]:
    from bench.jax_peer import layer_norm_lstm_runner

    case = _case("layer_norm_lstm", device, *sizes)
    with _grad_mode(mode), with_kernels(device):
        _check("layer_norm_lstm", mode, device, *sizes)
        runs = {"ours": runner(_native, case, mode), "jax": layer_norm_lstm_runner(case, mode)}
        found = microseconds(runs, device)
    return {"microseconds": found, "ratios": {"jax": round(found["jax"] / found["ours"], 2)}}


def speed(device: str) -> Entries:
    cases = [(make.__name__, mode) for make in CASES for mode in MODES]
    return with_summaries(
        ((", ".join(c), attempt(_against_loops, *c, device)) for c in cases), _TARGETS
    )


def against_jax(device: str) -> Entries:
    if not importlib.util.find_spec("jax"):
        return iter([("answer", "JAX is not installed")])
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # It would take most of the memory.
    cases = [(sizes, mode) for sizes in JAX_SHAPES for mode in MODES]
    return with_summaries(
        ((f"{c[0]}, {c[1]}", attempt(_against_jax, *c, device)) for c in cases), _TARGETS
    )


if __name__ == "__main__":
    _watched_job("cuda")
