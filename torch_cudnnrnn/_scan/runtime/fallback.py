"""Runs a step that is not native, and says why."""

import contextlib
import functools
import inspect
import types
import warnings
import weakref
from typing import Any

import torch

from ..errors import NotNativeError, is_users
from ..masks import Masks, masked, with_masks
from ..python_loop import Flattened, run_loop
from ..trees import leaves, rebuild

_told: "weakref.WeakKeyDictionary[Any, set[str]]" = weakref.WeakKeyDictionary()


def python_scan(
    step: Any,
    init: Any,
    xs: Any,
    lengths: Any,
    resets: Any,
    reverse: bool,
    strict: bool = False,
    problem: NotNativeError | None = None,
) -> Any:
    """The user's own step in the loop. Returns the leaves of the final state, and the outputs."""
    if problem and strict and not problem.uncertain:
        raise refusal(problem)
    states, flattened = leaves("init", init), Flattened(step, init, xs)
    inputs = with_masks(states, leaves("xs", xs), lengths, resets, reverse)
    results = run_loop(
        masked(flattened, Masks(lengths is not None, resets is not None)), states, inputs, reverse
    )
    if problem and strict:
        raise refusal(problem)
    if problem:
        warn_once(owner_of(step), problem)
    return results[: len(states)], rebuild(flattened.y, iter(results[len(states) :]))


def owner_of(step: Any) -> Any:
    """What lasts from call to call, where the step is made anew for each."""
    if isinstance(step, functools.partial):
        return (
            step.args[0]
            if step.args and isinstance(step.args[0], torch.nn.Module)
            else owner_of(step.func)
        )
    return step.__self__ if isinstance(step, types.MethodType) else step


def refusal(problem: NotNativeError) -> RuntimeError:
    return RuntimeError(f"scan: strict=True, but the step cannot run natively: {problem}")


def warn_once(owner: Any, problem: NotNativeError) -> None:
    told: set[str] = set()
    with contextlib.suppress(TypeError):  # it cannot be hashed, or weakly referenced
        told = _told.setdefault(owner, told)
    if str(problem) not in told:
        told.add(str(problem))
        warnings.warn(f"scan runs this step as a Python loop: {problem}", stacklevel=_users_depth())


def _users_depth() -> int:
    frame, depth = inspect.currentframe(), 0
    while frame and not is_users(frame.f_code.co_filename):
        frame, depth = frame.f_back, depth + 1
    return depth
