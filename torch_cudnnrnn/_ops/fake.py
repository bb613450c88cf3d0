"""Shapes without data: for torch.compile, torch.export and the meta device."""

from typing import Any

import torch
from torch import Tensor

from .._core.arguments import CALL_LENGTH, Call, split_backward
from .._core.back_ends import back_end
from .._core.call import batch_size, differentiable, result_shapes, state_shapes, wanted_shapes
from .._core.cells import CELLS
from . import frozen
from .cache_tag import tag_compile_caches


def _checked(call: Call) -> Call:
    """The real kernel checks everything, but on the meta device none ever runs."""
    if call.cell not in CELLS:
        raise RuntimeError(f"cell: expected one of {', '.join(CELLS)}, got {call.cell!r}")
    packed = call.batch_sizes is not None
    if call.input.dim() != (2 if packed else 3):
        raise RuntimeError(f"input: expected {3 - packed} dimensions, got {call.input.dim()}")
    if packed and not call.states:
        raise RuntimeError("states: expected initial states with packed input, got none")
    # One meta tensor sends the whole call here, and its results would be uninitialised memory.
    for tensor in differentiable(call):
        if tensor.device != call.input.device:
            raise RuntimeError(
                f"weights and hx: expected the input's device {call.input.device}, "
                f"got {tensor.device}"
            )
    for name in ("batch_sizes", "lengths", "resets"):
        _check_has_data(name, getattr(call, name), call)

    width = call.hidden_size if call.skip_input else call.weights[0].shape[-1]
    if call.input.shape[-1] != width:
        raise RuntimeError(
            f"input.size(-1) must be equal to input_size. "
            f"Expected {width}, got {call.input.shape[-1]}"
        )
    for state, shape in zip(call.states, state_shapes(call, batch_size(call)), strict=False):
        if not packed and state.shape != shape:
            raise RuntimeError(f"hx: expected shape {list(shape)}, got {list(state.shape)}")
    return call


def _check_has_data(name: str, value: object, call: Call) -> None:
    if isinstance(value, Tensor) and value.is_meta and not call.input.is_meta:
        raise RuntimeError(f"{name}: expected a tensor with data, got one on the meta device")


def _rnn(*arguments: Any) -> list[Tensor]:
    tag_compile_caches()  # Dynamo comes here on the compiling thread, before any cache is read
    call = _checked(Call(*arguments))
    return [call.input.new_empty(shape) for shape in result_shapes(call)]


def _rnn_forward(*arguments: Any) -> list[Tensor]:
    call, size = Call(*arguments[:CALL_LENGTH]), arguments[CALL_LENGTH]
    results, target = _rnn(*call), back_end(call.input)
    size, length = target.reserve_bytes(call) if size is None else size, target.host_reserved_length
    reserve = call.input.new_empty(size, dtype=torch.uint8)
    return [*results, reserve, call.input.new_empty(length, dtype=torch.int64, device="cpu")]


def _rnn_backward(*arguments: Any) -> list[Tensor]:
    call, backward, host_reserved, _ = split_backward(arguments)
    _checked(call)
    for name, value in {**backward._asdict(), "host_reserved": host_reserved}.items():
        _check_has_data(name, value, call)
    return [call.input.new_empty(shape) for shape in wanted_shapes(call, backward)]


def _check(*arguments: Any) -> None:
    _checked(Call(*arguments))


KERNELS: dict[str, Any] = {
    "rnn": _rnn,
    "rnn_forward": _rnn_forward,
    "rnn_backward": _rnn_backward,
    "frozen_rnn": frozen.shapes,
    "check": _check,
    "snapshot": lambda tensor: torch.empty_like(tensor),
    "refuse_gradient": lambda grad, like, message=None: torch.empty_like(like),
}
