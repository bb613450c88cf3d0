"""Plain eager calls, which reach the C++ driver through one dispatch rather than three."""

from torch import Tensor

from .._core.arguments import Call
from .._core.native import ops
from .._ops.autograd import run_with_gradients
from .._ops.watchers import needs_gradient
from . import algorithms, detours, kernels, mappings, padded, runtime
from .in_place import refusing_changes


def with_steps_on_host(call: Call) -> Call:
    """Downloading lengths and resets this early puts the copies that backward keeps on the host."""
    try:
        return mappings.with_steps_on_host(call)
    except NotImplementedError:  # One of them has no data, and validation says which.
        ops.check.default(*call)
        raise


def run(call: Call, pads: bool | None = None) -> list[Tensor]:
    """`pads` overrules the choice between padding a ragged call and packing it."""
    try:
        if not needs_gradient([*call.weights, call.input, *call.states]):
            return kernels.run_inference(call, pads)
        if algorithms.is_settled(call, True):
            return run_with_gradients(call)
        call, math_type = mappings.with_steps_on_host(call), runtime.math_type(call.input.dtype)
        # Here autograd sees a detour's parts, so backward need not run them again.
        if detour := detours.find_detour(call, math_type, True, pads):
            results = detours.take(detour, call, run)
            return refusing_changes(call, results) if detour is padded.in_columns else results
        with detours.ruled_out():
            return run_with_gradients(call)
    except NotImplementedError:
        ops.check.default(*call)
        raise
