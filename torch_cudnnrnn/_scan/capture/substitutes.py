"""Functions that a captured step runs in place of torch's, since they record better."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._core.arguments import Call
from ..._core.call import Layout, layer_by_layer, plain_call, replace
from ..._core.native import ops
from ..._core.private import any_autocast, autocast_is_on, transforms_active
from ..._reference.rnn import reference
from ..._reference.stand_by import TORCH_CELLS
from ..gpu_switch import kernels_are_on

_MOST_UNROLLED = 4  # steps of a recurrent layer that is called within a step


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


def _batch_norm(
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Torch's operator hides that it updates the statistics."""
    if not training or running_mean is None:
        return functional.batch_norm(
            input, running_mean, running_var, weight, bias, training, 0, eps
        )
    with torch.no_grad():
        found = torch.var_mean(input.to(running_var.dtype), [0, *range(2, input.dim())])
        for running, new in zip((running_var, running_mean), found, strict=True):
            running.copy_((1 - momentum) * running + momentum * new)
    return functional.batch_norm(input, None, None, weight, bias, True, 0, eps)


def _is_short(input: Tensor) -> bool:
    return input.dim() == 3 and input.shape[0] <= _MOST_UNROLLED and not any_autocast()


def _our_layer(*arguments: Any) -> Any:
    call = Call(*arguments)
    return reference(call) if _is_short(call.input) else ops.rnn.default(*call)


def _stock_layer(cell: str, *arguments: Any) -> Any:
    if not isinstance(arguments[3], bool):  # The input is packed.
        return getattr(torch, cell)(*arguments)
    input, hx, weights, bias, layers, rate, training, bidirectional, batch_first = arguments
    input, states = (
        input.transpose(0, 1) if batch_first else input,
        [*hx] if cell == "lstm" else [hx],
    )
    # On a GPU the masks would be cuDNN's.
    if not _is_short(input) or (rate and training and not input.is_cpu):
        return getattr(torch, cell)(*arguments)
    hidden, width = states[-1].shape[-1], states[0].shape[-1]
    sizes = layers, hidden, input.shape[-1], bidirectional, width * (width != hidden)
    call = replace(plain_call(Layout(cell, *sizes, False), input, states, [*weights]), bias=bias)
    output, *finals = layer_by_layer(call, reference, lambda y: torch.dropout(y, rate, training))
    return output.transpose(0, 1) if batch_first else output, *finals


class _Solve(torch.autograd.Function):
    """Torch's own keeps the factors of the matrix or of its transpose, as its strides suggest."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        both, places, info = torch.linalg.lu_factor_ex(a)
        torch.ops.aten._linalg_check_errors(info, "torch.linalg.solve", is_matrix=a.dim() == 2)
        ctx.save_for_backward(a, both, places, x := torch.linalg.lu_solve(both, places, b))
        return x  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        a, both, places, x = ctx.saved_tensors
        if torch.is_grad_enabled():
            found = torch.linalg.solve(a.mH, grad)
        else:
            found = torch.linalg.lu_solve(both, places, grad, adjoint=True)
        return -found @ x.mH if ctx.needs_input_grad[0] else None, found


def _solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    is_vector = B.dim() == 1 or B.shape == A.shape[:-1]
    if transforms_active() or not (A.numel() and B.numel()) or (is_vector and not left):
        return torch.linalg.solve(A, B, left=left)  # type: ignore[no-any-return]
    if autocast_is_on(A.device.type) and A.is_cpu:  # There autocast solves in float32.
        A, B = (t.to(torch.promote_types(t.dtype, torch.float32)) for t in (A, B))
    if is_vector:
        return _Solve.apply(A, B.unsqueeze(-1)).squeeze(-1)  # type: ignore[no-any-return]
    return _Solve.apply(A, B) if left else _Solve.apply(A.mT, B.mT).mT  # type: ignore[no-any-return]


class _LogDeterminant(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor) -> Any:
        both, places, _ = torch.linalg.lu_factor_ex(a)
        diagonal = both.diagonal(0, -2, -1)
        swapped = places != torch.arange(1, a.shape[-1] + 1, device=a.device)
        sign = torch.where(swapped, -diagonal.sign(), diagonal.sign()).prod(-1)
        ctx.save_for_backward(a)
        ctx.mark_non_differentiable(sign)
        return sign, diagonal.abs().log().sum(-1)

    @staticmethod
    def backward(ctx: Any, _: Tensor, grad: Tensor) -> Tensor:
        return grad[..., None, None] * torch.linalg.inv_ex(*ctx.saved_tensors)[0].mT  # type: ignore[no-any-return]


def _slogdet(A: Tensor) -> Any:
    if transforms_active() or not A.is_floating_point() or not A.numel():
        return torch.linalg.slogdet(A)
    return torch.return_types.linalg_slogdet(_LogDeterminant.apply(A))  # type: ignore[attr-defined]


def _logdet(input: Tensor) -> Tensor:
    if not input.is_floating_point():
        return torch.logdet(input)
    sign, size = _slogdet(input)
    return torch.where(sign == -1, torch.nan, size)


SUBSTITUTES: dict[Any, Any] = {
    functional.one_hot: _one_hot,
    functional.group_norm: _group_norm,
    functional.batch_norm: _batch_norm,
    ops.rnn.default: _our_layer,
    **{getattr(torch, cell): functools.partial(_stock_layer, cell) for cell in TORCH_CELLS},
    torch.linalg.solve: _solve,
    torch.linalg.slogdet: _slogdet,
    torch.slogdet: _slogdet,
    torch.logdet: _logdet,
}
METHODS: dict[str, Any] = {"slogdet": _slogdet, "logdet": _logdet}
