"""Runs malformed and ordinary calls under AddressSanitizer and UBSan, on both back ends.

Builds a copy of the checkout in build/sanitized. Needs g++.
"""

import argparse
import os
import shutil
import subprocess
import sys

from building.native import ROOT

COPIED = ["csrc", "torch_cudnnrnn", "tests", "scripts", "requirements"]
TESTS = [
    "tests/engine/test_fuzz.py",
    "tests/scan/test_programs.py",
    "tests/layers/test_bad_input.py",
    "tests/frozen/test_frozen_values.py::test_against_the_oracle",
    "tests/frozen/test_freeze.py::test_malformed_packed_weights_never_crash",
    "tests/layers/test_parity.py::test_results_and_gradients_in_float32",
    "tests/engine/test_accuracy.py::test_half_precision_accumulates_in_float32",
    "tests/engine/test_bfloat16.py",
]


def runtime_library(name: str) -> str:
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--examples", type=int, help="a long run on new examples; default: seeded and quick"
    )
    examples = parser.parse_args().examples

    copy = ROOT / "build/sanitized"
    for name in COPIED:
        shutil.rmtree(copy / name, ignore_errors=True)
        shutil.copytree(
            ROOT / name, copy / name, ignore=shutil.ignore_patterns("*.so", "__pycache__")
        )
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy2(ROOT / name, copy)

    # The cuDNN driver is compiled with the stand-in, not here.
    environment = os.environ | {
        "TORCH_CUDNNRNN_SANITIZE": "1",
        "TORCH_CUDNNRNN_WERROR": "0",
        "CXX": "g++",
    }
    build = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
    subprocess.run(
        build,
        cwd=copy,
        env=environment | {"TORCH_CUDNNRNN_CUDNN": "0"},
        check=True,
        stdout=subprocess.DEVNULL,
    )

    # With the sanitizer in front of dlopen, libraries no longer find each other by their run paths.
    folders = [folder for entry in sys.path for folder in (ROOT / entry).glob("nvidia/*/lib")]
    folders += [folder for entry in sys.path for folder in (ROOT / entry).glob("torch/lib")]
    environment |= {
        "LD_PRELOAD": f"{runtime_library('libasan.so')} {runtime_library('libstdc++.so')}",
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, folders)),
        # Python leaks at exit, and the tests ask for impossible allocations on purpose.
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:protect_shadow_gap=0",
        "UBSAN_OPTIONS": "print_stacktrace=1",
        "OMP_WAIT_POLICY": "passive",
        "PYTHONPATH": str(copy),
    }
    if examples:
        environment["TORCH_CUDNNRNN_EXAMPLES"] = str(examples)
    # Capturing at the descriptor level would swallow the sanitizer's report.
    command = [sys.executable, "-m", "pytest", "-q", "-rf", "-n", "2", "--capture=sys", *TESTS]
    return subprocess.run(command, cwd=copy, env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())
