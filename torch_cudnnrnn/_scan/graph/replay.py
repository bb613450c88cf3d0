"""Runs a step again with the random numbers that a plan drew for it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from ..._core.private import DispatchMode
from .operators import draws_nothing, from_draws, is_random


class _Replay(DispatchMode):
    def __init__(self, numbers: Iterator[Tensor]) -> None:
        super().__init__()
        self._numbers = numbers

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_random(op) or draws_nothing(op, args):
            return op(*args, **kwargs)
        result = from_draws(op, args, kwargs, lambda draw: next(self._numbers).clone())
        return next(self._numbers).clone() if result is NotImplemented else result


def replaying(streams: Sequence[Tensor], reverse: bool) -> Any:
    """`streams` have time in front, and come in the order in which a step asks for them."""
    if not streams:
        return contextlib.nullcontext()
    steps = range(len(streams[0]))[:: -1 if reverse else 1]
    return _Replay(stream[t] for t in steps for stream in streams)
