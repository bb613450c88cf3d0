"""Gives each of a loop's parts to the target, in the best form that it takes."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ..errors import NotNativeError
from ..graph.cycles import groups_of, split
from ..graph.loop import Loop
from ..graph.nodes import Node
from ..sizes import Sizes, typical
from ..targets.in_torch import OffCycle, inputs_of, over_steps
from ..targets.target import InnerLoop, Values
from .rows import as_one_row, bytes_in_a_row, with_rows
from .stages import stages_around
from .totals import add_up

# For each number of rows, where programs with that many have found them in each node.
Axes = Mapping[Any, Mapping[Node, Any]]
_MOST_BYTES_IN_A_ROW = 8 << 10


class Part:
    """One inner loop, and what torch runs around it for a block of steps."""

    def __init__(self, loop: Loop, inner: InnerLoop) -> None:
        self.loop, self.inner = loop, inner
        self.stages = stages = stages_around(loop, inner.inputs, inner.outputs)
        wanted = {*loop.streams, *inputs_of(stages.totals)}
        self._after = OffCycle(stages.after, wanted)
        self._before = OffCycle(stages.before, {*wanted, *inner.inputs, *inputs_of(stages.after)})

    def run(
        self, values: Values, states: dict[Node, Tensor], steps: int, reverse: bool, sizes: Sizes
    ) -> None:
        self._before.run(values, steps, reverse, sizes)
        for state, dim in self.loop.dims.items():
            states[state] = states[state][None] if dim is None else states[state].movedim(dim, 0)
        self.inner.run(values, states, steps, reverse, sizes)
        for state, dim in self.loop.dims.items():
            found = states[state][0] if dim is None else states[state].movedim(0, dim)
            states[state] = found.contiguous().detach()  # It must not count as a view.
        self._after.run(values, steps, reverse, sizes)
        for total in self.stages.totals:
            values[total] = add_up(total, lambda node: over_steps(values, node, steps), sizes)


def parts_of(loop: Loop, target: type[InnerLoop], axes: Axes) -> list[Part]:
    groups = groups_of(loop)
    while True:
        parts = []
        for index, piece in enumerate(split(loop, groups)):
            if (part := _part(piece, target, axes, can_split=len(groups[index]) > 1)) is None:
                groups[index : index + 1] = [[cycle] for cycle in groups[index]]
                break
            parts.append(part)
        else:
            return parts


def _part(loop: Loop, target: type[InnerLoop], axes: Axes, can_split: bool) -> Part | None:
    """Returns None if its cycles may do better one by one."""
    if not target.runs_programs:
        return Part(loop, target(loop, {}))
    problems = _lacking(loop)
    forms = [*with_rows(loop)]
    if not can_split and not any(form.batch == 1 for form in forms):
        forms.append(as_one_row(loop))
    for index, form in enumerate(() if problems else forms):
        try:
            part = Part(form, target(form, axes.get(form.batch, {})))
        except NotNativeError as problem:
            problems.append(problem)
            if problem.quiet:  # Torch is quicker, whatever the rows.
                break
        else:
            return _with_short_rows(part, forms[index + 1 :], target, axes)
    if can_split:
        return None
    form = dataclasses.replace(forms[0], dims={})
    return Part(form, target.step_by_step(form, axes.get(form.batch, {}), _most_telling(problems)))


def _with_short_rows(
    part: Part, others: Sequence[Loop], target: type[InnerLoop], axes: Axes
) -> Part:
    """Threads share out rows and keep each in cache, so a large state is better cut into more."""
    for form in others:
        if bytes_in_a_row(part.loop) <= _MOST_BYTES_IN_A_ROW:
            break
        cuts_lines = any(dim == len(state.shape) - 1 for state, dim in form.dims.items())
        if cuts_lines or typical(form.batch) <= typical(part.loop.batch):
            continue
        with contextlib.suppress(NotNativeError):
            inner = target(form, axes.get(form.batch, {}))
            if _traffic(inner) <= 1.25 * _traffic(part.inner):  # Nothing large is left to torch.
                part = Part(form, inner)
    return part


def _traffic(inner: InnerLoop) -> float:
    return sum(typical(node.numel) for node in (*inner.inputs, *inner.outputs) if node.varying)


def _lacking(loop: Loop) -> list[NotNativeError]:
    return [
        NotNativeError(f"on the state's cycle, {node.name} is not a native operation", node.line)
        for node in loop.nodes
        if node in loop.cycle and node.row.lower is None
    ]


def _most_telling(problems: Sequence[NotNativeError]) -> NotNativeError:
    return (problems[-1] if problems[-1].quiet else problems[0]).anew()
