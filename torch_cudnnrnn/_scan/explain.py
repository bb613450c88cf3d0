"""Says how a user's step would run, without running the scan."""

import torch
from torch import Tensor

from .call import ScanCall
from .errors import NotNativeError
from .masks import Masks
from .program.printer import program_text
from .runtime.description import describe_loop, describe_plan
from .runtime.eager import rehearsed
from .runtime.flat_scan import prepare
from .runtime.planned import Job
from .runtime.users_step import UsersStep
from .runtime.watching import with_all_obstacles
from .trees import leaves


def prepared(call: ScanCall) -> tuple[Job, list[Tensor]]:
    states, xs = leaves("init", call.init), leaves("xs", call.xs)
    return prepare(UsersStep(call, len(xs[0])), states, xs, Masks(False, False), False, insist=True)


@torch.compiler.disable
def explain_step(call: ScanCall, with_sources: bool) -> str:
    try:
        return describe_plan(prepared(call)[0], with_sources)
    except NotNativeError as raised:
        first = raised.anew()
    states, xs = leaves("init", call.init), leaves("xs", call.xs)
    try:
        job, lifting = rehearsed(call, first, states, xs, Masks(False, False))
        return f"{describe_plan(job, with_sources)}\n{lifting}"
    except NotNativeError as problem:
        step = UsersStep(call, len(xs[0])).step_for_trial()
        return describe_loop(with_all_obstacles(problem, step, states, xs, Masks(False, False)))


def programs(call: ScanCall) -> list[str]:
    """Gives developers the text of each program, forward's first."""
    return [program_text(inner.program) for inner in prepared(call)[0].planned.plan.inners]  # type: ignore[attr-defined]
