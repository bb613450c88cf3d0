"""One switch that sends torch.nn's own layers and cells to the engine, for CPU tensors.

It puts kernels of ours under torch's operators, so no class changes and TorchScript is served too.
Whatever we cannot serve exactly as torch would, bad input included, goes to torch's kernel.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._core import patches, private
from ._core.arguments import Call
from ._core.call import layer_by_layer
from ._core.cells import CELLS, PLACES
from ._core.listening import is_listening, note
from ._core.native import ops
from ._frontend import route
from ._ops.autograd import run_with_gradients
from ._ops.short_cell import run_step
from ._ops.short_layer import run_short
from ._ops.watchers import needs_gradient
from ._reference.stand_by import TORCH_CELLS

Results = tuple[Tensor, ...] | Tensor | None  # None leaves the call to torch.
_rnn = ops.rnn.default


def _is_for_the_engine(tensors: Sequence[Any]) -> bool:
    runner, reason = route.accelerated_route(tensors)
    if is_listening():
        route.note_route(runner, reason)
    return runner == route.ENGINE


def _infer(call: Call) -> list[Tensor]:
    if private.below_autograd is None:
        return run_with_gradients(call)
    if torch.is_inference_mode_enabled():
        return _rnn(*call)  # type: ignore[no-any-return]
    with private.below_autograd():
        return _rnn(*call)  # type: ignore[no-any-return]


def _by_operator(
    cell: str, tensors: list[Tensor], batch_sizes: Tensor | None, *options: Any
) -> Any:
    bias, layers, dropout, train, bidirectional = options
    first_weight = 1 + CELLS[cell].states
    input, states, weights = tensors[0], tensors[1:first_weight], tensors[first_weight:]
    run = run_with_gradients if needs_gradient(tensors) else _infer
    width, hidden = states[0].shape[-1], states[-1].shape[-1]
    sizes = (hidden, layers, bidirectional, bias, 0 if width == hidden else width, False)
    call = Call(
        input, states, weights, batch_sizes, None, None, cell, *sizes, None, None, False, "auto"
    )
    if not (dropout and train and layers > 1):
        return run(call)
    ops.check.default(*call)  # A call that goes to torch must not have drawn a mask here.
    return layer_by_layer(call, run, lambda x: torch.dropout(x, dropout, True))


def _packed(
    cell: str, input: Tensor, batch_sizes: Tensor, hx: Any, weights: list[Tensor], *options: Any
) -> Results:
    tensors = [input, *hx, *weights] if cell == "lstm" else [input, hx, *weights]
    if not _is_for_the_engine(tensors):
        return None
    return tuple(_by_operator(cell, tensors, batch_sizes, *options))


def _padded(
    cell: str,
    input: Tensor,
    hx: Any,
    weights: list[Tensor],
    bias: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Results:
    if cell == "lstm":
        h, c = hx
        tensors, states, width, hidden = [input, h, c, *weights], 2, h.shape[-1], c.shape[-1]
    else:
        tensors, states = [input, hx, *weights], 1
        width = hidden = hx.shape[-1]
    if not _is_for_the_engine(tensors):
        return None
    if batch_first:
        tensors[0] = input.transpose(0, 1)
    if dropout and train and layers > 1:
        found = _by_operator(cell, tensors, None, bias, layers, dropout, train, bidirectional)
    else:
        form = (PLACES[cell], hidden, layers, bidirectional, bias, 0 if width == hidden else width)
        found = run_short(tensors, states, form)
    return (found[0].transpose(0, 1), *found[1:]) if batch_first else tuple(found)


def _cell(
    cell: str,
    input: Tensor,
    hx: Any,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Any = None,
    b_hh: Any = None,
) -> Results:
    h, c = hx if cell == "lstm" else (hx, None)
    tensors = (input, h, c, w_ih, w_hh, b_ih, b_hh)
    if not _is_for_the_engine(tensors):
        return None
    states = run_step(cell, tensors)
    return tuple(states) if cell == "lstm" else states[0]


def _kernel(op: Any, key: str, serve: Callable[..., Results]) -> Callable[..., Any]:
    stock = torch.library.get_kernel(op, key)

    def kernel(keys: Any, *arguments: Any) -> Any:
        try:
            results = serve(*arguments)
        except (RuntimeError, IndexError, ValueError) as error:
            # Torch will raise its own error, or accept what we do not.
            note(f"The engine refused the call, so torch's own kernels took over: {error}")
            results = None
        return stock.call_boxed(keys, *arguments) if results is None else results

    return kernel


def _overrides() -> dict[Any, Callable[..., Results]]:
    found: dict[Any, Callable[..., Results]] = {}
    for cell in TORCH_CELLS:
        layers = getattr(torch.ops.aten, cell)
        found[layers.input] = functools.partial(_padded, cell)
        found[layers.data] = functools.partial(_packed, cell)
    # Torch runs a plain RNN's cell in less time than it takes to enter a kernel of ours and return.
    for cell in ("lstm", "gru"):
        found[getattr(torch.ops.aten, f"{cell}_cell").default] = functools.partial(_cell, cell)
    return found


def _install(undo: contextlib.ExitStack) -> None:
    overrides = _overrides()
    # All are made first, since a kernel for one key changes what serves the other.
    kernels = [
        (op, _kernel(op, key, serve), key)
        for op, serve in overrides.items()
        for key in ("CPU", "AutogradCPU")
    ]
    undo.callback(patches.hide_cpu_kernels({op.name() for op in overrides}))
    library = torch.library.Library("aten", "IMPL")
    undo.callback(private.unregister, library)
    for op, kernel, key in kernels:
        library.impl(op, kernel, key, with_keyset=True)


_lock = threading.Lock()
_installed: list[contextlib.ExitStack] = []


def is_accelerated() -> bool:
    return bool(_installed)


def _switch(enabled: bool) -> bool:
    """Returns the earlier setting."""
    with _lock:
        earlier = is_accelerated()
        if enabled and not earlier:
            with contextlib.ExitStack() as undo:
                _install(undo)
                _installed.append(undo.pop_all())
        elif earlier and not enabled:
            _installed.pop().close()
        return earlier


class accelerate:
    """Makes torch.nn's recurrent layers and cells use our engine for CPU tensors, on all threads.

    It acts at once. As a context manager, it restores the earlier setting on the way out.
    """

    def __init__(self, enabled: bool = True) -> None:
        if not isinstance(enabled, bool):
            raise TypeError(f"enabled: expected a bool, got {type(enabled).__name__}")
        self._earlier = _switch(enabled)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        _switch(self._earlier)
