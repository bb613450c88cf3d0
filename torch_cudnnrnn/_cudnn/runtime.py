"""What the back end asks of its surroundings: the library, the device and torch's switches."""

import functools
from typing import Any, NamedTuple

import torch

from .._core.native import build_record, library_path

# cudnnMathType_t
DEFAULT_MATH, TENSOR_OP_MATH, FMA_MATH = 0, 1, 3
_RNN_SWITCHES: Any = torch.backends.cudnn.rnn  # type: ignore[attr-defined]


@functools.cache
def load_failure() -> str | None:
    """Loads the cuDNN library on first use. Returns why that is not possible, if it is not."""
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is not a CUDA build"
    record = build_record()
    if not record["cudnn"]:
        return f"the cuDNN back end was not built ({record['reason']})"
    try:
        torch.ops.load_library(str(library_path("_cudnn_C")))
    except OSError as error:
        return f"the cuDNN back end did not load ({error.__cause__ or error})"
    return None


def enabled() -> bool:
    return bool(torch.backends.cudnn.enabled)


def math_type(dtype: torch.dtype) -> int:
    if dtype != torch.float32:
        return TENSOR_OP_MATH if dtype == torch.float16 else DEFAULT_MATH
    # This reading follows the older allow_tf32 too; reading that one raises once both were set.
    return DEFAULT_MATH if _RNN_SWITCHES.fp32_precision == "tf32" else FMA_MATH


def deterministic() -> bool:
    return bool(torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic)


class Gpu(NamedTuple):
    major: int
    minor: int
    multiprocessors: int


@functools.cache
def gpu(device: torch.device) -> Gpu:
    found = torch.cuda.get_device_properties(device)
    return Gpu(found.major, found.minor, found.multi_processor_count)


@functools.cache
def supports_bfloat16(device: torch.device) -> bool:
    version = torch.backends.cudnn.version() or 0
    return version >= 91300 and gpu(device).major >= 8


def capturing_graph(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return bool(torch.cuda.is_current_stream_capturing())


def current_stream(device: torch.device) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


def wait_for(device: torch.device) -> None:
    torch.cuda.current_stream(device).synchronize()


def start_blas(device: torch.device) -> None:
    """A thread cannot make its handle for cuBLAS while a graph is captured."""
    with torch.cuda.device(device):
        torch.cuda.current_blas_handle()  # type: ignore[no-untyped-call]


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copies to the device without making the host wait for the stream."""
    return tensor.pin_memory().to(device, non_blocking=True)


def download(tensor: torch.Tensor) -> torch.Tensor:
    """Copies to the host, which has to wait for the stream."""
    return tensor.cpu()
