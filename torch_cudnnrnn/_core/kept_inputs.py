"""Decides which of the caller's tensors backward must have its own copy of."""

import torch
from torch import Tensor


def may_change_unseen(tensor: Tensor) -> bool:
    """NumPy may refill memory that it shares, and autograd would not notice. Torch makes such
    memory, and only such, fixed in size."""
    return tensor.is_cpu and not tensor.untyped_storage().resizable()


def safe_to_keep(tensor: Tensor, weight: Tensor) -> Tensor:
    """Copies the tensor wherever torch.nn keeps a copy or nothing, since programs then write to it.

    `weight` is the matrix that multiplies it.
    """
    if tensor.is_contiguous() and weight.requires_grad and not may_change_unseen(tensor):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
