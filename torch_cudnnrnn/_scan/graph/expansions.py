"""Rules that record an operator as simpler ones. A rule may decline with NotImplemented."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def swapped(x: Tensor, a: int = 0, b: int = -1) -> Tensor:
    order = list(range(x.dim()))
    if order:
        order[a], order[b] = order[b], order[a]
    return x.permute(order)


def pieces(x: Tensor, sizes: Any, dim: int = 0) -> list[Tensor]:
    length = x.shape[dim]
    if isinstance(sizes, int):
        sizes = [min(sizes, length - start) for start in range(0, length, sizes or 1)] or [0]
    return [x.narrow(dim, sum(sizes[:i]), size) for i, size in enumerate(sizes)]


def copied(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(target.device, target.dtype).expand(target.shape)


def unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [x.select(dim, i) for i in range(x.shape[dim])]


def complex_norm(x: Tensor, *settings: Any, dtype: Any = None) -> Any:
    """The gradient of a maximum compares it with the magnitudes, so both need the same bits."""
    is_plain = x.is_complex() and dtype in (None, x.dtype)
    return aten.linalg_vector_norm(x.abs(), *settings) if is_plain else NotImplemented


def rolled_scalar(x: Tensor, *shifts_and_dims: Any) -> Any:
    """Under vmap, torch would roll a tensor of no dimensions through the steps."""
    return NotImplemented if x.dim() else x.clone()


def layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: Any,
    mean: Tensor,
    rstd: Tensor,
    gain: Any,
    bias: Any,
    wanted: Any,
) -> Any:
    """Parts the weights' gradients, which are off the cycle, from the input's."""
    if not wanted[1] and not wanted[2]:
        return NotImplemented
    backward = aten.native_layer_norm_backward.default
    of_input = backward(grad, x, shape, mean, rstd, gain, None, [True, False, False])[0]
    return (
        of_input if wanted[0] else None,
        (grad * ((x - mean) * rstd)).to(gain.dtype).sum_to_size(shape) if wanted[1] else None,
        grad.to(bias.dtype).sum_to_size(shape) if wanted[2] else None,
    )


def _has_values(x: Tensor) -> bool:
    dims = zip(x.shape, x.stride(), strict=True)
    return x.numel() > 0 and any(size > 1 and stride for size, stride in dims)


def _only_its_shape(x: Tensor) -> Tensor:
    """Forward then need not keep it."""
    return x.new_zeros(()).expand(x.shape)


def pool_backward(op: Callable[..., Tensor]) -> Callable[..., Any]:
    def rule(grad: Tensor, x: Tensor, *settings: Any) -> Any:
        return op(grad, _only_its_shape(x), *settings) if _has_values(x) else NotImplemented

    return rule


def convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, *settings: Any) -> Any:
    """Parts the weights' gradients, which are off the cycle, from the input's."""
    *others, wanted = settings
    if sum(wanted) == 1 and (wanted[1] or (wanted[0] and not _has_values(x))):
        return NotImplemented

    def alone(index: int) -> Any:
        mask, given = [i == index for i in range(3)], x if index else _only_its_shape(x)
        return aten.convolution_backward.default(grad, given, weight, *others, mask)[index]

    of_bias = grad.sum([0, *range(2, grad.dim())]) if wanted[2] else None
    return *[alone(index) if wanted[index] else None for index in (0, 1)], of_bias


def channels_last(x: Tensor, weight: Tensor, bias: Any, *settings: Any) -> Any:
    """A program then copies each window in whole lines of channels."""
    is_transposed, _, groups = settings[-3:]
    if not x.is_cpu or is_transposed or groups > 1 or 1 in (weight.stride(1), weight.shape[1]):
        return NotImplemented
    weight = weight.movedim(1, -1).contiguous().movedim(-1, 1)
    return aten.convolution.default(x, weight, bias, *settings)


def as_convolution(grad: Tensor, x: Tensor, weight: Tensor, _: Any, *settings: Any) -> Any:
    """Without strides, the input's gradient is a convolution with the weights turned round."""
    strides, paddings, dilations, is_transposed, _, groups, wanted = settings
    rank = weight.dim() - 2
    if not grad.is_cpu or is_transposed or groups > 1 or any(wanted[1:]) or max(strides) > 1:
        return NotImplemented
    sizes = zip(weight.shape[2:], [*paddings] * rank, [*dilations] * rank, strict=False)
    margins = [dilation * (size - 1) - padding for size, padding, dilation in sizes]
    # Where the channels fan out, those of the gradient would be too many to copy for each window.
    if min(margins) < 0 or weight.shape[0] > 4 * weight.shape[1]:
        return NotImplemented
    turned = weight.transpose(0, 1).flip([*range(2, 2 + rank)])
    found = aten.convolution.default(grad, turned, None, strides, margins, dilations, False, [0], 1)
    return found, None, None


def whole_factors(op: Callable[..., Tensor]) -> Callable[..., Any]:
    """Torch truncates the factors of a product of integers, and its vmap rule does not."""

    def rule(x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
        if x.is_floating_point() or x.is_complex() or isinstance(alpha * beta, int):
            return NotImplemented
        return op(x, a, b, beta=int(beta), alpha=int(alpha))

    return rule


def add_product(product: Callable[..., Tensor]) -> Callable[..., Any]:
    def rule(x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
        if product is torch.mm and beta == alpha == 1:
            return NotImplemented
        found = product(a, b) if alpha == 1 else alpha * product(a, b)
        return found if beta == 0 else torch.add(found, x, alpha=beta)

    return rule


def repeat(x: Tensor, counts: Any) -> Tensor:
    shape = (1,) * (len(counts) - x.dim()) + tuple(x.shape)
    pairs = list(zip(counts, shape, strict=True))
    spread = x.reshape([n for _, size in pairs for n in (1, size)])
    return spread.expand([n for pair in pairs for n in pair]).reshape([a * b for a, b in pairs])


def put_where(x: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Any:
    """Serves `x[mask] = number` alone."""
    *whole, mask = indices
    if accumulate or values.numel() != 1 or mask is None or mask.dtype != torch.bool:
        return NotImplemented
    if any(index is not None for index in whole):
        return NotImplemented
    trailing = (1,) * (x.dim() - len(whole) - mask.dim())
    return torch.where(mask.reshape(*mask.shape, *trailing), values.reshape(()), x)


def diagonal_scatter(x: Tensor, diagonal: Tensor, offset: int = 0, a: int = 0, b: int = 1) -> Any:
    if not diagonal.numel():
        return x.clone()
    if x.shape[a] != x.shape[b]:
        return NotImplemented
    on_it = torch.diag_embed(torch.ones_like(diagonal, dtype=torch.bool), offset, a, b)
    return torch.where(on_it, torch.diag_embed(diagonal, offset, a, b), x)


def diagonal_backward(grad: Tensor, shape: Any, *place: int) -> Any:
    return diagonal_scatter(grad.new_zeros(shape), grad, *place)


def shrink_backward(grad: Tensor, x: Tensor, bound: float) -> Tensor:
    return torch.where(x.abs() > bound, grad, 0)


# Torch's decompositions of the next three give NaN another branch than its kernels do.
def hardtanh_backward(grad: Tensor, x: Tensor, low: float, high: float) -> Tensor:
    return torch.where((x > low) & (x < high), grad, 0)


def hardswish_backward(grad: Tensor, x: Tensor) -> Tensor:
    return torch.where(x >= 3, grad, torch.where(x <= -3, 0, grad * (x / 3 + 0.5)))


def elu_backward(
    grad: Tensor, alpha: float, scale: float, input_scale: float, is_result: bool, x: Tensor
) -> Tensor:
    slope = x + alpha * scale if is_result else (x * input_scale).exp() * (alpha * scale)
    return torch.where(x > 0, grad * scale, grad * input_scale * slope)
