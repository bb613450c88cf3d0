"""Chooses among cuDNN's algorithms. A persistent one must first pass a trial at the call's size."""

import functools
import math
import threading
import time
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.arguments import Call
from .._core.call import batch_size, options, replace, state_shapes, step_count
from .._core.native import ops
from . import driver, heuristic, probe, runtime
from .driver import CODES, NAMES, STANDARD, Choice

_MOST_REMEMBERED = 4096
_TIMED_RUNS = 3
_TRIAL_STEPS = 8
# These bounds are relative. The smallest fault seen gave 0.09, but a flipped relu or bfloat16 can
# give as much.
_MOST_DIFFERENCE, _MOST_COARSE_DIFFERENCE = 0.02, 0.2

_trials: dict[Any, bool] = {}  # The value says whether the algorithm passed.
_winners: dict[Any, int] = {}
_settled: dict[Any, Choice] = {}
_tuning = threading.Lock()  # Two threads timing at once would spoil each other's figures.


def _remember(table: dict[Any, Any], key: Any, value: Any) -> None:
    if len(table) >= _MOST_REMEMBERED:
        table.clear()
    table[key] = value


def _exact_key(call: Call, training: bool) -> tuple[Any, ...] | None:
    """All that decides how a full batch runs, torch's switches included."""
    if not (
        call.batch_sizes is call.lengths is call.resets is None and torch.backends.cudnn.enabled
    ):
        return None
    x, fixed = call.input, call.algorithm == "autotune" and runtime.deterministic()
    return x.device, x.dtype, x.shape, options(call), runtime.math_type(x.dtype), fixed, training


def settled(call: Call, training: bool) -> Choice | None:
    """How such a call last ran as one cuDNN call. It then needs nothing else from Python."""
    return _settled.get(_exact_key(call, training))


def settle(call: Call, training: bool, choice: Choice) -> None:
    key = _exact_key(call, training)
    if key and not runtime.capturing_graph(call.input.device):  # A capture puts checks off.
        _remember(_settled, key, choice)


def choose(calls: list[Call], math_type: int, training: bool) -> int:
    """Picks one algorithm for all the full or packed batches that a call was cut into."""
    call, name = calls[0], calls[0].algorithm
    if name == "standard" or (len(calls) > 1 and name in ("auto", "autotune")):
        return STANDARD
    if name == "auto":
        return _auto(call, math_type, training)
    ops.check.default(*call)
    if name == "autotune":
        return _autotuned(call, math_type, training)
    obstacle = heuristic.RAGGED if len(calls) > 1 else heuristic.obstacle(name, call, training)
    if obstacle:
        raise RuntimeError(f"algorithm='{name}' cannot serve {obstacle}; use 'auto' or 'autotune'")
    passed = _passes_trial(call, Choice(CODES[name], math_type), training)
    return STANDARD if passed is False else CODES[name]


def reason_for(call: Call, choice: Choice, training: bool) -> str:
    """Puts into words why `choose` gave this call, one of those it was cut into, this algorithm."""
    asked, name = call.algorithm, NAMES[choice.algorithm]
    if asked == name:
        return "that was asked for"
    if asked not in CODES and heuristic.is_ragged(call):
        return f"no other serves {heuristic.RAGGED}"
    if asked == "autotune":
        if runtime.deterministic():
            return "autotune is off in deterministic mode"
        won = _winners.get(_problem(call, choice.math_type, training)) == choice.algorithm
        return "it was the fastest when timed" if won else "no other can serve this call"
    wanted = heuristic.likely_fastest(call, training) if asked == "auto" else asked
    if wanted == name:
        return "it is likely the fastest for these sizes, options and GPU"
    if _trials.get(_trial_key(call, Choice(CODES[wanted], choice.math_type), training)) is False:
        return f"'{wanted}' failed its trial at these sizes, or cuDNN refused it"
    return f"'{wanted}' could not be tried on this call"


def can_give_up(call: Call, choice: Choice, training: bool, error: RuntimeError) -> bool:
    """Whether the standard algorithm may take over from one that cuDNN has just refused."""
    if choice.algorithm == STANDARD or call.algorithm in CODES or not driver.is_refusal(error):
        return False
    _remember(_trials, _trial_key(call, choice, training), False)
    _winners.pop(_problem(call, choice.math_type, training), None)
    _settled.clear()
    return True


def _auto(call: Call, math_type: int, training: bool) -> int:
    if heuristic.is_ragged(call):
        return STANDARD
    ops.check.default(*call)
    code = CODES[heuristic.likely_fastest(call, training)]
    return code if _passes_if_it_runs(call, Choice(code, math_type), training) else STANDARD


def _autotuned(call: Call, math_type: int, training: bool) -> int:
    codes = [code for name, code in CODES.items() if not heuristic.obstacle(name, call, training)]
    if runtime.deterministic() or codes == [STANDARD]:
        return STANDARD
    problem = _problem(call, math_type, training)
    with _tuning:
        winner = _winners.get(problem)
        if winner is None:
            if runtime.capturing_graph(call.input.device):
                return STANDARD
            times = {code: _seconds(call, Choice(code, math_type), training) for code in codes}
            if math.isinf(min(times.values())):
                return STANDARD  # It will raise its own error, which may be a passing one.
            winner = min(times, key=times.__getitem__)
            _remember(_winners, problem, winner)
    # The winner's trial may have been at fewer steps.
    return winner if _passes_if_it_runs(call, Choice(winner, math_type), training) else STANDARD


def _size(call: Call, training: bool) -> tuple[Any, ...]:
    x = call.input
    return x.device, x.dtype, x.shape[-1], batch_size(call), options(call), training


def _problem(call: Call, math_type: int, training: bool) -> tuple[Any, ...]:
    """Lengths within a factor of two share a winner."""
    return _size(call, training), math_type, step_count(call).bit_length()


def _trial_steps(call: Call) -> int:
    """A trial has no more steps than the call, whose batch may be as large as memory allows."""
    return min(_TRIAL_STEPS, 1 << step_count(call).bit_length() - 1)


def _trial_key(call: Call, choice: Choice, training: bool) -> tuple[Any, ...]:
    return _size(call, training), choice, _trial_steps(call)


def _passes_if_it_runs(call: Call, choice: Choice, training: bool) -> bool | None:
    try:
        return _passes_trial(call, choice, training)
    except torch.OutOfMemoryError:  # calls of this very shape stay on the standard algorithm
        return None
    except RuntimeError as error:
        if "cudnn" not in str(error).lower():
            raise
        _remember(_trials, _trial_key(call, choice, training), False)
        return False


def _passes_trial(call: Call, choice: Choice, training: bool) -> bool | None:
    """A persistent kernel may accept a size and get it wrong. None if it cannot be tried now."""
    if choice.algorithm == STANDARD:
        return True
    key = _trial_key(call, choice, training)
    passed = _trials.get(key)
    if passed is None and not runtime.capturing_graph(call.input.device):
        passed = not probe.fault(call, *choice, training) and _is_as_standard(
            call, choice, training
        )
        _remember(_trials, key, passed)
        if not passed:
            _warn(NAMES[choice.algorithm], call.cell, call.input.dtype)
    return passed


@functools.cache
def _warn(name: str, cell: str, dtype: torch.dtype) -> None:
    warnings.warn(
        f"torch_cudnnrnn: on this GPU, cuDNN's algorithm '{name}' gives wrong results for this "
        f"{cell} in {dtype}. The slower 'standard' takes its place wherever that is so.",
        stacklevel=2,
    )


def _is_as_standard(call: Call, choice: Choice, training: bool) -> bool:
    trial, standard = _trial_call(call), Choice(STANDARD, choice.math_type)
    found, expected = (driver.results_and_gradients(trial, c, training) for c in (choice, standard))
    coarse = call.input.dtype == torch.bfloat16 or call.cell == "rnn_relu"
    return probe.agree(found, expected, _MOST_COARSE_DIFFERENCE if coarse else _MOST_DIFFERENCE)


def _trial_call(call: Call) -> Call:
    """Draws a few steps at the call's sizes, as its own values could be zeros, NaN or chaotic."""
    x, batch = call.input, batch_size(call)
    generator = torch.Generator(x.device).manual_seed(0)  # the user's generator must not move

    def draw(shape: Sequence[int], scale: float = 1.0) -> Tensor:
        return x.new_empty(shape).normal_(0, scale, generator=generator)

    return replace(
        call,
        input=draw((_trial_steps(call), batch, x.shape[-1])),
        states=[draw(shape) for shape in state_shapes(call, batch)],
        weights=[draw(w.shape, 0.5 / w.shape[-1] ** 0.5) for w in call.weights],
        batch_sizes=None,
    )


def _seconds(call: Call, choice: Choice, training: bool) -> float:
    def run() -> float:
        start = time.perf_counter()
        driver.results_and_gradients(call, choice, training)
        runtime.wait_for(call.input.device)
        return time.perf_counter() - start

    try:
        if not _passes_trial(call, choice, training):
            return math.inf
        run()  # The first run compiles and loads the kernels.
        return min(run() for _ in range(_TIMED_RUNS))
    except RuntimeError:
        return math.inf
