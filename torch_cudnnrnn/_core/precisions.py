"""The formats of frozen weights, and which of them each matrix gets under "int8".

Eight bits serve only a matrix that multiplies bounded values, in a model that does not amplify its
rounding. No data of the user's is at hand, so noise finds out the second.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# The order is part of the stored format, as is all of csrc/cpu/frozen/image.cpp's header.
PRECISIONS = ("float32", "float16", "bfloat16", "int8")
PROBE_STEPS = 32
_MOST_ERROR = 0.02
# A larger bias cancels an offset in the features, which multiplies the weights' rounding too.
_LARGEST_USUAL_BIAS = 16


def can_hold(precision: str, weight: Tensor, by_column: bool) -> bool:
    """Tests only against the range of a float type, since the packers check int8's themselves.

    Where each feature has a scale of its own, a small column may matter as much as any.
    """
    narrowest = torch.float16 if precision == "float16" and weight.dim() == 2 else torch.float32
    exact, dim = weight.double().nan_to_num(0, 0, 0), 0 if by_column else None
    errors, sizes = (
        torch.linalg.vector_norm(t, dim=dim) for t in (exact.to(narrowest) - exact, exact)
    )
    # What is lost below float32's own range, the float layer flushes to zero as well.
    return bool((errors <= 0.01 * sizes + torch.finfo(torch.float32).tiny * by_column).all())


def format_for_any_input(weight: Tensor, biases: Sequence[Tensor]) -> str:
    has_offsets = any((bias.abs() > _LARGEST_USUAL_BIAS).any() for bias in biases)
    return "float16" if can_hold("float16", weight, True) and not has_offsets else "float32"


def probe_noise(shape: Sequence[int], seed: int = 0) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def too_sensitive(candidates: Sequence[int], run: Callable[[set[int]], list[Tensor]]) -> set[int]:
    """Finds the matrices whose rounding would carry the error past the bound.

    `run` gives the results on noise, with the given matrices in int8 and the others exact.
    """
    exact = run(set()) if candidates else []

    def error(rounded: set[int]) -> float:
        errors = [
            float((found - wanted).double().norm() / wanted.double().norm().clamp(min=1e-30))
            for found, wanted in zip(run(rounded), exact, strict=True)
        ]
        return math.inf if any(map(math.isnan, errors)) else max(errors, default=0)

    rounded = [*candidates]
    if rounded and error({*rounded}) > _MOST_ERROR:
        rounded.sort(key=lambda index: error({index}))
        rounded.pop()
        while rounded and error({*rounded}) > _MOST_ERROR:
            rounded.pop()
    return {*candidates} - {*rounded}
