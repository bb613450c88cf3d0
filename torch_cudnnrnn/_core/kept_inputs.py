"""Guards against what may happen to the memory of the caller's tensors."""

from collections.abc import Iterable

import torch
from torch import Tensor


def check_not_freed(tensors: Iterable[Tensor]) -> None:
    """FSDP frees a weight's storage and leaves its shape. Some of torch's kernels then crash."""
    for tensor in tensors:
        if not tensor.untyped_storage().nbytes() and tensor.numel():
            raise RuntimeError(
                f"scan: expected a storage that holds the shape {list(tensor.shape)}, "
                "got one that was freed"
            )


def may_change_unseen(tensor: Tensor) -> bool:
    """NumPy may refill memory that it shares, and autograd would not notice. Torch makes such
    memory, and only such, fixed in size."""
    return tensor.is_cpu and not tensor.untyped_storage().resizable()


def safe_to_keep(tensor: Tensor, weight: Tensor) -> Tensor:
    """Copies the tensor wherever torch.nn keeps a copy or nothing, since programs then write to it.

    `weight` is the matrix that multiplies it.
    """
    is_kept_as_it_is = tensor.is_contiguous() or 0 in tensor.stride()  # none writes to the latter
    if is_kept_as_it_is and weight.requires_grad and not may_change_unseen(tensor):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
