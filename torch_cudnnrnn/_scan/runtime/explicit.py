"""Scans of our own steps, which need no Dynamo: they are pure functions of their arguments."""

from torch import Tensor

from ..._core import private
from ..capture.explicit import ExplicitStep, Operands
from ..trees import Tensors
from .flat_scan import Source, flat_scan


class _Ours(Source):
    is_ours = True


@private.outside_dynamo
def explicit_scan(
    step: ExplicitStep,
    operands: Operands,
    states: Tensors,
    xs: Tensors,
    lengths: Tensor | None,
    resets: Tensor | None,
    reverse: bool,
) -> list[Tensor]:
    """Returns the final states, then the outputs."""
    return flat_scan(_Ours(step, operands), states, xs, lengths, resets, reverse, False)
