"""Reads layers from Keras and ONNX files, and moves weights to and from Keras and flat vectors.

It imports none of those frameworks.
"""

import os
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ._core.call import Layout
from ._formats.files import layers_in
from ._formats.keras_weights import keras_layer, swap_gru_gates
from ._formats.layers import Layer, as_weight, built
from ._frontend import flat
from ._frontend.variants import variant_of
from .modules import GRU, LSTM, RNN

__all__ = ["from_flat", "from_keras", "load", "to_flat", "to_keras"]

Array = NDArray[Any]


def _array(tensor: Tensor) -> Array:
    dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype  # NumPy has none
    return (
        tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format).numpy()
    )


def _layout(module: nn.RNNBase) -> Layout:
    if getattr(module, "_is_prepacked", False):
        raise ValueError("module: expected a layer that has its weights, got a frozen one")
    if not isinstance(module, nn.RNNBase):
        raise TypeError(f"module: expected an LSTM, GRU or RNN, got {type(module).__name__}")
    return Layout(
        *(module.mode.lower(), module.num_layers, module.hidden_size, module.input_size),
        bidirectional=bool(module.bidirectional),
        proj_size=module.proj_size,
        skip_input=getattr(module, "input_mode", None) == "skip_input",
    )


def load(path: str | os.PathLike[str]) -> dict[str, nn.Module]:
    """The recurrent layers of a .keras, Keras .h5 or .onnx file, by their names there.

    They are in eval mode, with the options that the file records. It runs no code from the file.
    A damaged file, and a layer that ours cannot express, raise a ValueError that says why.
    """
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path: expected a str or a Path, got {type(path).__name__}")
    with torch.inference_mode(False):
        found: dict[str, nn.Module] = {
            n: built(layer).eval() for n, layer in layers_in(path).items()
        }
    if not found:
        hint = "an exporter may have written one as plain products"
        warnings.warn(f"load found no recurrent layer in {os.fspath(path)}; {hint}", stacklevel=2)
    return found


def from_keras(
    weights: Sequence[Any],
    rnn_mode: str,
    *,
    bidirectional: bool = False,
    legacy_cudnn: bool = False,
    reset_after: bool | None = None,
    activation: Any = ...,
    recurrent_activation: Any = ...,
) -> LSTM | GRU | RNN:
    """A batch_first module from the `get_weights()` of one Keras layer.

    The weights show no activation, so pass any that is not the default, by Keras's name or as a
    function. None is linear, as in Keras. A GRU's bias shows `reset_after`; without one it is
    taken to be True.
    """
    given = {"activation": activation, "recurrent_activation": recurrent_activation}
    return built(keras_layer(weights, rnn_mode, bidirectional, legacy_cudnn, reset_after, given))


def to_keras(module: nn.RNNBase) -> list[Array]:
    """The weights of a one-layer module, for Keras's `set_weights()`."""
    layout, variant = _layout(module), variant_of(module)
    lacking = {
        f"num_layers={layout.num_layers} (convert one layer at a time)": layout.num_layers > 1,
        f"proj_size={layout.proj_size}": layout.proj_size > 0,
        "input_mode='skip_input'": layout.skip_input,
        "cell_clip": getattr(module, "cell_clip", None) is not None,
        "layer_norm": variant.layer_norm,
        "an activation with weights": any(
            isinstance(option, nn.Module) and list(option.parameters()) for option in variant
        ),
        "zoneout": variant.zoneout > 0,
    }
    for option, used in lacking.items():
        if used:
            raise ValueError(f"module: a Keras layer cannot express {option}")
    weights = []
    for one_pass in module.all_weights:
        kernel, recurrent, *biases = (swap_gru_gates(weight, layout.cell) for weight in one_pass)
        weights += [kernel.t(), recurrent.t()]
        if biases:
            apart = layout.cell == "gru" and variant.reset_after
            weights.append(torch.stack(biases) if apart else biases[0] + biases[1])
    return [_array(weight) for weight in weights]


def from_flat(
    params: Any,
    num_layers: int,
    num_units: int,
    input_size: int,
    *,
    rnn_mode: str = "lstm",
    input_mode: str = "linear_input",
    direction: str = "unidirectional",
    num_proj: int = 0,
) -> LSTM | GRU | RNN:
    """A time-major module from a flat vector, TensorFlow's or MXNet's."""
    layout = flat.checked_layout(
        num_layers, num_units, input_size, rnn_mode, input_mode, direction, num_proj
    )
    vector = as_weight("params", params)
    layout = flat.with_full_projection(layout, num_proj, vector)
    return built(Layer(layout, flat.to_weights("params", vector, layout), {}))


def to_flat(module: nn.RNNBase) -> Array:
    """A module's weights as a flat vector. One without biases gets zeros in their place."""
    slots, variant = flat.slots(_layout(module)), variant_of(module)
    if variant.layer_norm or not variant.reset_after:
        option = "layer_norm" if variant.layer_norm else "reset_after=False"
        raise ValueError(f"module: a flat vector cannot express {option}")
    weights: list[Tensor] = [weight for one_pass in module.all_weights for weight in one_pass]
    if module.bias:
        return _array(flat.concatenate([weights[slot.index] for slot in slots]))
    zeros = [weights[0].new_zeros(slot.shape) for slot in slots if len(slot.shape) == 1]
    return _array(flat.concatenate(weights + zeros))
