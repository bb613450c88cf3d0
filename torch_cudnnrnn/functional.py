"""TensorFlow's CudnnRNN operators and MXNet's RNN operator, over one flat parameter vector."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._core.arguments import Call
from ._core.call import ALGORITHMS, Layout, state_widths
from ._core.cells import CELLS
from ._frontend import flat
from ._frontend.dropout import seeded_dropout
from ._frontend.inference_only import run_for_inference
from ._frontend.inputs import as_step_tensor, check_dense
from ._frontend.options import clip_bounds, is_number, one_of
from ._frontend.stack import run_flat_call

__all__ = ["canonical_to_params", "cudnn_rnn", "mxnet_rnn", "params_size", "params_to_canonical"]


def _three_dimensional(name: str, tensor: Any) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(tensor).__name__}")
    check_dense(name, tensor)
    if tensor.dim() != 3:
        raise ValueError(f"{name}: expected 3 dimensions, got shape {list(tensor.shape)}")
    return tensor


def _check_probability(name: str, p: Any) -> None:
    if not is_number(p) or not 0 <= p <= 1:
        raise ValueError(f"{name}: expected a number from 0 to 1, got {p!r}")


def _call(
    layout: Layout,
    input: Tensor,
    states: dict[str, Tensor],
    weights: list[Tensor],
    lengths: Tensor | None,
    *,
    time_major: bool = True,
    clip: tuple[float, float] | None = None,
    clip_nan: bool = False,
    algorithm: str = "auto",
) -> Call:
    """Takes the input and the states, by name, as the caller gave them."""
    input = input if time_major else input.transpose(0, 1)
    passes, batch = layout.num_layers * (2 if layout.bidirectional else 1), input.shape[1]
    widths = state_widths(layout.cell, layout.hidden_size, layout.proj_size)
    for (name, state), width in zip(states.items(), widths, strict=False):
        expected = (passes, batch, width) if time_major else (batch, passes, width)
        if state.shape != expected:
            raise ValueError(f"{name}: expected shape {list(expected)}, got {list(state.shape)}")
    clip_min, clip_max = (None, None) if clip is None else clip
    return Call(
        input=input,
        states=[state if time_major else state.transpose(0, 1) for state in states.values()],
        weights=weights,
        batch_sizes=None,
        lengths=lengths,
        resets=None,
        cell=layout.cell,
        hidden_size=layout.hidden_size,
        num_layers=layout.num_layers,
        bidirectional=layout.bidirectional,
        bias=True,
        proj_size=layout.proj_size,
        skip_input=layout.skip_input,
        clip_min=clip_min,
        clip_max=clip_max,
        clip_nan=clip_nan,
        algorithm=algorithm,
    )


def cudnn_rnn(
    input: Tensor,
    input_h: Tensor,
    input_c: Tensor | None,
    params: Tensor,
    *,
    rnn_mode: str = "lstm",
    input_mode: str = "linear_input",
    direction: str = "unidirectional",
    dropout: float = 0.0,
    seed: int = 0,
    seed2: int = 0,
    is_training: bool = True,
    sequence_lengths: Any = None,
    time_major: bool = True,
    num_proj: int = 0,
    algorithm: str = "auto",
) -> tuple[Tensor, Tensor, Tensor | None]:
    """TensorFlow's CudnnRNN, CudnnRNNV2 and CudnnRNNV3. Returns (output, output_h, output_c).

    The sizes come from the tensors. Only "lstm" reads input_c and returns an output_c.
    """
    _three_dimensional("input", input)
    states = {"input_h": _three_dimensional("input_h", input_h)}
    if one_of("rnn_mode", rnn_mode, flat.MODES) == "lstm":
        states["input_c"] = _three_dimensional("input_c", input_c)
    _check_probability("dropout", dropout)
    seed, seed2 = flat.count("seed", seed, -(2**63)), flat.count("seed2", seed2, -(2**63))

    directions = 1 + flat.DIRECTIONS.index(one_of("direction", direction, flat.DIRECTIONS))
    passes = int(input_h.shape[0 if time_major else 1])
    if passes == 0 or passes % directions:
        raise ValueError(
            f"input_h: expected {directions} state(s) for each of at least one layer, "
            f"got shape {list(input_h.shape)}"
        )
    units, width = int(list(states.values())[-1].shape[2]), int(input.shape[2])
    layout = flat.checked_layout(
        passes // directions, units, width, rnn_mode, input_mode, direction, num_proj
    )
    if sequence_lengths is not None:
        sequence_lengths = as_step_tensor("sequence_lengths", sequence_lengths, input)
    call = _call(
        *(layout, input, states, flat.to_weights("params", params, layout), sequence_lengths),
        time_major=time_major,
        algorithm=one_of("algorithm", algorithm, ALGORITHMS),
    )

    if not is_training:
        results = run_for_inference(call, [input, *states.values(), params])
    elif dropout:
        results = run_flat_call(call, lambda x: seeded_dropout(x, dropout, seed, seed2))
    else:
        results = run_flat_call(call, None)
    if not time_major:
        results = [result.transpose(0, 1) for result in results]
    return results[0], results[1], results[2] if rnn_mode == "lstm" else None


def params_size(
    num_layers: int,
    num_units: int,
    input_size: int,
    *,
    rnn_mode: str = "lstm",
    input_mode: str = "linear_input",
    direction: str = "unidirectional",
    num_proj: int = 0,
) -> int:
    """The length of the flat parameter vector."""
    return flat.total_size(
        flat.checked_layout(
            num_layers, num_units, input_size, rnn_mode, input_mode, direction, num_proj
        )
    )


def _parts(slot: flat.Slot, layout: Layout) -> int:
    return 1 if slot.role == "weight_hr" else CELLS[layout.cell].gates


def params_to_canonical(
    params: Tensor,
    num_layers: int,
    num_units: int,
    input_size: int,
    *,
    rnn_mode: str = "lstm",
    input_mode: str = "linear_input",
    direction: str = "unidirectional",
    num_proj: int = 0,
) -> tuple[list[Tensor], list[Tensor]]:
    """Cuts the vector into one matrix and one bias per gate: (weights, biases), as views."""
    layout = flat.checked_layout(
        num_layers, num_units, input_size, rnn_mode, input_mode, direction, num_proj
    )
    pieces = zip(flat.slots(layout), flat.pieces("params", params, layout), strict=True)
    gates = [gate for slot, piece in pieces for gate in piece.chunk(_parts(slot, layout))]
    return [gate for gate in gates if gate.dim() == 2], [gate for gate in gates if gate.dim() == 1]


def canonical_to_params(
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    num_layers: int,
    num_units: int,
    input_size: int,
    *,
    rnn_mode: str = "lstm",
    input_mode: str = "linear_input",
    direction: str = "unidirectional",
    num_proj: int = 0,
) -> Tensor:
    """Undoes `params_to_canonical`. As in TensorFlow, a matrix may come flattened."""
    layout = flat.checked_layout(
        num_layers, num_units, input_size, rnn_mode, input_mode, direction, num_proj
    )
    gates = [
        (slot.role, (slot.shape[0] // _parts(slot, layout), *slot.shape[1:]))
        for slot in flat.slots(layout)
        for _ in range(_parts(slot, layout))
    ]
    for name, given, rank in (("weights", weights, 2), ("biases", biases, 1)):
        expected = [(role, shape) for role, shape in gates if len(shape) == rank]
        if len(given) != len(expected):
            raise ValueError(f"{name}: expected {len(expected)} tensors, got {len(given)}")
        for i, (tensor, (role, shape)) in enumerate(zip(given, expected, strict=True)):
            _check_canonical(f"{name}[{i}]", tensor, role, shape, weights[0])
    return flat.concatenate([*weights, *biases])


def _check_canonical(
    name: str, tensor: Any, role: str, shape: tuple[int, ...], first: Tensor
) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(tensor).__name__}")
    if tensor.shape not in (shape, (torch.Size(shape).numel(),)):
        raise ValueError(
            f"{name}: expected shape {list(shape)}, a part of {role}, got {list(tensor.shape)}"
        )
    if (tensor.dtype, tensor.device) != (first.dtype, first.device):
        raise ValueError(
            f"{name}: expected {first.dtype} on {first.device}, as weights[0] is, "
            f"got {tensor.dtype} on {tensor.device}"
        )


def _mxnet_clip(cell: str, low: Any, high: Any, clip_nan: bool) -> tuple[float, float] | None:
    names = "lstm_state_clip_min, lstm_state_clip_max"
    if low is None and high is None:
        if clip_nan:
            raise ValueError(f"lstm_state_clip_nan: expected {names} to go with it, got None")
        return None
    if cell != "lstm":
        raise ValueError(f"{names}: expected mode='lstm', got {cell!r}")
    if low is None or high is None:
        raise ValueError(f"{names}: expected both or neither, got {low} and {high}")
    return clip_bounds(names, (low, high))


def mxnet_rnn(
    data: Tensor,
    parameters: Tensor,
    state: Tensor,
    state_cell: Tensor | None = None,
    sequence_length: Any = None,
    *,
    state_size: int,
    num_layers: int,
    mode: str,
    bidirectional: bool = False,
    p: float = 0.0,
    state_outputs: bool = False,
    projection_size: int | None = None,
    lstm_state_clip_min: float | None = None,
    lstm_state_clip_max: float | None = None,
    lstm_state_clip_nan: bool = False,
    training: bool = False,
) -> Tensor | tuple[Tensor, ...]:
    """MXNet's RNN operator. Returns the output, or with state_outputs (output, h[, c]).

    `training` only turns dropout on; gradients work either way.
    """
    _three_dimensional("data", data)
    states = {"state": _three_dimensional("state", state)}
    if one_of("mode", mode, flat.MODES) == "lstm":
        states["state_cell"] = _three_dimensional("state_cell", state_cell)
    elif state_cell is not None:
        raise ValueError(
            f"state_cell: expected None for mode={mode!r}, got {type(state_cell).__name__}"
        )
    _check_probability("p", p)
    hidden = flat.count("state_size", state_size, 1)
    layout = Layout(
        cell=mode,
        num_layers=flat.count("num_layers", num_layers, 1),
        hidden_size=hidden,
        input_size=int(data.shape[2]),
        bidirectional=bool(bidirectional),
        proj_size=flat.projection("projection_size", projection_size or 0, mode, hidden),
        skip_input=False,
    )
    layout = flat.with_full_projection(layout, projection_size, parameters)
    if sequence_length is not None:
        sequence_length = as_step_tensor("sequence_length", sequence_length, data)
    call = _call(
        *(
            layout,
            data,
            states,
            flat.to_weights("parameters", parameters, layout),
            sequence_length,
        ),
        clip=_mxnet_clip(mode, lstm_state_clip_min, lstm_state_clip_max, lstm_state_clip_nan),
        clip_nan=bool(lstm_state_clip_nan),
    )
    results = run_flat_call(
        call, (lambda x: seeded_dropout(x, p, 0, 0)) if training and p else None
    )
    return tuple(results) if state_outputs else results[0]
