"""The formats of frozen weights, and which of them each matrix gets under "int8".

Eight bits serve only a matrix that multiplies bounded values, in a model that does not amplify its
rounding. No data of the user's is at hand, so noise finds out the second.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# The order is part of the stored format, as is all of csrc/cpu/frozen/image.cpp's header.
PRECISIONS = ("float32", "float16", "bfloat16", "int8")
_SHARE_FOR_HALVES = 0.2  # of the error. More shows a chaotic model, whose error outgrows any probe.
_MOST_MULTIPLICATIONS = 1 << 32  # in a faint probe
# Few features are often raw measurements, and a large bias shows such too. An offset in them, which
# other terms cancel, multiplies the weights' rounding.
_FEW_FEATURES, _LARGEST_USUAL_BIAS = 64, 16


class Probe(NamedTuple):
    steps: int
    scale: float
    most_error: float

    def noise(self, shape: Sequence[int], seed: int = 0) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        size = (self.steps, *shape)
        return self.scale * torch.randn(
            size, generator=generator, dtype=torch.float32, device="cpu"
        )


def probes_for(multiplications: int) -> list[Probe]:
    """Takes those of a step. The faint probes find a long memory, in which roundings add up."""
    steps = min(512, max(32, _MOST_MULTIPLICATIONS // max(1, multiplications)))
    return [Probe(32, 1.0, 0.02), Probe(steps, 0.1, 0.05), Probe(steps, 0.01, 0.1)]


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
    may_have_offsets = weight.shape[1] <= _FEW_FEATURES or any(
        (bias.abs() > _LARGEST_USUAL_BIAS).any() for bias in biases
    )
    return "float16" if can_hold("float16", weight, True) and not may_have_offsets else "float32"


def formats_under_int8(
    wide: Sequence[str],
    bounded: Sequence[int],
    probes: Sequence[Probe],
    run: Callable[[Sequence[str], Probe], list[Tensor]],
) -> list[str]:
    """Gives int8 to as many of the `bounded` matrices as keep the probes' errors within bounds.

    The others have their `wide` formats, or float32 if the model amplifies even those roundings.
    `run` takes a format for each matrix, and gives the results on a probe.
    """
    exact = {probe: run(["float32"] * len(wide), probe) for probe in probes}

    def formats(rounded: Sequence[int], narrow: str = "int8") -> list[str]:
        return [narrow if index in rounded else own for index, own in enumerate(wide)]

    def share_on(probe: Probe, tried: Sequence[str]) -> float:
        errors = [
            float((found - wanted).double().norm() / wanted.double().norm().clamp(min=1e-30))
            for found, wanted in zip(run(tried, probe), exact[probe], strict=True)
        ]
        return (
            math.inf if any(map(math.isnan, errors)) else max(errors, default=0) / probe.most_error
        )

    # Many models that are stable on their data wander chaotically under faint noise, in any format.
    halves = formats(bounded, "float16")
    telling = [probes[0], *[p for p in probes[1:] if share_on(p, halves) <= _SHARE_FOR_HALVES]]

    def share_of_the_bound(rounded: Sequence[int]) -> float:
        return max(share_on(probe, formats(rounded)) for probe in telling)

    if bounded and share_of_the_bound(bounded) <= 1:
        return formats(bounded)
    ranked = sorted(bounded, key=lambda index: share_of_the_bound([index]))
    for count in reversed(range(1, len(ranked))):
        if share_of_the_bound(ranked[:count]) <= 1:
            return formats(ranked[:count])
    return [*wide] if share_of_the_bound([]) <= _SHARE_FOR_HALVES else ["float32"] * len(wide)
