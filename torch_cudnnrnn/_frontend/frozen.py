"""Layers and cells whose weights have been packed for inference.

They keep their class, but `_is_prepacked` is set and one buffer of bytes replaces their parameters.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.arguments import Call
from .._core.call import Layout, initial_states, plain_call, replace
from .._core.listening import is_listening
from .._core.native import ops
from .._core.precisions import PRECISIONS
from .._core.private import any_autocast, autocast_is_on, is_tracing, quick_call
from .._core.tangents import has_tangent
from .._ops.autocast import is_cast
from .._ops.frozen import NO_GRADIENT
from . import inputs, route

_HEADER_BYTES, _FORMAT_BYTE, _MAGIC = 128, 8, b"crfrozn"
_WITH_TABLE = _MAGIC + b"2"  # The format of each matrix then follows the header.
BUFFER = "packed_weights"
# Attributes that the packed weights have taken in, so that a new value would have no effect.
_BUILT_IN = re.compile(
    r"(weight|bias)_(ih|hh|hr)(_l\d+(_reverse)?)?|cell_clip|clip_nan|mode|nonlinearity"
    r"|input_size|hidden_size|num_layers|bidirectional|proj_size|bias|input_mode"
)

_cell = quick_call(ops.frozen_cell.default)


def pack(call: Call, precision: str, formats: Sequence[str]) -> Tensor:
    """`formats` are those of its matrices."""
    needs_table = {*formats} != {precision} or call.skip_input  # which version 1 lacks
    numbers = [*map(PRECISIONS.index, formats)] if needs_table else []
    packed: Tensor = ops.pack_weights.default(*call, PRECISIONS.index(precision), numbers)
    return packed


def cell_call(
    module: Any, cell: str, input: Tensor, states: list[Tensor], weights: list[Tensor]
) -> Call:
    """Describes a cell's call as that of a stack of one layer."""
    layout = Layout(cell, 1, module.hidden_size, module.input_size, False, 0, False)
    return replace(plain_call(layout, input, states, weights), bias=len(weights) > 2)


def is_built_in(name: str) -> bool:
    return _BUILT_IN.fullmatch(name) is not None


def _header(packed: Tensor) -> bytes | None:
    """Returns None for a buffer that is yet to be filled."""
    if packed.is_meta or packed.dtype != torch.uint8 or packed.dim() != 1:
        return None
    header = bytes(packed[:_HEADER_BYTES].tolist())
    return header if header.startswith(_MAGIC) else None


def formats_of(module: Any, count: int) -> list[str]:
    """Gives that of each of its `count` matrices."""
    packed = module._buffers[BUFFER]
    if not (_header(packed) or b"").startswith(_WITH_TABLE):
        return [precision_of(module)] * count
    return [PRECISIONS[number] for number in packed[_HEADER_BYTES:][:count].tolist()]


def describe(module: Any, matrices: Sequence[str]) -> str:
    """Returns the words that a frozen module adds to its repr."""
    packed = module._buffers[BUFFER]
    if type(packed) is not Tensor or not _header(packed):
        return ", frozen"
    precision, formats = precision_of(module), formats_of(module, len(matrices))
    others = [f"{name} in {f}" for name, f in zip(matrices, formats, strict=True) if f != precision]
    return f", frozen={precision!r}" + (f" ({', '.join(others)})" if others else "")


def precision_of(module: Any) -> str:
    if (header := _header(module._buffers[BUFFER])) is None:
        raise RuntimeError("its buffer is yet to be filled, and so has no precision")
    return PRECISIONS[header[_FORMAT_BYTE]]


def make_room(module: Any, given: Any, empty_call: Call) -> str | None:
    """Resizes the buffer for a state dict's weights, or says why they are not this layer's.

    Under "int8" the size depends on the weights, and another precision's may have the same.
    """
    own = module._buffers[BUFFER]
    if not isinstance(given, Tensor) or given.is_meta:
        return None  # Torch's own loading reports these.
    theirs, ours, version = _header(given), _header(own), len(_WITH_TABLE)
    if not theirs or (ours and ours[version:] != theirs[version:]):
        return "expected those of a layer like this one, frozen at the same precision, got others"
    if given.shape != own.shape and theirs[_FORMAT_BYTE] == PRECISIONS.index("int8"):
        try:
            run_frozen(given.cpu(), empty_call)
        except RuntimeError as error:
            return str(error).removeprefix(f"{BUFFER}: ")
        module._buffers[BUFFER] = given.to(own.device, copy=True)
    return None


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


def run_frozen_cell(module: Any, cell: str, input: Any, hx: Any) -> Any:
    is_lstm, states = cell == "lstm", None
    if is_listening():
        route.note_route(route.FROZEN, "it is frozen")
    if route.fits_frozen_operator(input, 2, hx, is_lstm):
        h, c = hx if is_lstm and hx is not None else (hx, None)
        try:  # noqa: SIM105  (contextlib.suppress would add to every small step's time)
            states = _cell(module._buffers[BUFFER], input, h, c)
        except (RuntimeError, IndexError):
            pass  # The call is malformed, and the general path says how.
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
