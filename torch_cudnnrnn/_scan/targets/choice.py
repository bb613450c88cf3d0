"""The target for each kind of device."""

import torch

from .cpu.interpreted_loop import InterpretedLoop
from .in_torch import TorchLoop
from .target import InnerLoop

TARGETS: dict[str, type[InnerLoop]] = {"cpu": InterpretedLoop}


def target_for(device: torch.device) -> type[InnerLoop]:
    return TARGETS.get(device.type, TorchLoop)
