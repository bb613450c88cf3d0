"""The one path from the modules and the flat functions to the `rnn` operator."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._core.arguments import Call
from .._core.call import (
    differentiable,
    directions,
    initial_states,
    layer_by_layer,
    replace,
    state_shapes,
)
from .._core.native import ops
from .._core.private import (
    any_autocast,
    below_autograd,
    compiling,
    dual_level_is_open,
    is_tracing,
    transforms_active,
)
from .._core.tangents import has_tangent
from .._cudnn import direct
from .._cudnn.block import cast_into_block
from .._ops.autocast import cast_each, with_autocast
from .._ops.onnx import as_onnx_nodes
from .._reference.stand_by import checked_reference, torch_can_express, without_back_end

_rnn = ops.rnn.default


def run_stack(call: Call, dropout: Callable[[Tensor], Tensor] | None) -> list[Tensor]:
    """Returns the output and the final states. Dropout acts between single-layer calls."""
    run = _run_with_autocast if any_autocast() else _run
    if dropout is None or call.num_layers == 1:
        return run(call)
    check_state_count(call)
    if not compiling() and direct.serves(call):
        call = direct.with_steps_on_host(call)  # once, not for each layer
    return layer_by_layer(call, run, dropout)


def check_state_count(call: Call) -> None:
    """Slicing the states by layer would hide a wrong number of them."""
    for state, shape in zip(call.states, state_shapes(call, 0), strict=False):
        if state.dim() != 3 or state.shape[0] != call.num_layers * directions(call):
            raise RuntimeError(
                f"hx: expected shape [{shape[0]}, batch, {shape[2]}], got {list(state.shape)}"
            )


def _run_with_autocast(call: Call) -> list[Tensor]:
    in_block = not compiling() and direct.serves(call)
    return with_autocast(call, _run, cast_into_block if in_block else cast_each)


def _run(call: Call) -> list[Tensor]:
    # The Autograd kernel repeats two of these tests for exported programs. They are needed here
    # too: inference_mode skips that kernel, and torch.compile's dual level is only visible here.
    recorded = compiling() or is_tracing()
    if recorded and torch.onnx.is_in_onnx_export():
        return as_onnx_nodes(call)
    if recorded and is_tracing() and torch_can_express(call):
        return without_back_end(call)  # so that the trace opens with torch alone
    if recorded and not call.states and torch.compiler.is_exporting():
        call = replace(call, states=initial_states(call))  # AOTInductor would turn [] into None
    if dual_level_is_open() and has_tangent(differentiable(call)):
        return checked_reference(call)
    input = call.input
    if not (input.is_cpu or input.is_cuda or input.is_meta) or input.is_complex():
        return without_back_end(call)
    if not recorded and direct.serves(call):
        return direct.run(call)
    if recorded or torch.is_grad_enabled() or torch.is_inference_mode_enabled():
        return _rnn(*call)
    if transforms_active() or below_autograd is None:
        return _rnn(*call)
    with below_autograd():  # the Autograd kernel would only do this, at the cost of a Python call
        return _rnn(*call)
