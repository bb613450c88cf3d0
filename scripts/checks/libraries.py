"""Trains with sb3-contrib, torchrl and darts, on stock layers and on ours, and runs other
libraries' time loops as scans. Prints Markdown.

Installs them beside the newest torch, and fails if the results differ.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from bench.timing import heading, row
from building.native import ROOT

from .library_jobs import VARIANTS
from .library_loops import LIBRARIES
from .torch_matrix import environment_for

_TOLERANCE = 1e-3  # of how far training moved the weights; optimizers amplify rounding
_PATHS = [str(ROOT / folder) for folder in (".", "scripts", "examples")]
_VARIABLES = os.environ | {"PYTHONPATH": os.pathsep.join(_PATHS)}


def _run(python: Path, job: str, variant: str) -> tuple[float, torch.Tensor]:
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [python, "-m", "checks.library_jobs", job, variant, "result.pt"],
            cwd=folder,
            env=_VARIABLES,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise SystemExit(f"{job} with {variant} failed:\n{done.stderr[-3000:]}")
        seconds, change = torch.load(Path(folder, "result.pt"))
    return seconds, change


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="*", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--loops", nargs="*", choices=LIBRARIES, default=LIBRARIES)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    python = environment_for("newest", "libraries", ["libraries"])

    if arguments.jobs:
        heading("Whole training jobs", "library", "how", "seconds", "speed", "difference")
    agree = True
    for job in arguments.jobs:
        names = ["stock", *VARIANTS[job]]
        rounds = [[_run(python, job, name) for name in names] for _ in range(arguments.rounds)]
        seconds = [statistics.median(s for s, _ in runs) for runs in zip(*rounds, strict=True)]
        expected = rounds[0][0][1]
        for name, taken, (_, change) in zip(names, seconds, rounds[0], strict=True):
            difference = float((change - expected).norm() / expected.norm())
            agree &= difference <= _TOLERANCE
            row(job, name, f"{taken:.1f}", f"{seconds[0] / taken:.2f}x", f"{difference:.0e}")
    if arguments.loops:
        sys.stdout.flush()
        command = [str(python), "-m", "checks.library_loops", *arguments.loops]
        agree &= not subprocess.run(command, env=_VARIABLES).returncode
    print("\nThe results agree." if agree else "\nFAILED: the results differ.")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
