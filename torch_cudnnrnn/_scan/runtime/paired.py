"""Runs two plans that do not depend on each other with their kernels side by side."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core import private
from ..overlap import together
from ..trees import Tensors
from .planned import Job, as_saved, gradients, is_routine, run_planned, safe_to_keep

Prepared = tuple[Job, Tensors]


def run_pair(first: Prepared, second: Prepared) -> Sequence[list[Tensor]]:
    """Returns each one's final states and outputs."""
    plans = [job.planned.plan for job, _ in (first, second)]
    is_uneven = bool(plans[0].flowing) != bool(plans[1].flowing)
    if is_uneven or private.any_autocast() or any(plan.forward.random for plan in plans):
        return run_planned(*first), run_planned(*second)
    if not plans[0].flowing:
        return together(lambda: run_planned(*first), lambda: run_planned(*second))
    inputs = map(safe_to_keep, [*first[1], *second[1]])
    results = _Pair.apply((first[0], second[0]), len(first[1]), *inputs)
    return [*map(list, _halves(results, len(plans[0].forward.differentiable)))]


def _halves(items: Sequence[Any], count: int) -> tuple[Sequence[Any], Sequence[Any]]:
    return items[:count], items[count:]


class _Pair(torch.autograd.Function):
    """It is one node, so that the two backward passes meet too."""

    @staticmethod
    def forward(ctx: Any, jobs: Sequence[Job], count: int, *tensors: Tensor) -> Any:
        inputs = _halves(tensors, count)
        runs = [
            functools.partial(job.planned.plan.forward.run, own, job.reverse, job.planned[1], True)
            for job, own in zip(jobs, inputs, strict=True)
        ]
        results, reserves = zip(*together(*runs), strict=True)
        ctx.jobs, ctx.counts = jobs, (count, len(reserves[0]), len(results[0]))
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *[
                result
                for job, own in zip(jobs, results, strict=True)
                for i, result in enumerate(own)
                if i not in job.planned.plan.flowing
            ]
        )
        ctx.save_for_backward(*as_saved(tensors), *reserves[0], *reserves[1])
        return (*results[0], *results[1])

    @staticmethod
    def backward(ctx: Any, *all_grads: Tensor | None) -> Any:
        all_needs, (count, kept, returned) = ctx.needs_input_grad[2:], ctx.counts
        all_inputs, reserves = _halves(ctx.saved_tensors, len(all_needs))
        needs, runs, routine = _halves(all_needs, count), [], True
        parts = _halves(all_inputs, count), _halves(reserves, kept), _halves(all_grads, returned)
        for job, own_needs, inputs, reserve, grads in zip(ctx.jobs, needs, *parts, strict=True):
            given = {i: grads[i] for i in job.planned.plan.flowing if grads[i] is not None}
            runs.append(functools.partial(gradients, job, inputs, reserve, own_needs, given))
            routine = routine and is_routine(job, given)
        found = together(*runs) if routine else [run() for run in runs]
        pairs = zip(found, needs, strict=True)
        return (
            None,
            None,
            *[f.get(i) if need else None for f, n in pairs for i, need in enumerate(n)],
        )
