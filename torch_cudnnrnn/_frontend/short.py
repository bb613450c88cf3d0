"""A layer's forward on its two short routes.

Each returns None for a malformed call, since only the general path can name what is wrong.
"""

from typing import Any

from torch import Tensor

from .._core.cells import PLACES
from .._core.native import ops
from .._core.private import quick_call
from .._ops.short_layer import run_short
from .frozen import BUFFER

_PLACE_OF_MODE = {cell.upper(): place for cell, place in PLACES.items()}
_frozen_layer = quick_call(ops.frozen_layer.default)


def run_short_trainable(layer: Any, weights: list[Tensor], input: Any, hx: Any) -> Any:
    mode, batch_first = layer.mode, layer.batch_first
    states = () if hx is None else hx if mode == "LSTM" else (hx,)
    try:
        found = run_short(
            [input.transpose(0, 1) if batch_first else input, *states, *weights],
            len(states),
            (
                _PLACE_OF_MODE[mode],
                layer.hidden_size,
                layer.num_layers,
                bool(layer.bidirectional),
                layer.bias,
                layer.proj_size,
            ),
        )
    except (RuntimeError, IndexError):
        return None
    output = found[0].transpose(0, 1) if batch_first else found[0]
    return output, found[1] if len(found) == 2 else (found[1], found[2])


def run_short_frozen(layer: Any, input: Any, hx: Any) -> Any:
    is_lstm, batch_first = layer.mode == "LSTM", layer.batch_first
    h, c = hx if is_lstm and hx is not None else (hx, None)
    try:
        found = _frozen_layer(
            layer._buffers[BUFFER], input.transpose(0, 1) if batch_first else input, h, c
        )
    except (RuntimeError, IndexError):
        return None
    output = found[0].transpose(0, 1) if batch_first else found[0]
    return output, (found[1], found[2]) if is_lstm else found[1]
