"""Lengths and resets, as more inputs of an ordinary step. Every path runs that same step."""

from __future__ import annotations  # Dynamo cannot evaluate those of inner functions

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.private import assert_in_graph, compiling, dispatch_modes, transforms_active
from .trees import FlatStep, Tensors
from .value_checks import is_captured

Dims = tuple[int | None, ...]  # where the batch lies in each tensor, or None if it has none


class Masks(NamedTuple):
    """Which inputs follow a step's own. With `until`, the last state says which rows have ended."""

    padded: bool
    resets: bool
    until: bool = False
    # Where these are empty, the batch comes first in a state, and goes by its length in an output.
    of_states: Dims = ()
    of_outputs: Dims = ()

    @property
    def are_used(self) -> bool:
        return self.padded or self.resets

    def own(self, inputs: int, states: int) -> int:
        """Counts the step's own inputs among those of `masked(step)`."""
        return (inputs - self.padded * (states + 1) - self.resets) // (1 + self.until)

    def dim_of(self, state: int) -> int | None:
        return self.of_states[state] if self.of_states else 0


def batch_dim(tensor: Tensor, batch: int) -> int | None:
    for dim, size in enumerate(tensor.shape):
        if size == batch:
            return dim
    return None


def masks_for(
    states: Tensors, lengths: Tensor | None, resets: Tensor | None, until: bool = False
) -> Masks:
    """Goes by the lengths of the dimensions alone."""
    given = resets if lengths is None else lengths
    if given is None:
        return Masks(False, False)
    dims = tuple([batch_dim(state, given.shape[-1]) for state in states])
    is_usual = all(dim == 0 for dim in dims)
    return Masks(lengths is not None, resets is not None, until, () if is_usual else dims)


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
    batches = [x.shape[1:2] for x in xs if x.dim() > 1]
    batches += [] if resets is None else [resets.shape[1:]]
    name, given = ("lengths", lengths) if lengths is not None else ("resets", resets)
    assert given is not None
    if all(batch_dim(state, given.shape[-1]) is None for state in states):
        batches += [state.shape[:1] for state in states]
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
    states: Tensors,
    xs: Tensors,
    lengths: Tensor | None,
    resets: Tensor | None,
    reverse: bool,
    masks: Masks,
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
        starts = []
        for i, state in enumerate(states):
            start, dim = state.detach(), masks.dim_of(i)
            if anew is not None and not reverse:
                start = where_rows(~anew[0], start, None, dim)
            starts.append(start if dim is None else _for_empty_too(start, lengths, dim))
        inputs = [_with_harmless_padding(x, inside, lengths, reverse) for x in xs]
        starts = [x[0].detach() for x in inputs if masks.until] + starts
        inputs += [*[start.expand(steps, *start.shape) for start in starts], inside]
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


def _for_empty_too(rows: Tensor, lengths: Tensor, dim: int = 0) -> Tensor:
    """An empty sequence borrows the longest one's."""
    if rows.shape[dim] == 0:
        return rows
    longest = rows.index_select(dim, lengths.argmax().reshape(1).to(rows.device))
    return where_rows(lengths > 0, rows, longest, dim)


def where_rows(mask: Tensor, chosen: Tensor, other: Tensor | None, dim: int | None = 0) -> Tensor:
    """The mask covers the dimensions from `dim` on. None in place of a tensor stands for zeros."""
    if dim is None:
        return chosen
    mask = mask.reshape(mask.shape + (1,) * (chosen.dim() - dim - mask.dim())).to(chosen.device)
    return torch.where(mask, chosen, chosen.new_zeros(()) if other is None else other)


def still_running(masks: Masks, states: Tensors, inputs: Tensors) -> Tensor:
    """Takes the arguments of a padded `masked(step)`."""
    inside = inputs[-1 - masks.resets]
    return inside & ~states[-1] if masks.until else inside


def not_reset(masks: Masks, states: Tensors, inputs: Tensors) -> Tensor:
    """Takes the arguments of a `masked(step)` with resets."""
    return ~inputs[-1] | states[-1] if masks.until else ~inputs[-1]


def masked(step: FlatStep, masks: Masks) -> FlatStep:
    if not masks.are_used:
        return step

    def each(mask: Tensor, chosen: Tensors, others: Sequence[Tensor | None]) -> list[Tensor]:
        return [where_rows(mask, t, others[i], masks.dim_of(i)) for i, t in enumerate(chosen)]

    def masked_step(states: Tensors, inputs: Tensors) -> tuple[Tensors, Tensors]:
        own = masks.own(len(inputs), len(states))
        xs, rest = inputs[:own], inputs[own:]
        if masks.resets:
            states = each(not_reset(masks, states, inputs), states, [None] * len(states))
        if not masks.padded:
            return step(states, xs)
        inside = still_running(masks, states, inputs)
        if masks.until:
            xs = [where_rows(inside, x, rest[i]) if x.dim() else x for i, x in enumerate(xs)]
            rest = rest[own:]
        given = each(inside, states, rest)
        shared = [i for i in range(len(states)) if masks.until and masks.dim_of(i) is None]
        for i in shared:  # The step may write to it.
            given[i] = given[i].clone()
        new, ys = step(given, xs)
        outputs = []
        for i, y in enumerate(ys):
            dim = masks.of_outputs[i] if masks.of_outputs else batch_dim(y, inside.shape[0])
            if dim is None:
                raise ValueError(
                    f"y: with lengths, expected a dimension of {inside.shape[0]} sequences, "
                    f"got shape {list(y.shape)}"
                )
            outputs.append(where_rows(inside, y, None, dim))
        new = each(inside, new, states)
        for i in shared:  # Once all have ended, a loop would have stopped.
            new[i] = torch.where(inside.any(), new[i], states[i])
        return new, outputs

    return masked_step
