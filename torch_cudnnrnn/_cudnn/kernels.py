"""`rnn`, `rnn_forward` and `rnn_backward` for CUDA tensors."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _private
from .._call import CALL_LENGTH, Backward, Call, result_shapes, split_backward, wanted_shapes
from .._native import ops
from . import algorithms, runtime
from .detours import detour_gradients, find_detour, run_detour
from .stretches import Stretches

# What became of the reserve. It is dropped when cuDNN wants more than a traced graph allowed for.
FILLED, DROPPED, DETOURED = range(3)


class HostReserved(NamedTuple):
    """What backward must know of its forward, kept on the host so that reading it never waits."""

    reserve: int
    reserve_bytes: int
    algorithm: int
    math_type: int


def _stretches(call: Call) -> Stretches | None:
    if call.lengths is None and call.resets is None and call.input.numel() > 0:
        return None
    ops.check.default(*call)
    return Stretches(call)


def _no_reserve(call: Call, size: int | None) -> Tensor:
    return call.input.new_empty(size or 0, dtype=torch.uint8)


def _forward(call: Call, least_reserve: int | None) -> tuple[list[Tensor], list[Tensor], int, int]:
    """Returns the results, the reserve if one was asked for, the algorithm and the math type."""
    stretches = _stretches(call)
    packed = stretches.call if stretches else call
    training = least_reserve is not None
    algorithm, math_type = algorithms.STANDARD, runtime.math_type(call.input.dtype)
    if packed.input.numel() == 0:
        results = [packed.input.new_empty(shape) for shape in result_shapes(packed)]
        reserve = [_no_reserve(call, least_reserve)] if training else []
    else:
        algorithm = algorithms.choose(packed, math_type, training)
        results = ops.cudnn_forward.default(*packed, algorithm, math_type, least_reserve)
        reserve = [results.pop()] if training else []
    return (
        stretches.unpack_results(results) if stretches else results,
        reserve,
        algorithm,
        math_type,
    )


def rnn(*arguments: Any) -> list[Tensor]:
    call = Call(*arguments)
    detour = find_detour(call, training=False)
    return run_detour(detour, call) if detour else _forward(call, None)[0]


def rnn_forward(*arguments: Any) -> list[Tensor]:
    call, size = Call(*arguments[:CALL_LENGTH]), arguments[CALL_LENGTH]
    if size is not None and size < 0:
        raise RuntimeError(f"reserve_bytes: expected at least 0, got {size}")
    detour = find_detour(call, training=True)
    if detour:
        results, reserve = run_detour(detour, call), _no_reserve(call, size)
        state, algorithm, math_type = DETOURED, 0, 0
    else:
        results, (reserve,), algorithm, math_type = _forward(call, size or 0)
        state = FILLED
        if size is not None and reserve.numel() > size:
            state, reserve = DROPPED, _no_reserve(call, size)
    host = HostReserved(state, reserve.numel(), algorithm, math_type)
    return [*results, reserve, torch.tensor(host, dtype=torch.int64, device="cpu")]


def _read_host_reserved(tensor: Tensor, backward: Backward) -> HostReserved:
    length = len(HostReserved._fields)
    if tensor.shape != (length,) or tensor.dtype != torch.int64:
        raise RuntimeError(
            f"host_reserved: expected {length} int64 values from rnn_forward, "
            f"got {tensor.dtype} of shape {list(tensor.shape)}"
        )
    host = HostReserved(*tensor.tolist())
    if backward.reserve_space.numel() != host.reserve_bytes:
        raise RuntimeError(
            f"reserve_space: expected {host.reserve_bytes} bytes, got {backward.reserve_space.numel()}"
        )
    return host


def rnn_backward(*arguments: Any) -> list[Tensor]:
    call, backward, host_reserved = split_backward(arguments)
    host = _read_host_reserved(host_reserved, backward)
    if host.reserve != FILLED or call.lengths is not None or call.resets is not None:
        ops.check_backward.default(*call, *backward)
    if host.reserve == DETOURED:
        return detour_gradients(call, backward)

    stretches = _stretches(call)
    packed = stretches.call if stretches else call
    given = stretches.pack_backward(backward) if stretches else backward
    if packed.input.numel() == 0:
        grads = [packed.input.new_zeros(shape) for shape in wanted_shapes(packed, given)]
    else:
        choice = (host.algorithm, host.math_type)
        if host.reserve == DROPPED:
            output, *_, reserve = ops.cudnn_forward.default(*packed, *choice, 0)
            given = given._replace(output=output, reserve_space=reserve)
        keep_reserve = host.reserve == FILLED and _private.graph_is_kept()
        grads = ops.cudnn_backward.default(*packed, *given, *choice, keep_reserve)
    return stretches.unpack_gradients(backward, grads) if stretches else grads


KERNELS = {"rnn": rnn, "rnn_forward": rnn_forward, "rnn_backward": rnn_backward}
