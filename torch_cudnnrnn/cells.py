"""LSTMCell, GRUCell and RNNCell. Pickles name this module, so they must stay importable from it.

Plain eager calls on a CPU take the engine. Torch's own cell serves all others, so that compiled,
exported and traced graphs hold nothing of ours, and a GPU runs torch's fused kernel.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ._core.listening import is_listening
from ._frontend import route
from ._frontend.conversion import Twinned
from ._frontend.frozen import run_frozen_cell
from ._frontend.inputs import state_list
from ._frontend.prepacking import cell_of
from ._frontend.weights import cell_weights
from ._ops.short_cell import run_step

__all__ = ["GRUCell", "LSTMCell", "RNNCell"]

_RNN_CELLS = {"tanh": "rnn_tanh", "relu": "rnn_relu"}


def _check_unbatched(module: Any, input: Tensor, h: Any, c: Any) -> None:
    """The engine sees a batch of one, and would name shapes that the caller never gave."""
    states = [("hx", h)] if c is None else [("hx[0]", h), ("hx[1]", c)]
    for name, tensor in ("input", input), *states:
        width = module.input_size if name == "input" else module.hidden_size
        if tensor is not None and tensor.shape != (width,):
            raise RuntimeError(f"{name}: expected shape [{width}], got {list(tensor.shape)}")


def _on_engine(module: Any, cell: str, input: Any, h: Any, c: Any) -> Sequence[Tensor] | None:
    """Returns the new states, or None if the call is one for torch's cell to serve or to refuse."""
    if is_dynamo_compiling():
        return None  # Reading the weights here would put a parametrization into the graph twice.
    tensors = (input, h, c, *cell_weights(module))
    runner, reason = route.cell_route(tensors)
    if is_listening():
        route.note_route(runner, reason)
    if runner == route.ENGINE:
        return run_step(cell, tensors)
    if runner == route.ENGINE_AS_A_BATCH:
        _check_unbatched(module, input, h, c)
        batched = [None if tensor is None else tensor.unsqueeze(0) for tensor in tensors[:3]]
        return [state.squeeze(0) for state in run_step(cell, (*batched, *tensors[3:]))]
    if not isinstance(input, (Tensor, torch.fx.Proxy)):
        raise TypeError(f"input: expected a Tensor, got {type(input).__name__}")
    if not isinstance(h, (Tensor, torch.fx.Proxy, type(None))):
        raise TypeError(f"hx: expected a tensor, got {type(h).__name__}")
    return None


class LSTMCell(Twinned, nn.LSTMCell):
    """A drop-in for :class:`torch.nn.LSTMCell`."""

    def forward(self, input: Tensor, hx: Any = None) -> tuple[Tensor, Tensor]:
        if self._is_prepacked:
            return run_frozen_cell(self, "lstm", input, hx)  # type: ignore[no-any-return]
        if hx is None:
            states = _on_engine(self, "lstm", input, None, None)
        elif isinstance(hx, (tuple, list)):
            h, c = state_list(hx, 2)
            states = _on_engine(self, "lstm", input, h, c)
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
