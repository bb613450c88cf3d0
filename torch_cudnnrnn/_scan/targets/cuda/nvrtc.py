"""Compiles CUDA C++ with NVRTC, and keeps each result on disk under a hash of its recipe."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import KernelError

# Backward computes some values again and compares them with forward's, so nothing may be fused.
_OPTIONS = ("--std=c++17", "--fmad=false", "--ptxas-options=--verbose", "--diag-suppress=177")
_DIGEST_BYTES = hashlib.sha256().digest_size


class Compiled(NamedTuple):
    cubin: bytes
    log: str


def _nvrtc() -> Any:
    from cuda.bindings import nvrtc

    return nvrtc


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(_nvrtc(), name)(*arguments)
    if status:
        raise KernelError(f"{name} gave {status.name}")
    return results


def compiled(source: str, architecture: int) -> Compiled:
    options = [option.encode() for option in (f"--gpu-architecture=sm_{architecture}", *_OPTIONS)]
    (program,) = _call("nvrtcCreateProgram", source.encode(), b"scan.cu", 0, [], [])
    try:
        (status,) = _nvrtc().nvrtcCompileProgram(program, len(options), options)
        log = _fetched(program, "nvrtcGetProgramLog").decode(errors="replace").strip("\0\n")
        if status:
            raise KernelError(f"NVRTC gave {status.name}: {log[:500]}")
        return Compiled(_fetched(program, "nvrtcGetCUBIN"), log)
    finally:
        _call("nvrtcDestroyProgram", program)


def _fetched(program: Any, getter: str) -> bytes:
    found = bytearray(*_call(f"{getter}Size", program))
    _call(getter, program, found)
    return bytes(found)


def cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("TORCH_CUDNNRNN_CACHE") or os.path.join(caches, "torch_cudnnrnn"))


def cubin_of(source: str, architecture: int) -> bytes:
    """A file starts with the hash of the rest, and appears whole or not at all. So processes can
    share the folder, and a damaged file is compiled again."""
    recipe = repr((source, architecture, _OPTIONS, _call("nvrtcVersion")))
    path = cache_folder() / f"{hashlib.sha256(recipe.encode()).hexdigest()}.kernel"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(cubin := stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return cubin
    cubin = compiled(source, architecture).cubin
    with contextlib.suppress(OSError):  # Without a folder, each process compiles for itself.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(hashlib.sha256(cubin).digest() + cubin)
            draft.replace(path)
    return cubin
