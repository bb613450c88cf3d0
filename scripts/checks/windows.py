"""Installs the checkout with plain pip into a Windows Python under Wine, and runs tests there.

Needs micromamba, for conda-forge's Python, and Wine 10 or later (Debian 13), as `wine` or in WINE.
Everything is kept in build/windows. An install takes some 15 minutes, as zig builds its libraries.
"""

import argparse
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import tomllib
from building.checkout import copy_checkout
from building.native import ROOT

from .torch_matrix import PYTEST

_FOLDER = ROOT / "build/windows"
_PYTHON, _WHEELS, _SOURCE = (_FOLDER / name for name in ("python", "wheels", "source"))
_TEST_TOOLS = ["pytest", "pytest-xdist", "hypothesis", "expecttest", "safetensors", "colorama"]
TESTS = [
    "tests/layers/test_parity.py",
    "tests/layers/test_bad_input.py",
    "tests/compat/test_stored.py",
    "tests/frozen",
    "tests/scan",
]
# Inductor needs MSVC, and the cuDNN back end is not built.
_LEFT_OUT = "not inductor and not stand_in and not cuda"


def _on_windows(*arguments: str | Path, cwd: Path) -> None:
    variables = os.environ | {
        "WINEPREFIX": str(_FOLDER / "prefix"),
        "WINEDEBUG": "-all",
        # Wine's own lack functions that NumPy calls, and crash at an error in torch's backward.
        "WINEDLLOVERRIDES": "ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b",
        "KMP_AFFINITY": "disabled",  # Intel's OpenMP asks Wine for more than it knows
        "KMP_BLOCKTIME": "0",
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": "Z:" + str(_WHEELS),
    }
    command = [os.environ.get("WINE", "wine"), _PYTHON / "python.exe", *arguments]
    # Python under Wine can write to a pipe, but not to every kind of file.
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=cwd, env=variables, **streams) as process:  # type: ignore[call-overload]
        for chunk in iter(process.stdout.read1, b""):
            print(chunk.decode(errors="replace"), end="", flush=True)
    if process.returncode:
        raise SystemExit(process.returncode)


def _download_wheels() -> None:
    """From here, as pip under Wine may not reach the index. Markers would be judged for Linux."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    wanted = [line.partition(";")[0] for line in listed if "linux" not in line]
    pip = [sys.executable, "-m", "pip", "download", "--quiet", f"--dest={_WHEELS}"]
    pip += ["--platform=win_amd64", "--python-version=3.12", "--only-binary=:all:"]
    subprocess.run([*pip, "--no-deps", *wanted], check=True)
    with zipfile.ZipFile(next(_WHEELS.glob("torch-*.whl"))) as wheel:
        metadata = wheel.read(next(n for n in wheel.namelist() if n.endswith("-info/METADATA")))
    lines = [line for line in metadata.decode().splitlines() if line.startswith("Requires-Dist:")]
    torchs = [line.partition(":")[2] for line in lines if ";" not in line]
    subprocess.run([*pip, *torchs, *_TEST_TOOLS, "pip"], check=True)


def _spare_zig_its_file_locks() -> None:
    """Wine lacks the form of NtLockFile that zig's cache uses. A harmless call replaces it."""
    (path,) = _WHEELS.glob("ziglang-*.whl")
    with zipfile.ZipFile(path) as wheel:
        members = {name: wheel.read(name) for name in wheel.namelist()}
    for name in (b"NtLockFile\0\0", b"NtUnlockFile\0"):
        harmless = b"NtTestAlert".ljust(len(name), b"\0")
        members["ziglang/zig.exe"] = members["ziglang/zig.exe"].replace(name, harmless)
    with zipfile.ZipFile(path, "w") as wheel:
        for member, data in members.items():
            wheel.writestr(member, data)


def _show_zig_its_definitions() -> None:
    """Wine looks for them in the working directory, whichever directory zig names."""
    with zipfile.ZipFile(next(_WHEELS.glob("ziglang-*.whl"))) as wheel:
        for name in wheel.namelist():
            if name.startswith("ziglang/lib/libc/mingw/lib") and ".def" in name:
                marker = _SOURCE / name.removeprefix("ziglang/lib/")
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()


def _set_up() -> None:
    for folder in (_PYTHON, _WHEELS):
        shutil.rmtree(folder, ignore_errors=True)
    create = ["micromamba", "create", "--yes", "--quiet", "--platform=win-64", "-c", "conda-forge"]
    variables = os.environ | {"CONDA_OVERRIDE_WIN": "10"}
    subprocess.run([*create, "-p", _PYTHON, "python=3.12"], env=variables, check=True)
    _download_wheels()
    _spare_zig_its_file_locks()
    with zipfile.ZipFile(next(_WHEELS.glob("pip-*.whl"))) as wheel:
        wheel.extractall(_PYTHON / "Lib/site-packages")
    _on_windows(
        "-m", "pip", "install", "--quiet", "--no-compile", "torch", *_TEST_TOOLS, cwd=_FOLDER
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tests", nargs="*", default=TESTS)
    parser.add_argument("--no-install", action="store_true", help="test what is installed already")
    arguments = parser.parse_args()
    if not (_PYTHON / "Lib/site-packages/pytest").exists():
        _set_up()

    copy_checkout(_SOURCE)
    if not arguments.no_install:
        _show_zig_its_definitions()
        _on_windows("-m", "pip", "install", "--verbose", ".", cwd=_SOURCE)
    (_SOURCE / "torch_cudnnrnn/__init__.py").unlink()  # so that the tests find the installed one
    _on_windows(*PYTEST, "-k", _LEFT_OUT, *arguments.tests, cwd=_SOURCE)


if __name__ == "__main__":
    main()
