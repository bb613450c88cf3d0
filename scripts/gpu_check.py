"""Checks cuDNN's back end and scan's kernels on a GPU, in under ten minutes, and writes a report.

It works offline. It needs torch, numpy, pytest, hypothesis, setuptools, ninja, a C++ compiler and
CUDA's headers. Each step runs in a process of its own, so that no failure or crash stops the
others, and records each result as it comes, so that a timeout loses only what was still to run.
"""

import argparse
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
TOTAL_SECONDS = 570
REHEARSAL_SECONDS = 3600  # the stand-in is slow

# In what proportion the steps share the time that is left. Correctness comes first. Those named
# module.function are in checks/gpu_steps.
SHARES = {
    "build": 0,  # it may take all the time, as nothing runs without it
    "environment.describe": 10,
    "probes.verdicts": 25,
    "suite": 170,
    "kernels.sanitized": 80,
    "accuracy.every_algorithm": 60,
    "sizes.reserve_against_bound": 15,
    "speed.at_first": 35,
    "speed.ragged": 45,
    "kernels.speed": 100,
    "speed.options": 30,
    "speed.raced": 35,
    "speed.varying_batches": 15,
    "kernels.against_jax": 30,
}


def allowance(names: list[str], seconds_left: float) -> float:
    """For the first of the steps that remain."""
    share = SHARES[names[0]]
    return seconds_left * share / sum(SHARES[name] for name in names) if share else seconds_left


def read_entries(path: Path) -> dict[str, Any]:
    """One [key, value] a line. The last piece is empty, or was cut off."""
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return dict(map(json.loads, lines))


class Runner:
    def __init__(self, rehearse: bool, scratch: Path) -> None:
        self.rehearse, self.scratch = rehearse, scratch
        self.deadline = 0.0  # of the running step
        paths = [ROOT, ROOT / "scripts", ROOT / "tests/support"]
        self.variables = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "TORCH_CUDNNRNN_CUDNN": "1",
        }

    def python(self, arguments: list[str], **variables: str) -> dict[str, Any]:
        start, log = time.monotonic(), self.scratch / "log"
        with log.open("w") as file:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=ROOT,
                env=self.variables | variables,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
            try:
                process.wait(max(0, self.deadline - start))
                status = "failed" if process.returncode else "ok"
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                status = "timed out"
        outcome = {"status": status, "seconds": round(time.monotonic() - start, 1)}
        if status != "ok":
            outcome["output"] = log.read_text(errors="replace")[-4000:].replace(str(ROOT), ".")
        return outcome

    def build(self) -> dict[str, Any]:
        outcome = self.python(["setup.py", "build_ext", "--inplace"])
        if self.rehearse and outcome["status"] == "ok":
            return self.python(["-c", "import stand_in; stand_in.get('handles')"])
        return outcome

    def step(self, name: str) -> dict[str, Any]:
        result = self.scratch / f"{name}.json"
        arguments = [
            "-m",
            "checks.gpu_steps",
            name,
            "stand_in" if self.rehearse else "cuda",
            str(result),
        ]
        return self.python(arguments) | {"result": read_entries(result)}

    def suite(self) -> dict[str, Any]:
        record, workers = self.scratch / "suite.json", max(2, min(8, (os.cpu_count() or 1) // 2))
        arguments = ["-m", "pytest", "-q", "-k", "stand_in" if self.rehearse else "cuda"]
        arguments += ["-p", "checks.gpu_steps.outcomes", f"--outcomes={record}"]
        arguments += ["--continue-on-collection-errors"]
        arguments += ["-n", str(workers)] if importlib.util.find_spec("xdist") else []
        outcome, tests = self.python(arguments, OMP_NUM_THREADS="1"), read_entries(record)
        counts = {kind: [*tests.values()].count(kind) for kind in ("passed", "skipped")}
        failures = {name: text for name, text in tests.items() if text not in counts}
        if outcome["status"] == "ok" and not counts["passed"]:
            outcome["status"] = "failed"
        return outcome | {"result": counts | {"failures": failures}}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu_report.json"))
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="use the stand-in and the emulator in place of a GPU",
    )
    parser.add_argument("--only", nargs="+", choices=SHARES, metavar="STEP")
    arguments = parser.parse_args()

    steps: dict[str, Any] = {}
    report = {"target": "host stand-in, not a GPU" if arguments.rehearse else "GPU", "steps": steps}
    with tempfile.TemporaryDirectory() as scratch:
        runner = Runner(arguments.rehearse, Path(scratch))
        end = time.monotonic() + (REHEARSAL_SECONDS if arguments.rehearse else TOTAL_SECONDS)
        names = arguments.only or list(SHARES)
        for i, name in enumerate(names):
            runner.deadline = time.monotonic() + allowance(names[i:], end - time.monotonic())
            steps[name] = runner.step(name) if "." in name else getattr(runner, name)()
            print(f"{name:32}{steps[name]['status']:10}{steps[name]['seconds']:6} s", flush=True)
            arguments.report.write_text(json.dumps(report, indent=1) + "\n")
    print(f"Wrote {arguments.report} (target: {report['target']})")
    return any(step["status"] != "ok" for step in steps.values())


if __name__ == "__main__":
    sys.exit(main())
