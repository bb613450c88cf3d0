"""Whether vectors should run along each row, or across the rows."""

import math
from collections.abc import Sequence

from ...program.instructions import Instruction, Kind, View

_LANES, _LINE_COST, _GATHER_COST = 8, 2, 1.5
_LEAST_BATCH, _MOST_WEIGHTS = 16, 256
_PRODUCTS = ("product", "affine", "outer")


def _row_stride(view: View) -> int:
    return view.buffer.width if view.buffer.kind >= Kind.STEP else view.row_stride


def _longest_run(instruction: Instruction, rows: int) -> int:
    """Of elements that lie side by side, or stand still, in every operand."""
    views = (instruction.result, *instruction.inputs)
    loops = [(rows, tuple(map(_row_stride, views)))]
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


def is_better_across_rows(instructions: Sequence[Instruction], batch: int) -> bool:
    """From a rough count of the cycles for one row, given the program that runs along rows."""
    if batch < _LEAST_BATCH:
        return False
    rows, along, across = min(batch // 2, 256), 0.0, 0.0
    gathered = set()
    for instruction in instructions:
        shape = instruction.result.shape
        elements = math.prod(shape)
        if instruction.operation in _PRODUCTS:
            if shape[1] * shape[2] > _MOST_WEIGHTS:
                return False
            along += shape[0] * (shape[2] * math.ceil(shape[1] / _LANES) / 2 + 4 * _LINE_COST)
        else:
            along += _cost(elements, _longest_run(instruction, rows))
        across += _cost(elements, rows)
        views = (instruction.result, *instruction.inputs)
        gathered |= {v.buffer for v in views if v.buffer.kind < Kind.STEP and v.row_stride > 1}
    across += sum(buffer.width for buffer in gathered) / batch * _GATHER_COST
    return across < 0.8 * along
