"""Gives the nodes of a step values in a program, in the dtypes that torch would."""

import functools
import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from ..graph.loop import Loop
from ..graph.nodes import Node, flattened, map_nodes
from ..graph.operators import Operands, Rule
from ..program.builder import Builder
from ..program.contractions import Total
from ..program.dtypes import DTYPES, HALVES, INTEGERS, PAIRS, computed_in
from ..program.instructions import MOST_RANK, Program, scheduled
from ..program.movements import stack
from ..program.pairs import Pair, as_pair
from ..program.values import MIXES_ROWS, Axis, QuickerInTorchError, UnsupportedError, Value
from ..program.views import Buffer, Role, Shape, View
from ..sizes import Size
from .complex_lowering import has_complex, lower_complex, part_of

_signature = functools.cache(inspect.signature)


def _common_dtype(node: Node) -> torch.dtype:
    left, right = (
        torch.empty([1] * len(arg.shape), dtype=arg.dtype, device="cpu")
        if isinstance(arg, Node)
        else (1 if isinstance(arg, Size) else arg)
        for arg in node.args
    )
    return torch.result_type(left, right)


def _check_number(number: Any, dtype: torch.dtype) -> None:
    """Torch wraps some numbers that do not fit an integer dtype, and refuses others."""
    if isinstance(number, (int, float, Size)) and dtype in INTEGERS:
        fits = torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max
    else:
        fits = not isinstance(number, complex)
    if not fits:
        raise UnsupportedError(f"is not native for the number {number}")


def _stored(number: Any, dtype: torch.dtype) -> Any:
    """The number that a tensor of this dtype would hold."""
    if isinstance(number, Size):
        return number
    widest = torch.float64 if dtype.is_floating_point else dtype
    return torch.full((), number, dtype=widest, device="cpu").to(dtype).item()


class Lowering:
    def __init__(self, loop: Loop, axes: Mapping[Node, Axis | None], is_interpreted: bool) -> None:
        """`axes` says where forward had the batch of the streams that backward reads."""
        self._builder, self._device, self._axes = (
            Builder(loop.batch, is_interpreted),
            loop.device,
            axes,
        )
        self._dims = loop.dims
        self._states: dict[Buffer, Buffer] = {}
        self.values: dict[Node, Any] = {}

    def program(self) -> Program:
        return scheduled(self._builder.batch, self._states, self._builder.instructions)

    def _check_tensor(self, node: Node) -> None:
        if node.shape is None:
            return
        is_pair = node.dtype in PAIRS and self._builder.is_interpreted
        is_there = node.device == self._device or node.is_host_number
        if not (node.dtype in DTYPES or is_pair) or not is_there:
            raise UnsupportedError(f"is not native for {node.dtype} on {node.device}")
        if 0 in node.shape or len(node.shape) + is_pair > MOST_RANK:
            raise UnsupportedError(f"is not native for the shape {list(node.shape)}")

    def add_state(self, node: Node) -> None:
        self._check_tensor(node)
        dim = self._dims.get(node, 0)
        axis = None if dim is None or self._builder.batch == 1 else Axis(dim)
        shape = node.shape if dim is None else node.shape[:dim] + node.shape[dim + 1 :]
        buffer = _buffer(Role.STATE, shape, node)
        self._states[buffer] = Buffer(Role.NEXT_STATE, buffer.shape, buffer.dtype)
        own, parts = self._builder.row_shape(node.shape, axis), []
        for view in _planes(buffer):
            view = view.reshape(own)  # type: ignore[assignment]
            parts.append(Value(self._builder, view, computed_in(buffer.dtype), node.shape, axis))
        self.values[node] = Pair(*parts) if node.dtype.is_complex else parts[0]

    def value_of(self, node: Node) -> Any:
        """What was not computed here comes from torch."""
        if node not in self.values:
            self.values[node] = self._from_outside(node)
        return self.values[node]

    def _from_outside(self, node: Node) -> Value | Pair | None:
        if node.shape is None:
            raise UnsupportedError("is one of torch's results")
        if 0 in node.shape:
            return None
        self._check_tensor(node)
        if node.name == "full":
            number, real = _stored(node.args[1], node.dtype), PAIRS.get(node.dtype, node.dtype)
            found = as_pair(number).map(
                lambda n: self._builder.constant(n, real).expand(node.shape)
            )
            return found if node.dtype.is_complex else found.real
        if not node.varying and node.row.view and node.row.lower and not has_complex(node):
            try:
                return node.row.lower(self.value_of(node.args[0]), *node.args[1:], **node.kwargs)
            except UnsupportedError:
                pass
        batch, sizes = self._builder.batch, node.shape if self._dims else node.shape[:1]
        guess = Axis(sizes.index(batch)) if node.varying and batch != 1 and batch in sizes else None
        buffer = _buffer(Role.STREAM if node.varying else Role.FIXED, node.shape, node)
        parts = self._outside(buffer, self._axes.get(node) or guess)
        return Pair(*parts) if node.dtype.is_complex else parts[0]

    def _outside(self, buffer: Buffer, guess: Axis | None = None) -> list[Value]:
        whole = self._builder.outside(buffer, guess)
        return [replace(whole, view=view, shape=view.shape) for view in _planes(buffer)]

    def compute(self, node: Node) -> None:
        """If it raises UnsupportedError, it leaves no instruction that anything needs."""
        before = len(self._builder.instructions)
        try:
            self._check_tensor(node)
            (self._add_total if node.op == "total" else self._apply_rule)(node)
        except UnsupportedError:
            emitted = self._builder.instructions
            emitted[before:] = [i for i in emitted[before:] if not i.result.buffer.is_tensor]
            raise

    def _apply_rule(self, node: Node) -> None:
        if (rule := node.row.lower) is None:
            raise UnsupportedError("is not a native operation")
        if node.name != "cat" and any(0 in (used.shape or ()) for used in node.inputs):
            raise UnsupportedError("is not native for an empty tensor")
        if has_complex(node):
            result = lower_complex(node, self.value_of)
        else:
            result = part_of(node, self.value_of) or self._by_rule(node, rule)
        for value in flattened(result):
            if value.axis is None and self._builder.batch != 1:
                raise UnsupportedError("is the same for every sequence")
        if node.shape is not None:
            assert result.shape == node.shape, f"{node} was given the shape {result.shape}"
            result = result.to(node.dtype)
        self.values[node] = result

    def _by_rule(self, node: Node, rule: Rule) -> Any:
        args = [
            map_nodes(arg, self.value_of) if i in node.row.conditions else self._operand(arg, node)
            for i, arg in enumerate(node.args)
        ]
        kwargs = {key: self._operand(value, node) for key, value in node.kwargs.items()}
        try:
            _signature(rule).bind(*args, **kwargs)
        except TypeError:
            raise UnsupportedError("is not native with these arguments") from None
        return rule(*(self._builder.aligned(*args) if node.row.broadcasts else args), **kwargs)

    def _operand(self, given: Any, node: Node) -> Any:
        """An argument of the node, in the dtype that torch brings it to."""
        kind = node.row.operands
        if kind is Operands.AS_GIVEN or node.dtype is None:
            return map_nodes(given, self.value_of)
        dtype = _common_dtype(node) if kind is Operands.AS_COMMON else node.dtype
        if isinstance(given, (int, float, complex, Size)):
            if node.row.broadcasts or isinstance(given, (float, complex)):
                _check_number(given, dtype)
            if kind is Operands.AS_COMMON or (
                isinstance(given, float) and not dtype.is_floating_point
            ):
                return _stored(given, dtype)
            return given
        return map_nodes(given, lambda used: self._converted(used, dtype, node))

    def _converted(self, used: Node, dtype: torch.dtype, user: Node) -> Value | None:
        if (value := self.value_of(used)) is None:
            return None
        is_scalar = user.row.broadcasts and not used.shape and used.dtype.is_floating_point
        if is_scalar and dtype in HALVES and user.row.operands is Operands.AS_RESULT:
            return value.to(torch.float32)  # torch's arithmetic takes it for a number
        if used.dtype.is_floating_point and dtype in INTEGERS:
            limits = torch.iinfo(dtype)
            fits = (value > limits.min - 1.0) & (value < limits.max + 1.0)
            self._builder.check(fits ^ True, f"a real number does not fit {dtype}")
        return value.to(dtype)

    def _add_total(self, node: Node) -> None:
        kind = node.kwargs["kind"]
        if kind not in ("sum", "product") or any(0 in used.shape for used in node.inputs):
            raise UnsupportedError("is not a native operation")
        if node.dtype.is_complex:
            return self._add_complex_total(node)
        total = Total(self._builder, node.shape, node.dtype, node)
        for term in node.args:
            (total.add_sum if kind == "sum" else total.add_product)(*map_nodes(term, self.value_of))

    def _add_complex_total(self, node: Node) -> None:
        if node.kwargs["kind"] != "sum":
            raise QuickerInTorchError
        total = Total(self._builder, (2, *node.shape), PAIRS[node.dtype], node)
        for term, dims in node.args:
            total.add_sum(stack(self.value_of(term).parts), [dim + 1 for dim in dims])

    def write_state(self, old: Node, new: Node) -> None:
        for state, value in zip(_parts(self.values[old]), _parts(self.value_of(new)), strict=True):
            value = value.split(state.axis)
            if value.axis != state.axis:
                raise UnsupportedError(MIXES_ROWS)
            self._builder.write(state.view._replace(buffer=self._states[state.view.buffer]), value)

    def write_stream(self, node: Node, role: Role) -> None:
        targets = self._outside(_buffer(role, node.shape, node))
        for target, value in zip(targets, _parts(self.value_of(node)), strict=True):
            value = value.split(value.axis)
            self._builder.write(target.split(value.axis).view, value)


def _buffer(role: Role, shape: Shape, node: Node) -> Buffer:
    """A complex tensor's parts lie in two planes, so that vectors can run along each."""
    if node.dtype.is_complex:
        return Buffer(role, (2, *shape), PAIRS[node.dtype], node)
    return Buffer(role, shape, node.dtype, node)


def _planes(buffer: Buffer) -> list[View]:
    whole = buffer.whole()
    if not buffer.owner.dtype.is_complex:
        return [whole]
    return [View(buffer, i * whole.strides[0], whole.shape[1:], whole.strides[1:]) for i in (0, 1)]


def _parts(value: Value | Pair) -> list[Value]:
    return value.parts if isinstance(value, Pair) else [value]
