"""Runs scan's CUDA kernels on CPU tensors, from the source that NVRTC would get.

It finds races, accesses out of bounds, reads of unwritten words and divergent barriers. It says
nothing of speed, nor of what NVIDIA's compiler and hardware make of the source.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from unittest import mock

import torch

from torch_cudnnrnn._scan import masks, value_checks
from torch_cudnnrnn._scan.plan import cache, first_use
from torch_cudnnrnn._scan.runtime import masked_slots, watching
from torch_cudnnrnn._scan.targets.choice import TARGETS
from torch_cudnnrnn._scan.targets.cuda import gpu
from torch_cudnnrnn._scan.targets.cuda.kernel_loop import KernelLoop
from torch_cudnnrnn._scan.targets.in_torch import TorchLoop

_HERE = Path(__file__).parent
_BUILT = _HERE.parents[2] / "build" / "emulator"
_COMPILER = os.environ.get("CXX", "c++")
_KB, _MB = 1 << 10, 1 << 20

# From NVIDIA's tables of compute capabilities, for a T4, an A100, an RTX 4090, an H100 and a 5090.
LIMITS = {
    75: gpu.Limits(75, 40, 64 * _KB, 64 * _KB, 4 * _MB),
    80: gpu.Limits(80, 108, 64 * _KB, 163 * _KB, 40 * _MB),
    89: gpu.Limits(89, 128, 64 * _KB, 99 * _KB, 72 * _MB),
    90: gpu.Limits(90, 132, 64 * _KB, 227 * _KB, 50 * _MB),
    120: gpu.Limits(120, 170, 64 * _KB, 99 * _KB, 96 * _MB),
}
# On these, small steps meet what large ones meet on a GPU. Rows outnumber the multiprocessors.
ROOMY = LIMITS[90]._replace(multiprocessors=2)
CRAMPED = ROOMY._replace(registers=24 * _KB, shared_bytes=5 * _KB)  # weights and scratch overflow
WITHOUT_CACHE = ROOMY._replace(registers=0, shared_bytes=1 * _KB, l2_bytes=0)  # so step by step
AS_ON_A_GPU = KernelLoop, TorchLoop


class Fault(BaseException):
    """It is no Exception, so that scan cannot fall back and hide it."""


def why_unavailable():
    if sys.platform != "linux" or not shutil.which(_COMPILER):
        return "the emulator needs Linux and a C++ compiler"
    return None


def built(source, *flags):
    """Returns the path of a shared library, which is kept under a hash of all that made it."""
    headers = [header.read_text() for header in sorted(_HERE.glob("*.h"))]
    digest = hashlib.sha256(repr((source, flags, headers)).encode()).hexdigest()
    if not (path := _BUILT / f"{digest}.so").exists():
        _BUILT.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_BUILT) as folder:
            command = [_COMPILER, "-std=c++17", "-shared", "-fPIC", "-pipe", f"-I{_HERE}", "-xc++"]
            command += ["-", "-xnone", *flags, "-o", f"{folder}/draft"]
            done = subprocess.run(command, input=source, text=True, capture_output=True)
            if done.returncode:
                raise Fault(done.stderr[:3000])
            os.replace(f"{folder}/draft", path)
    return str(path)


class _Extent(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in ("start", "bytes", "word_bytes")]


@functools.cache
def _runtime():
    # A fortified longjmp refuses to go to another stack.
    flags = ["-O2", "-U_FORTIFY_SOURCE", "-fcf-protection=none"][
        : 2 + (os.uname().machine == "x86_64")
    ]
    flags += ["-Wall", "-Wextra", "-Werror"] * (os.environ.get("TORCH_CUDNNRNN_WERROR") == "1")
    library = ctypes.CDLL(built((_HERE / "runtime.cpp").read_text(), *flags), ctypes.RTLD_GLOBAL)
    library.emulate.restype = ctypes.c_char_p
    return library


@functools.cache
def entries(source):
    """Compiles a source for the host, and gives its kernels by name."""
    _runtime()
    names = re.findall(r"__global__ .*?(\w+)\(Arguments", source)
    callers = [
        f'extern "C" void call_{name}(const Arguments* given) {{ {name}(*given); }}'
        for name in names
    ]
    text = "\n".join(['#include "device.h"', source, *callers])
    flags = "-O0", "-ffp-contract=off", "-fno-strict-aliasing", "-fvisibility-inlines-hidden"
    library = ctypes.CDLL(built(text, *flags))
    return {name: getattr(library, f"call_{name}") for name in names}


_one_at_a_time = threading.Lock()


def run(entry, geometry, words, tensors):
    """`words` are the kernel's argument, and `tensors` all the memory that it may touch."""
    extents = [
        _Extent(t.data_ptr(), _span(t) * t.element_size(), t.element_size()) for t in tensors
    ]
    with _one_at_a_time:
        fault = _runtime().emulate(
            entry,
            (ctypes.c_int64 * len(words))(*words),
            (ctypes.c_int * 4)(*geometry),
            (_Extent * len(extents))(*extents),
            len(extents),
        )
    if fault:
        raise Fault(fault.decode())


def _span(tensor):
    return 1 + sum(
        (n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


class EmulatedGpu:
    """Stands where the product's Gpu does, and keeps a list of its launches."""

    def __init__(self, limits):
        self.limits, self.launches, self.overlaps = limits, [], 0

    def function(self, source, name):
        return entries(source)[name]

    def blocks_at_once(self, function, threads, shared_bytes):
        return self.limits.multiprocessors

    @contextlib.contextmanager
    def side_stream(self):
        """Its kernels run as late as they may, so whatever reads their results too soon shows."""
        yield (waiting := [])
        self.overlaps += 1
        for launch in waiting:
            self.launch(*launch)

    def launch(self, function, geometry, given, stream=None):
        if stream is not None:
            stream.append((function, geometry, given))
            return
        if geometry.shared_bytes > self.limits.shared_bytes or min(geometry[:3]) < 1:
            raise Fault(f"{geometry} is beyond {self.limits}")
        self.launches.append(geometry)
        words = [word.data_ptr() if torch.is_tensor(word) else word for word in given]
        run(function, geometry, words, [*filter(torch.is_tensor, given)])


@contextlib.contextmanager
def as_gpu(device, targets=(KernelLoop,)):
    """Sends scans of CPU tensors to these targets, with `device` for their GPU."""
    with (
        mock.patch.object(gpu, "gpu_of", lambda _: device),
        mock.patch.dict(TARGETS, cpu=targets),
        mock.patch.object(cache, "_plans", type(cache._plans)()),  # A plan holds its GPU.
    ):
        yield device


@contextlib.contextmanager
def as_if_captured():
    """Tells scan that a CUDA graph is being recorded."""
    with contextlib.ExitStack() as stack:
        for module in cache, first_use, masked_slots, masks, value_checks, watching:
            stack.enter_context(mock.patch.object(module, "is_captured", lambda tensor: True))
        yield


def installed(limits=ROOMY):
    return as_gpu(EmulatedGpu(limits))
