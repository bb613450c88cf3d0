"""A layer as any reader describes it, and the module that this becomes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._core.call import Layout
from .._frontend.weights import add_full_projection
from ..modules import GRU, LSTM, RNN


class Layer(NamedTuple):
    layout: Layout
    weights: Sequence[Tensor]  # as torch.nn orders them and their gates
    options: dict[str, Any]


# A layer's own name comes last, after those of the models or graphs around it.
Names = tuple[str, ...]
Named = tuple[Names, Layer]


class InexpressibleError(ValueError):
    def __init__(self, layer: Sequence[str], option: str, advice: str = "") -> None:
        text = f"layer {'/'.join(layer)!r} has {option}, which our layers cannot express"
        super().__init__(text + f"; {advice}" * bool(advice))


def as_weight(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        array = np.asarray(value)
        if array.dtype.name == "bfloat16":  # from ml_dtypes, which torch does not read
            return torch.from_numpy(array.astype(np.float32)).bfloat16()
        if array.dtype.kind != "f":
            raise TypeError(f"{name}: expected floating-point values, got {array.dtype}")
        value = torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("="), order="C"))
    if not value.is_floating_point():
        raise TypeError(f"{name}: expected floating-point values, got {value.dtype}")
    tensor: Tensor = value.detach()
    return tensor


def built(layer: Layer) -> LSTM | GRU | RNN:
    layout, weights, options = layer.layout, layer.weights, dict(layer.options)
    full_projection = layout.proj_size == layout.hidden_size  # torch.nn's constructor refuses it
    if layout.cell == "lstm":
        options["proj_size"] = 0 if full_projection else layout.proj_size
    elif layout.cell != "gru":
        options["nonlinearity"] = layout.cell.removeprefix("rnn_")
    module: LSTM | GRU | RNN = {"lstm": LSTM, "gru": GRU}.get(layout.cell, RNN)(
        *(layout.input_size, layout.hidden_size, layout.num_layers),
        bidirectional=layout.bidirectional,
        input_mode="skip_input" if layout.skip_input else "linear_input",
        device="meta",  # so that no random numbers are drawn
        **options,
    )
    if full_projection:
        add_full_projection(module)
    copies = [weight.clone(memory_format=torch.contiguous_format) for weight in weights]
    names = [name for name in module.state_dict() if "." not in name]  # not an activation's own
    module.load_state_dict(dict(zip(names, copies, strict=True)), strict=False, assign=True)
    return module
