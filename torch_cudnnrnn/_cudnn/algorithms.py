"""Chooses among cuDNN's algorithms."""

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.arguments import Call
from .._core.call import batch_size, options, replace, state_shapes
from .._core.cells import CELLS
from .._core.native import ops
from . import runtime

# cudnnRNNAlgo_t
CODES = {"standard": 0, "persist_static": 1, "persist_dynamic": 2, "persist_static_small_h": 3}
STANDARD = CODES["standard"]

_MOST_WINNERS = 1024
_TIMED_RUNS = 3
_TRIAL_STEPS = 8
# Relative. The smallest fault seen gave 0.09, but a flipped relu or bfloat16 can give as much.
_MOST_DIFFERENCE, _MOST_COARSE_DIFFERENCE = 0.02, 0.2
_agreeing: set[Any] = set()
_winners: OrderedDict[Any, int] = OrderedDict()
_tuning = threading.Lock()  # two threads timing at once would spoil each other's figures


_RAGGED = "sequences of different lengths (lengths, resets or packed input)"


def choose(calls: list[Call], math_type: int, training: bool) -> int:
    """For the full or packed batches that one call was cut into."""
    call = calls[0]
    if call.algorithm in ("auto", "standard"):
        return STANDARD
    ops.check.default(*call)
    if call.algorithm == "autotune":
        return STANDARD if len(calls) > 1 else _autotuned(call, math_type, training)
    obstacle = _RAGGED if len(calls) > 1 else _obstacle(call.algorithm, call, training)
    if not obstacle and not _agrees_with_standard(call, CODES[call.algorithm], math_type, training):
        obstacle = "this call: on this GPU its results differ from the standard algorithm's"
    if obstacle:
        raise RuntimeError(
            f"algorithm='{call.algorithm}' cannot serve {obstacle}; use 'auto' or 'autotune'"
        )
    return CODES[call.algorithm]


def _obstacle(name: str, call: Call, training: bool) -> str | None:
    """What is known to rule an algorithm out. The GPU may still refuse one that passes."""
    if name == "standard":
        return None
    if call.batch_sizes is not None and call.batch_sizes[-1] != batch_size(call):
        return _RAGGED
    if call.proj_size:
        return "proj_size"
    if call.skip_input:
        return "input_mode='skip_input'"
    if call.clip_min is not None:
        return "cell_clip"
    if call.input.dtype == torch.float64 and name != "persist_dynamic":
        return "float64"
    limit = (128 if training else 192) * (2 if CELLS[call.cell].gates == 1 else 1)
    if name == "persist_static_small_h" and call.hidden_size > limit:
        return f"hidden_size={call.hidden_size}: its limit here is {limit}"
    return None


def _autotuned(call: Call, math_type: int, training: bool) -> int:
    candidates = [code for name, code in CODES.items() if not _obstacle(name, call, training)]
    if runtime.deterministic() or candidates == [STANDARD]:
        return STANDARD
    x = call.input
    problem = _problem(call, math_type, training)
    with _tuning:
        if problem not in _winners:
            if runtime.capturing_graph(x.device):
                return STANDARD
            times = {code: _seconds(call, code, math_type, training) for code in candidates}
            if math.isinf(min(times.values())):
                return STANDARD  # to report its own error, which may pass
            _winners[problem] = min(times, key=times.__getitem__)
            if len(_winners) > _MOST_WINNERS:
                _winners.popitem(last=False)
        _winners.move_to_end(problem)
        return _winners[problem]


def _problem(call: Call, math_type: int, training: bool) -> tuple[Any, ...]:
    x = call.input
    return x.device, x.dtype, x.shape, batch_size(call), options(call), math_type, training


def _run(call: Call, code: int, math_type: int, training: bool) -> list[Tensor]:
    """The results, and in training the gradients."""
    results: list[Tensor] = ops.cudnn_forward.default(
        *call, code, math_type, 0 if training else None
    )
    if training:
        backward = (results[0], results.pop(), results[0], None, None, True, True, True)
        results += ops.cudnn_backward.default(*call, *backward, code, math_type, False)
    return results


def _agrees_with_standard(call: Call, code: int, math_type: int, training: bool) -> bool:
    """A persistent kernel may accept a size and get it wrong; see docs/cudnn.md. Checked once."""
    x = call.input
    key = (
        x.device,
        x.dtype,
        x.shape[-1],
        batch_size(call),
        options(call),
        math_type,
        training,
        code,
    )
    if code == STANDARD or key in _agreeing or runtime.capturing_graph(x.device):
        return True
    trial = _trial_call(call)
    pairs = zip(*(_run(trial, c, math_type, training) for c in (code, STANDARD)), strict=True)
    errors = [(a.double() - b.double()).norm() / b.double().norm() for a, b in pairs]
    coarse = x.dtype == torch.bfloat16 or call.cell == "rnn_relu"
    if not torch.stack(errors).max() <= (_MOST_COARSE_DIFFERENCE if coarse else _MOST_DIFFERENCE):
        return False
    if len(_agreeing) >= _MOST_WINNERS:
        _agreeing.clear()
    _agreeing.add(key)
    return True


def _trial_call(call: Call) -> Call:
    """A few steps at the call's sizes. Its own values could be zeros, NaN or chaotic."""
    generator = torch.Generator().manual_seed(0)  # the user's generator must not move

    def draw(shape: Sequence[int], scale: float = 1.0) -> Tensor:
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return (values * scale).to(call.input)

    batch = batch_size(call)
    return replace(
        call,
        input=draw((_TRIAL_STEPS, batch, call.input.shape[-1])),
        states=[draw(shape) for shape in state_shapes(call, batch)],
        weights=[draw(w.shape, 0.5 / w.shape[-1] ** 0.5) for w in call.weights],
        batch_sizes=None,
    )


def _seconds(call: Call, code: int, math_type: int, training: bool) -> float:
    def run() -> float:
        start = time.perf_counter()
        _run(call, code, math_type, training)
        runtime.wait_for(call.input.device)
        return time.perf_counter() - start

    try:
        if not _agrees_with_standard(call, code, math_type, training):
            return math.inf
        run()  # compiles and loads the kernels
        return min(run() for _ in range(_TIMED_RUNS))
    except RuntimeError:
        return math.inf
