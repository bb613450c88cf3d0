"""Runs the suite on other torch builds, all with the one binary that `make build` left in place.

For cpu-only, pip must be able to find torch's CPU wheels: give it their index in
PIP_EXTRA_INDEX_URL.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from building.native import ROOT

TORCHES = {"oldest": "torch==2.11.0", "newest": "torch", "cpu-only": "torch==2.13.0+cpu"}
PYTEST = ["-m", "pytest", "-q", "-rf", "-n", "2", "--dist", "worksteal"]
SMOKE_TESTS = [
    "tests/layers/test_modules.py",
    "tests/layers/test_autograd.py",
    "tests/compat/test_golden.py",
    "tests/compat/test_stored.py",
]


def environment_for(
    torch_name: str, folder: str, requirements: list[str], base: str = sys.executable
) -> Path:
    """Creates or updates a virtual environment, and returns its Python."""
    python = ROOT / "build/venvs" / folder / "bin/python"
    if not python.exists():
        subprocess.run([base, "-m", "venv", python.parents[1]], check=True)
    install: list[str | Path] = [python, "-m", "pip", "install", "--quiet"]
    subprocess.run([*install, "--upgrade", TORCHES[torch_name]], check=True)
    files = [f"--requirement=requirements/{name}.txt" for name in requirements]
    subprocess.run([*install, *files], cwd=ROOT, check=True)
    return python


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(TORCHES), help=", ".join(TORCHES))
    parser.add_argument(
        "--smoke", action="store_true", help="a few quick files instead of the suite"
    )
    parser.add_argument("--python", default=sys.executable, help="another Python to run them on")
    arguments = parser.parse_args()
    if set(arguments.names) - set(TORCHES):
        parser.error(f"expected names from {', '.join(TORCHES)}, got {' '.join(arguments.names)}")

    variables = os.environ | {
        "PYTHONPATH": str(ROOT),
        "OMP_WAIT_POLICY": "passive",
        "TORCH_CUDNNRNN_CUDNN": "auto",
    }
    query = [arguments.python, "-c", "import sys; print(*sys.version_info[:2], sep='.')"]
    version = subprocess.check_output(query, text=True).strip()
    failed = []
    for name in arguments.names:
        python = environment_for(name, f"{name}-{version}", ["build", "test"], arguments.python)
        for command in (
            ["-c", "import torch_cudnnrnn; torch_cudnnrnn.show_config()"],
            [*PYTEST, *(SMOKE_TESTS if arguments.smoke else [])],
        ):
            if subprocess.run([python, *command], cwd=ROOT, env=variables).returncode:
                failed.append(name)
    print(
        f"Failed on: {', '.join(failed)}" if failed else f"Passed on: {', '.join(arguments.names)}"
    )
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
