"""Pieces of C++: types, literals and integer expressions. No text of the user's gets in."""

import math
import struct
from dataclasses import dataclass
from typing import Any

import torch

from ...program.dtypes import computed_in

STORED_TYPES = {
    torch.float16: "Half",
    torch.bfloat16: "BFloat",
    torch.float32: "float",
    torch.float64: "double",
    torch.bool: "bool",
    torch.uint8: "unsigned char",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "Int",
}
_SUM, _PRODUCT, _ATOM = range(3)


def type_of(dtype: torch.dtype) -> str:
    """The type in which such values are computed."""
    return STORED_TYPES[computed_in(dtype)]


def as_word(number: Any, dtype: torch.dtype) -> int:
    """A real number travels as the bits of a double."""
    if dtype.is_floating_point:
        return int(struct.unpack("q", struct.pack("d", number))[0])
    return int(number)


def from_word(word: str, dtype: torch.dtype) -> str:
    return (
        f"{type_of(dtype)}({f'__longlong_as_double({word})' if dtype.is_floating_point else word})"
    )


def literal(number: Any, dtype: torch.dtype) -> str:
    """The number as a tensor of this dtype would hold it."""
    number = torch.tensor(number, dtype=dtype, device="cpu").item()
    if dtype.is_floating_point and math.isfinite(number):
        return repr(number) + "f" * (dtype != torch.float64)
    if dtype.is_floating_point or number < -(2**62):
        return from_word(f"{as_word(number, dtype) % 2**64:#x}ULL", dtype)
    return f"{type_of(dtype)}({int(number)})"


@dataclass(frozen=True)
class Index:
    """An integer expression with the operators of an array. No operand of // or % is negative."""

    text: str
    binding: int = _ATOM

    def __str__(self) -> str:
        return self.text

    def _with(self, sign: str, other: Any, binding: int) -> "Index":
        other = other if isinstance(other, Index) else Index(str(other))
        left = self.text if self.binding >= binding else f"({self})"
        right = other.text if other.binding > binding or sign == "+" else f"({other})"
        return Index(f"{left} {sign} {right}", binding)

    def __add__(self, other: Any) -> Any:
        return self if other == 0 else self._with("+", other, _SUM)

    def __mul__(self, other: Any) -> Any:
        return 0 if other == 0 else self if other == 1 else self._with("*", other, _PRODUCT)

    __radd__, __rmul__ = __add__, __mul__

    def __floordiv__(self, other: Any) -> Any:
        return self if other == 1 else self._with("/", other, _PRODUCT)

    def __mod__(self, other: Any) -> Any:
        return 0 if other == 1 else self._with("%", other, _PRODUCT)

    def clip(self, max: Any) -> "Index":
        return Index(f"min({self}, {max})")


# The variables of a kernel that indices are made of.
LANE, ROW, OUTPUT, TERM, ROUND, CHUNK = map(Index, ("lane", "row", "o", "d", "round", "chunk"))
