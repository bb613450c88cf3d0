"""Plans how lengths and resets become packed batches of separate, non-empty sequences.

cuDNN then sees neither padding nor a length of 0, for which its behaviour is undefined. A
*stretch* is a sequence's run of steps between resets. Recent plans are kept, by the values that
they follow from, so that backward and further layers find theirs.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._core.arguments import Call
from .._core.call import directions
from . import runtime
from .reserve_bound import MOST_SLOTS_PER_STEP

Indices = NDArray[np.int64]
_PLANS_KEPT = 8  # each holds about 24 bytes of the device's memory for each step of a sequence


class Gather(NamedTuple):
    """For each row of a result, a row of the source. The holes have none, and read row 0."""

    rows: Tensor
    holes: Tensor | None


class Plan(NamedTuple):
    count: int  # type: ignore[assignment]  # of stretches
    batches: list[tuple[slice, slice, Tensor]]  # the packed rows, stretches and batch sizes of each
    pack: Tensor  # the input's row for each packed one
    unpack: Gather
    enter: Gather  # the stretches' initial states, from the sequences'
    enter_back: Gather  # and the other way, for the gradient
    leave: Gather  # the sequences' final states, from the stretches'
    leave_back: Gather


def plan_for(call: Call) -> Plan | None:
    """Returns None if the lengths and resets change nothing."""
    counts = [(call.batch_sizes, torch.int64), (call.lengths, torch.int64)]
    values = [
        None if t is None else t.detach().to("cpu", dtype).resolve_neg().numpy().tobytes()
        for t, dtype in [*counts, (call.resets, torch.bool)]
    ]
    device, stack = call.input.device, (call.num_layers, directions(call))
    # On another stream, a plan's upload might not have arrived.
    return _plan(device, runtime.current_stream(device), call.input.shape[:-1], *stack, *values)


@functools.lru_cache(_PLANS_KEPT)
def _plan(
    device: torch.device,
    stream: int,
    shape: torch.Size,
    layers: int,
    ways: int,
    batch_sizes: bytes | None,
    given_lengths: bytes | None,
    resets: bytes | None,
) -> Plan | None:
    if batch_sizes is not None:
        running = np.frombuffer(batch_sizes, np.int64)
        lengths, step_rows = _longer_than(running), np.cumsum(running) - running
    else:
        steps, batch = shape
        full, step_rows = np.full(batch, steps), np.arange(steps) * batch
        lengths = full if given_lengths is None else np.frombuffer(given_lengths, np.int64)
    batch, row_count = len(lengths), shape.numel()

    reset_rows = np.flatnonzero(np.frombuffer(resets or b"", bool))
    sequence, start, length, anew = _find_stretches(lengths, step_rows, reset_rows)
    if length.sum() == row_count > 0 and not anew.any():
        return None
    order = np.argsort(-length, kind="stable")
    slot = np.argsort(order)

    batches, packed, done = [], [], 0
    for slots in _cut_into_batches(length[order], lengths.max(initial=0) * batch):
        chosen = order[slots]
        position = np.arange(length[chosen].max(initial=0))[:, None]
        rows = step_rows.take(start[chosen] + position, mode="clip") + sequence[chosen]
        packed.append(rows[position < length[chosen]])
        sizes = torch.from_numpy(_longer_than(length[chosen]))
        batches.append((slice(done, done + len(packed[-1])), slots, sizes))
        done += len(packed[-1])
    pack = np.concatenate(packed)

    # Initial states enter, and final states leave, at a sequence's outermost stretches.
    first = start == 0
    last, count, passes = np.roll(first, -1), len(slot), np.arange(layers * ways)[:, None]
    reverse = passes % ways == 1
    outer = passes * batch + sequence[first]
    entries = passes * count + np.where(reverse, slot[last], slot[first])
    exits = passes * count + np.where(reverse, slot[first], slot[last])
    fed = reverse | ~anew[first]
    parts = [
        pack,
        *_gather(row_count, pack, np.arange(len(pack))),
        *_gather(len(passes) * count, entries[fed], outer[fed]),
        *_gather(len(passes) * batch, outer[fed], entries[fed]),
        *_gather(len(passes) * batch, outer, exits),
        *_gather(len(passes) * count, exits, outer),
    ]
    indices = runtime.upload(torch.from_numpy(np.concatenate(parts)), device)
    on_device, *pairs = indices.split([len(part) for part in parts])
    gathers = [
        Gather(rows, holes if len(holes) else None)
        for rows, holes in zip(pairs[::2], pairs[1::2], strict=True)
    ]
    return Plan(count, batches, on_device, *gathers)


def _find_stretches(
    lengths: Indices, step_rows: Indices, reset_rows: Indices
) -> tuple[Indices, Indices, Indices, NDArray[np.bool_]]:
    """Returns each stretch's sequence, first step and length, and whether a reset begins it."""
    steps = len(step_rows)
    step = np.searchsorted(step_rows, reset_rows, "right") - 1
    owner = reset_rows - step_rows[step]
    at_resets = (owner * steps + step)[step < lengths[owner]]
    begins = np.union1d(np.flatnonzero(lengths) * steps, at_resets)
    sequence, start = np.divmod(begins, steps)
    next_start, anew = np.roll(start, -1), np.zeros(len(begins), bool)
    anew[np.searchsorted(begins, at_resets)] = True
    return sequence, start, np.where(next_start, next_start, lengths[sequence]) - start, anew


def _longer_than(lengths: Indices) -> Indices:
    """How many exceed 0, 1, 2 and so on. Turns lengths into batch sizes, and the other way."""
    return np.cumsum(np.bincount(lengths)[:0:-1])[::-1].copy()


def _gather(count: int, to_rows: Indices, from_rows: Indices) -> tuple[Indices, Indices]:
    rows = np.full(count, -1)
    rows[to_rows] = from_rows
    return np.maximum(rows, 0), np.flatnonzero(rows < 0)


def _cut_into_batches(lengths: Indices, budget: int) -> list[slice]:
    """Cuts falling lengths into runs of similar ones.

    cuDNN's memory goes by a batch's longest length times its size, so one long stretch among many
    short ones would multiply it. Each run's longest length is under half the previous one's.
    """
    if lengths.max(initial=0) * len(lengths) <= MOST_SLOTS_PER_STEP * budget:
        return [slice(0, len(lengths))]
    runs, start = [], 0
    while start < len(lengths):
        rest = lengths[start:]
        fits = rest[0] * np.arange(1, len(rest) + 1) <= MOST_SLOTS_PER_STEP * np.cumsum(rest)
        runs.append(slice(start, start + int(fits.sum())))
        start = runs[-1].stop
    return runs
