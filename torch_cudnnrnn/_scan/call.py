"""The arguments of a scan, once the front end has checked them."""

from typing import Any, NamedTuple

from torch import Tensor


class ScanCall(NamedTuple):
    step: Any
    init: Any
    xs: Any
    lengths: Tensor | None = None
    resets: Tensor | None = None
    reverse: bool = False
    strict: bool = False
    until: bool = False  # whether the last state says which sequences have ended
