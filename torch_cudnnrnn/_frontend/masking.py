"""Turns a mask into lengths, which every back end takes, by moving the skipped steps to the end."""

from typing import Any

import torch
from torch import Tensor

from .._core.private import is_tracing
from .inputs import as_step_tensor


def checked_mask(mask: Any, input: Tensor, shape: Any, lengths: Any) -> Tensor:
    """`shape` is that of the input's steps and sequences, in the caller's order."""
    if lengths is not None:
        raise ValueError("mask: expected None with lengths, since it says all that they do")
    found = as_step_tensor("mask", mask, input, len(shape))
    if found.is_floating_point() or found.is_complex():
        # An additive mask, in which 0 keeps a step, would be misread.
        raise TypeError(
            f"mask: expected booleans, true for the steps that are taken, got {found.dtype}"
        )
    if not is_tracing() and found.shape != shape:
        raise RuntimeError(
            f"mask: expected shape {list(shape)}, the input's steps and sequences, "
            f"got {list(found.shape)}"
        )
    return found.to(input.device, torch.bool)


def refuse_with_packed(mask: Any) -> None:
    if mask is not None:
        raise ValueError("mask: expected None with a PackedSequence, which has its own lengths")


class Compaction:
    """A permutation of each time-major sequence that puts its steps first, in their order."""

    def __init__(self, mask: Tensor) -> None:
        steps, batch = mask.shape
        taken, device = mask.long().cumsum(0), mask.device
        self.lengths = mask.long().sum(0)
        times = torch.arange(steps, device=device)[:, None]
        places = torch.where(mask, taken - 1, self.lengths + times - taken)
        self._moved_to = (places * batch + torch.arange(batch, device=device)).flatten()
        rows = torch.arange(steps * batch, device=device)
        self._moved_from = rows.scatter(0, self._moved_to, rows)

    def compact(self, sequences: Tensor) -> Tensor:
        return _rows_at(sequences, self._moved_from)

    def restore(self, sequences: Tensor) -> Tensor:
        return _rows_at(sequences, self._moved_to)


def _rows_at(sequences: Tensor, rows: Tensor) -> Tensor:
    moved = sequences.flatten(0, 1).index_select(0, rows.to(sequences.device))
    return moved.view(sequences.shape)
