"""Brings the weights and activations of one Keras layer into torch's form."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._core.call import Layout
from .._core.cells import CELLS
from .._frontend import flat
from .._frontend.options import one_of
from .activations import KERAS_ACTIVATIONS
from .layers import Layer, as_weight


def swap_gru_gates(tensor: Tensor, cell: str) -> Tensor:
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
    return [swap_gru_gates(weight, cell) for weight in found]


def _activation(name: str, value: Any) -> Any:
    if value is None:
        return KERAS_ACTIVATIONS["linear"]
    if value == "hard_sigmoid":
        raise ValueError(
            f"{name}: 'hard_sigmoid' differs between releases; pass "
            "torch.nn.functional.hardsigmoid for Keras 3, or "
            "lambda x: (0.2 * x + 0.5).clamp(0, 1) for Keras 2"
        )
    return value if callable(value) else KERAS_ACTIVATIONS[one_of(name, value, KERAS_ACTIVATIONS)]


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


def keras_layer(
    weights: Sequence[Any],
    rnn_mode: str,
    bidirectional: bool,
    legacy_cudnn: bool,
    reset_after: bool | None,
    given: dict[str, Any],
) -> Layer:
    """`given` are the activations, with ... for a default."""
    cell = one_of("rnn_mode", rnn_mode, ("lstm", "gru") if legacy_cudnn else flat.MODES)
    directions = 2 if bidirectional else 1
    counts = [per_pass * directions for per_pass in ((3,) if legacy_cudnn else (3, 2))]
    if len(weights) not in counts:
        raise ValueError(
            f"weights: expected {' or '.join(map(str, counts))} arrays (kernel, recurrent kernel "
            f"and any bias, for each direction) with bidirectional={bidirectional}, "
            f"got {len(weights)}"
        )
    tensors = [as_weight(f"weights[{i}]", weight) for i, weight in enumerate(weights)]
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
    options = {name: _activation(name, value) for name, value in given.items() if value is not ...}
    if cell.startswith("rnn_"):
        _check_simple_activations(cell, given, options)
        options = {}
    options |= {"bias": per_pass == 3, "batch_first": True, "reset_after": reset_after}
    return Layer(layout, converted, options)
