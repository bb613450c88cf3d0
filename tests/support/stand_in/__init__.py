"""Runs the cuDNN back end on CPU tensors, against a stand-in for the calls that need a GPU.

This shows that the driver keeps the protocol as we read it. It cannot show that cuDNN agrees.
"""

import contextlib
import ctypes
import functools
import os
import re
import time
import warnings
from types import SimpleNamespace
from unittest import mock

import torch
from building import native
from torch.utils import cpp_extension

from torch_cudnnrnn._core.back_ends import BACK_ENDS
from torch_cudnnrnn._cudnn import (
    CUDNN,
    algorithms,
    block,
    columns,
    driver,
    probe,
    race,
    runtime,
    stretches,
    trials,
)
from torch_cudnnrnn._cudnn.kernels import KERNELS
from torch_cudnnrnn._reference import stand_by

SWITCHES = (
    "extra_reserve",
    "no_arithmetic",
    "most_persistent_steps",
    "most_persistent_backward_steps",
    "failing_forward",  # this and the next six are bit masks over cudnnRNNAlgo_t
    "failing_backward",
    "slow_algorithms",
    "leaking_gates",  # an LSTM's gates never quite open
    "wrong_output",
    "wrong_state_gradient",
    "wrong_weight_gradient",
    "faulty_type",  # these three narrow the three above; this is a cudnnDataType_t plus 1
    "faulty_hidden_size",
    "faulty_when_ragged",
    "clip_passes_gradient",
    "nan_clips_to_max",
    "skip_drops_bias",
)
COUNTERS = (
    "training_forwards",
    "inference_forwards",
    "backward_data_calls",
    "backward_weights_calls",
    "layouts_queried",
    "compilations",
)


ALL = 0b1111


def bit(algorithm):
    return 1 << driver.CODES[algorithm]


@functools.cache
def why_unavailable():
    try:
        native.find_cudnn()
    except native.CudnnUnavailableError as reason:
        return f"the cuDNN stand-in cannot be built: {reason}"
    return None


@functools.cache
def _library():
    root, cudnn = native.ROOT, native.find_cudnn()
    sources = [s for s in native.cudnn_sources() if s != "csrc/cudnn/device.cpp"]
    sources += native.sources("tests/support/stand_in/*.cpp")
    wrapped = re.findall(r"__wrap_(\w+)", (root / "tests/support/stand_in/calls.cpp").read_text())
    sanitizers = native.sanitizer_flags()
    folder = root / "build" / f"stand_in-{torch.__version__}{'-sanitized' * bool(sanitizers)}"
    folder.mkdir(parents=True, exist_ok=True)
    with mock.patch.dict(os.environ, PATH=native.path_with_ninja()):
        path = cpp_extension.load(
            "stand_in",
            [str(root / source) for source in sources],
            extra_cflags=native.compile_flags() + cudnn.compile_flags(),
            extra_ldflags=[*cudnn.link_flags(), *sanitizers, *(f"-Wl,--wrap={n}" for n in wrapped)],
            build_directory=str(folder),
            is_python_module=False,
            with_cuda=False,
        )
    library = ctypes.CDLL(path)
    library.stand_in_get.restype = ctypes.c_long
    return library


def set(**values):
    for name, value in values.items():
        assert name in SWITCHES + COUNTERS, name
        _library().stand_in_set(name.encode(), ctypes.c_long(value))


def get(name):
    return _library().stand_in_get(name.encode())


def forget_algorithms():
    for remembered in (trials.verdicts, race.standings, algorithms._settled):
        remembered.clear()
    trials._warn.cache_clear()
    race.Standing.quiet_until = 0.0


def forget_plans():
    stretches._plan.cache_clear()
    columns._columns.cache_clear()


def plans_made():
    """Counts the plans for lengths and resets since they were last forgotten."""
    return stretches._plan.cache_info().misses + columns._columns.cache_info().misses


def forget():
    """Clears all that the back end has found out about the device, be that a real GPU or not."""
    forget_algorithms()
    forget_plans()
    probe._faults.clear()
    probe._torch_is_right.cache_clear()
    probe.holds_memory.cache_clear()
    block._ask_torch.cache_clear()
    stand_by.warn_off_cudnn.cache_clear()


def as_if_on_device(*dtypes):
    """Makes tensors of these dtypes deny that they are on the host, to play lengths on a GPU."""
    is_cpu = torch.Tensor.is_cpu.__get__
    pretended = property(lambda tensor: is_cpu(tensor) and tensor.dtype not in dtypes)
    return mock.patch.object(torch.Tensor, "is_cpu", pretended)


def reset_counters():
    set(**dict.fromkeys(COUNTERS, 0))


@contextlib.contextmanager
def installed():
    """Sends CPU tensors where CUDA tensors go."""
    set(**dict.fromkeys(SWITCHES + COUNTERS, 0))
    forget()
    library = torch.library.Library("torch_cudnnrnn", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, kernel in KERNELS.items():
            library.impl(name, kernel, "CPU", allow_override=True)
    surroundings = mock.patch.multiple(
        runtime,
        load_failure=lambda: None,
        supports_bfloat16=lambda device: True,
        gpu=lambda device: runtime.Gpu(9, 0, 132),
        current_stream=lambda device: 0,
        capturing_graph=lambda device: False,
        wait_for=lambda device: None,
        start_blas=lambda device: None,
        upload=lambda tensor, device: tensor,
    )
    # By this clock a slow algorithm loses to any other, however busy the machine is.
    clock = SimpleNamespace(
        perf_counter=lambda: time.perf_counter() + 60 * get("slow_calls"), monotonic=time.monotonic
    )
    timing = mock.patch.object(race, "time", clock)
    try:
        # Compiled graphs differ from the CPU engine's in their reserve sizes.
        cache_key = torch.compiler.config.patch(
            cache_key_tag=torch.compiler.config.cache_key_tag + "stand-in"
        )
        with surroundings, timing, cache_key, mock.patch.dict(BACK_ENDS, cpu=CUDNN):
            yield
    finally:
        library._destroy()
