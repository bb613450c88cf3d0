"""Says how a user's step would run, without running the scan."""

import torch
from torch import Tensor

from .call import ScanCall
from .errors import NotNativeError
from .masks import Masks
from .program.printer import program_text
from .runtime.description import describe_loop, describe_plan
from .runtime.eager import UsersStep
from .runtime.flat_scan import prepare
from .runtime.planned import Job
from .runtime.watching import with_all_obstacles
from .trees import leaves


def prepared(call: ScanCall) -> tuple[Job, list[Tensor]]:
    states, xs = leaves("init", call.init), leaves("xs", call.xs)
    return prepare(UsersStep(call, len(xs[0])), states, xs, Masks(False, False), False, insist=True)


@torch.compiler.disable
def explain_step(call: ScanCall, with_sources: bool) -> str:
    try:
        return describe_plan(prepared(call)[0], with_sources)
    except NotNativeError as problem:
        states, xs = leaves("init", call.init), leaves("xs", call.xs)
        step = UsersStep(call, len(xs[0])).step_for_trial()
        return describe_loop(with_all_obstacles(problem, step, states, xs, Masks(False, False)))


def programs(call: ScanCall) -> list[str]:
    """Gives developers the text of the forward program, and of any backward one."""
    return [program_text(staged.inner.program) for staged in prepared(call)[0].planned.plan.loops]  # type: ignore[attr-defined]
