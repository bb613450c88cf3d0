"""The targets for each kind of device."""

import os

import torch
from torch import Tensor

from .cpu.interpreted_loop import InterpretedLoop
from .in_torch import TorchLoop
from .target import InnerLoop

TARGETS: dict[str, tuple[type[InnerLoop], ...]] = {"cpu": (InterpretedLoop,)}


def kernels_are_on() -> bool:
    """A bad access cannot be recovered from, so they wait to be asked until a GPU has run them."""
    return os.environ.get("TORCH_CUDNNRNN_GPU_KERNELS") == "1" and torch.version.cuda is not None


def targets_for(tensor: Tensor) -> tuple[type[InnerLoop], ...]:
    """They come in the order in which they are tried."""
    if tensor.is_cuda and kernels_are_on():
        from .cuda.kernel_loop import KernelLoop

        return KernelLoop, TorchLoop
    return TARGETS.get("cpu" if tensor.is_cpu else tensor.device.type, (TorchLoop,))
