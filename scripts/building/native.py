"""How the native libraries are compiled. Shared by setup.py and the test-only builds."""

from __future__ import annotations

import importlib.util
import os
import runpy
import shlex
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]
_VERSIONS = runpy.run_path(str(ROOT / "torch_cudnnrnn/_core/version.py"))
SHARED_SOURCES = ["csrc/call.cpp", "csrc/tensors.cpp"]


def sources(*patterns: str) -> list[str]:
    return [str(path.relative_to(ROOT)) for p in patterns for path in sorted(ROOT.glob(p))]


def main_sources() -> list[str]:
    return sources(
        "csrc/cpu/targets/*.cpp",
        "csrc/cpu/*.cpp",
        "csrc/cpu/scan/*.cpp",
        "csrc/cpu/frozen/*.cpp",
        "csrc/*.cpp",
    )


def cudnn_sources() -> list[str]:
    return sources("csrc/cudnn/*.cpp") + SHARED_SOURCES


def compile_flags() -> list[str]:
    major, minor = _VERSIONS["OLDEST_TORCH"]
    flags = ["-std=c++20", "-O3", "-g0", "-fvisibility=hidden", "-ffp-contract=fast", "-fno-wrapv"]
    flags.append(f"-DTORCH_TARGET_VERSION=0x{major:02x}{minor:02x}000000000000")
    if os.environ.get("TORCH_CUDNNRNN_WERROR") == "1":
        flags += [
            "-Wall",
            "-Wextra",
            "-Werror",
            f"-isystem{Path(torch.__file__).parent / 'include'}",
        ]
    return flags + sanitizer_flags()


def sanitizer_flags() -> list[str]:
    if os.environ.get("TORCH_CUDNNRNN_SANITIZE") != "1":
        return []
    return ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O1", "-g1"]


def path_with_ninja() -> str:
    """A virtual environment's ninja is not on PATH unless the environment was activated."""
    return os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")])


def check_prerequisites() -> None:
    if problem := _VERSIONS["torch_problem"](torch.__version__):
        raise SystemExit(problem)
    if sys.platform == "win32":
        if sysconfig.get_platform() != "win-amd64":
            raise SystemExit(
                f"torch_cudnnrnn needs x86-64 on Windows, got {sysconfig.get_platform()}"
            )
        if importlib.util.find_spec("ziglang") is None:
            raise SystemExit(
                'torch_cudnnrnn is compiled by zig. Run: pip install "ziglang==0.17.*"'
            )
        return
    compiler = shlex.split(os.environ.get("CXX") or "c++")[0]
    if shutil.which(compiler) is None:
        raise SystemExit(
            f"torch_cudnnrnn needs a C++20 compiler, but '{compiler}' was not found. Install "
            "g++ or clang (on Debian: apt install g++; on macOS: xcode-select --install), "
            "or name one in CXX."
        )


class CudnnUnavailableError(Exception):
    """Says why the cuDNN back end cannot be built."""


@dataclass(frozen=True)
class Cudnn:
    include_dirs: list[Path]
    library: Path

    def compile_flags(self) -> list[str]:
        # cuDNN marks as deprecated the only call that can clip NaN.
        return [
            "-DUSE_CUDA",
            "-Wno-deprecated-declarations",
            *(f"-isystem{path}" for path in self.include_dirs),
        ]

    def link_flags(self) -> list[str]:
        # No run path: at run time the library shares the cuDNN that torch has loaded.
        return [f"-L{self.library.parent}", f"-l:{self.library.name}"]


def _find(name: str, folders: list[Path], remedy: str) -> Path:
    for folder in folders:
        if (folder / name).exists():
            return folder
    raise CudnnUnavailableError(f"{name} was not found; {remedy}")


def find_cudnn() -> Cudnn:
    """Looks in NVIDIA's wheels first, then in a toolkit. Needs neither a GPU nor nvcc."""
    if not sys.platform.startswith("linux"):
        raise CudnnUnavailableError("it is only built on Linux")
    if torch.version.cuda is None:
        raise CudnnUnavailableError(f"torch {torch.__version__} is not a CUDA build")
    cuda = torch.version.cuda.split(".")[0]
    parts = ["cudnn", f"cu{cuda}", "cuda_runtime", "cuda_nvcc"]
    roots = [Path(entry, "nvidia", part) for entry in sys.path for part in parts]
    variables = ["CUDNN_HOME", "CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"]
    roots += [Path(os.environ[name]) for name in variables if os.environ.get(name)]
    roots += [Path("/usr/local/cuda"), Path("/usr")]
    multiarch = f"{os.uname().machine}-linux-gnu"
    includes = [root / sub for root in roots for sub in ("include", f"include/{multiarch}")]
    libraries = [root / sub for root in roots for sub in ("lib", "lib64", f"lib/{multiarch}")]

    cudnn_wheel = f"pip install nvidia-cudnn-cu{cuda}, or set CUDNN_HOME"
    crt_wheel = "nvidia-cuda-nvcc-cu12" if cuda == "12" else "nvidia-cuda-crt"
    found = [
        _find("cudnn_adv.h", includes, cudnn_wheel),
        _find("cuda_runtime_api.h", includes, "set CUDA_HOME to a CUDA toolkit"),
        _find("crt/host_defines.h", includes, f"pip install {crt_wheel}, or set CUDA_HOME"),
    ]
    # Naming the compiler's own folder would break the search order of its C++ headers.
    folders = [folder for folder in dict.fromkeys(found) if folder != Path("/usr/include")]
    return Cudnn(folders, _find("libcudnn.so.9", libraries, cudnn_wheel) / "libcudnn.so.9")
