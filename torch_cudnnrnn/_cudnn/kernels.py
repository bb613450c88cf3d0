"""`rnn`, `rnn_forward` and `rnn_backward` for CUDA tensors."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._core import private
from .._core.arguments import BACKWARD_END, CALL_LENGTH, BackwardArguments, Call, split_backward
from .._core.call import result_shapes, wanted_shapes
from .._core.listening import is_listening, note
from .._core.native import ops
from . import algorithms, driver, runtime
from .detours import detour_gradients, find_detour, take_without_gradients
from .driver import STANDARD, Choice
from .mappings import Unchanged, checked_mapping_for, is_regular, mapping_for, with_steps_on_host

Kernel = Callable[..., list[Tensor]]

# What became of the reserve. It is dropped when cuDNN wants more than a traced graph allowed for.
FILLED, DROPPED, DETOURED = range(3)
_RESERVE_ALIGNMENT = 256
HOST_RESERVED_LENGTH = 20


class HostReserved(NamedTuple):
    """What backward must know of its forward, kept on the host so that reading it never waits."""

    reserve: int
    reserve_bytes: int
    algorithm: int
    math_type: int
    # Where each cuDNN call's part of the reserve starts. 65,535 steps make at most 16 calls.
    starts: list[int]

    def as_tensor(self) -> Tensor:
        values = [*self[:-1], *self.starts]
        padding = [self.reserve_bytes] * (HOST_RESERVED_LENGTH - len(values))
        return torch.from_numpy(np.array(values + padding, np.int64))


def _read_host_reserved(tensor: Tensor | None, backward: BackwardArguments) -> HostReserved:
    if tensor is None:
        raise RuntimeError("host_reserved: expected a tensor, got None")
    if tensor.shape != (HOST_RESERVED_LENGTH,) or tensor.dtype != torch.int64:
        raise RuntimeError(
            f"host_reserved: expected {HOST_RESERVED_LENGTH} int64 values from rnn_forward, "
            f"got {tensor.dtype} of shape {list(tensor.shape)}"
        )
    reserve, size, algorithm, math_type, *starts = tensor.tolist()
    if backward.reserve_space.shape != (size,):
        raise RuntimeError(
            f"reserve_space: expected {size} bytes, got shape {list(backward.reserve_space.shape)}"
        )
    return HostReserved(reserve, size, algorithm, math_type, starts)


def _empty_reserve(call: Call, size: int | None) -> Tensor:
    return call.input.new_empty(size or 0, dtype=torch.uint8)


def _one_forward(call: Call, choice: Choice, reserve: int | None) -> tuple[list[Tensor], Choice]:
    try:
        results = driver.forward(call, choice, reserve)
    except RuntimeError as error:
        if not algorithms.can_give_up(call, choice, reserve is not None, error):
            raise
    else:
        if is_listening():
            reason = algorithms.reason_for(call, choice, reserve is not None)
            note(f"cuDNN's algorithm is '{driver.NAMES[choice.algorithm]}', since {reason}.")
        return results, choice
    return _one_forward(call, Choice(STANDARD, choice.math_type), reserve)


def _forward(
    call: Call, math_type: int, least_reserve: int | None
) -> tuple[list[Tensor], list[Tensor], Choice]:
    """Returns the results, any reserve of each cuDNN call, and how those calls were made."""
    mapping, training = checked_mapping_for(call), least_reserve is not None
    calls, choice = mapping.calls, Choice(STANDARD, math_type)
    if calls[0].input.numel() == 0:
        results = [[call.input.new_empty(shape) for shape in result_shapes(calls[0])]]
        return mapping.unpack_results(results), [_empty_reserve(call, least_reserve)], choice
    settled = None if calls[0] is call else algorithms.settled(calls[0], training)
    choice = settled or Choice(algorithms.choose(calls, math_type, training), math_type)
    least, results = 0 if training and len(calls) > 1 else least_reserve, []
    for each in calls:  # Where there are several, all take the standard algorithm.
        found, choice = _one_forward(each, choice, least)
        results.append(found)
    if not settled:
        algorithms.settle(calls[0], training, choice)
    reserves = [found.pop() for found in results if training]
    return mapping.unpack_results(results), reserves, choice


def _one_reserve(call: Call, parts: list[Tensor], size: int | None) -> tuple[Tensor, list[int]]:
    """Lays the parts end to end in at least `size` bytes, and says where each starts."""
    if len(parts) == 1:
        return parts[0], [0]
    starts = [0]
    for part in parts:
        starts.append(starts[-1] + len(part) + -len(part) % _RESERVE_ALIGNMENT)
    reserve = _empty_reserve(call, max(starts.pop(), size or 0))
    for start, part in zip(starts, parts, strict=True):
        reserve[start : start + len(part)] = part
    return reserve, starts


def run_inference(call: Call, pads: bool | None = None) -> list[Tensor]:
    if choice := algorithms.settled(call, False):
        return _one_forward(call, choice, None)[0]
    call, math_type = with_steps_on_host(call), runtime.math_type(call.input.dtype)
    if detour := find_detour(call, math_type, False, pads):
        return take_without_gradients(detour, call, run_inference)
    return _forward(call, math_type, None)[0]


def run_forward(call: Call, size: int | None) -> list[Tensor]:
    if size is not None and size < 0:
        raise RuntimeError(f"reserve_bytes: expected at least 0, got {size}")
    if choice := algorithms.settled(call, True):
        results, choice = _one_forward(call, choice, size or 0)
        reserves = [results.pop()]
    else:
        call, math_type = with_steps_on_host(call), runtime.math_type(call.input.dtype)
        if detour := find_detour(call, math_type, training=True):
            host = HostReserved(DETOURED, size or 0, 0, 0, [])
            results = take_without_gradients(detour, call, run_inference)
            return [*results, _empty_reserve(call, size), host.as_tensor()]
        results, reserves, choice = _forward(call, math_type, size or 0)
    state, (reserve, starts) = FILLED, _one_reserve(call, reserves, size)
    if size is not None and reserve.numel() > size:
        state, reserve = DROPPED, _empty_reserve(call, size)
    host = HostReserved(state, reserve.numel(), *choice, starts)
    return [*results, reserve, host.as_tensor()]


def _one_backward(
    call: Call,
    backward: BackwardArguments,
    host: HostReserved,
    index: int,
    keep: bool,
    as_views: bool,
) -> list[Tensor]:
    if call.input.numel() == 0:
        return [call.input.new_zeros(shape) for shape in wanted_shapes(call, backward)]
    choice = Choice(host.algorithm, host.math_type)
    if host.reserve == DROPPED:
        (output, *_, reserve), choice = _one_forward(call, choice, 0)
        backward, keep = backward._replace(output=output, reserve_space=reserve), False
    elif start := host.starts[index]:
        backward = backward._replace(reserve_space=backward.reserve_space[start:])
    try:
        return driver.backward(call, backward, choice, keep, as_views)
    except RuntimeError as error:
        if not algorithms.can_give_up(call, choice, True, error):
            raise
    again = host._replace(reserve=DROPPED, algorithm=STANDARD)
    return _one_backward(call, backward, again, index, keep, as_views)


def run_backward(
    call: Call, backward: BackwardArguments, host_reserved: Tensor, sole_user: bool, as_views: bool
) -> list[Tensor]:
    if backward.output is None:
        raise RuntimeError("output: expected a tensor, got None")
    call, host = with_steps_on_host(call), _read_host_reserved(host_reserved, backward)
    regular = is_regular(call)
    if host.reserve != FILLED or not regular:
        ops.check_backward.default(*call, *backward)
    if host.reserve == DETOURED:
        return detour_gradients(call, backward)
    mapping = Unchanged(call) if regular else mapping_for(call)
    keep = not sole_user or private.graph_is_kept()
    parts = enumerate(zip(mapping.calls, mapping.pack_backward(backward), strict=True))
    return mapping.unpack_gradients(
        backward, [_one_backward(*part, host, i, keep, as_views) for i, part in parts]
    )


def rnn(*arguments: Any) -> list[Tensor]:
    return run_inference(Call(*arguments))


def rnn_forward(*arguments: Any) -> list[Tensor]:
    return run_forward(Call(*arguments[:CALL_LENGTH]), arguments[CALL_LENGTH])


def rnn_backward(*arguments: Any) -> list[Tensor]:
    # The dispatcher leaves out a last argument that has its default.
    return run_backward(*split_backward(arguments), any(arguments[BACKWARD_END + 2 :]))


def _with_clear_errors(kernel: Kernel) -> Kernel:
    @functools.wraps(kernel)
    def run(*arguments: Any) -> list[Tensor]:
        try:
            return kernel(*arguments)
        except AttributeError:
            # The dispatcher lets None stand for any tensor; validation names the culprit.
            ops.check.default(*arguments[:CALL_LENGTH])
            if kernel is rnn_backward:
                ops.check_backward.default(*arguments[:BACKWARD_END])
            raise

    return run


KERNELS = {k.__name__: _with_clear_errors(k) for k in (rnn, rnn_forward, rnn_backward)}
