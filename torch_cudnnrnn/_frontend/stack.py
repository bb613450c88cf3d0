"""Runs a stack of built-in cells, for the modules and the flat functions, on the chosen route."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from .._core.arguments import Call
from .._core.call import directions, initial_states, layer_by_layer, replace, state_shapes
from .._core.native import ops
from .._core.private import any_autocast, below_autograd, compiling
from .._cudnn import direct
from .._cudnn.block import cast_into_block
from .._ops.autocast import cast_each, with_autocast
from .._ops.onnx import as_onnx_nodes
from .._reference.stand_by import checked_reference, without_back_end
from . import route

Dropout = Callable[[Tensor], Tensor]
_rnn = ops.rnn.default


def run_flat_call(call: Call, dropout: Dropout | None) -> list[Tensor]:
    """The flat functions have no module whose forward would choose the route."""
    steps = call.lengths, call.resets
    runner, reason = route.layer_route(call, call.weights, call.input, call.states, *steps, False)
    route.note_route(runner, reason)
    return run_stack(runner, call, dropout)


def run_stack(runner: str, call: Call, dropout: Dropout | None) -> list[Tensor]:
    """Returns the output and the final states. Dropout acts between single-layer calls."""
    run = _run_with_autocast if any_autocast() else _run
    if dropout is None or call.num_layers == 1:
        return run(runner, call)
    check_state_count(call)
    if runner == route.CUDNN:
        call = direct.with_steps_on_host(call)  # Otherwise each layer would download them.
    return layer_by_layer(call, functools.partial(run, runner), dropout)


def check_state_count(call: Call) -> None:
    """Slicing the states by layer would hide a wrong number of them."""
    for state, shape in zip(call.states, state_shapes(call, 0), strict=False):
        if state.dim() != 3 or state.shape[0] != call.num_layers * directions(call):
            raise RuntimeError(
                f"hx: expected shape [{shape[0]}, batch, {shape[2]}], got {list(state.shape)}"
            )


def _run_with_autocast(runner: str, call: Call) -> list[Tensor]:
    cast = cast_into_block if runner == route.CUDNN else cast_each
    return with_autocast(call, functools.partial(_run, runner), cast)


def _run(runner: str, call: Call) -> list[Tensor]:
    if runner == route.ENGINE:
        return _rnn(*call)
    if runner == route.ENGINE_WITHOUT_AUTOGRAD:
        # The operator's Autograd kernel would do only this, at the cost of a call into Python.
        with below_autograd():  # type: ignore[misc]
            return _rnn(*call)
    return _OTHER_RUNNERS[runner](call)


def _as_operator(call: Call) -> list[Tensor]:
    if not call.states and compiling() and torch.compiler.is_exporting():
        call = replace(call, states=initial_states(call))  # AOTInductor would turn [] into None.
    return _rnn(*call)


_OTHER_RUNNERS: dict[str, Callable[[Call], list[Tensor]]] = {
    route.CUDNN: direct.run,
    route.OPERATOR: _as_operator,
    route.REFERENCE: checked_reference,
    route.TORCH_KERNELS: without_back_end,
    route.ONNX_NODES: as_onnx_nodes,
}
