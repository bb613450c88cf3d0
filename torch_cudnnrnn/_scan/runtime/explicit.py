"""Scans of our own steps, which need no Dynamo: they are pure functions of their arguments."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..._core import private
from ..._core.listening import is_listening, listening, note
from ..capture.explicit import ExplicitStep, Operands
from ..errors import KernelError, NotNativeError
from ..masks import masks_for, with_masks
from ..trees import Tensors
from .description import describe_plan
from .flat_scan import Source, flat_scan, prepare
from .paired import Prepared, run_pair
from .planned import run_planned


class Request(NamedTuple):
    """The arguments of `explicit_scan`."""

    step: ExplicitStep
    operands: Operands
    states: Tensors
    xs: Tensors
    lengths: Tensor | None
    resets: Tensor | None
    reverse: bool


class _Ours(Source):
    is_ours = can_be_repeated = True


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


@private.outside_dynamo
def in_single_launches(requests: Sequence[Request]) -> Sequence[list[Tensor]] | None:
    """Runs one scan, or two side by side. It returns None unless a kernel takes all the steps."""
    try:
        with listening(None):
            prepared = [*map(_prepared, requests)]
        inner = [loop for job, _ in prepared for loop in job.planned.plan.inners]
        if any(loop.launches or not loop.sources for loop in inner):
            return None
        results = run_pair(*prepared) if len(prepared) == 2 else [run_planned(*prepared[0])]
    except NotNativeError:
        return None
    except KernelError as error:
        for job, _ in prepared:
            job.planned.plan.retire(NotNativeError(str(error), is_fault=True))
        return None
    for job, _ in prepared if is_listening() else ():
        note(describe_plan(job))
    return results


def _prepared(request: Request) -> Prepared:
    step, operands, states, xs, lengths, resets, reverse = request
    masks = masks_for(states, lengths, resets)
    xs = with_masks(states, xs, lengths, resets, reverse, masks)
    return prepare(_Ours(step, operands), states, xs, masks, reverse, False)
