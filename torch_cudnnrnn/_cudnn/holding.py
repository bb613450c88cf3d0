"""Makes an LSTM keep its c through padding, with further input features that force its gates.

In the padding the first of them is so large that the input gate is exactly 0 and the forget gate
exactly 1. Everywhere else all are 0.
"""

import functools

import torch
from torch import Tensor

from . import runtime

_ALIGNMENT = 8  # Tensor cores take widths that are multiples of it.


def force(dtype: torch.dtype) -> float:
    return 2.0**15 if dtype == torch.float16 else 2.0**100


def bounded(bias: Tensor) -> Tensor:
    """An infinite one would outweigh the force. A gate is as saturated at this bound."""
    bound = force(bias.dtype) / 4
    return torch.nn.functional.hardtanh(bias, -bound, bound)


def extra_features(width: int) -> int:
    return _ALIGNMENT - width % _ALIGNMENT


def extra_input(padding: Tensor, features: int, dtype: torch.dtype) -> Tensor:
    """Takes a column of flags."""
    return padding * _constants(1, features, dtype, padding.device, _stream(padding))[0]


def extra_weights(matrix: Tensor, features: int) -> Tensor:
    """The columns that follow those of an input matrix."""
    return _constants(len(matrix) // 4, features, matrix.dtype, matrix.device, _stream(matrix))[1]


def _stream(tensor: Tensor) -> int:
    return runtime.current_stream(tensor.device)


@functools.lru_cache(64)
def _constants(
    units: int, features: int, dtype: torch.dtype, device: torch.device, stream: int
) -> tuple[Tensor, Tensor]:
    """On another stream they might not have been written yet."""
    with torch.inference_mode(False):
        values = torch.zeros(features, dtype=dtype, device=device)
        weights = torch.zeros(4, units, features, dtype=dtype, device=device)
        values[:1].fill_(force(dtype))
        # In float16 only the product is beyond all that the recurrent weights can add.
        factor = 2.0**14 if dtype == torch.float16 else 1.0
        weights[0, :, 0].fill_(-factor)
        weights[1, :, 0].fill_(factor)
        return values, weights.flatten(0, 1)
