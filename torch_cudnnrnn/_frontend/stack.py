"""Runs a stack of built-in cells, for the modules and the flat functions, on the chosen route."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from .._core.arguments import Call
from .._core.call import initial_states, layer_by_layer, replace
from .._core.native import ops
from .._core.private import any_autocast, below_autograd, compiling
from .._cudnn import direct
from .._ops.autocast import with_autocast
from .._ops.onnx import as_onnx_nodes
from .._reference.stand_by import checked_reference, without_back_end
from .._scan.targets.choice import generates_kernels
from . import gpu_ways, route
from .inputs import check_state_count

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
    run = _run_with_autocast if runner != route.CUDNN and any_autocast() else _run
    if dropout is None or call.num_layers == 1:
        return run(runner, call)
    check_state_count(call)
    if runner == route.CUDNN and not generates_kernels(call.input):
        call = direct.with_steps_on_host(call)  # Otherwise each layer would download them.
    return layer_by_layer(call, functools.partial(run, runner), dropout)


def _run_with_autocast(runner: str, call: Call) -> list[Tensor]:
    return with_autocast(call, functools.partial(_run, runner))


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
    route.CUDNN: gpu_ways.run,
    route.OPERATOR: _as_operator,
    route.REFERENCE: checked_reference,
    route.TORCH_KERNELS: without_back_end,
    route.ONNX_NODES: as_onnx_nodes,
    route.ONNX_GRU: functools.partial(as_onnx_nodes, reset_after=False),
}
