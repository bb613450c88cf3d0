"""Keeps a trial step from tripping an assertion on a GPU, which would end all work there.

Trials run on made-up numbers and at made-up sizes, so an index may be out of range in them though
it never is in the user's call. On the host that is an error like any other.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor

from .nodes import flattened, map_nodes
from .operators import is_random, name_of, row_of

_CHECK_THEIR_VALUES = {"_assert_async", "binary_cross_entropy"}
_CHECK_THEIR_PROBABILITIES = {"multinomial", "bernoulli", "bernoulli_", "poisson"}


def has_assertions(tensor: Tensor) -> bool:
    return not tensor.is_cpu and not tensor.is_meta


def _may_assert(op: Any, tensors: list[Tensor]) -> bool:
    """Any integer may be an index, but for the operators that programs are best at. A
    gradient's indices have been through its forward."""
    row, name = row_of(op), name_of(op)
    if (
        getattr(op, "namespace", "") != "aten"
        or (row.lower and not row.off_cycle_in_torch)
        or row.view
        or row.reshapes
        or "backward" in name
    ):
        return False
    if is_random(op):
        return name in _CHECK_THEIR_PROBABILITIES
    return name in _CHECK_THEIR_VALUES or any(
        t.dtype in (torch.int32, torch.int64) for t in tensors
    )


def _on_host(tensor: Tensor) -> Tensor:
    """The host lacks some kernels for half precision."""
    is_half = tensor.dtype in (torch.float16, torch.bfloat16)
    return tensor.detach().to("cpu", torch.float32 if is_half else tensor.dtype, copy=True)


def try_on_host(op: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Raises what the operator would raise on the host, if it could assert on a device."""
    tensors = [t for t in flattened((args, (*kwargs.values(),))) if isinstance(t, Tensor)]
    if not any(map(has_assertions, tensors)) or not _may_assert(op, tensors):
        return
    named = {key: map_nodes(value, _on_host, Tensor) for key, value in kwargs.items()}
    if "device" in named:
        named["device"] = torch.device("cpu")
    if is_random(op):
        named["generator"] = torch.Generator()  # The process's own stays as it is.
    with contextlib.suppress(NotImplementedError):
        op(*map_nodes(args, _on_host, Tensor), **named)
