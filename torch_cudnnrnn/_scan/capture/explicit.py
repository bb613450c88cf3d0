"""The form in which the rest of scan takes a step: a pure function of its arguments."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..allowance import WrongGuesses
from ..errors import NotNativeError
from ..trees import FlatStep, Tensors
from .operator_python import OperatorPython

# It hears the user's line before each operation, and the line and the result after it.
Listener = Callable[[str, Any], None]


class Operands(NamedTuple):
    """What a step computes with at one call, beside the states and the inputs."""

    tensors: Sequence[Tensor]  # their values are free to change
    numbers: tuple[Any, ...]  # anything hashable; a plan holds for one value of each


class ExplicitStep:
    """`make(tensors, *numbers)` gives the step, which must read nothing else that can change."""

    obstacle: NotNativeError | None = None  # why no plan would do what the step does
    # Whether its graph depends on its tensors' sizes only through polynomials in them.
    takes_any_size = True
    operator_python: OperatorPython | None = None  # if it calls a custom operator
    draws_noise = False  # as far as its plans have shown

    @functools.cached_property
    def wrong_guesses(self) -> WrongGuesses:
        return WrongGuesses()

    def __init__(self, make: Callable[..., FlatStep]) -> None:
        self._make = make

    def bind(
        self, tensors: Tensors, numbers: Sequence[Any], listener: Listener | None = None
    ) -> FlatStep:
        return self._make(tensors, *numbers)
