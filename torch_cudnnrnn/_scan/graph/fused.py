"""Records the fused operators that torch has only for a GPU as plain ones.

Like torch's kernels, these compute half precision in float32 and round only their results.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _with_bias(gates: Tensor, bias: Tensor | None) -> Tensor:
    return wide(gates) if bias is None else wide(gates) + wide(bias)


def _joined(pieces: Sequence[Tensor], like: Tensor) -> Tensor:
    return torch.cat([piece.to(like.dtype) for piece in pieces], 1)


def lstm_cell(
    of_x: Tensor, of_h: Tensor, c: Tensor, x_bias: Any = None, h_bias: Any = None
) -> tuple[Tensor, ...]:
    i, f, g, o = (_with_bias(of_x, x_bias) + _with_bias(of_h, h_bias)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    new = f * wide(c) + i * g
    return (o * new.tanh()).to(c.dtype), new.to(c.dtype), _joined([i, f, g, o], c)


def lstm_cell_backward(
    of_h: Any, of_c: Any, c: Tensor, new: Tensor, kept: Tensor, has_bias: bool
) -> tuple[Any, ...]:
    i, f, g, o = map(wide, kept.chunk(4, 1))
    of_h, of_c = (wide(torch.zeros_like(c) if grad is None else grad) for grad in (of_h, of_c))
    squashed = wide(new).tanh()
    of_new = aten.tanh_backward(of_h * o, squashed) + of_c
    pieces = [
        aten.sigmoid_backward(of_new * g, i),
        aten.sigmoid_backward(of_new * wide(c), f),
        aten.tanh_backward(of_new * i, g),
        aten.sigmoid_backward(of_h * squashed, o),
    ]
    of_gates = _joined(pieces, c)
    return of_gates, (of_new * f).to(c.dtype), of_gates.sum(0) if has_bias else None


def gru_cell(
    of_x: Tensor, of_h: Tensor, h: Tensor, x_bias: Any = None, h_bias: Any = None
) -> tuple[Tensor, ...]:
    xr, xz, xn = _with_bias(of_x, x_bias).chunk(3, 1)
    hr, hz, hn = _with_bias(of_h, h_bias).chunk(3, 1)
    r, z = (xr + hr).sigmoid(), (xz + hz).sigmoid()
    n = (xn + r * hn).tanh()
    return (n + z * (wide(h) - n)).to(h.dtype), _joined([r, z, n, h, hn], h)


def gru_cell_backward(grad: Tensor, kept: Tensor, has_bias: bool) -> tuple[Any, ...]:
    r, z, n, h, hn = map(wide, kept.chunk(5, 1))
    of_n = aten.tanh_backward(wide(grad) * (1 - z), n)
    of_gates = aten.sigmoid_backward(of_n * hn, r), aten.sigmoid_backward(wide(grad) * (h - n), z)
    both = [_joined([*of_gates, last], kept) for last in (of_n, of_n * r)]
    of_biases = [part.sum(0) if has_bias else None for part in both]
    return *both, (wide(grad) * z).to(kept.dtype), *of_biases


def rms_norm(x: Tensor, shape: Sequence[int], gain: Any, eps: float | None) -> tuple[Tensor, ...]:
    eps = torch.finfo(wide(x).dtype).eps if eps is None else eps
    scale = ((wide(x) * wide(x)).mean([*range(-len(shape), 0)], keepdim=True) + eps).rsqrt()
    y = wide(x) * scale
    return (y if gain is None else y * wide(gain)).to(x.dtype), scale


def rms_norm_backward(
    grad: Tensor, x: Tensor, shape: Sequence[int], scale: Tensor, gain: Any, wanted: Any
) -> tuple[Any, ...]:
    normal, of_normal = wide(x) * scale, wide(grad) if gain is None else wide(grad) * wide(gain)
    along = (of_normal * normal).mean([*range(-len(shape), 0)], keepdim=True)
    return (
        ((of_normal - normal * along) * scale).to(x.dtype) if wanted[0] else None,
        (wide(grad) * normal).sum_to_size(shape).to(gain.dtype) if wanted[1] else None,
    )


def batch_norm(x: Tensor, gain: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Any:
    """In training, the gradient is cuDNN's too, and needs what cuDNN has kept."""
    if options[0]:
        return NotImplemented
    found = torch.native_batch_norm(x, gain, bias, mean, variance, *options)
    return *found, x.new_zeros(0, dtype=torch.uint8)
