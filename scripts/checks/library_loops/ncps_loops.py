"""The cells of liquid networks, against their layers' forward."""

from typing import Any

import torch
from ncps import wirings
from ncps.torch import LTC, CfC

from . import Pair

_STEPS, _BATCH, _INPUTS = 64, 16, 8


def _pair(layer: Any) -> Pair:
    xs, layer = torch.randn(_BATCH, _STEPS, _INPUTS), layer.to(torch.get_default_dtype())
    start = torch.zeros(_BATCH, layer.state_size)

    def step(state: Any, x: Any) -> Any:
        output, state = layer.rnn_cell(x, state, 1.0)
        return state, output

    return Pair(
        lambda: layer(xs, start),
        lambda scan: scan(step, start, xs, batch_first=True)[::-1],
        layer.parameters(),
    )


CASES = {
    "CfC": lambda: _pair(CfC(_INPUTS, 64)),
    "CfC, wired": lambda: _pair(CfC(_INPUTS, wirings.AutoNCP(28, 4))),
    "LTC": lambda: _pair(LTC(_INPUTS, wirings.AutoNCP(28, 4))),
}
