"""A persistent algorithm may accept a size and get it wrong, so it is first tried at that size."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.arguments import Call
from .._core.call import batch_size, options, replace, state_shapes, step_count
from . import driver, heuristic, probe, runtime
from .driver import CODES, NAMES, STANDARD, Choice

PASSED, WRONG, REFUSED = "passed", "wrong", "refused"

_MOST_REMEMBERED = 4096
_STEPS = 8
# These bounds are relative. The smallest fault seen gave 0.09, but a flipped relu or bfloat16 can
# give as much.
_MOST_DIFFERENCE, _MOST_COARSE_DIFFERENCE = 0.02, 0.2
_OUT_OF_REACH = 1e4

verdicts: dict[Any, str] = {}


def size_of(call: Call, training: bool, exact_batch: bool) -> tuple[Any, ...]:
    """Batches within a factor of two count as one, but tensor cores take only multiples of 8."""
    x, batch = call.input, batch_size(call)
    batches = batch if exact_batch else (batch.bit_length(), batch % 8 == 0)
    return x.device, x.dtype, x.shape[-1], batches, options(call), training


def _steps(call: Call) -> int:
    """A trial has no more steps than the call, whose batch may be as large as memory allows."""
    return min(_STEPS, 1 << step_count(call).bit_length() - 1)


def _key(call: Call, choice: Choice, training: bool) -> tuple[Any, ...]:
    compiles_for_its_batch = choice.algorithm == CODES["persist_dynamic"]
    return size_of(call, training, compiles_for_its_batch), choice, _steps(call)


def known_verdict(call: Call, choice: Choice, training: bool) -> str | None:
    return verdicts.get(_key(call, choice, training))


def record(call: Call, choice: Choice, training: bool, verdict: str) -> str:
    if len(verdicts) >= _MOST_REMEMBERED:
        verdicts.clear()
    verdicts[_key(call, choice, training)] = verdict
    return verdict


def verdict(call: Call, choice: Choice, training: bool) -> str | None:
    """Returns None if it cannot be tried now. It raises what cuDNN raises."""
    if choice.algorithm == STANDARD:
        return PASSED
    found = known_verdict(call, choice, training)
    if found == REFUSED and call.algorithm in CODES:
        found = None  # Whoever names an algorithm gets its error.
    if found or runtime.capturing_graph(call.input.device):
        return found
    if not probe.fault(call, *choice, training) and _is_as_standard(call, choice, training):
        return record(call, choice, training, PASSED)
    name, dtype = NAMES[choice.algorithm], call.input.dtype
    # Under "auto" only a loss of speed is news, and half precision has float32 to turn to.
    is_missed = dtype.itemsize > 2 and name == heuristic.likely_fastest(call, training)
    if is_missed or call.algorithm != "auto":
        _warn(name, call.cell, dtype)
    return record(call, choice, training, WRONG)


def verdict_if_it_runs(call: Call, choice: Choice, training: bool) -> str | None:
    try:
        return verdict(call, choice, training)
    except torch.OutOfMemoryError:  # Calls of this very shape stay on the standard algorithm.
        return None
    except RuntimeError as error:
        if "cudnn" not in str(error).lower():
            raise
        return record(call, choice, training, REFUSED)


@functools.cache
def _warn(name: str, cell: str, dtype: torch.dtype) -> None:
    warnings.warn(
        f"torch_cudnnrnn: on this GPU, cuDNN's algorithm '{name}' gives wrong results for this "
        f"{cell} in {dtype}. A slower one takes its place wherever that is so.",
        stacklevel=2,
    )


def _is_as_standard(call: Call, choice: Choice, training: bool) -> bool:
    trial, standard = _drawn_like(call), Choice(STANDARD, choice.math_type)
    found, expected = (driver.results_and_gradients(trial, c, training) for c in (choice, standard))
    coarse = call.input.dtype == torch.bfloat16 or call.cell == "rnn_relu"
    return probe.agree(found, expected, _MOST_COARSE_DIFFERENCE if coarse else _MOST_DIFFERENCE)


def _drawn_like(call: Call) -> Call:
    """Draws a few steps at the call's sizes, as its own values could be zeros, NaN or chaotic."""
    x, batch = call.input, batch_size(call)
    generator = torch.Generator(x.device).manual_seed(0)  # The user's generator must not move.

    def draw(shape: Sequence[int], scale: float = 1.0) -> Tensor:
        return x.new_empty(shape).normal_(0, scale, generator=generator)

    if call.clip_min is not None:  # Rounding would move values across a bound that they reach.
        call = replace(call, clip_min=-_OUT_OF_REACH, clip_max=_OUT_OF_REACH)
    return replace(
        call,
        input=draw((_steps(call), batch, x.shape[-1])),
        states=[draw(shape) for shape in state_shapes(call, batch)],
        weights=[draw(w.shape, 0.5 / w.shape[-1] ** 0.5) for w in call.weights],
        batch_sizes=None,
        lengths=None,
        resets=None,
    )
