"""Single cuDNN calls on full or packed batches, and what their errors mean."""

import re
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from .._core.arguments import BackwardArguments, Call
from .._core.native import ops
from . import clipping, runtime
from .homes import has_zeros_for_biases

CELLS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# cudnnRNNAlgo_t
CODES = {"standard": 0, "persist_static": 1, "persist_dynamic": 2, "persist_static_small_h": 3}
NAMES = {code: name for name, code in CODES.items()}
STANDARD = CODES["standard"]

_REFUSALS = ("CUDNN_STATUS_NOT_SUPPORTED", "CUDNN_STATUS_BAD_PARAM", "cudnnGetRNNWeightParams gave")
_FAILED_ALLOCATION = re.compile(r"failed to allocate (\d+) bytes")
_forward, _backward = ops.cudnn_forward.default, ops.cudnn_backward.default


class Choice(NamedTuple):
    algorithm: int
    math_type: int


def is_refusal(error: RuntimeError) -> bool:
    """Whether cuDNN will not serve such a call, as opposed to failing on this occasion."""
    return any(sign in str(error) for sign in _REFUSALS)


def forward(call: Call, choice: Choice, least_reserve: int | None) -> list[Tensor]:
    """The results, and a reserve of at least that many bytes unless it is None."""
    clips, ours = call.clip_min is not None, 0
    if clips and least_reserve is not None:
        ops.check.default(*call)
        ours = clipping.mask_bytes(call)
    try:
        zeros = not call.bias and has_zeros_for_biases(call)
        results: list[Tensor] = _forward(*call, *choice, least_reserve, zeros, ours)
    except RuntimeError as error:
        _raise_with_cause(error, call.input.device)
    if clips:
        clipping.clip_last_memory(call, results)
    return results


def backward(
    call: Call,
    given: BackwardArguments,
    choice: Choice,
    keep_reserve: bool = False,
    as_views: bool = True,
) -> list[Tensor]:
    if call.clip_min is not None:
        ops.check_backward.default(*call, *given)
        given = clipping.for_cudnn(call, given)
    try:
        zeros = not call.bias and has_zeros_for_biases(call)
        grads: list[Tensor] = _backward(*call, *given, *choice, keep_reserve, as_views, zeros)
    except RuntimeError as error:
        _raise_with_cause(error, call.input.device)
    return grads


def results_and_gradients(call: Call, choice: Choice, training: bool) -> list[Tensor]:
    """Checks and timings use it. In training, gradients of half the results' squares follow."""
    results = forward(call, choice, 0 if training else None)
    if not training:
        return results
    reserve, grad_c = results.pop(), results[2] if len(results) > 2 else None
    given = BackwardArguments(results[0], reserve, results[0], results[1], grad_c, True, True, True)
    return results + backward(call, given, choice)


def _raise_with_cause(error: RuntimeError, device: torch.device) -> NoReturn:
    """The stable ABI does not say why an allocation failed, so torch is asked to repeat it."""
    failed = _FAILED_ALLOCATION.search(str(error))
    if not failed:
        raise error
    try:
        torch.empty(int(failed[1]), dtype=torch.uint8, device=device)
        if not runtime.capturing_graph(device):
            runtime.wait_for(device)  # a cached block would hide that the device has failed
    except RuntimeError as cause:
        raise cause from None
    raise torch.OutOfMemoryError(
        f"CUDA out of memory. It {failed.string[failed.start() :]}, "
        "which fits only without the call's other tensors."
    ) from None
