"""One GPU, through the driver's own interface: its limits, and loading and launching kernels."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...errors import KernelError
from .nvrtc import cubin_of


class Limits(NamedTuple):
    architecture: int  # 90 stands for sm_90
    multiprocessors: int
    registers: int  # these two are the most that a block can have
    shared_bytes: int
    l2_bytes: int


class Geometry(NamedTuple):
    blocks: int
    lanes: int
    rows: int
    shared_bytes: int


class Gpu:
    def __init__(self, device: torch.device) -> None:
        try:
            from cuda.bindings import driver
        except ImportError as error:
            raise KernelError(f"{error}; install cuda-bindings") from None
        self._driver, self._device = driver, device
        self._call("cuInit", 0)
        self._handle = self._call("cuDeviceGet", device.index)
        # Torch works in this context. It is never released, since graphs may outlive any plan.
        self._context = self._call("cuDevicePrimaryCtxRetain", self._handle)
        self._modules: dict[str, Any] = {}
        self._lock, self._of_thread = threading.Lock(), threading.local()
        self.limits = Limits(
            10 * self._limit("COMPUTE_CAPABILITY_MAJOR") + self._limit("COMPUTE_CAPABILITY_MINOR"),
            self._limit("MULTIPROCESSOR_COUNT"),
            self._limit("MAX_REGISTERS_PER_BLOCK"),
            self._limit("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            self._limit("L2_CACHE_SIZE"),
        )

    def _call(self, name: str, *arguments: Any) -> Any:
        status, *results = getattr(self._driver, name)(*arguments)
        if status:
            raise KernelError(f"{name} gave {status.name}")
        return results[0] if results else None

    def _limit(self, name: str) -> int:
        attribute = getattr(self._driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self._call("cuDeviceGetAttribute", attribute, self._handle))

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        """The thread may have another device's context, or none at all."""
        self._call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent")

    def function(self, source: str, name: str) -> Any:
        with self._lock, self._current():
            if source not in self._modules:
                cubin = cubin_of(source, self.limits.architecture)
                self._modules[source] = self._call("cuModuleLoadData", cubin)
            found = self._call("cuModuleGetFunction", self._modules[source], name.encode())
            # More than 48 KB must be asked for. A launch takes only what it says that it needs.
            most = self._driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._call("cuFuncSetAttribute", found, most, self.limits.shared_bytes)
        return found

    def blocks_at_once(self, function: Any, threads: int, shared_bytes: int) -> int:
        with self._current():
            query = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
            each = self._call(query, function, threads, shared_bytes)
        return max(1, int(each)) * self.limits.multiprocessors

    @contextlib.contextmanager
    def side_stream(self) -> Iterator[int]:
        """Its work follows what torch's stream has had so far, and precedes what it gets after."""
        if not hasattr(self._of_thread, "side"):  # A shared one could join another's capture.
            self._of_thread.side = torch.cuda.Stream(self._device)
        main, side = torch.cuda.current_stream(self._device), self._of_thread.side
        side.wait_stream(main)
        try:
            yield side.cuda_stream
        finally:
            main.wait_stream(side)

    def launch(
        self,
        function: Any,
        geometry: Geometry,
        given: Sequence[Tensor | int],
        stream: int | None = None,
    ) -> None:
        """The kernel's one parameter is an array of words, with its address for each tensor."""
        numbers = [word if type(word) is int else word.data_ptr() for word in given]  # type: ignore[union-attr]
        words = (ctypes.c_int64 * len(numbers))(*numbers)
        parameters = ctypes.c_void_p(ctypes.addressof(words))
        blocks, lanes, rows, shared_bytes = geometry
        if stream is None:
            stream = torch.cuda.current_stream(self._device).cuda_stream
        with self._current():
            self._call(
                "cuLaunchKernel",
                *(function, blocks, 1, 1, lanes, rows, 1, shared_bytes),
                *(stream, ctypes.addressof(parameters), 0),
            )


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    return Gpu(device)
