"""The CUDA kernels of the three operators.

The library built from csrc/cudnn makes single cuDNN calls on full or packed batches. This package
reads torch's switches, which the stable ABI cannot, and brings every other call into that form.
"""

from .._core.back_ends import BACK_ENDS, BackEnd
from .._core.native import library
from .kernels import HOST_RESERVED_LENGTH, KERNELS, run_backward, run_forward
from .reserve_bound import reserve_bound

CUDNN = BackEnd(
    reserve_bound,
    HOST_RESERVED_LENGTH,
    backward_reads_output=True,
    computes_in_half=True,
    forward=run_forward,
    backward=run_backward,
)


def register() -> None:
    BACK_ENDS["cuda"] = CUDNN
    for name, kernel in KERNELS.items():
        library.impl(name, kernel, "CUDA")
