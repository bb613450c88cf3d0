"""Layers and cells whose weights have been packed for inference.

They keep their class, but `_is_prepacked` is set and one buffer of bytes replaces their parameters.
"""

import re
from typing import Any

import torch
from torch import Tensor

from .._core.arguments import Call
from .._core.call import Layout, initial_states, plain_call, replace
from .._core.native import ops
from .._core.private import any_autocast, autocast_is_on, is_tracing
from .._core.tangents import has_tangent
from .._ops.autocast import is_cast
from .._ops.frozen import NO_GRADIENT
from .._ops.watchers import is_plain, needs_gradient
from . import inputs

# The order is part of the stored format, as is all of csrc/cpu/frozen/image.cpp's header.
PRECISIONS = ("float32", "float16", "bfloat16", "int8")
_HEADER_BYTES, _FORMAT_BYTE, _MAGIC = 128, 8, b"crfrozn"
BUFFER = "packed_weights"
# Attributes that the packed weights have taken in, so that a new value would have no effect.
_BUILT_IN = re.compile(
    r"(weight|bias)_(ih|hh|hr)(_l\d+(_reverse)?)?|cell_clip|clip_nan|mode|nonlinearity"
    r"|input_size|hidden_size|num_layers|bidirectional|proj_size|bias|input_mode"
)

_layer, _cell = ops.frozen_layer.default, ops.frozen_cell.default


def pack(call: Call, precision: str) -> Tensor:
    packed: Tensor = ops.pack_weights.default(*call, PRECISIONS.index(precision))
    return packed


def cell_call(
    module: Any, cell: str, input: Tensor, states: list[Tensor], weights: list[Tensor]
) -> Call:
    """A cell as a stack of one layer."""
    layout = Layout(cell, 1, module.hidden_size, module.input_size, False, 0, False)
    return replace(plain_call(layout, input, states, weights), bias=len(weights) > 2)


def is_built_in(name: str) -> bool:
    return _BUILT_IN.fullmatch(name) is not None


def _header(packed: Tensor) -> bytes | None:
    """None for a buffer that is yet to be filled."""
    if packed.is_meta or packed.dtype != torch.uint8 or packed.dim() != 1:
        return None
    header = bytes(packed[:_HEADER_BYTES].tolist())
    return header if header.startswith(_MAGIC) else None


def describe(module: Any) -> str:
    """For its repr."""
    packed = module._buffers[BUFFER]
    header = type(packed) is Tensor and _header(packed)
    return f", frozen={PRECISIONS[header[_FORMAT_BYTE]]!r}" if header else ", frozen"


def mismatch(module: Any, given: Any) -> str | None:
    """Why a state dict's weights do not fit. Those of another precision may have the same size."""
    own = module._buffers[BUFFER]
    if not isinstance(given, Tensor) or given.shape != own.shape or given.is_meta:
        return None  # for torch to judge
    if _header(given) and _header(own) in (None, _header(given)):
        return None
    return "expected those of a layer like this one, frozen at the same precision, got others"


def run_frozen(packed: Tensor, call: Call) -> list[Tensor]:
    input, states = call.input, call.states
    if any_autocast() and autocast_is_on("cpu"):
        input, *states = (t.float() if is_cast(t) else t for t in (input, *states))
    if has_tangent([input, *states]):  # inference_mode skips the operator's own test
        raise RuntimeError(NO_GRADIENT)
    if not states and torch.compiler.is_exporting():
        states = initial_states(replace(call, input=input))  # AOTInductor would turn [] into None
    results: list[Tensor] = ops.frozen_rnn.default(
        *(packed, input, states, call.batch_sizes, call.lengths, call.resets),
        *(call.cell, call.hidden_size, call.num_layers, call.bidirectional, call.proj_size),
    )
    return results


def _short_call(op: Any, module: Any, input: Any, hx: Any, is_lstm: bool, rank: int) -> Any:
    """The results of a plain, valid call. For any other, the long way names what is wrong."""
    h, c = hx, None
    if is_lstm and hx is not None:
        if type(hx) is not tuple or len(hx) != 2 or hx[0] is None or hx[1] is None:
            return None
        h, c = hx
    tensors = (input, h, c)
    if input is None or not is_plain(tensors) or needs_gradient(tensors):
        return None
    try:
        if rank == 3 and module.batch_first:
            results = op(module._buffers[BUFFER], input.transpose(0, 1), h, c)
            results[0] = results[0].transpose(0, 1)
            return results
        return op(module._buffers[BUFFER], input, h, c)
    except (RuntimeError, IndexError):
        return None


def short_layer_call(layer: Any, input: Any, hx: Any) -> Any:
    """For a full batch. A step's arithmetic can take less time than the general path's Python."""
    if layer.training or type(input) is not Tensor or input.dim() != 3:
        return None
    is_lstm = layer.mode == "LSTM"
    results = _short_call(_layer, layer, input, hx, is_lstm, 3)
    return results and (results[0], (results[1], results[2]) if is_lstm else results[1])


def run_frozen_cell(module: Any, cell: str, input: Any, hx: Any) -> Any:
    is_lstm = cell == "lstm"
    states = None
    if type(input) is Tensor and input.dim() == 2:
        states = _short_call(_cell, module, input, hx, is_lstm, 2)
    states = states or _cell_as_a_layer(module, cell, input, inputs.state_list(hx, 1 + is_lstm))
    return (states[0], states[1]) if is_lstm else states[0]


def _cell_as_a_layer(module: Any, cell: str, input: Any, states: list[Tensor]) -> list[Tensor]:
    if not isinstance(input, Tensor):
        raise TypeError(f"input: expected a Tensor, got {type(input).__name__}")
    if input.dim() not in (1, 2):
        raise ValueError(f"input: expected 1 or 2 dimensions, got shape {list(input.shape)}")
    expected = [*input.shape[:-1], module.hidden_size]
    for tensor in (input, *states):
        inputs.check_dense("input" if tensor is input else "hx", tensor)
    for state in states:
        if not is_tracing() and list(state.shape) != expected:
            raise RuntimeError(f"hx: expected shape {expected}, got {list(state.shape)}")
    lead: Any = (None,) * (3 - input.dim())
    call = cell_call(module, cell, input[lead], [state[lead] for state in states], [])
    finals = run_frozen(module.packed_weights, call)[1:]
    return [state[0] if input.dim() == 2 else state[0, 0] for state in finals]
