"""Plain eager calls, which reach the C++ driver through one dispatch rather than three."""

from torch import Tensor

from .._core.arguments import Call
from .._core.native import ops
from .._ops.autograd import run_with_gradients
from .._ops.watchers import needs_gradient
from . import kernels, mappings


def with_steps_on_host(call: Call) -> Call:
    """Downloading lengths and resets this early puts the copies that backward keeps on the host."""
    try:
        return mappings.with_steps_on_host(call)
    except NotImplementedError:  # One of them has no data, and validation says which.
        ops.check.default(*call)
        raise


def run(call: Call) -> list[Tensor]:
    try:
        call = mappings.with_steps_on_host(call)
        if needs_gradient([*call.weights, call.input, *call.states]):
            return run_with_gradients(call)
        return kernels.run_inference(call)
    except NotImplementedError:
        ops.check.default(*call)
        raise
