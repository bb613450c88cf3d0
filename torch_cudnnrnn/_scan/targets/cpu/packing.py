"""Gives a program's products with frozen weights the packed formats of the frozen layers."""

import hashlib
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._core.native import ops
from ...._core.precisions import PRECISIONS
from ...graph.nodes import Node
from ...program.instructions import Instruction, Program
from ...program.views import Buffer, Role, View
from .encode import Packed

_MOST_JOINED = 1 << 14
_SQUASHING = frozenset(["tanh", "sigmoid", "erf", "sin", "cos"])
# A step has a plan for each kind of call, and they need not hold a copy each.
_distinct: "weakref.WeakValueDictionary[bytes, Tensor]" = weakref.WeakValueDictionary()

Operands = tuple[View, ...]  # a product's matrix, and any bias


class Matrix(NamedTuple):
    weight: Tensor  # [columns, depth]
    bias: Tensor

    def packed(self, format: str) -> Packed:
        strips = ops.pack_product.default(self.weight, self.bias, PRECISIONS.index(format))
        key = hashlib.sha256(strips.numpy()).digest()
        return Packed(_distinct.setdefault(key, strips), format)


def products_of(final: Program) -> list[Operands]:
    found = [i.inputs[1:] for i in final.instructions if i.operation in ("product", "affine")]
    return [*dict.fromkeys(found)]


def matrix_of(
    operands: Operands, values: Mapping[Node, Tensor], resolve: Callable[[Any], Any]
) -> Matrix:
    def read(view: View) -> Tensor:
        """Gives the first line, as all have the same."""
        dense = values[view.buffer.owner].to(torch.float32).contiguous()
        shape, strides, offset = resolve((view.shape, view.strides, view.offset))
        return dense.as_strided(shape, strides, dense.storage_offset() + offset)[0]

    weight = read(operands[0])
    return Matrix(
        weight, read(operands[1])[:, 0] if operands[1:] else weight.new_zeros(len(weight))
    )


def with_packed(final: Program, packed: Mapping[Operands, Packed]) -> Program:
    views = {}
    for operands, owner in packed.items():
        shape = operands[0].shape
        views[operands] = Buffer(Role.FIXED, shape[1:], torch.float32, owner).whole().expand(shape)

    def changed(found: Instruction) -> Instruction:
        if found.operation not in ("product", "affine") or found.inputs[1:] not in views:
            return found
        return found._replace(
            operation="product", inputs=(found.inputs[0], views[found.inputs[1:]])
        )

    return final._replace(instructions=[*map(changed, final.instructions)])


def with_constants_joined(final: Program, values: Mapping[Node, Tensor]) -> Program:
    """Puts the small ones into one buffer, since each tensor adds to the cost of a call."""
    offsets, pieces, width = {}, [], 0
    for buffer in final.buffers:
        is_small = isinstance(buffer.width, int) and buffer.width <= _MOST_JOINED
        if buffer.role is not Role.FIXED or not is_small or buffer.dtype != torch.float32:
            continue
        value = values.get(buffer.owner) if isinstance(buffer.owner, Node) else None
        if value is not None and value.dtype == torch.float32:
            offsets[buffer], width = width, width + buffer.width
            pieces.append(value.reshape(-1))
    if not pieces:
        return final
    joined = Buffer(Role.FIXED, (width,), torch.float32, torch.cat(pieces))

    def moved(view: View) -> View:
        if view.buffer not in offsets:
            return view
        return view._replace(buffer=joined, offset=view.offset + offsets[view.buffer])

    return final._replace(instructions=[found.with_views(moved) for found in final.instructions])


def _reals(instruction: Instruction) -> list[View]:
    """A truth value has no scale."""
    return [view for view in instruction.inputs if view.buffer.dtype != torch.bool]


def meeting_any_input(program: Program, constants: Collection[Node]) -> set[Node]:
    """Finds the weights that multiply values of the caller's own scale.

    A value keeps that scale until weights have mixed it and a function has then squashed it. So
    does a state that no such function reaches.
    """
    squashed: set[Buffer] = set()
    for found in program.instructions:
        if found.operation in _SQUASHING or any(view.buffer in squashed for view in found.inputs):
            squashed.add(found.result.buffer)
    raw = {state for state, following in program.states.items() if following not in squashed}
    for buffer in program.buffers:
        is_given = isinstance(buffer.owner, Node) and buffer.owner not in constants
        is_number = buffer.role is Role.FIXED and buffer.width == 1
        if is_given and buffer.role in (Role.FIXED, Role.STREAM) and not is_number:
            raw.add(buffer)

    def has_raw_input(found: Instruction) -> bool:
        return any(view.buffer in raw for view in _reals(found))

    unmixed = raw - {*program.states}
    for found in program.instructions:
        if found.operation != "contract" and any(v.buffer in unmixed for v in _reals(found)):
            unmixed.add(found.result.buffer)
    raw, known = raw | unmixed, None
    while known != len(raw):
        known = len(raw)
        for found in program.instructions:
            if found.operation not in _SQUASHING and has_raw_input(found):
                raw.add(found.result.buffer)
        raw |= {state for state, following in program.states.items() if following in raw}
    met = [i for i in program.instructions if i.operation == "contract" and has_raw_input(i)]
    return {v.buffer.owner for i in met for v in i.inputs if isinstance(v.buffer.owner, Node)}
