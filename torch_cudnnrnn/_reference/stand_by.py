"""Running a call without a native back end."""

import functools
import warnings

import torch
from torch import Tensor

from .._core.arguments import Call
from .._core.call import initial_states, map_differentiable
from .._core.native import ops
from .._core.private import compiling, is_tracing
from .rnn import reference

TORCH_CELLS = ("lstm", "gru", "rnn_tanh", "rnn_relu")


@functools.cache
def warn_off_cudnn(reason: str) -> None:
    """Warns once for each reason."""
    warnings.warn(f"torch_cudnnrnn is taking a slower path than cuDNN: {reason}", stacklevel=2)


def checked_reference(call: Call) -> list[Tensor]:
    if not compiling():
        if call.input.is_cuda and call.input.is_complex():
            warn_off_cudnn("cuDNN has no complex dtypes")
        ops.check.default(*call)
    return reference(call)


def torch_can_express(call: Call) -> bool:
    return (
        call.cell in TORCH_CELLS
        and call.lengths is None
        and call.resets is None
        and call.clip_min is None
        and not call.skip_input
        and call.proj_size != call.hidden_size
    )


def without_back_end(call: Call) -> list[Tensor]:
    """Runs torch's own kernels where they can express the call, and otherwise the reference."""
    if call.input.is_complex() or not torch_can_express(call):
        return checked_reference(call)
    if not compiling():
        ops.check.default(*call)
    call = map_differentiable(call, Tensor.contiguous)  # Torch's cuDNN path takes nothing else.
    states = initial_states(call)
    hx = states if call.cell == "lstm" else states[0]
    for_backward = torch.is_grad_enabled() or is_tracing()  # A trace is checked under no_grad.
    options = (call.bias, call.num_layers, 0.0, for_backward, call.bidirectional)
    kernel = getattr(torch, call.cell)
    if call.batch_sizes is None:
        return list(kernel(call.input, hx, call.weights, *options, False))
    return list(kernel(call.input, call.batch_sizes, hx, call.weights, *options))
