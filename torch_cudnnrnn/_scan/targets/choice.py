"""The targets for each kind of device."""

from torch import Tensor

from ..gpu_switch import kernels_are_on
from .cpu.interpreted_loop import FrozenLoop, InterpretedLoop
from .in_torch import TorchLoop
from .target import InnerLoop

TARGETS: dict[str, tuple[type[InnerLoop], ...]] = {"cpu": (InterpretedLoop,)}


def generates_kernels(tensor: Tensor) -> bool:
    return targets_for(tensor)[0] not in (InterpretedLoop, TorchLoop)


def targets_for(tensor: Tensor, is_frozen: bool = False) -> tuple[type[InnerLoop], ...]:
    """They come in the order in which they are tried."""
    if tensor.is_cuda and kernels_are_on():
        from .cuda.kernel_loop import KernelLoop

        return KernelLoop, TorchLoop
    found = TARGETS.get("cpu" if tensor.is_cpu else tensor.device.type, (TorchLoop,))
    return (FrozenLoop,) if is_frozen and found == (InterpretedLoop,) else found
