"""Records torch's fused attention for a CPU, which is one opaque operation, as plain ones."""

import math
from typing import Any

import torch
from torch import Tensor


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    """Several heads of the query may share a head of the keys and values."""
    batch, heads, *rest = shared.shape
    spread = _wide(shared)[:, :, None].expand(batch, heads, query.shape[1] // heads, *rest)
    return spread.reshape(batch, query.shape[1], *rest)


def _like_shared(grad: Tensor, shared: Tensor) -> Tensor:
    if grad.shape != shared.shape:
        grad = grad.reshape(*shared.shape[:2], -1, *shared.shape[2:]).sum(2)
    return grad.to(shared.dtype)


def _factor(query: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(query.shape[-1]) if scale is None else scale


def _scores(query: Tensor, key: Tensor, is_causal: bool, mask: Any, scale: Any) -> Tensor:
    scores = (_wide(query) * _factor(query, scale)) @ _for_each_head(key, query).mT
    if is_causal:
        rows, columns = (torch.arange(n, device=query.device) for n in scores.shape[-2:])
        scores = torch.where(columns <= rows[:, None], scores, -math.inf)
    return scores if mask is None else scores + mask


def _weights(scores: Tensor) -> Tensor:
    return torch.ops.aten._safe_softmax(scores, -1)  # type: ignore[no-any-return]


def forward(
    draw: Any,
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
) -> tuple[Tensor, Tensor, Tensor]:
    weights, grad = _weights(_scores(query, key, is_causal, attn_mask, scale)), _wide(grad)
    of_weights = grad @ _for_each_head(value, query).mT
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
    of_scores = of_scores * _factor(query, scale)
    return (
        (of_scores @ _for_each_head(key, query)).to(query.dtype),
        _like_shared(of_scores.mT @ _wide(query), key),
        _like_shared(weights.mT @ grad, value),
    )
