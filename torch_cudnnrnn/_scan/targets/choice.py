"""The target for each kind of device."""

from torch import Tensor

from .cpu.interpreted_loop import InterpretedLoop
from .in_torch import TorchLoop
from .target import InnerLoop

TARGETS: dict[str, type[InnerLoop]] = {"cpu": InterpretedLoop}


def target_for(tensor: Tensor) -> type[InnerLoop]:
    return TARGETS.get("cpu" if tensor.is_cpu else tensor.device.type, TorchLoop)
