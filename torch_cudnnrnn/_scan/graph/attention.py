"""Records torch's fused attention, which is one opaque operation on each device, as plain ones."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .fused import wide


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    """Several heads of the query may share a head of the keys and values."""
    batch, heads, *rest = shared.shape
    spread = wide(shared)[:, :, None].expand(batch, heads, query.shape[1] // heads, *rest)
    return spread.reshape(batch, query.shape[1], *rest)


def _like_shared(grad: Tensor, shared: Tensor) -> Tensor:
    if grad.shape != shared.shape:
        grad = grad.reshape(*shared.shape[:2], -1, *shared.shape[2:]).sum(2)
    return grad.to(shared.dtype)


def _factor(query: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(query.shape[-1]) if scale is None else scale


def _scores(query: Tensor, key: Tensor, is_causal: bool, mask: Any, scale: Any) -> Tensor:
    scores = (wide(query) * _factor(query, scale)) @ _for_each_head(key, query).mT
    if is_causal:
        rows, columns = (torch.arange(n, device=query.device) for n in scores.shape[-2:])
        scores = torch.where(columns <= rows[:, None], scores, -math.inf)
    return scores if mask is None else scores + mask


def _weights(scores: Tensor) -> Tensor:
    return torch.ops.aten._safe_softmax(scores, -1)  # type: ignore[no-any-return]


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    if dropout:
        return NotImplemented
    scores = _scores(query, key, is_causal, attn_mask, scale)
    output, log_total = _weights(scores) @ _for_each_head(value, query), scores.logsumexp(-1)
    return output.to(query.dtype), torch.where(log_total == -math.inf, 0, log_total)


def _gradients(tensors: Any, is_causal: bool, mask: Any, scale: Any) -> tuple[Tensor, ...]:
    """Those of the query, the key and the value, and of the scores."""
    grad, query, key, value = tensors
    weights, grad = _weights(_scores(query, key, is_causal, mask, scale)), wide(grad)
    of_weights = grad @ _for_each_head(value, query).mT
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
    of_products = of_scores * _factor(query, scale)
    return (
        (of_products @ _for_each_head(key, query)).to(query.dtype),
        _like_shared(of_products.mT @ wide(query), key),
        _like_shared(weights.mT @ grad, value),
        of_scores,
    )


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_total: Tensor,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    return _gradients((grad, query, key, value), is_causal, attn_mask, scale)[:3]


# A GPU has three more operators. They differ in the order of their arguments, and they return seeds
# and lengths that only their own backward would read.


def _for_a_gpu(
    tensors: Any,
    mask: Any,
    unread: str,
    scale: Any,
    dropout: float = 0,
    is_causal: bool = False,
    debug: bool = False,
) -> Any:
    """`unread` has a t for each further tensor, and an i for each integer."""
    if dropout or debug:
        return NotImplemented
    query, key, value = tensors
    found = forward(query, key, value, dropout, is_causal, attn_mask=mask, scale=scale)
    return *found, *[0 if kind == "i" else query.new_zeros(()) for kind in unread]


def efficient_forward(*args: Any, scale: Any = None) -> Any:
    return _for_a_gpu(args[:3], args[3], "tt", scale, *args[5:])


def efficient_backward(*args: Any, scale: Any = None) -> Any:
    mask, wanted, is_causal = args[4], args[10], any(args[11:])
    *found, of_scores = _gradients(args[:4], is_causal, mask, scale)
    return *found, of_scores.sum_to_size(mask.shape).to(mask.dtype) if wanted[3] else None


def flash_forward(*args: Any, scale: Any = None) -> Any:
    return _for_a_gpu(args[:3], None, "ttiittt", scale, *args[3:])


def flash_backward(*args: Any, scale: Any = None) -> Any:
    return _gradients(args[:4], args[11], None, scale)[:3]


def cudnn_forward(*args: Any, scale: Any = None) -> Any:
    return _for_a_gpu(args[:3], args[3], "ttiittt", scale, *args[5:])


def cudnn_backward(*args: Any, scale: Any = None) -> Any:
    return _gradients(args[:4], args[14], args[8], scale)[:3]


RULES: dict[str, Callable[..., Any]] = {
    "flash_attention_for_cpu": forward,
    "flash_attention_for_cpu_backward": backward,
    "flash_attention": flash_forward,
    "flash_attention_backward": flash_backward,
    "efficient_attention": efficient_forward,
    "efficient_attention_backward": efficient_backward,
    "cudnn_attention": cudnn_forward,
    "cudnn_attention_backward": cudnn_backward,
}
