"""Two layers of each neuron, with the state inside them as in snntorch's tutorials."""

import functools
from typing import Any

import snntorch
import torch
from torch import nn

from . import Pair

_STEPS, _BATCH, _WIDTH = 100, 16, 64
_NEURONS: dict[str, Any] = {
    "Leaky": lambda **o: snntorch.Leaky(0.9, learn_beta=True, **o),
    "Synaptic": lambda **o: snntorch.Synaptic(0.8, 0.9, **o),
    "Alpha": lambda **o: snntorch.Alpha(0.9, 0.8, **o),
    "Lapicque": lambda **o: snntorch.Lapicque(beta=0.8, **o),
    "RLeaky": lambda **o: snntorch.RLeaky(0.9, linear_features=_WIDTH, **o),
    "RSynaptic": lambda **o: snntorch.RSynaptic(0.8, 0.9, linear_features=_WIDTH, **o),
    "SLSTM": lambda **o: snntorch.SLSTM(_WIDTH, _WIDTH, threshold=0.05, **o),
}


def _pair(net: nn.Module, xs: torch.Tensor) -> Pair:
    # Its spikes are always float32, in which rounding would flip some.
    for module in net.modules() if xs.dtype == torch.float64 else ():
        if isinstance(module, nn.Linear):
            module.register_forward_pre_hook(lambda _, given: given[0].double())

    def reset() -> None:
        for module in net.modules():
            getattr(module, "reset_mem", lambda: None)()

    def own() -> Any:
        reset()
        return [torch.stack(ys) for ys in zip(*[net(x) for x in xs], strict=True)]

    def scanned(scan: Any) -> Any:
        reset()
        return scan(lambda state, x: (state, net(x)), (), xs)[1]

    return Pair(own, scanned, net.parameters())


def _network(name: str) -> Pair:
    first, second = (_NEURONS[name](init_hidden=True, output=last) for last in (False, True))
    net = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), first, nn.Linear(_WIDTH, _WIDTH), second)
    return _pair(net, 4 * torch.randn(_STEPS, _BATCH, _WIDTH))


def _convolutional() -> Pair:
    net = snntorch.SConv2dLSTM(2, 8, 3, threshold=0.05, init_hidden=True, output=True)
    return _pair(net, 4 * torch.randn(_STEPS, 4, 2, 8, 8))


def _with_explicit_state() -> Pair:
    mix, neuron = nn.Linear(_WIDTH, _WIDTH), snntorch.Leaky(0.9)
    xs, start = torch.randn(_STEPS, _BATCH, _WIDTH), torch.zeros(_BATCH, _WIDTH)

    def own() -> Any:
        potential, spikes = start, []
        for x in xs:
            spike, potential = neuron(mix(x), potential)
            spikes.append(spike)
        return potential, torch.stack(spikes)

    def scanned(scan: Any) -> Any:
        return scan(lambda potential, x: neuron(mix(x), potential)[::-1], start, xs)

    return Pair(own, scanned, mix.parameters())


CASES = {name: functools.partial(_network, name) for name in _NEURONS} | {
    "SConv2dLSTM": _convolutional,
    "Leaky, state passed": _with_explicit_state,
}
