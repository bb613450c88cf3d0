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
_MOST_ERROR_OF_HALVES = 0.004  # More shows a chaotic model, whose error grows past any probe's.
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


def formats_under_int8(
    wide: Sequence[str], bounded: Sequence[int], run: Callable[[Sequence[str]], list[Tensor]]
) -> list[str]:
    """Gives int8 to as many of the `bounded` matrices as keep the error within the bound.

    The others have their `wide` formats, or float32 if the model amplifies even those roundings.
    `run` takes a format for each matrix, and gives the results on noise.
    """
    exact = run(["float32"] * len(wide))

    def formats(rounded: Sequence[int]) -> list[str]:
        return ["int8" if index in rounded else own for index, own in enumerate(wide)]

    def error(rounded: Sequence[int]) -> float:
        errors = [
            float((found - wanted).double().norm() / wanted.double().norm().clamp(min=1e-30))
            for found, wanted in zip(run(formats(rounded)), exact, strict=True)
        ]
        return math.inf if any(map(math.isnan, errors)) else max(errors, default=0)

    if error(bounded) <= _MOST_ERROR:
        return formats(bounded)
    ranked = sorted(bounded, key=lambda index: error([index]))
    for count in reversed(range(len(ranked))):
        if error(ranked[:count]) <= (_MOST_ERROR if count else _MOST_ERROR_OF_HALVES):
            return formats(ranked[:count])
    return ["float32"] * len(wide)
