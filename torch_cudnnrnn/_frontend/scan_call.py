"""Checks the arguments of a scan."""

from typing import Any

from torch import Tensor

from .._scan.call import ScanCall
from .._scan.masks import check_shapes
from .._scan.trees import leaves, rebuild
from .inputs import as_step_tensor, check_dense


def check_flags(**flags: Any) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name}: expected a bool, got {type(flag).__name__}")


def check_step(step: Any) -> None:
    if not callable(step):
        raise TypeError(f"step: expected a function of (state, x), got {type(step).__name__}")


def check_call(
    step: Any, init: Any, xs: Any, least_steps: int = 1
) -> tuple[list[Tensor], list[Tensor]]:
    """Returns the leaves of `init` and of `xs`."""
    check_step(step)
    states, inputs = leaves("init", init), leaves("xs", xs)
    for state in states:
        check_dense("init", state)
    check_sequences("xs", inputs, least_steps)
    return states, inputs


def check_sequences(name: str, inputs: list[Tensor], least_steps: int = 1) -> None:
    if not inputs:
        raise ValueError(f"{name}: expected at least one tensor, got none")
    for x in inputs:
        check_dense(name, x)
        if x.dim() == 0 or x.shape[0] < least_steps:
            raise ValueError(f"{name}: expected at least one step, got shape {list(x.shape)}")
        if x is not inputs[0] and x.shape[0] != inputs[0].shape[0]:
            raise ValueError(
                f"{name}: expected {inputs[0].shape[0]} steps in every tensor, as in the first, "
                f"got shape {list(x.shape)}"
            )


def checked_scan(
    step: Any,
    init: Any,
    xs: Any,
    lengths: Any,
    resets: Any,
    reverse: bool,
    strict: bool,
    until: bool = False,
) -> tuple[Any, Any]:
    states, inputs = check_call(step, init, xs)
    if lengths is not None:
        lengths = as_step_tensor("lengths", lengths, inputs[0])
    if resets is not None:
        resets = as_step_tensor("resets", resets, inputs[0], 2)
    check_shapes(states, inputs, lengths, resets)

    import torch_cudnnrnn._scan.entry as entry  # It imports Dynamo. This form is the quickest.

    call = ScanCall(step, init, xs, lengths, resets, reverse, strict, until)
    final, ys = entry.run_scan(call, states, inputs)
    return rebuild(init, iter(final)), ys
