"""Proposes which dimension of each state a program may split into rows."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from ..graph.loop import Loop
from ..sizes import typical

_MOST_TRIES = 6


def with_rows(loop: Loop) -> Iterator[Loop]:
    """The likeliest come first. Lowering decides whether the rows keep to themselves."""
    if not loop.carried:
        return iter([loop])
    return itertools.islice(_all_with_rows(loop), _MOST_TRIES)


def _all_with_rows(loop: Loop) -> Iterator[Loop]:
    states = [*loop.carried]
    if all(state.shape[:1] == (1,) for state in states):
        yield dataclasses.replace(loop, batch=1)
    sizes: list[Any] = [*dict.fromkeys(size for size in states[0].shape if typical(size) > 1)]
    for size in sizes:
        options = [[dim for dim, own in enumerate(s.shape) if own == size] for s in states]
        for dims in itertools.product(*options):
            moved = {state: dim for state, dim in zip(states, dims, strict=True) if dim}
            yield dataclasses.replace(loop, batch=size, dims=moved)


def bytes_in_a_row(loop: Loop) -> float:
    total = sum(typical(state.numel) * state.dtype.itemsize for state in loop.carried)
    return total / typical(loop.batch)  # type: ignore[no-any-return]


def as_one_row(loop: Loop) -> Loop:
    """Any states are one row, and in it nothing can mix with another."""
    whole = [state for state in loop.carried if state.shape[:1] != (1,)]
    return dataclasses.replace(loop, batch=1, dims=dict.fromkeys(whole))
