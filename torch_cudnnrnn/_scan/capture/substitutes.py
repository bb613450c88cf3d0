"""Functions that a captured step runs in place of torch's, since they record better."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from ..gpu_switch import kernels_are_on


def _one_hot(index: Tensor, num_classes: int = -1) -> Tensor:
    """Torch's reads the indices on the host to check them. This one's scatter raises as well."""
    if num_classes < 0:
        return functional.one_hot(index)
    return index.new_zeros(*index.shape, num_classes).scatter(-1, index.unsqueeze(-1), 1)


def _group_norm(
    input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    """Torch's decomposition goes by strides, which a program cannot follow."""
    if not (input.is_cpu or (input.is_cuda and kernels_are_on())):
        return functional.group_norm(input, num_groups, weight, bias, eps)
    groups, each = input.reshape(len(input), num_groups, -1), (-1, *[1] * (input.dim() - 2))
    y = functional.layer_norm(groups, groups.shape[2:], eps=eps).reshape(input.shape)
    y = y if weight is None else y * weight.reshape(each)
    return y if bias is None else y + bias.reshape(each)


SUBSTITUTES: dict[Any, Any] = {functional.one_hot: _one_hot, functional.group_norm: _group_norm}
