"""Makes our clipping out of cuDNN's.

We clip each new c. cuDNN clips c wherever it reads it: so the initial one too, and not the last
that it returns. Between those two the functions agree.
"""

import torch
from torch import Tensor

from .._core.arguments import BackwardArguments, Call
from .._core.call import batch_size, state_shapes
from .._reference.cells import clip, plain
from . import runtime

_ALIGNMENT = 256


def mask_bytes(call: Call) -> int:
    """The reserve starts with a flag for each element of the last c: whether it was kept."""
    passes, batch, units = state_shapes(call, batch_size(call))[1]
    return -(-passes * batch * units // _ALIGNMENT) * _ALIGNMENT


def _mask_in(reserve: Tensor, like: Tensor) -> Tensor:
    return reserve[: like.numel()].view(torch.bool).view(like.shape)


def clip_last_memory(call: Call, results: list[Tensor]) -> None:
    """Takes cuDNN's results, with the reserve if there is one."""
    unclipped = results[2]
    if call.clip_nan:
        results[2] = clip(unclipped, plain(call))
    else:
        results[2] = unclipped.clamp(call.clip_min, call.clip_max)
    if len(results) > 3:
        torch.eq(results[2], unclipped, out=_mask_in(results[3], unclipped))


def for_cudnn(call: Call, given: BackwardArguments) -> BackwardArguments:
    grad, reserve = given.grad_c, given.reserve_space
    if call.states:
        runtime.start_blas(call.input.device)  # See may_clip_on_entry.
    if grad is not None:
        grad = torch.where(_mask_in(reserve, grad), grad, 0)
    return given._replace(grad_c=grad, reserve_space=reserve[mask_bytes(call) :])


def clips_zero(call: Call) -> bool:
    return call.clip_min is not None and not call.clip_min <= 0 <= call.clip_max  # type: ignore[operator]


def may_clip_on_entry(call: Call, training: bool) -> bool:
    """The call must be valid. It waits for the device if an initial state is given."""
    if not call.states:
        return clips_zero(call)
    if runtime.capturing_graph(call.input.device):
        return True
    runtime.start_blas(call.input.device)  # This call may be the warm-up for such a graph.
    memory = call.states[1]
    # cuDNN does not say whether a value on a bound passes its gradient on, as ours must.
    # Inside an operator, nothing shows whether that gradient will be asked for.
    if training and (memory.requires_grad or not torch.is_grad_enabled()):
        inside = (memory > call.clip_min) & (memory < call.clip_max)  # type: ignore[operator]
    else:
        inside = memory.detach().clamp(call.clip_min, call.clip_max) == memory
    return not runtime.download(inside.all())
