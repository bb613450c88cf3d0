"""Brings the input of a Recurrent to time-major padded tensors, and its output back."""

from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._core.sequences import Padding
from .._scan.masks import check_shapes
from .._scan.trees import leaves, rebuild
from .inputs import as_step_tensor, packed_batch, packed_resets
from .scan_call import check_sequences


def map_leaves(name: str, function: Any, tree: Any) -> Any:
    return rebuild(tree, iter([function(leaf) for leaf in leaves(name, tree)]))


class Padded:
    """Holds `lengths`, `resets` and `arguments`, which are all of the cell's but the state."""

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
        return (
            map_leaves("output", lambda y: y.transpose(0, 1) if y.dim() > 1 else y, output)
            if self._batch_first
            else output
        )


def _rows_of(name: str, given: Any, packed: PackedSequence) -> Tensor:
    """`given` is either packed as the input is, or a tensor with one row for each of its rows."""
    rows = packed.data if given is packed else packed_resets(given, packed, name)
    if rows.shape[:1] != packed.data.shape[:1]:
        raise ValueError(
            f"{name}: expected {packed.data.shape[0]} rows, as the packed input has, "
            f"got shape {list(rows.shape)}"
        )
    return rows
