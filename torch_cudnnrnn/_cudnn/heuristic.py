"""Which algorithm may serve a call, and which one torch.nn would pick (get_algo in its RNN.cpp)."""

import torch

from .._core.arguments import Call
from .._core.call import batch_size, step_count
from .._core.cells import CELLS
from . import runtime

RAGGED = "sequences of different lengths (lengths, resets or packed input)"
SMALL_H = "persist_static_small_h"


def obstacle(name: str, call: Call, training: bool) -> str | None:
    """What is known to rule an algorithm out. The GPU may still refuse one that passes."""
    if name == "standard":
        return None
    if is_ragged(call):
        return RAGGED
    if call.proj_size:
        return "proj_size"
    if call.input.dtype == torch.float64 and name != "persist_dynamic":
        return "float64"
    if name == SMALL_H and call.hidden_size > (limit := _small_h_limit(call, training)):
        return f"hidden_size={call.hidden_size}: its limit here is {limit}"
    return None


def _small_h_limit(call: Call, training: bool) -> int:
    return (128 if training else 192) * (2 if CELLS[call.cell].gates == 1 else 1)


def fits_small_h(call: Call, training: bool) -> bool:
    """Whether the kernel for small layers would take the call as a full batch."""
    return (
        call.hidden_size <= _small_h_limit(call, training)
        and not call.proj_size
        and call.input.dtype != torch.float64
        and runtime.gpu(call.input.device).major >= 6
    )


def is_ragged(call: Call) -> bool:
    """Equal lengths lie in memory as a full batch does. Any answer will do for a malformed call."""
    sizes = call.batch_sizes
    if sizes is None or not call.states:
        return False
    return call.input.shape[:-1].numel() != sizes.numel() * call.states[0].shape[1:2].numel()


def likely_fastest(call: Call, training: bool) -> str:
    gpu, half = runtime.gpu(call.input.device), call.input.dtype == torch.float16
    if fits_small_h(call, training) and not is_ragged(call):
        return SMALL_H
    if half and not obstacle("persist_static", call, training) and _static_pays(call, gpu):
        return "persist_static"
    return "standard"


def _static_pays(call: Call, gpu: runtime.Gpu) -> bool:
    hidden, batch, steps = call.hidden_size, batch_size(call), step_count(call)
    if call.num_layers > 1 or call.bidirectional or batch > 128 or batch % 8:
        return False
    if hidden > 1024 or hidden % 128 or call.input.shape[-1] % 128:
        return False
    if gpu.major == 7:
        least_steps = 10 if batch <= 32 else 20 if batch <= 96 else 40
        return gpu.minor != 5 and batch in (8, 16, 32, 48, 64, 96, 128) and steps >= least_steps
    if gpu.major < 7 or gpu.minor == 6 or gpu.multiprocessors < 98 or call.cell == "gru":
        return False
    return call.cell == "lstm" or batch < 96 or hidden < 896
