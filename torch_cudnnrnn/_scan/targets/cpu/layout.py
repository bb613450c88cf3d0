"""Decides whether vectors run along each row or across the rows, and prepares for the latter."""

import math
from collections.abc import Sequence

from ...program.builder import copying, scratch
from ...program.dtypes import INTEGERS
from ...program.instructions import Instruction, Program
from ...program.views import View
from ...sizes import typical

_LANES, _LINE_COST, _GATHER_COST = 8, 2, 1.5
_LEAST_BATCH, _MOST_WEIGHTS = 16, 256
_PRODUCTS = ("product", "affine", "outer")


def _at_typical_sizes(view: View) -> View:
    """In this view, scratch has a stride between its rows too."""
    row_stride = view.row_stride if view.buffer.is_tensor else view.buffer.width
    shape, strides = (tuple(map(typical, items)) for items in (view.shape, view.strides))
    return View(view.buffer, 0, shape, strides, typical(row_stride))


def _longest_run(instruction: Instruction, rows: int) -> int:
    """Counts the elements that lie side by side, or stand still, in every operand."""
    views = instruction.views
    loops = [(rows, tuple(view.row_stride for view in views))]
    loops += [
        (n, tuple(v.strides[d] for v in views)) for d, n in enumerate(views[0].shape) if n > 1
    ]
    best = 1
    for run, unit in loops:
        if set(unit) <= {0, 1}:
            for size, strides in sorted(loops, key=lambda loop: max(loop[1])):
                if strides != unit and strides == tuple(stride * run for stride in unit):
                    run *= size
            best = max(best, run)
    return best


def _cost(elements: float, run: int) -> float:
    if run < 4:
        return elements * _GATHER_COST
    return elements / run * (math.ceil(run / _LANES) + _LINE_COST)


def is_better_across_rows(along_rows: Program) -> bool:
    """The answer depends on the batch, so a plan for many batches holds on one side of a limit."""
    batch = typical(along_rows.batch)
    if isinstance(along_rows.batch, int) and batch < _LEAST_BATCH:
        return False
    found = [instruction.with_views(_at_typical_sizes) for instruction in along_rows.instructions]
    rows = min(batch // 2, 256) if batch >= _LEAST_BATCH else _LEAST_BATCH
    return _costs_less_across(found, rows, batch) and along_rows.batch >= _LEAST_BATCH


def _costs_less_across(instructions: Sequence[Instruction], rows: int, batch: int) -> bool:
    """Compares rough counts of the cycles for one row."""
    along, across, gathered = 0.0, 0.0, set()
    for instruction in instructions:
        shape = instruction.result.shape
        elements = math.prod(shape)
        if instruction.operation.endswith("pick"):
            # Across rows, all of its lines would be gathered for one element of each.
            if typical(instruction.inputs[0].row_stride) > _MOST_WEIGHTS:
                return False
            continue
        if instruction.operation in _PRODUCTS:
            if shape[1] * shape[2] > _MOST_WEIGHTS:
                return False
            along += shape[0] * (shape[2] * math.ceil(shape[1] / _LANES) / 2 + 4 * _LINE_COST)
        else:
            along += _cost(elements, _longest_run(instruction, rows))
        across += _cost(elements, rows)
        gathered |= {v.buffer for v in instruction.views if v.buffer.is_tensor and v.row_stride > 1}
    across += sum(typical(buffer.width) for buffer in gathered) / batch * _GATHER_COST
    return across < 0.8 * along


def with_gathered_operands(program: Program) -> Program:
    """Across rows, a tensor's elements are gathered into scratch once rather than at each use."""
    copies: dict[View, View] = {}
    emitted: list[Instruction] = []

    def gathered(view: View) -> View:
        # Integers are read one at a time, wherever they lie.
        if not view.buffer.is_tensor or view.row_stride in (0, 1) or view.buffer.dtype in INTEGERS:
            return view
        source = view.without_repeats()
        if source not in copies:
            copies[source] = scratch(source.shape, source.buffer.dtype)
            emitted.append(copying(copies[source], source))
        return copies[source].expand(view.shape)

    for found in program.instructions:
        inputs = found.inputs if found.operation == "copy" else tuple(map(gathered, found.inputs))
        emitted.append(found._replace(inputs=inputs))
    return program.with_instructions(emitted)
