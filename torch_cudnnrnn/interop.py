"""Moves weights to and from Keras and flat vectors, as NumPy arrays. Imports neither framework."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ._core.call import Layout
from ._core.cells import CELLS
from ._frontend import flat
from ._frontend.options import one_of
from ._frontend.variants import variant_of
from ._frontend.weights import add_full_projection
from .modules import GRU, LSTM, RNN

__all__ = ["from_flat", "from_keras", "to_flat", "to_keras"]

Array = NDArray[Any]

# Not hard_sigmoid, which Keras 2 and Keras 3 define differently.
_KERAS_ACTIVATIONS = {
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "relu": torch.relu,
    "linear": torch.positive,
    **{
        name: getattr(nn.functional, name)
        for name in ("elu", "selu", "gelu", "silu", "mish", "relu6", "softplus", "softsign")
    },
    "swish": nn.functional.silu,
}


def _tensor(name: str, value: Any) -> Tensor:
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


def _array(tensor: Tensor) -> Array:
    dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype  # NumPy has none
    return (
        tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format).numpy()
    )


def _module(layout: Layout, weights: Sequence[Tensor], **options: Any) -> LSTM | GRU | RNN:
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


def _swap_gru_gates(tensor: Tensor, cell: str) -> Tensor:
    """Keras orders a GRU's gates z, r, n and torch r, z, n."""
    if cell != "gru":
        return tensor
    first, second, candidate = tensor.chunk(3)
    return torch.cat([second, first, candidate])


def _check_keras_shapes(
    weights: list[Tensor], per_pass: int, cell: str, legacy_cudnn: bool, reset_after: bool
) -> None:
    kernel, recurrent = weights[:2]
    gates = CELLS[cell].gates
    if kernel.dim() != 2 or recurrent.dim() != 2:
        raise ValueError(
            f"weights: expected a kernel [input, {gates} * units] and then a recurrent kernel "
            f"[units, {gates} * units], got {list(kernel.shape)} and {list(recurrent.shape)}"
        )
    # The kernel's width gives the units, since a swap of the two kernels leaves it unchanged.
    hidden = max(kernel.shape[1] // gates, 1)
    rows = gates * hidden
    bias = (2 * rows,) if legacy_cudnn else (2, rows) if cell == "gru" and reset_after else (rows,)
    expected = [
        ("kernel", (kernel.shape[0], rows)),
        ("recurrent kernel", (hidden, rows)),
        ("bias", bias),
    ]
    for i, weight in enumerate(weights):
        role, shape = expected[i % per_pass]
        if weight.shape != shape:
            kind = (
                f"gru with reset_after={reset_after}" if (cell, role) == ("gru", "bias") else cell
            )
            raise ValueError(
                f"weights[{i}]: expected the {role} of {kind}, of shape {list(shape)}, "
                f"got {list(weight.shape)}"
            )
        if weight.dtype != kernel.dtype:
            raise ValueError(f"weights[{i}]: expected dtype {kernel.dtype}, got {weight.dtype}")


def _from_keras_pass(weights: list[Tensor], cell: str, legacy_cudnn: bool) -> list[Tensor]:
    hidden = weights[1].shape[0]
    if legacy_cudnn:
        # Each gate's block of columns holds cuDNN's matrix, reshaped rather than transposed.
        found = [
            torch.cat([g.reshape(hidden, -1) for g in w.split(hidden, 1)]) for w in weights[:2]
        ]
    else:
        found = [weight.t() for weight in weights[:2]]
    if len(weights) == 3:
        bias = weights[2]
        found += (
            bias.reshape(2, -1)
            if legacy_cudnn or bias.dim() == 2
            else [bias, torch.zeros_like(bias)]
        )
    return [_swap_gru_gates(weight, cell) for weight in found]


def _activation(name: str, value: Any) -> Any:
    if value is None:
        return _KERAS_ACTIVATIONS["linear"]
    if value == "hard_sigmoid":
        raise ValueError(
            f"{name}: 'hard_sigmoid' differs between releases; pass F.hardsigmoid for Keras 3, or "
            "lambda x: (0.2 * x + 0.5).clamp(0, 1) for Keras 2"
        )
    return value if callable(value) else _KERAS_ACTIVATIONS[one_of(name, value, _KERAS_ACTIVATIONS)]


def _check_simple_activations(cell: str, given: dict[str, Any], functions: dict[str, Any]) -> None:
    own = cell.removeprefix("rnn_")
    if "recurrent_activation" in functions:
        raise ValueError(
            f"recurrent_activation: expected none with {cell}, which has no gates, "
            f"got {given['recurrent_activation']!r}"
        )
    same = (getattr(torch, own), getattr(nn.functional, own))
    if functions.get("activation", same[0]) not in same:
        raise ValueError(
            f"activation: expected {own!r}, which rnn_mode={cell!r} computes, "
            f"got {given['activation']!r}"
        )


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
    cell = one_of("rnn_mode", rnn_mode, ("lstm", "gru") if legacy_cudnn else flat.MODES)
    directions = 2 if bidirectional else 1
    counts = [per_pass * directions for per_pass in ((3,) if legacy_cudnn else (3, 2))]
    if len(weights) not in counts:
        raise ValueError(
            f"weights: expected {' or '.join(map(str, counts))} arrays (kernel, recurrent kernel "
            f"and any bias, for each direction) with bidirectional={bidirectional}, "
            f"got {len(weights)}"
        )
    tensors = [_tensor(f"weights[{i}]", weight) for i, weight in enumerate(weights)]
    per_pass = len(tensors) // directions
    if reset_after is None:
        reset_after = cell != "gru" or legacy_cudnn or per_pass == 2 or tensors[2].dim() != 1
    if legacy_cudnn and not reset_after:
        raise ValueError("reset_after: expected True with legacy_cudnn, as cuDNN has no other GRU")
    _check_keras_shapes(tensors, per_pass, cell, legacy_cudnn, reset_after)
    converted = [
        weight
        for start in range(0, len(tensors), per_pass)
        for weight in _from_keras_pass(tensors[start : start + per_pass], cell, legacy_cudnn)
    ]
    layout = Layout(cell, 1, len(tensors[1]), len(tensors[0]), directions == 2, 0, False)
    given = {"activation": activation, "recurrent_activation": recurrent_activation}
    options = {name: _activation(name, value) for name, value in given.items() if value is not ...}
    if cell.startswith("rnn_"):
        _check_simple_activations(cell, given, options)
        options = {}
    return _module(
        layout, converted, bias=per_pass == 3, batch_first=True, reset_after=reset_after, **options
    )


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
        kernel, recurrent, *biases = (_swap_gru_gates(weight, layout.cell) for weight in one_pass)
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
    vector = _tensor("params", params)
    layout = flat.with_full_projection(layout, num_proj, vector)
    return _module(layout, flat.to_weights("params", vector, layout))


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
