"""Puts a plan into words."""

import collections
import textwrap
from collections.abc import Iterable

from ..errors import NotNativeError
from ..graph.nodes import Node, ancestors
from ..plan.parts import Part
from ..sizes import resolved
from .planned import Job

_UNREMARKABLE = ("getitem", "clone", "full", "constant")


def describe_loop(problem: NotNativeError) -> str:
    return f"Not native{' here' * problem.quiet}: {problem}.\nThe step runs as a Python loop."


def describe_plan(job: Job, with_sources: bool = False) -> str:
    plan, sizes = job.planned
    forward, recording = plan.forward, plan.forward.recording
    telling = max(plan.inners, key=lambda inner: (bool(inner.obstacle), len(inner.summary)))
    lines, loops = [f"{telling.summary}."], {"Forward": forward.staged}
    lines += [f"Not in generated kernels: {job.passed_over}."] * bool(job.passed_over)
    if job.frozen:
        counts = collections.Counter(job.frozen.formats).items()
        packed = ", ".join(f"{count} in {name}" for name, count in counts)
        lines.append(f"It is frozen. Packed matrices: {packed or 'none'}.")
    draws = [draw.method[:-1] for draw in recording.draws.values()]
    if plan.flowing:
        loops["Backward"] = plan.backward(plan.flowing, sizes).staged
    parts = {
        name + f", loop {number} of {len(staged.parts)}" * (len(staged.parts) > 1): part
        for name, staged in loops.items()
        for number, part in enumerate(staged.parts, 1)
    }
    for name, part in parts.items():
        lines += [name + f": {part.inner.schedule}" * bool(part.inner.schedule)]
        lines += _rows(part, draws if part is forward.staged.parts[0] else [])
    if plan.flowing:
        kept = resolved(sum(node.numel for node in forward.reserve if node.varying), sizes)
        lines.append(f"Backward keeps {kept} numbers for each step, beside the inputs.")
    for name, part in parts.items() if with_sources else ():
        for number, source in enumerate(part.inner.sources, 1):
            lines += ["", f"// {name}, kernel {number}", source]
    return "\n".join(lines)


def _rows(part: Part, draws: list[str]) -> list[str]:
    loop, stages, in_torch = part.loop, part.stages, part.inner.in_torch
    inner = [node for node in part.inner.nodes if node not in in_torch]
    early = set(ancestors(loop.carried.values(), loop.given))
    rows = {
        "once, in torch": _names(stages.once),
        "before the loop, in torch": draws + _names(stages.before),
        "before the loop": _names(n for n in inner if n in early and n not in loop.cycle),
        "inside the loop": _names(n for n in inner if n in loop.cycle),
        "in the loop, in torch": _names(in_torch),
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
        if not node.row.view and node.name not in _UNREMARKABLE
    ]
