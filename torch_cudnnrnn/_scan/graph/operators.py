"""Every ATen operation that the interpreter can run, by name."""

from collections.abc import Callable
from typing import Any

from ..program.contractions import multiply
from ..program.elementwise import ELEMENTWISE
from ..program.movements import MOVEMENTS
from ..program.reductions import REDUCTIONS

RULES: dict[str, Callable[..., Any]] = {
    **ELEMENTWISE,
    **REDUCTIONS,
    **MOVEMENTS,
    "mm": multiply,
    "bmm": multiply,
    "addmm": lambda addend, left, right: multiply(left, right, addend),
    "_to_copy": lambda x, **options: x,  # lowering gives every result its dtype
}
