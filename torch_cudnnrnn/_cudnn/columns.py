"""Plans how the stretches of a ragged call become the columns of one full batch.

Each column starts with its stretch, and is padded at the end. In a bidirectional layer a second
column ends with it, and serves the reverse direction. Recent plans are kept.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._core.arguments import Call
from . import runtime
from .stretches import PLANS_KEPT, Indices, Raggedness, find_stretches, raggedness_of

_MOST_WASTE = 4  # times the slots of the call as the user padded it
_SLOTS_FOR_FREE = 1 << 14  # So few take little time or memory, whatever share of them is padding.


class Gather(NamedTuple):
    """For each row of a result, a row of the source, unless it is one of the holes."""

    rows: Tensor | None  # None if the result has the source's rows
    holes: Tensor | None  # one flag a row

    def __call__(self, source: Tensor, filling: Tensor | None = None) -> Tensor:
        """Returns a matrix. The holes take `filling`'s rows, or else zeros."""
        found = source.flatten(0, -2)
        if self.rows is not None:
            found = found.index_select(0, self.rows)
        if self.holes is None:
            return found
        if filling is not None:
            return torch.where(self.holes, filling.flatten(0, -2), found)
        fill = found.masked_fill if self.rows is None else found.masked_fill_
        return fill(self.holes, 0)


class Columns(NamedTuple):
    steps: int
    count: int  # type: ignore[assignment]
    input: Gather  # the columns' slots, from the call's rows
    output: Gather  # each direction of the call's rows, from each direction of the slots
    initial: Gather  # one layer's initial states for the columns, from the sequences'
    final: Gather  # the sequences' final states, from the columns'
    last_output: Gather  # and from each direction of the slots


def columns_for(call: Call) -> Columns | None:
    """Returns None if the call is a full batch after all, or if it would be mostly padding."""
    return _columns(raggedness_of(call))


@functools.lru_cache(PLANS_KEPT)
def _columns(raggedness: Raggedness) -> Columns | None:
    if (found := find_stretches(raggedness)) is None or not len(found.length):
        return None
    lengths, step_rows, sequence, start, length, anew = found
    ways, batch, rows = raggedness.directions, len(lengths), raggedness.shape.numel()
    steps, stretches = int(length.max()), len(length)
    if ways * steps * stretches > max(_MOST_WASTE * len(step_rows) * batch, _SLOTS_FOR_FREE):
        return None

    count, way = ways * stretches, np.arange(ways)[:, None]
    owner = np.repeat(np.arange(stretches), length)
    position = np.arange(len(owner)) - np.repeat(np.cumsum(length) - length, length)
    row = step_rows[start[owner] + position] + sequence[owner]
    # These have a line for each direction.
    column, lead = way * stretches + np.arange(stretches), way * (steps - length)
    slot = (lead[:, owner] + position) * count + column[:, owner]
    last_slot = np.where(way, lead, length - 1) * count + column

    # Initial states enter, and final states leave, at a sequence's outermost stretches.
    first = np.flatnonzero(start == 0)
    last = np.append(first[1:], stretches) - 1
    entering, leaving = np.where(way, last, first), np.where(way, first, last)
    outer, fed = way * batch + sequence[first], (way == 1) | ~anew[first]
    entries, exits = (way * count + column[way, chosen] for chosen in (entering, leaving))
    slots, states = steps * count, ways * batch
    moves = [
        _move(slots, slot, rows, row),
        _move(rows * ways, row * ways + way, slots * ways, slot * ways + way),
        _move(ways * count, entries[fed], states, outer[fed]),
        _move(states, outer, ways * count, exits),
        _move(states, outer, slots * ways, last_slot[way, leaving] * ways + way),
    ]
    return Columns(steps, count, *_uploaded(moves, raggedness.device))


def _move(count: int, to_rows: Indices, available: int, from_rows: Indices) -> list[np.ndarray]:
    """Gives the rows and the holes of a Gather, each empty if it is not needed."""
    # The holes read different rows, or backward's additions would all queue at one address.
    rows, holes = np.arange(count) % available, np.ones(count, bool)
    rows[to_rows], holes[to_rows] = from_rows, False
    stays = count == available and np.array_equal(rows, np.arange(count))
    return [rows[: 0 if stays else count], holes[: count if holes.any() else 0]]


def _uploaded(moves: list[list[np.ndarray]], device: torch.device) -> list[Gather]:
    rows, holes = zip(*moves, strict=True)
    parts = [np.concatenate(rows).view(np.uint8), np.concatenate(holes).view(np.uint8)]
    with torch.inference_mode(False):  # A later call may keep these for backward.
        both = runtime.upload(torch.from_numpy(np.concatenate(parts)), device)
        all_rows, all_holes = both.split([len(part) for part in parts])
        pairs = zip(
            all_rows.view(torch.int64).split([*map(len, rows)]),
            all_holes.view(torch.bool).unsqueeze(1).split([*map(len, holes)]),
            strict=True,
        )
        return [Gather(*(part if len(part) else None for part in pair)) for pair in pairs]
