"""Checks of the options that the modules and the flat functions share."""

import numbers
import operator
from collections.abc import Collection
from typing import Any

INPUT_MODES = ("linear_input", "skip_input", "auto_select")
# What our layers have beyond torch.nn's, with the defaults.
OUR_OPTIONS = {
    "input_mode": "linear_input",
    "algorithm": "auto",
    "cell_clip": None,
    "clip_nan": False,
}
# These are all the attributes that a call reads from a layer, apart from its weights.
SETTINGS = (
    *("mode", "hidden_size", "num_layers", "bidirectional", "bias", "proj_size", "batch_first"),
    *("dropout", "training", "input_mode", "cell_clip", "clip_nan", "algorithm"),
)


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name}: expected one of {', '.join(choices)}, got {value!r}")
    return value


def plain_int(value: Any) -> Any:
    """Turns NumPy's integers into Python's, and leaves anything else for the caller to judge."""
    if isinstance(value, numbers.Integral) and not isinstance(value, int):
        return operator.index(value)
    return value


def skips_input(input_mode: str, input_size: int, hidden_size: int) -> bool:
    one_of("input_mode", input_mode, INPUT_MODES)
    if input_mode == "skip_input" and input_size != hidden_size:
        raise ValueError(
            "input_mode='skip_input': expected the input size to equal the hidden size, "
            f"got {input_size} and {hidden_size}"
        )
    return input_mode != "linear_input" and bool(input_size == hidden_size)


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float, numbers.Real)) and not isinstance(value, bool)


def clip_bounds(name: str, clip: Any) -> tuple[float, float] | None:
    if clip is None:
        return None
    bounds = (-clip, clip) if is_number(clip) else clip
    if not isinstance(bounds, (tuple, list)) or len(bounds) != 2 or not all(map(is_number, bounds)):
        raise TypeError(f"{name}: expected a bound or a pair (min, max) of numbers, got {clip!r}")
    if not bounds[0] <= bounds[1]:
        raise ValueError(f"{name}: expected a bound of at least 0, or min <= max, got {clip!r}")
    return float(bounds[0]), float(bounds[1])
