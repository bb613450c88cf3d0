"""Checks the CUDA kernels of a file of steps without a GPU: on the emulator, and with NVRTC.

The file has CASES, a list of functions that each return (step, init, xs, learned), as
scripts/bench/recurrences.py does.
"""

import argparse
import contextlib
import importlib.machinery
import importlib.util
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import emulator
import torch
from scan_oracle import Launches, each, loop, outcome, tensors_in

import torch_cudnnrnn as cr
from torch_cudnnrnn._scan.call import ScanCall
from torch_cudnnrnn._scan.errors import NotNativeError
from torch_cudnnrnn._scan.explain import prepared
from torch_cudnnrnn._scan.graph.replay import replaying
from torch_cudnnrnn._scan.plan.forward import ForwardPass
from torch_cudnnrnn._scan.runtime.planned import run_planned
from torch_cudnnrnn._scan.targets.cuda import nvrtc

STEPS = 4
# As a share of a tensor's largest element, by the coarsest dtype among a step's tensors.
_TOLERANCES = {torch.bfloat16: 5e-2, torch.float16: 1e-2, torch.float32: 2e-4, torch.float64: 1e-9}
_COLUMNS = "{:<9}{:<9}{:<10}{:>8}{:>9}{:>10}{:>7}{:>10}{:>9}  {}"
_HEADS = "device", "dtype", "pass", "threads", "barriers", "registers", "spills", "shared", "NVRTC"


class MismatchError(Exception):
    pass


class Usage(NamedTuple):
    registers: int
    spilled_bytes: int
    seconds: float


def usage_of(source: str, architecture: int) -> Usage:
    start = time.perf_counter()
    log = nvrtc.compiled(source, architecture).log
    seconds = time.perf_counter() - start
    registers, spills = (
        max(map(int, re.findall(rf"(\d+) {what}", log))) for what in ("registers", "bytes spill")
    )
    return Usage(registers, spills, seconds)


class Case:
    def __init__(self, make: Callable[[], Any]) -> None:
        """A step with no weights is trained by its inputs."""
        torch.manual_seed(0)
        self.step, self.init, self._xs, learned = make()
        given = [t for t in tensors_in((self.init, self._xs)) if t.is_floating_point()]
        if not learned and not any(t.requires_grad for t in given):
            given = [t.requires_grad_() for t in given]
        self.learned = [t for t in dict.fromkeys([*learned, *given]) if t.requires_grad]

    def call(self, steps: int = STEPS) -> tuple[Any, Any, Any]:
        return self.step, self.init, each(lambda x: x[torch.arange(steps) % len(x)], self._xs)

    def error(self) -> float:
        """Raises MismatchError if scan and the loop differ by more than rounding."""
        with _keeping_noise() as noise:
            found = outcome(cr.scan(*self.call(), strict=True), self.learned, retain_graph=True)
        with replaying(noise, False):
            results = loop(*self.call())
        expected = outcome(results, self.learned, retain_graph=True)
        pairs = [*zip([*found[0], *found[2]], [*expected[0], *expected[2]], strict=True)]
        plan = prepared(ScanCall(*self.call()))[0].planned.plan
        dtypes = {node.dtype for node in plan.forward.recording.nodes()}
        tolerance = next((limit for dtype, limit in _TOLERANCES.items() if dtype in dtypes), 0)
        # What is zero in exact arithmetic is left with the rounding of the larger tensors.
        floor = 1e-3 * min(1, max(_largest(b) for _, b in pairs)) or 1
        error = max(_difference(a, b) / max(_largest(b), floor) for a, b in pairs)
        if not error <= tolerance:
            raise MismatchError(f"off by {error:.1e} of a tensor's largest element")
        return error

    def launches(self, device: Any) -> str:
        counts = []
        for steps in STEPS, 2 * STEPS:
            job = prepared(ScanCall(*self.call(steps)))
            device.launches.clear()
            with Launches() as launches:
                results = [r for r in run_planned(*job) if r.requires_grad]
                if results:
                    grads = [r.detach() for r in results]
                    torch.autograd.grad(results, self.learned, grads, True, allow_unused=True)
            counts.append(launches.count + len(device.launches))
        if each_step := (counts[1] - counts[0]) / STEPS:
            return f"{counts[0] - each_step * STEPS:.0f} + {each_step:g} a step"
        return f"{counts[0]} at any length"


def _largest(tensor: torch.Tensor) -> float:
    return max(
        [0.0, *_flat(tensor).nan_to_num(0, 0, 0).abs().topk(min(1, tensor.numel()))[0].tolist()]
    )


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double().flatten()


def _difference(found: torch.Tensor, expected: torch.Tensor) -> float:
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return float("inf")
    a, b = _flat(found), _flat(expected)
    is_same = (a == b) | (a.isnan() & b.isnan())
    differences = (a - b)[~is_same]
    return _largest(differences) if differences.isfinite().all() else float("inf")


@contextlib.contextmanager
def _keeping_noise() -> Iterator[list[torch.Tensor]]:
    """Gives the random numbers of the last forward pass, which the loop must draw again."""
    noise, run = list[torch.Tensor](), ForwardPass.run

    def keeping(self: ForwardPass, *call: Any, keep: bool) -> Any:
        results, reserve = run(self, *call, keep=True)  # type: ignore[misc]
        noise[:] = reserve[: len(self.random)]
        return results, reserve if keep else []

    with mock.patch.object(ForwardPass, "run", keeping):
        yield noise


def _check_pass(case: Case, architecture: int, usages: list[Usage]) -> str:
    """Prints a row for each kernel, and returns the launches and the error."""
    device = emulator.EmulatedGpu(emulator.LIMITS[architecture])
    with emulator.as_gpu(device, emulator.AS_ON_A_GPU):
        job = prepared(ScanCall(*case.call()))[0]
        if job.passed_over:
            raise job.passed_over
        error, launches = case.error(), case.launches(device)
    names = ["forward", "backward"] if torch.is_grad_enabled() else ["inference"]
    dtype = str(torch.get_default_dtype()).removeprefix("torch.")
    loops = zip(names, job.planned.plan.loops, strict=False)
    inners: list[Any] = [(name, inner) for name, staged in loops for inner in staged.inners]
    for name, inner in inners:
        for kernel in inner.kernels:
            layout, used = kernel.layout, usage_of(kernel.source.text, architecture)
            usages.append(used)
            shared = f"{(layout.shared_weights + layout.shared_per_row) / 1024:.1f} KiB"
            figures = layout.lanes, layout.barriers, *used[:2], shared, f"{used.seconds:.2f} s"
            print(_COLUMNS.format(f"sm_{architecture}", dtype, name, *figures, inner.schedule))
        if not inner.kernels:
            print(_COLUMNS.format(f"sm_{architecture}", dtype, name, *"-" * 6, inner.schedule))
    return f"{launches}, error {error:.0e}"


def check_case(make: Callable[[], Any], architectures: list[int], usages: list[Usage]) -> None:
    print(f"\n{make.__name__}\n{_COLUMNS.format(*_HEADS, 'schedule')}")
    # In float64 a small mistake cannot hide behind rounding.
    runs = [*[(torch.float32, number) for number in architectures], (torch.float64, 90)]
    for dtype, architecture in runs:
        torch.set_default_dtype(dtype)
        case = Case(make)
        with torch.no_grad():
            inference = _check_pass(case, architecture, usages)
        training = _check_pass(case, architecture, usages)
        print(f"{'':18}launches: inference {inference}; training {training}", flush=True)


def _imported(path: Path) -> Any:
    """Dynamo looks a step's module up by its name, so the file must stay imported."""
    sys.path.insert(0, str(path.resolve().parent))
    loader = importlib.machinery.SourceFileLoader("checked_steps", str(path))
    spec: Any = importlib.util.spec_from_loader(loader.name, loader)
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", type=Path)
    parser.add_argument("--only", nargs="+", metavar="CASE")
    parser.add_argument(
        "--sm", nargs="+", type=int, choices=emulator.LIMITS, default=emulator.LIMITS
    )
    arguments = parser.parse_args()
    if not arguments.steps.is_file():
        parser.error(f"there is no file {arguments.steps}")
    cases = getattr(_imported(arguments.steps), "CASES", [])
    cases = [make for make in cases if make.__name__ in (arguments.only or [make.__name__])]
    if not cases:
        parser.error(f"{arguments.steps} has no such CASES")

    usages, failed, without_kernels = list[Usage](), list[str](), list[str]()
    for make in cases:
        try:
            check_case(make, [*arguments.sm], usages)
        except (Exception, emulator.Fault) as error:
            is_refusal = isinstance(error, NotNativeError) and not error.is_fault
            (without_kernels if is_refusal else failed).append(make.__name__)
            print(f"No kernels: {error}" if is_refusal else f"FAILED: {error!r}")
    spilling = sum(used.spilled_bytes > 0 for used in usages)
    slowest = max((used.seconds for used in usages), default=0)
    print(f"\n{len(usages)} kernels compiled; {spilling} spill; the slowest took {slowest:.2f} s.")
    print("They ran on the emulator, not on a GPU.")
    for label, names in ("Without kernels", without_kernels), ("FAILED", failed):
        if names:
            print(f"{label}: {', '.join(names)}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
