"""A stand-in for NVIDIA's driver, behind the real cuda-bindings. Its launches run on the emulator.

It has two devices, and refuses what the driver's documentation says that the driver refuses. It
stays in the process for good, so a test starts one for it.
"""

import contextlib
import ctypes
import re
import threading
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

import emulator
from torch_cudnnrnn._scan.targets.cuda import gpu

DEVICES = [emulator.LIMITS[90]._replace(multiprocessors=2), emulator.LIMITS[75]]
_DEFAULT_SHARED_BYTES, _MOST_THREADS = 48 << 10, 1024
_DYNAMIC_SHARED_BYTES = 8  # of CUfunction_attribute
# Of CUresult.
INVALID_VALUE, NOT_INITIALIZED, INVALID_DEVICE, INVALID_IMAGE = 1, 3, 101, 200
INVALID_CONTEXT, NO_BINARY_FOR_GPU, INVALID_HANDLE, NOT_FOUND = 201, 209, 400, 500
ILLEGAL_ADDRESS, OUT_OF_RESOURCES, CAPTURE_UNSUPPORTED, CAPTURE_IMPLICIT = 700, 701, 900, 906


class _RefusedError(Exception):
    pass


def _unless(condition, code):
    if not condition:
        raise _RefusedError(code)


def _takes(*types):
    def marked(method):
        method.prototype = ctypes.CFUNCTYPE(c_int, *types)
        return method

    return marked


class _Thread(threading.local):
    def __init__(self):
        self.contexts = []
        self.streams = {}  # torch's current one for each device


class Driver:
    """A handle is an index into `_objects`. A stream of 0 is its context's default one."""

    def __init__(self):
        self.thread, self.launches, self.loads, self.faults = _Thread(), [], [], []
        self.refuses = {}  # a code for each function that is to fail
        self._objects, self._cubins, self._tensors = [None, None, None], {}, []
        self._primary = [self._handle(device=index) for index in range(len(DEVICES))]
        self._is_initialised, self._captured, self._callbacks = False, None, []
        source = Path(__file__).with_suffix(".cpp").read_text()
        library = ctypes.CDLL(emulator.built(source, "-Wl,-soname,libcuda.so.1"))
        for name in [name for name in dir(self) if name.startswith("cu")]:
            self._callbacks.append(getattr(self, name).prototype(self._answering(name)))
            library.stand_in_define(name.encode(), self._callbacks[-1])

    def _answering(self, name):
        def answer(*arguments):
            try:
                _unless(self._is_initialised or name == "cuInit", NOT_INITIALIZED)
                _unless(name not in self.refuses, self.refuses.get(name))
                getattr(self, name)(*arguments)
            except _RefusedError as refusal:
                return refusal.args[0]
            except BaseException as fault:  # It could not pass through the bindings.
                self.faults.append(fault)
                return ILLEGAL_ADDRESS
            return 0

        return answer

    def _handle(self, **fields):
        self._objects.append(SimpleNamespace(**fields))
        return len(self._objects) - 1

    def _device(self):
        _unless(self.thread.contexts, INVALID_CONTEXT)
        return self._objects[self.thread.contexts[-1]].device

    def _own(self, handle):
        _unless(self._objects[handle].device == self._device(), INVALID_HANDLE)
        return self._objects[handle]

    @_takes(c_uint)
    def cuInit(self, flags):
        self._is_initialised = True

    @_takes(POINTER(c_int), c_int)
    def cuDeviceGet(self, found, ordinal):
        _unless(0 <= ordinal < len(DEVICES), INVALID_DEVICE)
        found[0] = ordinal

    @_takes(POINTER(c_int), c_int, c_int)
    def cuDeviceGetAttribute(self, found, attribute, device):
        limits = DEVICES[device]
        major, minor = divmod(limits.architecture, 10)
        by_number = {75: major, 76: minor, 16: limits.multiprocessors, 12: limits.registers}
        found[0] = (by_number | {97: limits.shared_bytes, 38: limits.l2_bytes})[attribute]

    @_takes(POINTER(c_void_p), c_int)
    def cuDevicePrimaryCtxRetain(self, found, device):
        found[0] = self._primary[device]

    @_takes(c_void_p)
    def cuCtxPushCurrent(self, context):
        _unless(context in self._primary, INVALID_CONTEXT)
        self.thread.contexts.append(context)

    @_takes(POINTER(c_void_p))
    def cuCtxPopCurrent(self, found):
        _unless(self.thread.contexts, INVALID_CONTEXT)
        found[0] = self.thread.contexts.pop()

    @_takes(POINTER(c_void_p), c_void_p)
    def cuModuleLoadData(self, found, image):
        _unless(self._captured is None, CAPTURE_UNSUPPORTED)
        head = ctypes.string_at(image, 64)
        known = [c for c in self._cubins if c[:64] == head and ctypes.string_at(image, len(c)) == c]
        _unless(known and head.startswith(b"\x7fELF"), INVALID_IMAGE)
        source, architecture = self._cubins[known[0]]
        _unless(architecture == DEVICES[self._device()].architecture, NO_BINARY_FOR_GPU)
        self.loads.append(self._device())
        found[0] = self._handle(device=self._device(), source=source, functions={})

    @_takes(POINTER(c_void_p), c_void_p, c_char_p)
    def cuModuleGetFunction(self, found, handle, name):
        module, name = self._own(handle), name.decode()
        bounds = re.search(rf"__launch_bounds__\((\d+), 1\) {name}\(", module.source)
        _unless(bounds, NOT_FOUND)
        function = self._handle(
            device=module.device,
            entry=emulator.entries(module.source)[name],
            words=int(re.search(r"Int words\[(\d+)\]", module.source)[1]),
            threads=int(bounds[1]),
            shared_bytes=_DEFAULT_SHARED_BYTES,
        )
        found[0] = module.functions.setdefault(name, function)

    @_takes(c_void_p, c_int, c_int)
    def cuFuncSetAttribute(self, handle, attribute, value):
        function = self._own(handle)
        _unless(attribute == _DYNAMIC_SHARED_BYTES, INVALID_VALUE)
        _unless(value <= DEVICES[function.device].shared_bytes, INVALID_VALUE)
        function.shared_bytes = value

    @_takes(POINTER(c_int), c_void_p, c_int, c_size_t)
    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, found, handle, threads, shared_bytes):
        function = self._own(handle)
        found[0] = threads <= function.threads and shared_bytes <= function.shared_bytes

    @_takes(c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), c_void_p)
    def cuLaunchKernel(self, handle, *given):
        blocks, *flat, lanes, rows, deep, shared_bytes, stream, parameters, extra = given
        function = self._own(handle)
        _unless(not stream or self._own(stream), INVALID_HANDLE)
        _unless([*flat, deep] == [1, 1, 1] and blocks and not extra, INVALID_VALUE)
        _unless(0 < lanes * rows <= min(function.threads, _MOST_THREADS), INVALID_VALUE)
        _unless(shared_bytes <= function.shared_bytes, INVALID_VALUE)
        words = [*(ctypes.c_int64 * function.words).from_address(parameters[0])]
        launch = function.entry, (blocks, lanes, rows, shared_bytes), words, self._tensors
        thread = threading.current_thread()
        self.launches.append(
            SimpleNamespace(
                device=function.device, stream=stream or 0, shared_bytes=shared_bytes, thread=thread
            )
        )
        if self._captured is None:
            emulator.run(*launch)
        else:
            _unless(stream == self._captured.stream, CAPTURE_IMPLICIT)
            self._captured.launches.append(launch)

    @contextlib.contextmanager
    def on_new_stream(self, device):
        with mock.patch.dict(self.thread.streams, {device: self._handle(device=device)}):
            yield self.thread.streams[device]

    @contextlib.contextmanager
    def capture(self, device):
        """Yields what replays the kernels. Torch's own operations still run at once."""
        with self.on_new_stream(device) as stream, emulator.as_if_captured():
            graph = self._captured = SimpleNamespace(stream=stream, launches=[])
            try:
                yield lambda: [emulator.run(*launch) for launch in graph.launches]
            finally:
                self._captured = None

    @contextlib.contextmanager
    def serving(self, device, targets=(emulator.KernelLoop,)):
        """Sends scans of CPU tensors through the product's own Gpu, to one of the devices."""
        compile_, launch = gpu.cubin_of, gpu.Gpu.launch

        def cubin_of(source, architecture):
            self._cubins[cubin := compile_(source, architecture)] = source, architecture
            return cubin

        def with_tensors_known(owner, function, geometry, given, *stream):
            self._tensors = [*filter(torch.is_tensor, given)]
            launch(owner, function, geometry, given, *stream)

        def current_stream(asked):
            return SimpleNamespace(cuda_stream=self.thread.streams.get(asked.index, 0))

        with (
            mock.patch.object(gpu, "cubin_of", cubin_of),
            mock.patch.object(gpu.Gpu, "launch", with_tensors_known),
            mock.patch.object(torch.cuda, "current_stream", current_stream),
            emulator.as_gpu(gpu.Gpu(torch.device("cuda", device)), targets) as made,
        ):
            yield made
        if self.faults:
            raise self.faults.pop()
