"""Shape functions for the operators that torch's own cells call on a GPU.

Without them Dynamo cannot trace those cells there. Torch has none for the GRU's, and the LSTM's
fails on absent biases.
"""

import contextlib
import warnings
from typing import Any

import torch
from torch import Tensor

from ..._core.threads import on_new_thread


def _gru(of_x: Tensor, of_h: Tensor, h: Tensor, *biases: Any) -> tuple[Tensor, Tensor]:
    _check_sizes(of_x, of_h, h, 3)
    return h.new_empty(h.shape), h.new_empty(h.shape[0], 5 * h.shape[1])


def _gru_backward(grad: Tensor, kept: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    batch, units = grad.shape
    of_gates = [kept.new_empty(batch, 3 * units) for _ in range(2)]
    of_biases = [kept.new_empty(3 * units) if has_bias else None for _ in range(2)]
    return *of_gates, grad.new_empty(grad.shape), *of_biases


def _lstm(of_x: Tensor, of_h: Tensor, c: Tensor, *biases: Any) -> tuple[Tensor, ...]:
    _check_sizes(of_x, of_h, c, 4)
    return c.new_empty(c.shape), c.new_empty(c.shape), of_x.new_empty(of_x.shape)


def _check_sizes(of_x: Tensor, of_h: Tensor, state: Tensor, gates: int) -> None:
    shapes = [tuple(tensor.shape) for tensor in (of_x, of_h, state)]
    if state.dim() != 2 or shapes[:2] != [(state.shape[0], gates * state.shape[1])] * 2:
        raise RuntimeError(f"expected {gates} gates for each element of the state, got {shapes}")


def _lstm_needs_biases() -> bool:
    gates, c = torch.empty(1, 4, device="meta"), torch.empty(1, 1, device="meta")
    try:
        torch.ops.aten._thnn_fused_lstm_cell(gates, gates, c)
    except AttributeError:
        return True
    return False


def register() -> None:
    for name, function in ("cell", _gru), ("cell_backward", _gru_backward):
        with contextlib.suppress(RuntimeError):  # A torch that has its own refuses ours.
            torch.library.register_fake(
                f"aten::_thnn_fused_gru_{name}", function, allow_override=False
            )
    # The importing thread may be under torch.jit.trace, which an error in an operator breaks.
    if on_new_thread(_lstm_needs_biases, stand_by=lambda: True):
        with contextlib.suppress(RuntimeError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It tells users that a kernel has been replaced.
            torch.library.register_fake("aten::_thnn_fused_lstm_cell", _lstm, allow_override=True)
