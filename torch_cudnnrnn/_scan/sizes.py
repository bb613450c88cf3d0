"""Sizes that may differ from call to call, so that one plan serves them all.

A `Size` is a polynomial in a few symbols, each of which is at least 2. It does exact arithmetic
only. Whatever would need its number raises, and the step is then planned for each size apart.

Two sizes are equal only if their polynomials are. Code that finds them unequal must therefore be
right even where they happen to coincide. An ordering is answered for the sizes at hand, and is
noted as an assumption that later calls must meet.
"""

import contextlib
import contextvars
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

MOST_SYMBOLS = 3
LEAST_SIZE = 2
Powers = tuple[int, ...]  # the exponent of each symbol
Sizes = tuple[int, ...]  # the number that each symbol stands for in one call
_CONSTANT: Powers = (0,) * MOST_SYMBOLS


class FixedSizeNeededError(TypeError):
    pass


class Size:
    __slots__ = ("_hash", "terms")

    def __init__(self, terms: dict[Powers, int]) -> None:
        self.terms, self._hash = terms, hash(frozenset(terms.items()))

    def at(self, sizes: Sizes) -> int:
        return sum(
            factor * math.prod(map(pow, sizes, powers)) for powers, factor in self.terms.items()
        )

    @property
    def symbols(self) -> set[int]:
        return {index for powers in self.terms for index, power in enumerate(powers) if power}

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, (int, float, Size)):
            return NotImplemented
        terms = dict(self.terms)
        for powers, factor in _terms(other).items():
            terms[powers] = terms.get(powers, 0) + factor
        return _polynomial(terms)

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, (int, float, Size)):
            return NotImplemented
        terms = Counter[Powers]()
        for left, a in self.terms.items():
            for right, b in _terms(other).items():
                terms[tuple(map(int.__add__, left, right))] += a * b
        return _polynomial(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        return self.__index__() if (found := quotient(self, other)) is None else found

    def __lt__(self, other: Any) -> bool:
        return _is_positive(other - self)

    def __gt__(self, other: Any) -> bool:
        return _is_positive(self - other)

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        return self > 0 or self < 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __index__(self) -> NoReturn:
        raise FixedSizeNeededError(f"the plan needs the number that {self} stands for")

    def __repr__(self) -> str:
        def term(powers: Powers, factor: int) -> str:
            names = [f"n{i}" for i, power in enumerate(powers) for _ in range(power)]
            return "*".join([str(factor)] * (factor != 1 or not names) + names)

        text = "+".join(term(*pair) for pair in sorted(self.terms.items(), reverse=True))
        return text if len(self.terms) == 1 else f"({text.replace('+-', '-')})"


def symbol(index: int) -> Size:
    return Size({tuple(int(i == index) for i in range(MOST_SYMBOLS)): 1})


def _terms(value: Any) -> Mapping[Powers, int]:
    if isinstance(value, Size):
        return value.terms
    if not isinstance(value, int):
        raise FixedSizeNeededError(f"a size that varies meets {value!r}")
    return {_CONSTANT: value}


def _polynomial(terms: Mapping[Powers, int]) -> Any:
    """Returns a plain int if no symbol is left."""
    kept = {powers: factor for powers, factor in terms.items() if factor}
    return kept.get(_CONSTANT, 0) if kept.keys() <= {_CONSTANT} else Size(kept)


def quotient(dividend: Any, divisor: Any) -> Any:
    """The exact quotient, or None unless there is one at every size."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return None if dividend % divisor else dividend // divisor
    leading_powers, leading_factor = max(_terms(divisor).items())
    found = 0
    while dividend != 0:
        powers, factor = max(_terms(dividend).items())
        powers = tuple(map(int.__sub__, powers, leading_powers))
        if factor % leading_factor or min(powers) < 0:
            return None
        part = _polynomial({powers: factor // leading_factor})
        found, dividend = found + part, dividend - part * divisor
    return found


def resolved(value: Any, sizes: Sizes) -> Any:
    """Puts a number in place of each Size, also inside tuples."""
    if isinstance(value, Size):
        return value.at(sizes)
    return tuple([resolved(item, sizes) for item in value]) if type(value) is tuple else value


class Assumptions:
    """What was taken to be positive while something was planned for these `sizes`."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.positive: set[Size] = set()

    def hold_at(self, sizes: Sizes) -> bool:
        return all(size.at(sizes) > 0 for size in self.positive)


_current: contextvars.ContextVar[Assumptions] = contextvars.ContextVar("assumptions")


@contextlib.contextmanager
def assuming(sizes: Sizes) -> Iterator[Assumptions]:
    token = _current.set(Assumptions(sizes))
    try:
        yield _current.get()
    finally:
        _current.reset(token)


def typical(value: Any) -> Any:
    """Its number at the sizes at hand. This assumes nothing, so it may only guide a choice in
    which every answer is right."""
    return value.at(_current.get().sizes) if isinstance(value, Size) else value


def _is_positive(value: Any) -> bool:
    answer: bool = typical(value) > 0
    if isinstance(value, Size):
        assumed = value if answer else 1 - value
        only_grows = all(n > 0 for powers, n in assumed.terms.items() if powers != _CONSTANT)
        if not only_grows or assumed.at((LEAST_SIZE,) * MOST_SYMBOLS) <= 0:
            _current.get().positive.add(assumed)
    return answer
