"""Checks of values that may lie on a device, where the host cannot always read them."""

import torch
from torch import Tensor

from .._core.private import assert_in_graph
from .errors import NotNativeError


def is_captured(tensor: Tensor) -> bool:
    """Whether work on it is being recorded in a CUDA graph, so that nothing may wait for it."""
    if not tensor.is_cuda:
        return False
    with torch.cuda.device(tensor.device):
        return bool(torch.cuda.is_current_stream_capturing())


def require(holds: Tensor, failure: str, line: str = "") -> None:
    """If it fails, the loop runs and raises the step's own error. In a graph the device asserts."""
    if holds.is_meta or is_captured(holds):
        assert_in_graph(holds.all(), str(NotNativeError(failure, line)))
    elif not holds.all():
        raise NotNativeError(failure, line, uncertain=True)
