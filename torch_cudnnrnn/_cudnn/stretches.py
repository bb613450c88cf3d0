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
PLANS_KEPT = 8  # each holds about 24 bytes of the device's memory for each step of a sequence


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


class Raggedness(NamedTuple):
    """All that a plan follows from."""

    device: torch.device
    stream: int  # On another one, a plan's upload might not have arrived.
    shape: torch.Size
    directions: int
    batch_sizes: bytes | None
    lengths: bytes | None
    resets: bytes | None


class Found(NamedTuple):
    lengths: Indices  # of the sequences
    step_rows: Indices  # where each step starts among the input's rows
    # The rest is for each stretch.
    sequence: Indices
    start: Indices
    length: Indices
    anew: NDArray[np.bool_]  # whether a reset begins it


def raggedness_of(call: Call) -> Raggedness:
    counts = [(call.batch_sizes, torch.int64), (call.lengths, torch.int64)]
    values = [
        None if t is None else t.detach().to("cpu", dtype).resolve_neg().numpy().tobytes()
        for t, dtype in [*counts, (call.resets, torch.bool)]
    ]
    device, shape = call.input.device, call.input.shape[:-1]
    return Raggedness(device, runtime.current_stream(device), shape, directions(call), *values)


def find_stretches(given: Raggedness) -> Found | None:
    """Returns None if the lengths and resets change nothing, and all sequences are as long."""
    if given.batch_sizes is not None:
        running = np.frombuffer(given.batch_sizes, np.int64)
        lengths, step_rows = _longer_than(running), np.cumsum(running) - running
    else:
        steps, batch = given.shape
        full, step_rows = np.full(batch, steps), np.arange(steps) * batch
        lengths = full if given.lengths is None else np.frombuffer(given.lengths, np.int64)
    reset_rows = np.flatnonzero(np.frombuffer(given.resets or b"", bool))
    found = Found(lengths, step_rows, *_between_resets(lengths, step_rows, reset_rows))
    is_full = lengths.sum() == len(step_rows) * len(lengths) > 0
    return None if is_full and not found.anew.any() else found


def plan_for(call: Call) -> Plan | None:
    """Returns None if the lengths and resets change nothing."""
    return _plan(raggedness_of(call), call.num_layers)


@functools.lru_cache(PLANS_KEPT)
def _plan(raggedness: Raggedness, layers: int) -> Plan | None:
    if (found := find_stretches(raggedness)) is None:
        return None
    lengths, step_rows, sequence, start, length, anew = found
    ways, batch, row_count = raggedness.directions, len(lengths), raggedness.shape.numel()
    if length.sum() == row_count > 0 and not anew.any():  # It is packed already.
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
    indices = runtime.upload(torch.from_numpy(np.concatenate(parts)), raggedness.device)
    on_device, *pairs = indices.split([len(part) for part in parts])
    gathers = [
        Gather(rows, holes if len(holes) else None)
        for rows, holes in zip(pairs[::2], pairs[1::2], strict=True)
    ]
    return Plan(count, batches, on_device, *gathers)


def _between_resets(
    lengths: Indices, step_rows: Indices, reset_rows: Indices
) -> tuple[Indices, Indices, Indices, NDArray[np.bool_]]:
    """Returns each stretch's sequence, first step and length, and whether a reset begins it."""
    if not len(reset_rows):
        sequence = np.flatnonzero(lengths)
        return sequence, np.zeros_like(sequence), lengths[sequence], np.zeros(len(sequence), bool)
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
