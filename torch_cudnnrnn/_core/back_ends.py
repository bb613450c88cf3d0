"""What the operators must know of the back end that a call will reach."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from .arguments import BackwardArguments, Call
from .call import directions
from .native import ops


class BackEnd(NamedTuple):
    reserve_bytes: Callable[[Call], int]  # A traced graph allocates this much.
    host_reserved_length: int
    backward_reads_output: bool
    computes_in_half: bool
    # Torch.nn often keeps only a copy of the input there, so programs may write to theirs.
    copies_inputs: bool = False
    # The kernels of rnn_forward and rnn_backward, where they are Python functions. A call that
    # nothing watches goes straight to them.
    forward: Callable[[Call, int | None], list[Tensor]] | None = None
    backward: Callable[[Call, BackwardArguments, Tensor, bool, bool], list[Tensor]] | None = None


def _engine_reserve_bytes(call: Call) -> int:
    sizes = (call.hidden_size, call.proj_size, call.num_layers, directions(call))
    per_row: int = ops.cpu_reserve_per_row.default(call.cell, *sizes)
    rows = call.input.shape[0] * (call.input.shape[1] if call.batch_sizes is None else 1)
    return rows * per_row * max(call.input.dtype.itemsize, 4)


# The cuDNN back end adds itself as "cuda". On other devices only shapes are asked of the operators,
# and autocast has its usual effect.
BACK_ENDS = {
    "cpu": BackEnd(
        _engine_reserve_bytes,
        0,
        backward_reads_output=False,
        computes_in_half=False,
        copies_inputs=True,
    ),
    "other": BackEnd(_engine_reserve_bytes, 0, backward_reads_output=False, computes_in_half=True),
}


def back_end(input: Tensor) -> BackEnd:
    return BACK_ENDS["cpu" if input.is_cpu else "cuda" if input.is_cuda else "other"]
