"""Makes a program whole for a kernel, which itself reads the first states and writes the last.

A total becomes one more state of each row. The host adds up the rows, so no atomics are needed and
every run gives the same bits.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...program.builder import copying, scratch
from ...program.instructions import Constants, Instruction, Program
from ...program.views import Buffer, Role, View, dense_strides

_TOTALS = (Role.TOTAL, Role.ROW_TOTAL)


class Sections(NamedTuple):
    """A next state carries its value from step to step, and each step starts by copying it."""

    first: list[Instruction]
    step: list[Instruction]
    last: list[Instruction]


def sections_of(program: Program) -> Sections:
    """The first states are fixed tensors and the last are row totals, both owned by the state's
    node. A total gets the batch as a first dimension."""
    first, starts, step, last = [], [], [], []
    for state, carry in program.states.items():
        shape = (program.batch, *state.shape)
        initial, final = (
            _of_a_row(Buffer(role, shape, state.dtype, state.owner), state.width)
            for role in (Role.FIXED, Role.ROW_TOTAL)
        )
        first.append(copying(_flat(carry), initial))
        starts.append(copying(_flat(state), _flat(carry)))
        last.append(copying(final, _flat(carry)))

    places: dict[Buffer, View] = {}
    terms: dict[Buffer, list[Buffer]] = defaultdict(list)
    for found in _with_pieces_stored(program.instructions):
        if (total := found.result.buffer).role in _TOTALS:
            place = places.setdefault(total, found.result.without_repeats())
            term = scratch(found.result.without_repeats().shape, total.dtype)
            terms[total].append(term.buffer)
            found = found._replace(result=term.expand(found.result.shape))
        step.append(found)
    for total, place in places.items():
        carry = Buffer(Role.NEXT_STATE, place.shape, total.dtype)
        zero = View(Buffer(Role.FIXED, (1,), total.dtype, Constants([0])), 0, (), ())
        first.append(copying(_flat(carry), zero.expand((carry.width,))))
        so_far = scratch((carry.width,), total.dtype)
        starts.append(copying(so_far, _flat(carry)))
        for added in terms[total]:
            more = scratch((carry.width,), total.dtype)
            step.append(Instruction("add", total.dtype, more, (so_far, _flat(added))))
            so_far = more
        step.append(copying(_flat(carry), so_far))
        if total.role is Role.TOTAL:
            by_rows = Buffer(Role.TOTAL, (program.batch, *total.shape), total.dtype, total.owner)
            place = place._replace(buffer=by_rows, row_stride=total.width)
        last.append(copying(place, carry.whole()))
    return Sections(first, [*starts, *step], last)


def _with_pieces_stored(instructions: Sequence[Instruction]) -> Iterator[Instruction]:
    """Where pieces are joined and then stored, each goes from its lane straight to the tensor."""
    writers: dict[Buffer, list[Instruction]] = defaultdict(list)
    for found in instructions:
        result, source = found.result, found.inputs[0]
        pieces = writers[source.buffer]
        writers[result.buffer].append(found)
        is_stored_whole = (
            found.operation == "copy"
            and result.buffer.is_tensor
            and source.strides == result.strides
            and source.fills_buffer
        )
        if not is_stored_whole or len(pieces) < 2:
            yield found
            continue
        for piece in pieces:
            place = piece.result._replace(buffer=result.buffer, row_stride=result.row_stride)
            yield piece._replace(result=place._replace(offset=place.offset + result.offset))


def _flat(buffer: Buffer) -> View:
    return View(buffer, 0, (buffer.width,), dense_strides((buffer.width,)))


def _of_a_row(buffer: Buffer, width: int) -> View:
    return View(buffer, 0, (width,), dense_strides((width,)), row_stride=width)
