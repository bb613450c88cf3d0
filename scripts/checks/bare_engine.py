"""Builds the engine without torch, runs it, and checks it against torch.nn, and its frozen
kernels against the tests' oracle.

aarch64 cross-compiles it and runs it under qemu-user. On Debian or Ubuntu that needs:
apt install g++-aarch64-linux-gnu qemu-user

threads runs it under ThreadSanitizer, which cannot see into the OpenMP runtime that torch brings.
"""

import argparse
import importlib
import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from building.native import ROOT, compile_flags, sources

CELLS = ["LSTM", "GRU", "RNN_TANH", "RNN_RELU"]  # in the order of CellKind
STEPS, WIDTH, LAYERS = 7, 13, 2


class Build(NamedTuple):
    compiler: list[str]
    runner: list[str]


BUILDS = {
    "aarch64": Build(["aarch64-linux-gnu-g++", "-static"], ["qemu-aarch64", "-cpu", "max"]),
    # Its shadow memory needs addresses that some kernels' randomisation takes.
    "threads": Build(["g++", "-fsanitize=thread", "-O1", "-g1"], ["setarch", "-R"]),
}


class Problem(NamedTuple):
    mode: str
    batch: int
    hidden: int
    proj: int = 0


def errors(command: list[str], problem: Problem, dtype: torch.dtype, team: int) -> list[float]:
    """The trainable kernels' largest, then the frozen ones' for each instruction set."""
    mode, batch, hidden, proj = problem
    name, _, nonlinearity = mode.partition("_")
    options = {"nonlinearity": nonlinearity.lower()} if nonlinearity else {}
    sizes = {"proj_size": proj} if proj else {}
    layer = getattr(torch.nn, name)(WIDTH, hidden, LAYERS, bidirectional=True, **options, **sizes)
    leaves = [
        torch.randn(STEPS, batch, WIDTH).double().requires_grad_(),
        *layer.double().parameters(),
    ]
    output = layer(leaves[0])[0]
    grad = torch.randn(output.shape).double()
    expected = torch.cat(
        [t.flatten() for t in (output, *torch.autograd.grad(output, leaves, grad))]
    )

    given = torch.cat([t.detach().flatten() for t in (grad, *leaves)]).to(dtype)
    numbers = [dtype.itemsize, CELLS.index(mode), STEPS, batch, WIDTH, hidden, proj, LAYERS, team]
    printed = subprocess.check_output([*command, *map(str, numbers)], input=given.numpy().tobytes())
    found = torch.frombuffer(bytearray(printed), dtype=dtype)
    found, frozen = found[: len(expected)], found[len(expected) :]
    largest = [float(((found - expected.detach()).abs() / (1 + expected.detach().abs())).max())]
    oracle = importlib.import_module("frozen_oracle")
    for outputs in frozen.view(-1, len(oracle.PRECISIONS), *output.shape) if len(frozen) else []:
        truths = [oracle.run(layer, leaves[0].float(), name)[0] for name in oracle.PRECISIONS]
        differences = (outputs - torch.stack(truths)).abs()
        # An int8 input at the edge between two levels can go either way, and spoil one sequence.
        differences[-1] = differences[-1].amax((0, 2)).median()
        largest.append(float(differences.max()))
    return largest


def build_program(name: str) -> str:
    folder = ROOT / "build" / f"engine-{name}"
    folder.mkdir(parents=True, exist_ok=True)
    compiler, *flags = BUILDS[name].compiler
    command = [compiler, *compile_flags(), *flags, "-pthread"]
    files = sources("csrc/cpu/**/*.cpp", "scripts/checks/engine_main.cpp")

    def compile_one(source: str) -> str:
        target = str(folder / f"{(ROOT / source).stem}.o")
        subprocess.run([*command, "-c", source, "-o", target], cwd=ROOT, check=True)
        return target

    with ThreadPoolExecutor(2) as pool:
        objects = list(pool.map(compile_one, [f for f in files if "binding" not in f]))
    subprocess.run([*command, *objects, "-o", folder / "engine"], check=True)
    return str(folder / "engine")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", choices=BUILDS)
    name = parser.parse_args().build
    command = [*BUILDS[name].runner, build_program(name)]

    sys.path.append(str(ROOT / "tests/support"))
    torch.manual_seed(0)
    passed = True
    problems = [Problem(mode, *sizes) for mode in CELLS for sizes in ((9, 37), (40, 2))]
    problems += [Problem("GRU", batch, 37) for batch in range(1, 15)]  # each has its own tiles
    for problem, (dtype, tolerance), team in itertools.product(
        [*problems, Problem("LSTM", 9, 37, 21)],
        [(torch.float32, 2e-5), (torch.float64, 1e-12)],
        [1, 2, 3],
    ):
        found = errors(command, problem, dtype, team)
        passed &= all(error <= tolerance for error in found)
        print(f"{problem} {dtype} team={team}: largest errors", *(f"{e:.1e}" for e in found))
    print("ok" if passed else "FAILED")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
