"""Gives the nodes of a step values in a program, in the dtypes that torch would.

The interpreter has one floating type. Narrower results are rounded after each operation, truth
values are 0 and 1, and integers are watched in case they outgrow what that type holds exactly.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from ..graph.nodes import VIEWS, Node, map_nodes
from ..graph.operators import RULES
from ..program.builder import Builder
from ..program.contractions import Total
from ..program.elementwise import ELEMENTWISE, equal, truncated, unequal
from ..program.instructions import MOST_RANK, Buffer, Kind
from ..program.movements import MOVEMENTS
from ..program.values import MIXES_ROWS, Axis, UnsupportedError, Value

_ROUNDING = {
    torch.float32: "to_float32",
    torch.float16: "to_float16",
    torch.bfloat16: "to_bfloat16",
}
_INTEGERS = frozenset([torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
_DTYPES = frozenset([*_ROUNDING, *_INTEGERS, torch.float64, torch.bool])
_POSITIONS = frozenset(["argmax", "argmin", "max", "min"])
_COMPARISONS = frozenset(["lt", "le", "gt", "ge", "eq", "ne", "threshold_backward"])
INEXACT = "inexact"


def _check_tensor(node: Node) -> None:
    if node.shape is None:
        return
    if node.dtype not in _DTYPES or node.device.type != "cpu":
        raise UnsupportedError(f"is not native for {node.dtype} on {node.device}")
    if not node.numel or len(node.shape) > MOST_RANK:
        raise UnsupportedError(f"is not native for the shape {list(node.shape)}")


class Lowering:
    def __init__(self, builder: Builder, dtype: torch.dtype, axes: Mapping[Node, Any]) -> None:
        """`axes` says where forward had the batch of the streams that backward reads."""
        self.builder, self.dtype, self._axes = builder, dtype, axes
        self.values: dict[Node, Any] = {}
        self.states: dict[Buffer, Buffer] = {}  # the next state of each
        self._inexact = Total(self.builder, (), INEXACT)
        self._largest = 2 ** (53 if dtype == torch.float64 else 24) - 1
        self._small: set[Node] = set()

    def add_state(self, node: Node) -> None:
        _check_tensor(node)
        axis = Axis(0) if self.builder.batch > 1 else None
        buffer = Buffer(Kind.STATE, node.shape[1:], node)
        self.states[buffer] = Buffer(Kind.NEXT_STATE, buffer.shape)
        view = buffer.whole().expand((1, *buffer.shape))
        self.values[node] = Value(self.builder, view, node.shape, axis)

    def value_of(self, node: Node) -> Any:
        """What was not computed here comes from torch."""
        if node not in self.values:
            self.values[node] = self._from_outside(node)
        return self.values[node]

    def _from_outside(self, node: Node) -> Value | None:
        if node.shape is None:
            raise UnsupportedError("is one of torch's results")
        if not node.numel:
            return None
        _check_tensor(node)
        if node.name == "full":
            number = torch.full((), node.args[1], dtype=node.dtype, device="cpu").item()
            return self.builder.constant([number]).expand(node.shape)
        if not node.varying and node.name in VIEWS:
            try:
                return RULES[node.name](self.value_of(node.args[0]), *node.args[1:], **node.kwargs)  # type: ignore[no-any-return]
            except UnsupportedError:
                pass
        buffer = Buffer(Kind.STREAM if node.varying else Kind.FIXED, node.shape, node)
        batch = self.builder.batch
        guess = Axis(0) if node.varying and batch > 1 and node.shape[:1] == (batch,) else None
        return self.builder.outside(buffer, self._axes.get(node) or guess)

    def compute(self, node: Node) -> None:
        """Raises UnsupportedError, having left only instructions that nothing needs."""
        rule = RULES.get(node.name)
        _check_tensor(node)
        if rule is None or (node.name.startswith("bitwise") and node.dtype != torch.bool):
            raise UnsupportedError("is not a native operation")
        if (
            any(used.shape is not None and not used.numel for used in node.inputs)
            and node.name != "cat"
        ):
            raise UnsupportedError("is not native for an empty tensor")
        args = map_nodes(node.args, self.value_of)
        kwargs = {key: map_nodes(value, self.value_of) for key, value in node.kwargs.items()}
        self._check_arguments(node, rule, args, kwargs)
        if node.name in ELEMENTWISE:
            args = self.builder.aligned(*args)
        if node.name in _COMPARISONS:
            args = self._in_common_dtype(node, args)
        result = rule(*args, **kwargs)
        for value in result if isinstance(result, tuple) else [result]:
            if value.axis is None and self.builder.batch > 1:
                raise UnsupportedError("is the same for every sequence")
        self._watch_operands(node)
        self.values[node] = result if node.shape is None else self._in_dtype(node, result)

    def _check_arguments(self, node: Node, rule: Any, args: Any, kwargs: Any) -> None:
        try:
            inspect.signature(rule).bind(*args, **kwargs)
        except TypeError:
            raise UnsupportedError("is not native with these arguments") from None
        floating = any(used.dtype and used.dtype.is_floating_point for used in (node, *node.inputs))
        for number in (*args, *kwargs.values()) if node.name in ELEMENTWISE else ():
            if isinstance(number, complex) or (
                isinstance(number, int) and not floating and abs(number) > self._largest
            ):
                raise UnsupportedError(f"is not native for the number {number}")
        if node.name == "pow" and not floating:
            raise UnsupportedError("is not native for integers")
        # Torch would convert the input first.
        if node.name not in ("_to_copy", *MOVEMENTS) and node.kwargs.get("dtype"):
            given = node.args[0].dtype
            if torch.promote_types(given, node.kwargs["dtype"]) != node.kwargs["dtype"]:
                raise UnsupportedError("is not native with a narrower dtype")

    def _in_common_dtype(self, node: Node, args: Any) -> list[Any]:
        """Torch rounds both sides of a comparison to one dtype first."""
        left, right = (
            torch.empty([1] * len(arg.shape), dtype=arg.dtype, device="cpu")
            if isinstance(arg, Node)
            else arg
            for arg in node.args[-2:]
        )
        common = torch.result_type(left, right)
        if common not in _ROUNDING or common == self.dtype:
            return list(args)
        return [
            self.builder.apply(_ROUNDING[common], arg)
            if isinstance(given, Node) and given.dtype != common
            else arg
            if isinstance(given, Node)
            else torch.tensor(arg, dtype=common, device="cpu").item()
            for given, arg in zip(node.args, args, strict=True)
        ]

    def _in_dtype(self, node: Node, value: Value) -> Value:
        assert value.shape == node.shape, f"{node} was given the shape {value.shape}"
        if node.name in MOVEMENTS and node.name not in ("getitem", "constant_pad_nd"):
            if all(used in self._small for used in node.inputs):
                self._small.add(node)
            return value
        if node.dtype in _ROUNDING and node.dtype != self.dtype:
            return value.apply(_ROUNDING[node.dtype])
        if node.dtype == torch.bool and node.name in (
            "_to_copy",
            "add",
            "sum",
            "masked_fill",
            "constant_pad_nd",
        ):
            return unequal(value, 0)
        if node.dtype in _INTEGERS:
            source = node.inputs[0]
            if node.name in ("_to_copy", "masked_fill", "constant_pad_nd"):
                value = truncated(value)
            counts = (
                source.dtype == torch.bool
                and node.name in ("sum", "_to_copy")
                and node.dtype.itemsize >= 4
            )
            finds = node.name in _POSITIONS - {"max", "min"} or (
                node.name == "getitem" and source.name in _POSITIONS and node.args[1] == 1
            )
            if (counts and source.numel <= self._largest) or finds:
                self._small.add(node)
            self._watch(node, value)
        return value

    def _watch_operands(self, node: Node) -> None:
        if node.name in MOVEMENTS or (node.dtype and node.dtype.is_floating_point):
            return
        for used in node.inputs:
            if used.dtype in _INTEGERS and used.name != "arange":
                self._watch(used, self.values[used])

    def _watch(self, node: Node, value: Value) -> None:
        if node in self._small:
            return
        self._small.add(node)
        limits = torch.iinfo(node.dtype)
        fits = (value >= max(limits.min, -self._largest)) * (
            value <= min(limits.max, self._largest)
        )
        self._inexact.add_count(equal(fits, 0))

    def add_total(self, node: Node) -> None:
        _check_tensor(node)
        kind, before = node.kwargs["kind"], len(self.builder.instructions)
        if kind not in ("sum", "product") or not all(used.numel for used in node.inputs):
            raise UnsupportedError("is not a native operation")
        total = Total(self.builder, node.shape, node)
        try:
            for term in node.args:
                (total.add_sum if kind == "sum" else total.add_product)(
                    *map_nodes(term, self.value_of)
                )
        except UnsupportedError:
            emitted = self.builder.instructions
            emitted[before:] = [i for i in emitted[before:] if i.result.buffer is not total.buffer]
            raise

    def write_state(self, old: Node, new: Node) -> None:
        state = self.values[old]
        value = self._for_writing(new).split(state.axis)
        if value.axis != state.axis:
            raise UnsupportedError(MIXES_ROWS)
        target = state.view._replace(buffer=self.states[state.view.buffer])
        self.builder.emit("copy", target, value.view)

    def write_stream(self, node: Node, kind: Kind) -> None:
        value = self._for_writing(node)
        value = value.split(value.axis)
        target = self.builder.outside(Buffer(kind, node.shape, node)).split(value.axis)
        self.builder.emit("copy", target.view, value.view)

    def _for_writing(self, node: Node) -> Value:
        value: Value = self.value_of(node)
        if node.dtype in _INTEGERS:
            self._watch(node, value)
        return value
