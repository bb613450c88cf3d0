"""Turns lengths and resets into a packed batch of separate, non-empty sequences.

cuDNN then sees neither padding nor a length of 0, for which its behaviour is undefined. A
*stretch* is a sequence's run of steps between resets.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._call import (
    Backward,
    Call,
    batch_size,
    directions,
    initial_states,
    replace,
    result_shapes,
    state_shapes,
)

Indices = NDArray[np.int64]


def _on_host(tensor: Tensor) -> Indices:
    return tensor.detach().to("cpu", torch.int64).numpy()


def _starts(counts: Indices) -> Indices:
    return np.cumsum(counts) - counts


def _longer_than(lengths: Indices) -> Indices:
    """How many exceed 0, 1, 2 and so on. Turns lengths into batch sizes, and the other way."""
    return np.cumsum(np.bincount(lengths)[:0:-1])[::-1].copy()


def _flat(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2)


def _moved(source: Tensor, source_rows: Tensor, into: Tensor, rows: Tensor) -> Tensor:
    """Writes rows of `source` to rows of `into`, which must be contiguous and ours."""
    _flat(into).index_copy_(0, rows, _flat(source).index_select(0, source_rows))
    return into


class Stretches:
    """The mapping between a validated call and its packed form, `self.call`."""

    def __init__(self, call: Call) -> None:
        self._original = call
        batch = batch_size(call)
        if call.batch_sizes is not None:
            running = _on_host(call.batch_sizes)
            lengths, step_rows = _longer_than(running), _starts(running)
        else:
            steps = call.input.shape[0]
            lengths = np.full(batch, steps) if call.lengths is None else _on_host(call.lengths)
            step_rows = np.arange(lengths.max(initial=0)) * batch

        # Every real step, sequence by sequence.
        tokens, first_tokens = np.arange(lengths.sum()), _starts(lengths)
        sequence = np.repeat(np.arange(batch), lengths)
        step = tokens - first_tokens[sequence]
        row = step_rows[step] + sequence
        reset = np.zeros(len(tokens), bool)
        if call.resets is not None:
            reset = _on_host(call.resets).reshape(-1)[row] != 0

        begins = reset | (step == 0)
        stretch = np.cumsum(begins) - 1
        stretch_lengths = np.bincount(stretch)
        slot = np.argsort(np.argsort(-stretch_lengths, kind="stable"))[stretch]
        batch_sizes = _longer_than(stretch_lengths)
        source_rows = np.empty_like(row)
        source_rows[_starts(batch_sizes)[tokens - tokens[begins][stretch]] + slot] = row

        # Initial states enter, and final states leave, at a sequence's outermost stretches.
        self._count, filled = len(stretch_lengths), np.flatnonzero(lengths)
        first, last = first_tokens[filled], first_tokens[filled] + lengths[filled] - 1
        passes = np.arange(call.num_layers * directions(call))[:, None]
        reverse = passes % directions(call) == 1
        outer = passes * batch + filled
        entries = passes * self._count + np.where(reverse, slot[last], slot[first])
        exits = passes * self._count + np.where(reverse, slot[first], slot[last])
        fed = reverse | ~reset[first]

        # One upload for all the indices.
        parts = [source_rows, outer[fed], entries[fed], outer.ravel(), exits.ravel()]
        indices = torch.from_numpy(np.concatenate(parts)).to(call.input.device)
        self._rows, self._fed, self._entries, self._filled, self._exits = indices.split(
            [len(part) for part in parts]
        )
        self.call = replace(
            call,
            input=self._gather(call.input),
            states=self._packed_states(initial_states(call), self._fed, self._entries),
            batch_sizes=torch.from_numpy(batch_sizes),
            lengths=None,
            resets=None,
        )

    def unpack_results(self, results: Sequence[Tensor]) -> list[Tensor]:
        # An empty sequence keeps its initial state.
        finals = [
            _moved(
                packed,
                self._exits,
                state.clone(memory_format=torch.contiguous_format),
                self._filled,
            )
            for packed, state in zip(results[1:], initial_states(self._original), strict=True)
        ]
        return [self._scatter(results[0], result_shapes(self._original)[0]), *finals]

    def pack_backward(self, backward: Backward) -> Backward:
        grad_states = self._packed_states(self._final_grads(backward), self._filled, self._exits)
        return backward._replace(
            output=self._gather(backward.output),
            grad_output=None
            if backward.grad_output is None
            else self._gather(backward.grad_output),
            grad_h=grad_states[0],
            grad_c=grad_states[1] if len(grad_states) > 1 else None,
        )

    def unpack_gradients(self, backward: Backward, packed: Sequence[Tensor]) -> list[Tensor]:
        grads = list(packed)
        if backward.wants_input:
            grads[0] = self._scatter(grads[0], self._original.input.shape)
        if backward.wants_states:
            for i, final_grad in enumerate(self._final_grads(backward), backward.wants_input):
                grad = final_grad.clone(memory_format=torch.contiguous_format)
                _flat(grad).index_fill_(0, self._filled, 0)
                grads[i] = _moved(grads[i], self._entries, grad, self._fed)
        return grads

    def _gather(self, tensor: Tensor) -> Tensor:
        return _flat(tensor).index_select(0, self._rows)

    def _scatter(self, packed: Tensor, shape: Sequence[int]) -> Tensor:
        padded = packed.new_zeros(shape)
        _flat(padded).index_copy_(0, self._rows, packed)
        return padded

    def _packed_states(
        self, states: list[Tensor], rows: Tensor, packed_rows: Tensor
    ) -> list[Tensor]:
        shapes = state_shapes(self._original, self._count)
        return [
            _moved(state, rows, state.new_zeros(shape), packed_rows)
            for state, shape in zip(states, shapes, strict=True)
        ]

    def _final_grads(self, backward: Backward) -> list[Tensor]:
        given = zip(
            (backward.grad_h, backward.grad_c), result_shapes(self._original)[1:], strict=False
        )
        return [backward.output.new_zeros(shape) if grad is None else grad for grad, shape in given]
