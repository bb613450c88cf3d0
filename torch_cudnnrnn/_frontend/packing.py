"""Brings the input of a Recurrent to time-major padded tensors, and its output back."""

from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._core.sequences import Padding
from .._scan.masks import check_shapes
from .._scan.trees import leaves, rebuild
from .inputs import as_step_tensor, packed_batch, packed_resets
from .masking import Compaction, checked_mask, refuse_with_packed
from .scan_call import check_sequences


def map_leaves(name: str, function: Any, tree: Any) -> Any:
    return rebuild(tree, iter([function(leaf) for leaf in leaves(name, tree)]))


def swapped_back(output: Any) -> Any:
    return map_leaves("output", lambda y: y.transpose(0, 1) if y.dim() > 1 else y, output)


class Padded:
    """Holds `lengths`, `resets` and `arguments`, which are all of the cell's but the state."""

    arguments: Any
    lengths: Tensor | None
    resets: Tensor | None

    def __init__(self, input: Any, lengths: Any, resets: Any, mask: Any, batch_first: bool) -> None:
        several = isinstance(input, tuple) and not isinstance(input, PackedSequence)
        arguments = tuple(input) if several else (input,)
        first = arguments[0] if arguments else None
        self._packed = first if isinstance(first, PackedSequence) else None
        self._batch_first = batch_first and self._packed is None
        self._order: Compaction | None = None
        if self._packed is not None:
            refuse_with_packed(mask)
            if lengths is not None:
                raise ValueError("lengths: expected None with a PackedSequence, which has its own")
            self._unpack(self._packed, arguments, resets)
        else:
            self._take(arguments, lengths, resets)
        check_shapes([], leaves("input", self.arguments), self.lengths, self.resets)
        if mask is not None:
            self._compact(mask)

    def _compact(self, mask: Any) -> None:
        inputs = leaves("input", self.arguments)
        steps, batch = inputs[0].shape[:2]
        for x in inputs:
            if x.dim() < 2 or x.shape[1] != batch:
                raise ValueError(
                    f"input: with mask, expected steps and {batch} sequences in every tensor, got "
                    f"shape {list(x.shape)}; expand one that the sequences share"
                )
        shape = (batch, steps) if self._batch_first else (steps, batch)
        mask = checked_mask(mask, inputs[0], shape, self.lengths)
        order = self._order = Compaction(mask.t() if self._batch_first else mask)
        if self.resets is not None and self.resets.shape != (steps, batch):
            raise ValueError(f"resets: expected the mask's shape, got {list(self.resets.shape)}")
        self.arguments, self.resets = map_leaves(
            "input", order.compact, (self.arguments, self.resets)
        )
        self.lengths = order.lengths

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
        data, batch_sizes, *orders = packed
        padding = self._padding = Padding(data, batch_sizes, packed_batch(packed), *orders)
        self.arguments = tuple(padding.pad(_rows_of("input", each, packed)) for each in arguments)
        self.lengths, self.resets = padding.lengths, None
        if resets is not None:
            self.resets = padding.pad(_rows_of("resets", resets, packed).to(data.device))

    def restore(self, output: Any) -> Any:
        if (packed := self._packed) is not None:
            return map_leaves(
                "output",
                lambda y: PackedSequence(self._padding.pack(y), *packed[1:]),
                output,
            )
        if self._order is not None:
            output = map_leaves("output", self._restored, output)
        return swapped_back(output) if self._batch_first else output

    def _restored(self, y: Tensor) -> Tensor:
        assert self._order is not None and self.lengths is not None
        batch = self.lengths.shape[0]
        if y.dim() < 2 or y.shape[1] != batch:
            raise ValueError(
                f"cell: with mask, expected outputs with the {batch} sequences first, "
                f"got shape {list(y.shape[1:])}"
            )
        return self._order.restore(y)


def _rows_of(name: str, given: Any, packed: PackedSequence) -> Tensor:
    """`given` is either packed as the input is, or a tensor with one row for each of its rows."""
    rows = packed.data if given is packed else packed_resets(given, packed, name)
    if rows.shape[:1] != packed.data.shape[:1]:
        raise ValueError(
            f"{name}: expected {packed.data.shape[0]} rows, as the packed input has, "
            f"got shape {list(rows.shape)}"
        )
    return rows
