"""Runs a plan, and ties it to autograd."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core import private
from ..._core.kept_inputs import check_not_freed, may_change_unseen
from ..._core.tangents import has_tangent
from ..._reference.gradients import pull_back
from ..errors import KernelError, NotNativeError
from ..graph.replay import replaying
from ..plan.cache import Planned
from ..plan.first_use import check_before_use
from ..plan.frozen import Frozen
from ..plan.setting import Setting
from ..trees import Tensors
from .reporting import warn_once

_AS_IT_IS = contextlib.nullcontext()


class Job(NamedTuple):
    """All that backward needs of a call, beside its tensors."""

    planned: Planned
    setting: Setting
    reverse: bool
    before_backward: Sequence[Callable[[], None]]
    passed_over: NotNativeError | None  # why a better target did not take it
    frozen: Frozen | None  # takes the place of the plan's forward pass


def run_planned(job: Job, inputs: Tensors) -> list[Tensor]:
    """Returns the final states, then the outputs."""
    if not private.any_autocast():
        return _run(job, inputs)
    with private.no_autocast():
        results = _run(job, inputs)
    dtypes = job.planned.plan.forward.recording.final_dtypes
    return [*map(Tensor.to, results, dtypes), *results[len(dtypes) :]]


def _run(job: Job, inputs: Tensors) -> list[Tensor]:
    plan, sizes = job.planned
    if plan.flowing:
        return list(_apply(job, *map(safe_to_keep, inputs)))
    if job.frozen:
        return job.frozen.run(inputs, job.reverse, sizes)
    if not torch.is_grad_enabled():
        return plan.forward.run(inputs, job.reverse, sizes, keep=False)[0]
    with torch.no_grad():
        return plan.forward.run(inputs, job.reverse, sizes, keep=False)[0]


def safe_to_keep(tensor: Tensor) -> Tensor:
    """Backward reads inputs that the loop may have kept only a copy of, or nothing."""
    return tensor.clone() if type(tensor) is Tensor and may_change_unseen(tensor) else tensor


def as_saved(inputs: Tensors) -> list[Tensor]:
    """Autograd refuses to save what inference mode made, which the loop may never have saved."""
    return [t.clone() if t.is_inference() else t for t in inputs]


class _Scan(torch.autograd.Function):
    """Keeps the reserve in `ctx`, so that each call owns its own."""

    @staticmethod
    def forward(ctx: Any, job: Job, *inputs: Tensor) -> Any:
        plan, sizes = job.planned
        results, reserve = plan.forward.run(inputs, job.reverse, sizes, keep=True)
        ctx.job = job
        ctx.set_materialize_grads(False)
        if len(plan.flowing) < len(results):
            ctx.mark_non_differentiable(
                *[r for i, r in enumerate(results) if i not in plan.flowing]
            )
        ctx.save_for_backward(*as_saved(inputs), *reserve)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        job, saved, needs = ctx.job, ctx.saved_tensors, ctx.needs_input_grad[1:]
        given = {i: grads[i] for i in job.planned.plan.flowing if grads[i] is not None}
        found = gradients(job, saved[: len(needs)], saved[len(needs) :], needs, given)
        return None, *[found.get(i) if need else None for i, need in enumerate(needs)]


# Function.apply only adds support for torch.func, under which a step takes the loop.
_apply = super(torch.autograd.Function, _Scan).apply  # type: ignore[misc]


@private.outside_dynamo
def gradients(
    job: Job, inputs: Tensors, reserve: Tensors, needs: Sequence[bool], grads: dict[int, Tensor]
) -> dict[int, Tensor]:
    if not grads:
        return {}
    (plan, sizes), setting, reverse, before_backward = job[:4]
    for check in before_backward:
        check()
    check_not_freed(inputs)
    if not torch.is_grad_enabled() and _are_plain([*grads.values()]):
        try:
            with private.no_autocast() if private.any_autocast() else _AS_IT_IS:
                # Each set of results with gradients has a backward pass of its own.
                given = frozenset(grads)
                if sizes:  # At other sizes it may be a new one.
                    plan.passes(given, sizes)
                if given not in plan.passed:
                    check_before_use(job.planned, setting, inputs, reverse, given)
                return plan.gradients(inputs, reserve, grads, reverse, sizes)
        except KernelError as error:
            plan.retire(NotNativeError(str(error), is_fault=True))
        except NotNativeError as problem:
            warn_once(setting.step, problem)
    return _by_the_loop(job, inputs, reserve[: len(plan.forward.random)], needs, grads)


def is_routine(job: Job, grads: dict[int, Tensor]) -> bool:
    """Whether `gradients` will do nothing but run a plan that has passed its check."""
    (plan, sizes), given = job.planned, frozenset(grads)
    if given not in plan.passed or torch.is_grad_enabled() or not _are_plain([*grads.values()]):
        return False
    try:
        plan.passes(given, sizes)
    except NotNativeError:
        return False
    return given in plan.passed


def _are_plain(grads: Tensors) -> bool:
    return not (
        private.transforms_active()
        or has_tangent(grads)
        or any(type(grad) is not Tensor or private.is_legacy_batched(grad) for grad in grads)
    )


def _by_the_loop(
    job: Job, inputs: Tensors, noise: Tensors, needs: Sequence[bool], grads: dict[int, Tensor]
) -> dict[int, Tensor]:
    """These gradients can be differentiated again, or mapped."""
    wanted = list(itertools.compress(range(len(inputs)), needs))

    def rerun(*aliases: Tensor) -> list[Tensor]:
        given = dict(enumerate(inputs)) | dict(zip(wanted, aliases, strict=True))
        with replaying(noise, job.reverse):
            results = job.setting.loop([*given.values()], job.reverse)
        return [results[i] for i in grads]

    found = pull_back(rerun, [inputs[i] for i in wanted], [*grads.values()])
    return dict(zip(wanted, found, strict=True))
