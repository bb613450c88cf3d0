"""Puts a plan into words."""

import collections
import textwrap
from collections.abc import Iterable
from typing import Any

import torch

from .errors import NotNativeError
from .graph.nodes import VIEWS, Node, ancestors
from .masks import Masks
from .plan.staged_loop import StagedLoop
from .python_loop import call_step
from .runtime.eager import find_plan
from .targets.placement import NativeLoop
from .trees import leaves, rebuild

_UNREMARKABLE = VIEWS | {"getitem", "clone", "full", "constant"}


@torch.compiler.disable
def explain_scan(step: Any, init: Any, xs: Any) -> str:
    states, inputs = leaves("init", init), leaves("xs", xs)
    try:
        planned = find_plan(step, init, xs, states, inputs, Masks(False, False), retry=True)
    except NotNativeError as problem:
        if problem.uncertain:
            call_step(step, init, init, rebuild(xs, (x[0] for x in inputs)))
        return f"Not native: {problem}.\nThe step runs as a Python loop."
    if not planned:
        return (
            "Not native here: under a torch.func transform or a dispatch mode, on tensor "
            "subclasses or an empty batch, and where staging would save nothing, the step runs "
            "as a Python loop."
        )
    plan = planned[1]
    if isinstance(inner := plan.forward.inner, NativeLoop):
        lines = [f"Native, in {str(inner.dtype).removeprefix('torch.')}."]
    else:
        lines = [f"Staged as torch operations on {states[0].device}."]
    lines += [
        "Forward",
        *_rows(plan.forward, [draw.method[:-1] for draw in plan.recording.draws.values()]),
    ]
    if any(plan.differentiable):
        lines += ["Backward", *_rows(plan.whole_backward.staged, [])]
        kept = sum(node.numel for node in plan.reserve if node.varying)
        lines.append(f"Backward keeps {kept} numbers for each step, beside the inputs.")
    return "\n".join(lines)


def _rows(staged: StagedLoop, draws: list[str]) -> list[str]:
    loop, stages, inner = staged.loop, staged.stages, staged.inner.nodes
    early = set(ancestors(loop.carried.values(), loop.given))
    rows = {
        "once, in torch": _names(stages.once),
        "before the loop, in torch": draws + _names(stages.before),
        "before the loop": _names(n for n in inner if n in early and n not in loop.cycle),
        "inside the loop": _names(n for n in inner if n in loop.cycle),
        "after the loop": _names(n for n in inner if n not in early),
        "after the loop, in torch": _names([*stages.after, *stages.totals, *stages.final]),
    }
    lines = []
    for label, names in rows.items():
        counts = collections.Counter(names).items()
        text = ", ".join(name if count == 1 else f"{name}\0x{count}" for name, count in counts)
        lines += textwrap.wrap(
            text, 100, initial_indent=f"  {label + ':':27}", subsequent_indent=" " * 29
        )
    return [line.replace("\0", " ") for line in lines]


def _names(nodes: Iterable[Node]) -> list[str]:
    return [
        f"total\0of\0{node.kwargs['kind']}s"
        if node.op == "total"
        else node.name.strip("_").removeprefix("native_")
        for node in nodes
        if node.name not in _UNREMARKABLE
    ]
