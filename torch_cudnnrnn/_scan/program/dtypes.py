"""How a program's operands are typed."""

import functools
from collections.abc import Iterable
from typing import Any

import torch

HALVES = frozenset([torch.float16, torch.bfloat16])
INTEGERS = frozenset([torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
DTYPES = frozenset([*HALVES, *INTEGERS, torch.float32, torch.float64, torch.bool])
PAIRS = {torch.complex64: torch.float32, torch.complex128: torch.float64}  # with their parts'


def computed_in(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the arithmetic on such values."""
    return torch.float32 if dtype in HALVES else torch.int64 if dtype in INTEGERS else dtype


def is_read_exactly(stored: torch.dtype, wanted: torch.dtype) -> bool:
    """Whether a buffer's elements are values of `wanted` as they stand."""
    same_kind = (stored in INTEGERS) == (wanted in INTEGERS)
    return same_kind and torch.promote_types(stored, wanted) == wanted


def widest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return functools.reduce(torch.promote_types, dtypes)


def with_number(dtype: torch.dtype, number: Any) -> torch.dtype:
    """As in torch, a Python number only matters if it is of a higher kind."""
    if isinstance(number, float):
        return dtype if dtype.is_floating_point else torch.float32
    return torch.int64 if dtype == torch.bool and number not in (0, 1) else dtype
