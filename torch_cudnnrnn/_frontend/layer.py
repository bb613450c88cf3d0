"""A layer's forward: padded, unbatched and packed input, each as a call of the stack."""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from .._core.arguments import Call
from .._core.call import Layout, replace, state_shapes
from .._core.cells import CELLS
from .._core.private import autocast_is_on, compiling, is_tracing
from .._cudnn.flattening import flatten
from .._ops.autocast import is_cast
from . import inputs, route
from .frozen import run_frozen
from .masking import Compaction, checked_mask, refuse_with_packed
from .options import OUR_OPTIONS, SETTINGS, clip_bounds
from .scanned import run_scanned
from .stack import run_stack
from .variants import gains_of, options_in_use, variant_of
from .weights import stored_weights

_CELL_OF_MODE = {cell.upper(): cell for cell in CELLS}
_STATES_OF_MODE = {cell.upper(): sizes.states for cell, sizes in CELLS.items()}


def run_layer(
    runner: str,
    layer: Any,
    weights: list[Tensor],
    input: Any,
    hx: Any,
    lengths: Any,
    resets: Any,
    return_states: bool,
    mask: Any = None,
) -> tuple[Any, ...]:
    """Runs the call on the runner that `route.layer_route` chose for it."""
    count = _STATES_OF_MODE[layer.mode]
    states = inputs.state_list(hx, count)
    if return_states is not False and return_states is not True:
        raise TypeError(f"return_states: expected a bool, got {type(return_states).__name__}")
    if isinstance(input, Tensor):
        try:
            results = _run_padded(
                runner, layer, weights, input, states, lengths, resets, return_states, mask
            )
        except Exception:
            # No operator takes sparse or nested tensors, so only a failed call tests for them.
            for name, tensor in [("input", input), *[("hx", state) for state in states]]:
                inputs.check_dense(name, tensor)
            raise
    elif isinstance(input, PackedSequence):
        refuse_with_packed(mask)
        results = _run_packed(runner, layer, weights, input, states, lengths, resets, return_states)
    else:
        raise TypeError(f"input: expected a Tensor or PackedSequence, got {type(input).__name__}")
    if count == 1:
        return tuple(results)
    return (
        (results[0], (results[1], results[2]), (results[3], results[4]))
        if return_states
        else (results[0], (results[1], results[2]))
    )


def flatten_weights(layer: Any) -> None:
    if compiling() or options_in_use(layer, training=False):
        return
    sizes = (layer.num_layers, layer.hidden_size, layer.input_size, bool(layer.bidirectional))
    skips = layer.input_mode == "skip_input"
    layout = Layout(_CELL_OF_MODE[layer.mode], *sizes, layer.proj_size, skips)
    # Dropout acts between calls of single layers.
    flatten(stored_weights(layer), layout, bool(layer.bias), bool(layer.dropout))


def _check_dtype(input: Tensor, weight: Tensor) -> None:
    if autocast_is_on(input.device.type) and is_cast(input) and is_cast(weight):
        return
    advice = f"Convert input: input.to({weight.dtype}), or convert model: model.to({input.dtype})"
    if not input.is_floating_point() and not input.is_complex():
        advice = f"Pass token ids through an nn.Embedding, or use input.to({weight.dtype})"
    raise ValueError(
        f"RNN input dtype ({input.dtype}) does not match weight dtype ({weight.dtype}). {advice}"
    )


def _call(
    layer: Any,
    weights: list[Tensor],
    input: Tensor,
    states: list[Tensor],
    batch_sizes: Tensor | None,
    lengths: Tensor | None,
    resets: Tensor | None,
) -> Call:
    clip = layer.cell_clip
    clip_min, clip_max = (None, None) if clip is None else clip_bounds("cell_clip", clip)  # type: ignore[misc]
    return Call(
        input,
        states,
        weights,
        batch_sizes,
        lengths,
        resets,
        _CELL_OF_MODE[layer.mode],
        layer.hidden_size,
        layer.num_layers,
        bool(layer.bidirectional),
        layer.bias,
        layer.proj_size,
        layer.input_mode == "skip_input",
        clip_min,
        clip_max,
        layer.clip_nan,
        layer.algorithm,
    )


def call_for_packing(layer: Any, weights: list[Tensor], input: Tensor) -> Call:
    """The layer may still be one of torch's, which lacks our options: they get their defaults."""
    settings = {name: getattr(layer, name, OUR_OPTIONS.get(name)) for name in SETTINGS}
    return _call(SimpleNamespace(**settings), weights, input, [], None, None, None)


def _run(runner: str, layer: Any, call: Call, return_states: bool) -> list[Tensor]:
    if runner == route.FROZEN:
        if return_states:
            raise ValueError("return_states: expected False for a frozen layer, got True")
        if layer.training and (
            (layer.dropout and layer.num_layers > 1) or variant_of(layer).recurrent_dropout
        ):
            raise RuntimeError("a frozen layer has no dropout: expected eval mode, got training")
        return run_frozen(call.weights[0], call)
    if call.input.dtype != call.weights[0].dtype:
        _check_dtype(call.input, call.weights[0])
    between = None
    if layer.dropout and layer.training:
        between = functools.partial(nn.functional.dropout, p=layer.dropout)
    if runner == route.SCAN:
        variant, gains = variant_of(layer), gains_of(layer)
        return run_scanned(call, variant, gains, layer.training, between, return_states)
    return run_stack(runner, call, between)


def _run_masked(
    runner: str, layer: Any, call: Call, return_states: bool, order: Compaction
) -> list[Tensor]:
    resets = None if call.resets is None else order.compact(call.resets)
    call = replace(call, input=order.compact(call.input), lengths=order.lengths, resets=resets)
    output, *states = _run(runner, layer, call, return_states)
    count = _STATES_OF_MODE[layer.mode]
    # A history has the layers between the steps and the sequences.
    histories = [order.restore(each.transpose(1, 2)).transpose(1, 2) for each in states[count:]]
    return [order.restore(output), *states[:count], *histories]


def _run_padded(
    runner: str,
    layer: Any,
    weights: list[Tensor],
    input: Tensor,
    states: list[Tensor],
    lengths: Any,
    resets: Any,
    return_states: bool,
    mask: Any,
) -> list[Any]:
    rank = input.dim()
    if rank != 3 and rank != 2:
        name = layer.mode.partition("_")[0]
        raise ValueError(f"{name}: Expected input to be 2D or 3D, got {rank}D instead")
    inputs.check_state_rank(states, rank)
    batch_first = layer.batch_first
    if mask is not None:
        mask = checked_mask(mask, input, input.shape[:-1], lengths)
        mask = mask.unsqueeze(1) if rank == 2 else mask.t() if batch_first else mask
    if lengths is not None:
        lengths = inputs.as_step_tensor("lengths", lengths, input)
    if resets is not None:
        resets = inputs.time_major_resets(resets, input, batch_first)

    if rank == 2:
        if lengths is not None and lengths.dim() == 0:
            lengths = lengths.unsqueeze(0)
        input, states = input.unsqueeze(1), [state.unsqueeze(1) for state in states]
    elif batch_first:
        input = input.transpose(0, 1)
    call = _call(layer, weights, input, states, None, lengths, resets)
    if mask is None:
        results = _run(runner, layer, call, return_states)
    else:
        results = _run_masked(runner, layer, call, return_states, Compaction(mask))
    if rank == 2:
        return [result.squeeze(-2) for result in results]
    return [results[0].transpose(0, 1), *results[1:]] if batch_first else results


def _run_packed(
    runner: str,
    layer: Any,
    weights: list[Tensor],
    input: PackedSequence,
    states: list[Tensor],
    lengths: Any,
    resets: Any,
    return_states: bool,
) -> list[Any]:
    if lengths is not None:
        raise ValueError("lengths: expected None with a PackedSequence, which has its own")
    if resets is not None:
        resets = inputs.packed_resets(resets, input)
    inputs.check_state_rank(states, 3)
    states = inputs.reorder(states, input.sorted_indices)
    call = _call(layer, weights, input.data, states, input.batch_sizes, None, resets)
    if is_tracing() and torch.onnx.is_in_onnx_export() and resets is None:
        # The TorchScript exporter drops each packing that is at once undone, as these two are.
        padded, lengths = pad_packed_sequence(PackedSequence(input.data, input.batch_sizes))
        call = replace(call, input=padded, batch_sizes=None, lengths=lengths)
        output, *finals = _run(runner, layer, call, return_states)
        output, batch_sizes, *_ = pack_padded_sequence(output, lengths)
    else:
        if not states:
            shapes = state_shapes(call, inputs.packed_batch(input))
            call = replace(call, states=[input.data.new_zeros(shape) for shape in shapes])
        (output, *finals), batch_sizes = _run(runner, layer, call, return_states), input.batch_sizes
    packed = PackedSequence(output, batch_sizes, input.sorted_indices, input.unsorted_indices)
    return [packed, *inputs.reorder(finals, input.unsorted_indices)]
