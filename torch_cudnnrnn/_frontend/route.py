"""Decides what runs a call, and says why. Nothing here runs one.

`layer_route` decides for a layer and for the flat functions, `cell_route` for a cell, and
`accelerated_route` for torch's own operators under `accelerate`. Each is read from the top: the
first test that holds settles the route. Dynamo traces the first.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.rnn import PackedSequence

from .._core import private
from .._core.arguments import Call
from .._core.back_ends import back_end
from .._core.listening import note
from .._core.private import any_autocast, compiling, dual_level_is_open, is_tracing
from .._core.tangents import has_tangent
from .._cudnn import CUDNN as CUDNN_BACK_END
from .._ops.watchers import needs_gradient, watcher_of
from .._reference.stand_by import TORCH_CELLS, torch_can_express
from . import fx
from .variants import options_in_use, options_torch_lacks

# A route is one of the runners below and the reason for it. They are plain strings in a plain
# tuple, because an Enum or a NamedTuple would be a noticeable part of a small call's time.
Route = tuple[str, str]

# These four take the arguments as the user gave them, so the module's forward calls them.
FROZEN_SHORT = "the frozen kernels, through their short operator"
ENGINE_SHORT = "the CPU engine, through its short operators"
FX_NODE = "a node in the graph of torch.fx"
TORCH_FORWARD = "torch.nn's own forward"
# These two take a Call and more of the layer, in layer.py.
FROZEN = "the frozen kernels"
SCAN = "scan"
# These take a Call alone, in stack.py.
ONNX_NODES = "ONNX's recurrent nodes"
ONNX_GRU = "ONNX's GRU node, which resets before its product"
TORCH_KERNELS = "torch's own kernels"
REFERENCE = "a loop in plain PyTorch"
OPERATOR = "the operator torch_cudnnrnn.rnn"
CUDNN = "the cuDNN back end"
ENGINE = "the CPU engine"
ENGINE_WITHOUT_AUTOGRAD = "the CPU engine, without autograd"
# Only a cell takes this one.
ENGINE_AS_A_BATCH = "the CPU engine, as a batch of one"

_ON_THE_CPU = "the tensors are on the CPU"
_FULL_PRECISION, _HALF_PRECISION = (torch.float32, torch.float64), (torch.bfloat16, torch.float16)
# In rows times units squared. Handing a smaller call back to torch would be much of its time.
_MOST_WORK_IN_HALF_PRECISION = 1 << 20


def layer_route(
    layer: Any,
    weights: list[Tensor],
    input: Any,
    hx: Any,
    lengths: Any,
    resets: Any,
    return_states: Any,
    mask: Any = None,
) -> Route:
    """Takes the arguments of a layer's forward before they are checked, which the runner does.

    `layer` is a module, the settings of one in a graph of torch.fx, or a flat function's Call.
    """
    has_no_extras = lengths is None and resets is None and mask is None and return_states is False
    is_module = isinstance(layer, nn.Module)
    if is_module and layer._is_prepacked:
        is_short = has_no_extras and not layer.training
        if is_short and fits_frozen_operator(input, 3, hx, layer.mode == "LSTM"):
            return FROZEN_SHORT, "it is frozen, and this is an eager call on a full batch"
        return FROZEN, "it is frozen"
    may_be_in_fx = is_module and nn.Module.__call__ is not fx.STOCK_CALL
    if may_be_in_fx and fx.tracer_for(layer, (input, hx, lengths, resets, return_states, mask)):
        return FX_NODE, "torch.fx is tracing its forward"
    if is_module and has_no_extras and _fits_engine_operators(layer, weights, input, hx):
        return ENGINE_SHORT, "this is a plain call on the CPU"

    is_packed = isinstance(input, PackedSequence)
    is_jit_traced = is_tracing()
    is_recorded = is_jit_traced or compiling()
    is_for_onnx = is_recorded and torch.onnx.is_in_onnx_export()
    if is_jit_traced and not is_for_onnx and has_no_extras and _torch_has_the_options(layer):
        return TORCH_FORWARD if is_module else TORCH_KERNELS, "the trace then needs only torch"
    if return_states is not False:
        return SCAN, "the built-in cells lack return_states"
    if is_module and layer._varied and (lacking := options_in_use(layer, layer.training)):
        if is_for_onnx and lacking == ["reset_after"] and (is_jit_traced or not is_packed):
            return ONNX_GRU, "it is being exported to ONNX"
        return SCAN, f"the built-in cells lack {', '.join(lacking)}"
    if is_for_onnx:
        return ONNX_NODES, "it is being exported to ONNX"

    x = input.data if is_packed else input
    if not isinstance(x, Tensor):
        return OPERATOR, "validation will refuse its input"
    # The operator's Autograd kernel repeats the tests for ONNX and for tangents, since exported
    # programs call it directly. It cannot replace them: inference_mode skips that kernel, and
    # the dual level of torch.compile is only visible here.
    if dual_level_is_open() and has_tangent([x, *weights, *_tensors_among(hx)]):
        return REFERENCE, "the native kernels have no forward-mode derivatives"
    if x.dtype.is_complex:
        return REFERENCE, "the native kernels have no complex dtypes"
    is_on_cpu = x.is_cpu
    if not (is_on_cpu or x.is_cuda or x.is_meta):
        if has_no_extras and _torch_has_the_options(layer):
            return TORCH_KERNELS, "we have no back end for this device"
        return REFERENCE, "we have no back end for this device, and torch's kernels lack an option"
    if is_recorded:
        return OPERATOR, "a graph is being recorded"

    if back_end(x) is CUDNN_BACK_END:
        # A shortcut reaches the C++ driver through one dispatch, where the operator takes three.
        if watcher := watcher_of([x, *weights, *_tensors_among(hx, lengths, resets, mask)]):
            return OPERATOR, f"{watcher} must see the call"
        return CUDNN, "the tensors are on a GPU"
    if not is_on_cpu:
        return OPERATOR, "tensors on the meta device have only shapes"
    if torch.is_grad_enabled() or torch.is_inference_mode_enabled():
        return ENGINE, _ON_THE_CPU
    if private.transforms_active() or private.below_autograd is None:
        return ENGINE, _ON_THE_CPU
    return ENGINE_WITHOUT_AUTOGRAD, "the tensors are on the CPU and gradients are off"


def cell_route(tensors: Sequence[Any]) -> Route:
    """Takes a trainable cell's input, h, c, matrices and biases, with None for those absent."""
    if watcher := watcher_of(tensors):
        return TORCH_FORWARD, f"{watcher} must see torch's operators"
    if any_autocast():
        return TORCH_FORWARD, "autocast is on"
    input = tensors[0]
    if input is None or input.is_nested or input.layout is not torch.strided:
        return TORCH_FORWARD, "the engine takes only dense tensors"
    if not input.is_cpu:
        return TORCH_FORWARD, "the tensors are not on the CPU"
    if input.dtype.is_complex:
        return TORCH_FORWARD, "the engine has no complex dtypes"
    if (tensors[5] is None) != (tensors[6] is None):
        return TORCH_FORWARD, "the engine takes both biases or neither"
    rank = input.dim()
    if rank == 2:
        return ENGINE, _ON_THE_CPU
    if rank == 1:
        return ENGINE_AS_A_BATCH, _ON_THE_CPU
    return TORCH_FORWARD, "torch will refuse its input"


def accelerated_route(tensors: Sequence[Any]) -> Route:
    """Takes all the tensors of one of torch's recurrent operators, from the input and h on."""
    if watcher := watcher_of(tensors):
        return TORCH_KERNELS, f"{watcher} must see torch's operators"
    if any_autocast():
        return TORCH_KERNELS, "accelerate leaves autocast to torch"
    input = tensors[0]
    if input.dtype in _FULL_PRECISION:
        return ENGINE, "accelerate is on"
    if input.dtype not in _HALF_PRECISION:
        return TORCH_KERNELS, "the engine lacks this dtype"
    # Torch's kernels round at every step, and on some processors are the faster for it.
    if input.shape[:-1].numel() * tensors[1].shape[-1] ** 2 > _MOST_WORK_IN_HALF_PRECISION:
        return TORCH_KERNELS, "accelerate leaves large calls in half precision to torch"
    return ENGINE, "accelerate is on"


def _plain_tensors(input: Any, rank: int, hx: Any, is_lstm: bool) -> tuple[Any, ...] | None:
    """Gives the input and the states, if they have the form that the short operators take.

    Those skip the general path, whose Python takes longer than a small step's arithmetic.
    """
    if type(input) is not Tensor or input.dim() != rank or any_autocast():
        return None
    if hx is None or not is_lstm:
        return input, hx
    if type(hx) is not tuple or len(hx) != 2 or hx[0] is None or hx[1] is None:
        return None
    return input, hx[0], hx[1]


def fits_frozen_operator(input: Any, rank: int, hx: Any, is_lstm: bool) -> bool:
    tensors = _plain_tensors(input, rank, hx, is_lstm)
    return not (tensors is None or watcher_of(tensors) or needs_gradient(tensors))


def _fits_engine_operators(layer: Any, weights: list[Tensor], input: Any, hx: Any) -> bool:
    if is_dynamo_compiling():
        return False
    tensors = _plain_tensors(input, 3, hx, layer.mode == "LSTM")
    return not (
        tensors is None
        or watcher_of([*tensors, *weights])
        or not input.is_cpu
        or back_end(input) is CUDNN_BACK_END
        or input.is_complex()
        or layer._varied
        or (layer.dropout and layer.training)
        or layer.cell_clip is not None
        or layer.clip_nan
        or layer.input_mode != "linear_input"
        or layer.algorithm != "auto"
    )


def note_route(runner: str, reason: str) -> None:
    note(f"Runs on {runner}, since {reason}.")


def _torch_has_the_options(layer: Any) -> bool:
    if isinstance(layer, Call):
        return torch_can_express(layer)
    return layer.mode.lower() in TORCH_CELLS and not options_torch_lacks(layer)


def _tensors_among(*arguments: Any) -> list[Tensor]:
    """An argument may be a tensor, a tuple or list that starts with one, or anything else."""
    found = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            found.append(argument)
        elif isinstance(argument, (tuple, list)) and argument and isinstance(argument[0], Tensor):
            found += [item for item in argument if isinstance(item, Tensor)]
    return found
