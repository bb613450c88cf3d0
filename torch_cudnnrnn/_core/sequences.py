"""Rearranges the steps of a batch of sequences: from packed to padded and back, and mirrored."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from .arguments import Call
from .call import batch_size, replace
from .private import is_tracing


class Padding:
    """Where the rows of a packed batch lie in a time-major padded one."""

    def __init__(
        self,
        data: Tensor,
        batch_sizes: Tensor,
        batch: int,
        sorted_indices: Tensor | None = None,
        unsorted_indices: Tensor | None = None,
    ) -> None:
        """Without a PackedSequence's two permutations, the padded batch stays in sorted order."""
        device, row_count = data.device, data.shape[0]
        running = batch_sizes.to(device, torch.int64)
        starts = running.cumsum(0) - running
        slots = torch.arange(batch, device=device) if unsorted_indices is None else unsorted_indices
        self.lengths = (slots < running[:, None]).sum(0)
        # The padding repeats some real row, which the lengths keep from reaching any result.
        self._source = (starts[:, None] + slots).clamp(max=row_count - 1)
        rows = torch.arange(row_count, device=device)
        self._step = torch.searchsorted(starts, rows, right=True) - 1
        slot = rows - starts[self._step]
        self._sequence = slot if sorted_indices is None else sorted_indices[slot]

    def pad(self, rows: Tensor) -> Tensor:
        return rows[self._source]

    def pack(self, padded: Tensor) -> Tensor:
        return padded[self._step, self._sequence]


def through_padding(
    call: Call, batch_sizes: Tensor, run: Callable[[Call], list[Tensor]]
) -> list[Tensor]:
    """Runs a packed call as a padded one with lengths."""
    padding = Padding(call.input, batch_sizes, batch_size(call))
    output, *finals = run(
        replace(
            call,
            input=padding.pad(call.input),
            batch_sizes=None,
            lengths=padding.lengths,
            resets=None if call.resets is None else padding.pad(call.resets.to(call.input.device)),
        )
    )
    return [padding.pack(output), *finals]


def pinned_to_its_length(sequences: Tensor) -> Tensor:
    """A trace unrolls a loop over it. This makes every runtime refuse another length, where some
    would drop the extra steps."""
    if not is_tracing():
        return sequences
    with warnings.catch_warnings():  # the tracer's, of the very constant that is wanted
        warnings.simplefilter("ignore")
        return sequences.reshape(int(sequences.shape[0]), *sequences.shape[1:])


def mirrored(sequences: Tensor, lengths: Tensor | None) -> Tensor:
    """Reverses each time-major sequence within its own length, and leaves its padding in place.

    A tensor without a batch dimension is shared by all sequences, so it is reversed as a whole.
    """
    if lengths is None or sequences.dim() < 2:
        return sequences.flip(0)
    device = sequences.device
    lengths = lengths.to(device, torch.int64)
    steps = torch.arange(sequences.shape[0], device=device)[:, None]
    source = torch.where(steps < lengths, lengths - 1 - steps, steps)
    return sequences[source, torch.arange(sequences.shape[1], device=device)]
