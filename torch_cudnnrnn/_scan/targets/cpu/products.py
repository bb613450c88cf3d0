"""Finds the contractions that the engine's matrix kernels can run on packed weights.

They are recognised by their strides alone. Any other stays a `dot`.
"""

from collections import Counter
from collections.abc import Iterator

from ...program.builder import copying, scratch
from ...program.contractions import COLUMN, DEPTH, GROUP, LINE, is_shared
from ...program.instructions import Instruction, Program
from ...program.views import Role, Span, View, replaced
from ...sizes import typical
from .fusion import sole_writers

# Each block of a block-diagonal product is an instruction.
_MOST_BLOCKS = 32


def with_products(program: Program) -> Program:
    found = program.instructions
    # A team of threads shares a total of outer products, so no other kind may add to it.
    mixed = {other.result.buffer for other in found if not _is_outer(other)}
    readers = Counter(view.buffer for other in found for view in other.inputs)
    writers = sole_writers(program)
    copies: dict[View, View] = {}

    def selected(instruction: Instruction) -> Iterator[Instruction]:
        if instruction.result.buffer not in mixed:
            return _outer(instruction, copies)
        if _is_product(instruction):
            return _product(instruction, None, copies)
        if instruction.operation == "add":
            sums, bias = instruction.inputs
            writer = writers.get(sums) if readers[sums.buffer] == 1 else None
            if writer and _is_product(writer) and _adds_a_bias(instruction):
                result = instruction.result.expand(writer.result.shape)
                return _product(writer._replace(result=result), bias, copies)
        return iter([instruction])

    return program.with_instructions([new for old in found for new in selected(old)])


def _is_contiguous(view: View, dim: int) -> bool:
    return view.strides[dim] == 1 or view.shape[dim] == 1


def _is_matrix_product(instruction: Instruction) -> bool:
    if instruction.operation != "dot" or len(instruction.result.shape) != 4:
        return False
    result, left, right = instruction.views
    return (
        isinstance(result.shape[GROUP], int)
        and result.shape[GROUP] <= _MOST_BLOCKS
        and left.strides[COLUMN] == right.strides[LINE] == 0
        and result.without_repeats().shape == (*result.shape[:DEPTH], 1)
        and _is_contiguous(result, COLUMN)
    )


def _is_product(instruction: Instruction) -> bool:
    if instruction.result.buffer.is_tensor or not _is_matrix_product(instruction):
        return False
    left, weights = instruction.inputs
    columns, depth = map(typical, weights.shape[COLUMN:])
    few_columns = columns <= 2 and depth >= 16 and weights.strides[DEPTH] == 1
    return (
        is_shared(weights)
        and not is_shared(left)
        and 1 in weights.strides[COLUMN:]
        and depth > 1
        and not few_columns
    )


def _is_outer(instruction: Instruction) -> bool:
    total = instruction.result
    return (
        total.buffer.role is Role.TOTAL
        and _is_matrix_product(instruction)
        and 1 not in total.shape[LINE:DEPTH]
    )


def _adds_a_bias(addition: Instruction) -> bool:
    result, sums, bias = addition.views
    return is_shared(bias) and bias.strides == (0, 0, 1, 0) and result.strides == sums.strides


def _of_group(view: View, group: int, unit_dim: int | None = None) -> View:
    """The interpreter asks for the stride 1 along `unit_dim`, even if it has one element."""
    strides = view.strides if unit_dim is None else replaced(view.strides, unit_dim, 1)
    offset = view.offset + group * view.strides[GROUP]
    return view._replace(offset=offset, shape=view.shape[1:], strides=strides[1:])


def _contiguous(
    view: View, dim: int, absent: int, copies: dict[View, View]
) -> tuple[list[Instruction], View]:
    """Copies the view, unless it is contiguous along `dim`. It stands still along `absent`."""
    if _is_contiguous(view, dim):
        return [], view
    order = [*[d for d in range(4) if d != dim], dim]
    source, emitted = view.narrow(absent, Span(0, 1)).permute(order), []
    if source not in copies:
        copies[source] = scratch(source.shape, source.buffer.dtype)
        emitted.append(copying(copies[source], source))
    return emitted, copies[source].permute([order.index(d) for d in range(4)]).expand(view.shape)


def _product(
    dot: Instruction, bias: View | None, copies: dict[View, View]
) -> Iterator[Instruction]:
    emitted, left = _contiguous(dot.inputs[0], DEPTH, COLUMN, copies)
    yield from emitted
    for group in range(left.shape[GROUP]):
        inputs = [_of_group(left, group, DEPTH), _of_group(dot.inputs[1], group)]
        inputs += [_of_group(bias.expand(left.shape), group)] if bias else []
        target = _of_group(dot.result, group, COLUMN)
        yield Instruction("affine" if bias else "product", dot.dtype, target, tuple(inputs))


def _outer(dot: Instruction, copies: dict[View, View]) -> Iterator[Instruction]:
    for_left, left = _contiguous(dot.inputs[0], LINE, COLUMN, copies)
    for_right, right = _contiguous(dot.inputs[1], COLUMN, LINE, copies)
    yield from (*for_left, *for_right)
    for group in range(left.shape[GROUP]):
        total, *inputs = (_of_group(v, group).permute([2, 0, 1]) for v in (dot.result, left, right))
        yield Instruction("outer", dot.dtype, total, tuple(inputs))
