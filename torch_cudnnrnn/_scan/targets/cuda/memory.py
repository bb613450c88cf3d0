"""Gives a place to each buffer that goes through memory: shared while that lasts, then global."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from ...program.dtypes import computed_in
from ...program.views import Buffer
from ...sizes import typical
from .tasks import CHUNK_BYTES, ceil_div, power_of_two


class Place(NamedTuple):
    is_shared: bool
    offset: int  # in bytes, within a row's scratch
    elements: int
    bytes: int
    # With 2, steps take turns, since the next one writes before this one's readers have finished.
    copies: int
    busy: frozenset[int]  # the stretches between barriers in which it is in use

    @property
    def end(self) -> int:
        return self.offset + self.bytes * self.copies


def dtype_in_scratch(buffer: Buffer) -> torch.dtype:
    """A truth value takes a word, so that each element has a bank to itself."""
    return torch.int32 if buffer.dtype == torch.bool else computed_in(buffer.dtype)


def _capacity(buffer: Buffer) -> int:
    if isinstance(buffer.width, int):
        return buffer.width
    capacity = power_of_two(typical(buffer.width))
    # The comparison makes this an assumption of the plan, which a larger call then fails to meet.
    if buffer.width > capacity:
        raise AssertionError(f"{buffer.width} exceeds {capacity}")
    return capacity


def places_for(
    lives: Mapping[Buffer, range], carries: Iterable[Buffer], barriers: int, shared_bytes: int
) -> dict[Buffer, Place]:
    """A step's last level and the next step's first lie between the same two barriers."""
    stretches = max(1, barriers)
    wanted = {buffer: (1, range(stretches)) for buffer in carries}
    wanted |= {buffer: (1 + (len(life) > stretches), life) for buffer, life in lives.items()}
    places: dict[Buffer, Place] = {}
    for buffer in sorted(wanted, key=lambda buffer: typical(buffer.width)):
        (copies, life), count = wanted[buffer], _capacity(buffer)
        size = ceil_div(count * dtype_in_scratch(buffer).itemsize, CHUNK_BYTES) * CHUNK_BYTES
        busy = frozenset(level % stretches for level in life)
        place = _first_free(Place(True, 0, count, size, copies, busy), places.values())
        if place.end > shared_bytes:
            place = _first_free(place._replace(is_shared=False, offset=0), places.values())
        places[buffer] = place
    return places


def _first_free(place: Place, others: Iterable[Place]) -> Place:
    rivals = [o for o in others if o.is_shared == place.is_shared and o.busy & place.busy]
    for rival in sorted(rivals, key=lambda rival: rival.offset):
        if rival.offset < place.end and place.offset < rival.end:
            place = place._replace(offset=rival.end)
    return place
