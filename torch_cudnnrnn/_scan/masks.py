"""Lengths and resets, as more inputs of an ordinary step. Every path runs that same step."""

from __future__ import annotations  # Dynamo cannot evaluate those of inner functions

from typing import NamedTuple

import torch
from torch import Tensor

from .._core.private import assert_in_graph, compiling, dispatch_modes, transforms_active
from .trees import FlatStep, Tensors
from .value_checks import is_captured


class Masks(NamedTuple):
    """Which of the two follow a step's own inputs."""

    padded: bool
    resets: bool

    def own(self, inputs: int, states: int) -> int:
        """Counts the step's own inputs among those of `masked(step)`."""
        return inputs - self.padded * (states + 1) - self.resets


def check_shapes(
    states: Tensors, xs: Tensors, lengths: Tensor | None, resets: Tensor | None
) -> None:
    if lengths is None and resets is None:
        return
    if lengths is not None and (lengths.dim() != 1 or lengths.dtype == torch.bool):
        raise ValueError(
            "lengths: expected one number per sequence, "
            f"got shape {list(lengths.shape)} and dtype {lengths.dtype}"
        )
    if resets is not None and (resets.dim() != 2 or resets.shape[0] != xs[0].shape[0]):
        raise ValueError(
            f"resets: expected shape [{xs[0].shape[0]}, batch], got {list(resets.shape)}"
        )
    batches = [state.shape[:1] for state in states] + [x.shape[1:2] for x in xs if x.dim() > 1]
    batches += [] if resets is None else [resets.shape[1:]]
    name, given = ("lengths", lengths) if lengths is not None else ("resets", resets)
    assert given is not None
    for batch in batches:
        if batch != given.shape[-1:]:
            raise ValueError(
                f"{name}: expected as many sequences as init, xs and resets have, {list(batch)}, "
                f"got shape {list(given.shape)}"
            )


def check_lengths(lengths: Tensor, steps: int) -> None:
    if compiling() or transforms_active() or lengths.is_meta:
        return
    if type(lengths) is not Tensor and dispatch_modes():  # torch 2.11's back ends show only so
        return
    wrong = (lengths < 0) | (lengths.double() > steps) | (lengths != lengths.long())
    if is_captured(lengths):
        assert_in_graph(~wrong.any(), f"lengths: expected integers from 0 to {steps}")
    elif wrong.any():
        index = int(wrong.nonzero()[0])
        raise ValueError(
            f"lengths[{index}]: expected an integer from 0 to {steps}, got {lengths[index].item()}"
        )


def with_masks(
    states: Tensors, xs: Tensors, lengths: Tensor | None, resets: Tensor | None, reverse: bool
) -> list[Tensor]:
    """Returns the inputs that `masked(step)` takes.

    Padding repeats its sequence's first step, state and input. A step may make NaN of anything
    else, even of zeros, and 0 * NaN would reach the weights' gradients.
    """
    if lengths is None and resets is None:
        return list(xs)
    steps, device = xs[0].shape[0], xs[0].device
    times = torch.arange(steps, device=device)[:, None]
    anew = None if resets is None else resets.to(device) != 0
    inputs = list(xs)
    if lengths is not None:
        check_lengths(lengths, steps)
        lengths = lengths.to(device, torch.int64)
        inside = times < lengths
        anew = None if anew is None else anew & inside
        starts = [state.detach() for state in states]
        if anew is not None and not reverse:
            starts = [where_rows(~anew[0], state, None) for state in starts]
        inputs = [
            *[_with_harmless_padding(x, inside, lengths, reverse) for x in xs],
            *[_for_empty_too(state, lengths).expand(steps, *state.shape) for state in starts],
            inside,
        ]
    if anew is not None:
        inputs.append(anew.roll(-1, 0) & (times < steps - 1) if reverse else anew)
    return inputs


def _with_harmless_padding(x: Tensor, inside: Tensor, lengths: Tensor, reverse: bool) -> Tensor:
    if x.dim() == 1:
        return where_rows(inside.any(1), x, x[0].detach())
    rows = torch.arange(x.shape[1], device=lengths.device)
    first = _for_empty_too(
        x.detach()[(lengths - 1).clamp(min=0), rows] if reverse else x[0].detach(), lengths
    )
    return where_rows(inside, x, torch.where(inside[0].any(), first, first.new_zeros(())))


def _for_empty_too(rows: Tensor, lengths: Tensor) -> Tensor:
    """An empty sequence borrows the longest one's."""
    if rows.shape[0] == 0:
        return rows
    return where_rows(
        lengths > 0, rows, rows.index_select(0, lengths.argmax().reshape(1).to(rows.device))
    )


def where_rows(mask: Tensor, chosen: Tensor, other: Tensor | None) -> Tensor:
    """The mask covers the leading dimensions. None in place of a tensor stands for zeros."""
    mask = mask.reshape(mask.shape + (1,) * (chosen.dim() - mask.dim())).to(chosen.device)
    return torch.where(mask, chosen, chosen.new_zeros(()) if other is None else other)


def masked(step: FlatStep, masks: Masks) -> FlatStep:
    if not masks.padded and not masks.resets:
        return step

    def masked_step(states: Tensors, inputs: Tensors) -> tuple[Tensors, Tensors]:
        own = masks.own(len(inputs), len(states))
        if masks.resets:
            kept = ~inputs[-1]
            states = [where_rows(kept, state, None) for state in states]
        if not masks.padded:
            return step(states, inputs[:own])
        inside = inputs[own + len(states)]
        given = [where_rows(inside, state, inputs[own + i]) for i, state in enumerate(states)]
        new, ys = step(given, inputs[:own])
        for y in ys:
            if y.shape[:1] != inside.shape:
                raise ValueError(
                    f"y: with lengths, expected a first dimension of {inside.shape[0]} sequences, "
                    f"got shape {list(y.shape)}"
                )
        new = [where_rows(inside, n, s) for n, s in zip(new, states, strict=True)]
        return new, [where_rows(inside, y, None) for y in ys]

    return masked_step
