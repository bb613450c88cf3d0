"""Plain eager calls, which reach the C++ driver through one dispatch rather than three."""

from torch import Tensor

from .._core.arguments import Call
from .._core.back_ends import back_end
from .._core.native import ops
from .._ops.autograd import run_with_gradients
from .._ops.call_template import tensors_of
from .._ops.watchers import is_unwatched, needs_gradient
from . import kernels, mappings


def serves(call: Call) -> bool:
    input = call.input
    return (
        back_end(input).forward is not None
        and (input.is_cuda or input.is_cpu)
        and is_unwatched(tensors_of(call))
    )


def with_steps_on_host(call: Call) -> Call:
    """What backward saves is then on the host as well."""
    try:
        return mappings.with_steps_on_host(call)
    except NotImplementedError:  # a tensor without data, which validation names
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
