"""The cells in plain PyTorch. With no variation, each is the twin of a file in csrc/cpu/cells."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, linear

from .._core.arguments import Call
from .._core.cells import CELLS

Weights = dict[str, Tensor]  # by role. Gains are present where there is layer norm.
Function = Callable[[Tensor], Tensor]


class Variation(NamedTuple):
    cell: str
    clip_min: float | None
    clip_max: float | None
    clip_nan: bool
    activation: Function
    gate: Function
    reset_after: bool


def plain(call: Call) -> Variation:
    clip = call.clip_min, call.clip_max, call.clip_nan
    return Variation(call.cell, *clip, torch.tanh, torch.sigmoid, True)


def _product(x: Tensor, weights: Weights, side: str) -> Tensor:
    weight, bias = weights["weight_" + side], weights.get("bias_" + side)
    if "gain_" + side not in weights:
        return linear(x, weight, bias)
    return layer_norm(linear(x, weight), weight.shape[:1], weights["gain_" + side], bias)


def input_product(cell: str, x: Tensor, weights: Weights) -> Tensor:
    if "weight_ih" in weights:
        return _product(x, weights, "ih")
    return torch.cat([x] * CELLS[cell].gates, -1) + weights.get("bias_ih", 0)


def clip(memory: Tensor, kind: Variation) -> Tensor:
    if kind.clip_min is None or kind.clip_max is None:
        return memory
    low, high = memory.new_full((), kind.clip_min), memory.new_full((), kind.clip_max)
    if kind.clip_nan:
        memory = torch.where(memory.isnan(), low, memory)
    return torch.where(memory < low, low, torch.where(memory > high, high, memory))


def _lstm(
    from_input: Tensor, h: Tensor, states: list[Tensor], weights: Weights, kind: Variation
) -> list[Tensor]:
    i, f, g, o = (from_input + _product(h, weights, "hh")).chunk(4, -1)
    shown = c = clip(kind.gate(f) * states[1] + kind.gate(i) * kind.activation(g), kind)
    if "gain_c" in weights:
        shown = layer_norm(c, weights["gain_c"].shape, weights["gain_c"], weights["bias_c"])
    h = kind.gate(o) * kind.activation(shown)
    return [linear(h, weights["weight_hr"]) if "weight_hr" in weights else h, c]


def _gru(
    from_input: Tensor, h: Tensor, states: list[Tensor], weights: Weights, kind: Variation
) -> list[Tensor]:
    input_r, input_z, input_n = from_input.chunk(3, -1)
    if kind.reset_after:
        state_r, state_z, state_n = _product(h, weights, "hh").chunk(3, -1)
        state_n = kind.gate(input_r + state_r) * state_n
    else:
        weight, bias, edge = weights["weight_hh"], weights.get("bias_hh"), 2 * h.shape[-1]
        state_r, state_z = linear(h, weight[:edge], None if bias is None else bias[:edge]).chunk(
            2, -1
        )
        reset = kind.gate(input_r + state_r) * h
        state_n = linear(reset, weight[edge:], None if bias is None else bias[edge:])
    n = kind.activation(input_n + state_n)
    return [(states[0] - n) * kind.gate(input_z + state_z) + n]


def _elman(
    from_input: Tensor, h: Tensor, states: list[Tensor], weights: Weights, kind: Variation
) -> list[Tensor]:
    total = from_input + _product(h, weights, "hh")
    return [total.relu() if kind.cell == "rnn_relu" else total.tanh()]


# Each takes the input's product, the h that enters the recurrent product, the previous states, the
# weights and the variation. It returns the new states.
STEPS: dict[str, Callable[..., list[Tensor]]] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": _elman,
    "rnn_relu": _elman,
}
