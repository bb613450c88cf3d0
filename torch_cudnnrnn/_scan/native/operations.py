"""Every ATen operation that the interpreter can run, by name."""

from collections.abc import Callable
from typing import Any

from .elementwise import ELEMENTWISE
from .movements import MOVEMENTS
from .products import multiply
from .reductions import REDUCTIONS

RULES: dict[str, Callable[..., Any]] = {
    **ELEMENTWISE,
    **REDUCTIONS,
    **MOVEMENTS,
    "mm": multiply,
    "bmm": multiply,
    "addmm": lambda addend, left, right: multiply(left, right, addend),
    "_to_copy": lambda x, **options: x,  # lowering gives every result its dtype
}
