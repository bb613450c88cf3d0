"""LSTMCell, GRUCell and RNNCell. Pickles name this module, so they must stay importable from it.

Plain eager calls on a CPU take the engine. Torch's own cell serves all others, so that compiled,
exported and traced graphs hold nothing of ours, and a GPU runs torch's fused kernel.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ._frontend.conversion import Twinned
from ._frontend.frozen import run_frozen_cell
from ._frontend.inputs import state_list
from ._frontend.weights import cell_weights
from ._ops.step import run_step
from ._ops.watchers import is_plain

__all__ = ["GRUCell", "LSTMCell", "RNNCell"]

_RNN_CELLS = {"tanh": "rnn_tanh", "relu": "rnn_relu"}


def cell_of(module: Any) -> str:
    """Its name in the table of cells. The module may be torch's."""
    if isinstance(module, nn.RNNCell):
        return f"rnn_{module.nonlinearity}"
    return "lstm" if isinstance(module, nn.LSTMCell) else "gru"


def _on_engine(module: Any, cell: str, input: Any, h: Any, c: Any) -> Sequence[Tensor] | None:
    """The new states, unless the call is one for torch's cell to serve or to refuse."""
    if torch.compiler.is_dynamo_compiling():
        return None
    tensors = (input, h, c, *cell_weights(module))
    if not is_plain(tensors) or input is None:
        if not isinstance(input, (Tensor, torch.fx.Proxy)):
            raise TypeError(f"input: expected a Tensor, got {type(input).__name__}")
        if not isinstance(h, (Tensor, torch.fx.Proxy, type(None))):
            raise TypeError(f"hx: expected a tensor, got {type(h).__name__}")
        return None
    if not input.is_cpu or input.is_complex():
        return None
    if (
        input.is_nested
        or input.layout is not torch.strided
        or (tensors[5] is None) != (tensors[6] is None)
    ):
        return None
    rank = input.dim()
    if rank == 2:
        return run_step(cell, tensors)
    if rank != 1:
        return None
    batched = [None if tensor is None else tensor.unsqueeze(0) for tensor in tensors[:3]]
    return [state.squeeze(0) for state in run_step(cell, (*batched, *tensors[3:]))]


class LSTMCell(Twinned, nn.LSTMCell):
    """A drop-in for :class:`torch.nn.LSTMCell`."""

    def forward(self, input: Tensor, hx: Any = None) -> tuple[Tensor, Tensor]:
        if self._is_prepacked:
            return run_frozen_cell(self, "lstm", input, hx)  # type: ignore[no-any-return]
        if hx is None:
            states = _on_engine(self, "lstm", input, None, None)
        elif isinstance(hx, (tuple, list)):
            states = _on_engine(self, "lstm", input, *state_list(hx, 2))
        else:
            states = None
        return super().forward(input, hx) if states is None else (states[0], states[1])


class GRUCell(Twinned, nn.GRUCell):
    """A drop-in for :class:`torch.nn.GRUCell`."""

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        if self._is_prepacked:
            return run_frozen_cell(self, "gru", input, hx)  # type: ignore[no-any-return]
        states = _on_engine(self, "gru", input, hx, None)
        return super().forward(input, hx) if states is None else states[0]


class RNNCell(Twinned, nn.RNNCell):
    """A drop-in for :class:`torch.nn.RNNCell`."""

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        if self._is_prepacked:
            return run_frozen_cell(self, cell_of(self), input, hx)  # type: ignore[no-any-return]
        cell = _RNN_CELLS.get(self.nonlinearity)
        states = _on_engine(self, cell, input, hx, None) if cell else None
        return super().forward(input, hx) if states is None else states[0]
