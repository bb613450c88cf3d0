"""Brings the input of a Recurrent to time-major padded tensors, and its output back."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._scan.masks import check_shapes
from .._scan.trees import leaves, rebuild
from .inputs import as_step_tensor, packed_batch, packed_resets
from .scan_call import check_sequences


def map_leaves(name: str, function: Any, tree: Any) -> Any:
    return rebuild(tree, iter([function(leaf) for leaf in leaves(name, tree)]))


class Padded:
    """`arguments` are the cell's, apart from the state."""

    def __init__(self, input: Any, lengths: Any, resets: Any, batch_first: bool) -> None:
        several = isinstance(input, tuple) and not isinstance(input, PackedSequence)
        arguments = tuple(input) if several else (input,)
        first = arguments[0] if arguments else None
        self._packed = first if isinstance(first, PackedSequence) else None
        self._batch_first = batch_first and self._packed is None
        if self._packed is not None:
            if lengths is not None:
                raise ValueError("lengths: expected None with a PackedSequence, which has its own")
            self._unpack(self._packed, arguments, resets)
        else:
            self._take(arguments, lengths, resets)
        check_shapes([], leaves("input", self.arguments), self.lengths, self.resets)

    def _take(self, arguments: Any, lengths: Any, resets: Any) -> None:
        for x in leaves("input", arguments)[:1]:
            if x.dim() < 2:
                raise ValueError(f"input: expected steps and a batch, got shape {list(x.shape)}")
        self.arguments = self.restore(arguments)
        inputs = leaves("input", self.arguments)
        check_sequences("input", inputs)
        self.lengths = None if lengths is None else as_step_tensor("lengths", lengths, inputs[0])
        self.resets = None if resets is None else as_step_tensor("resets", resets, inputs[0], 2)
        if self.resets is not None and self._batch_first and self.resets.dim() == 2:
            self.resets = self.resets.t()

    def _unpack(self, packed: PackedSequence, arguments: Any, resets: Any) -> None:
        device, rows = packed.data.device, packed.data.shape[0]
        running = packed.batch_sizes.to(device)
        starts, slots = (
            running.cumsum(0) - running,
            torch.arange(packed_batch(packed), device=device),
        )
        if packed.unsorted_indices is not None:
            slots = packed.unsorted_indices
        inside = slots < running[:, None]
        # Padding reads some real row; the lengths keep it from reaching anything.
        source = (starts[:, None] + slots).clamp(max=rows - 1)
        row = torch.arange(rows, device=device)
        self._step = torch.searchsorted(starts, row, right=True) - 1
        slot = row - starts[self._step]
        self._sequence = slot if packed.sorted_indices is None else packed.sorted_indices[slot]
        self.arguments = tuple(_rows_of("input", other, packed)[source] for other in arguments)
        self.lengths = inside.sum(0)
        self.resets = (
            None if resets is None else _rows_of("resets", resets, packed).to(device)[source]
        )

    def restore(self, output: Any) -> Any:
        if (packed := self._packed) is not None:
            return map_leaves(
                "output",
                lambda y: PackedSequence(y[self._step, self._sequence], *packed[1:]),
                output,
            )
        return (
            map_leaves("output", lambda y: y.transpose(0, 1) if y.dim() > 1 else y, output)
            if self._batch_first
            else output
        )


def _rows_of(name: str, given: Any, packed: PackedSequence) -> Tensor:
    """Packed as the input is, or a tensor with a row for each of its rows."""
    rows = packed.data if given is packed else packed_resets(given, packed, name)
    if rows.shape[:1] != packed.data.shape[:1]:
        raise ValueError(
            f"{name}: expected {packed.data.shape[0]} rows, as the packed input has, "
            f"got shape {list(rows.shape)}"
        )
    return rows
