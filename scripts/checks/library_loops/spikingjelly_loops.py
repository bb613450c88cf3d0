"""Two layers of each neuron in single-step mode, under the library's own loop."""

import functools
from typing import Any

import torch
from spikingjelly.activation_based import functional, neuron
from torch import nn

from . import Pair

_STEPS, _BATCH, _WIDTH = 100, 16, 64
_NEURONS = ["IFNode", "LIFNode", "ParametricLIFNode", "QIFNode", "EIFNode", "IzhikevichNode"]


def _network(name: str) -> Pair:
    first, second = (getattr(neuron, name)(v_threshold=0.3) for _ in range(2))
    net = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), first, nn.Linear(_WIDTH, _WIDTH), second)
    xs = 2 * torch.randn(_STEPS, _BATCH, _WIDTH)

    def own() -> Any:
        functional.reset_net(net.train(torch.is_grad_enabled()))
        return functional.multi_step_forward(xs, net), first.v, second.v

    def scanned(scan: Any) -> Any:
        functional.reset_net(net.train(torch.is_grad_enabled()))
        return scan(lambda state, x: (state, net(x)), (), xs)[1], first.v, second.v

    return Pair(own, scanned, net.parameters())


CASES = {name: functools.partial(_network, name) for name in _NEURONS}
