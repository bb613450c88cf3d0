"""One step as a graph of ATen operations, whose shapes may hold sizes that vary."""

import itertools
import math
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..sizes import Size, Sizes, resolved
from .operators import AS_WRITTEN, is_impure, is_random, name_of, row_of

aten = torch.ops.aten
_order = itertools.count()


class Node:
    """A value. Its `op` is a callable, or a word for an input, a constant or a total."""

    def __init__(
        self,
        op: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
        *,
        like: Any = None,
        shape: Sequence[int] | None = None,
        varying: bool = False,
        line: str = "",
        strides: Sequence[Any] = (),
    ) -> None:
        """`like` gives the dtype, the device and by default the shape. A tuple has none of them.

        `strides` are those that each tensor argument must have, for an operator with no row.
        """
        self.op, self.args, self.kwargs = op, tuple(args), kwargs or {}
        self.name, self.row, self.strides = name_of(op), row_of(op), tuple(strides)
        found = flattened((self.args, tuple(self.kwargs.values())))
        self.inputs = tuple(dict.fromkeys(item for item in found if isinstance(item, Node)))
        self._has_sizes = any(isinstance(item, Size) for item in found)
        nested = sum(type(item) is Node for item in found) - sum(type(a) is Node for a in self.args)
        self._is_flat = not nested and not self._has_sizes
        # Whether its value may differ from one step to the next.
        self.varying: bool = varying or is_impure(op) or any(n.varying for n in self.inputs)
        self.shape: Any = None if like is None else tuple(like.shape if shape is None else shape)
        self.dtype: Any = getattr(like, "dtype", None)
        self.device: Any = getattr(like, "device", None)
        self.line: str = line or getattr(like, "line", "")
        self.order = next(_order)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_host_number(self) -> bool:
        """Whether it is one number for all steps on the CPU, which any device's operators take."""
        return self.shape == () and not self.varying and self.device.type == "cpu"

    @property
    def is_random(self) -> bool:
        return is_random(self.op)

    @property
    def source(self) -> "Node":
        """The operation that computes it, which for one of several results is their tuple."""
        return self.args[0].source if self.name == "getitem" else self

    def with_inputs(self, replace: Callable[["Node"], Any]) -> "Node":
        if all(replace(node) is node for node in self.inputs):
            return self
        return Node(
            self.op,
            map_nodes(self.args, replace),
            {key: map_nodes(value, replace) for key, value in self.kwargs.items()},
            like=None if self.shape is None else self,
            line=self.line,
            strides=self.strides,
        )

    def call(self, value_of: Callable[["Node"], Any], sizes: Sizes = ()) -> Any:
        if self._is_flat:
            args = [value_of(arg) if type(arg) is Node else arg for arg in self.args]
            return self.op(*args, **self.kwargs)
        args = map_nodes(self.args, value_of)
        kwargs = {key: map_nodes(value, value_of) for key, value in self.kwargs.items()}
        if self._has_sizes:
            args, kwargs = resolved(args, sizes), {k: resolved(v, sizes) for k, v in kwargs.items()}
        return self.op(*args, **kwargs)

    def evaluate(self, value_of: Callable[["Node"], Any], sizes: Sizes) -> Any:
        if self.op == "constant":
            return self.args[0]
        if not self.strides:
            return self.call(value_of, sizes)
        strides = iter(resolved(self.strides, sizes))
        return self.call(lambda node: laid_out(value_of(node), next(strides)), sizes)

    def __repr__(self) -> str:
        return f"{self.name}#{self.order}{'' if self.shape is None else list(self.shape)}"


def laid_out(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """The same values with these strides. Torch picks some formulas by them while it records."""
    dims = zip(tensor.shape, tensor.stride(), strides, strict=True)
    if not tensor.numel() or all(size == 1 or own == wanted for size, own, wanted in dims):
        return tensor
    copy = tensor.new_empty_strided(tensor.shape, strides)
    distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
    copy[distinct] = tensor[distinct]
    return copy


def flattened(value: Any) -> list[Any]:
    if isinstance(value, (tuple, list)):
        return [leaf for item in value for leaf in flattened(item)]
    return [value]


def map_nodes(value: Any, function: Callable[[Any], Any], kind: type = Node) -> Any:
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, (tuple, list)):
        return tuple([map_nodes(item, function, kind) for item in value])
    return value


def ancestors(roots: Iterable[Node], given: Container[Node] = ()) -> list[Node]:
    """The roots and all that they need, in an order to compute them, without passing `given`."""
    seen, stack = set(), list(roots)
    while stack:
        node = stack.pop()
        if node not in seen:
            seen.add(node)
            stack += () if node in given else node.inputs
    return sorted(seen, key=lambda node: node.order)


def descendants(nodes: Iterable[Node], sources: Collection[Node]) -> set[Node]:
    """The sources, and those of the ordered `nodes` that depend on one."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def full(like: Any, value: Any, shape: Sequence[int] | None = None) -> Node:
    shape = tuple(like.shape if shape is None else shape)
    options = {"dtype": like.dtype, "device": like.device}
    return Node(aten.full.default, (shape, value), options, like=like, shape=shape)


def is_zero(value: Any) -> bool:
    if not isinstance(value, Node):
        return bool(value == 0)
    base = _base(value, ())
    return base.name == "full" and base.args[1] == 0


def sliced(node: Node, dim: int, start: int, stop: int) -> Node:
    shape = (*node.shape[:dim], stop - start, *node.shape[dim + 1 :])
    return Node(aten.slice.Tensor, (node, dim, start, stop, 1), like=node, shape=shape)


def _base(node: Node, own_memory: Container[Node]) -> Node:
    while node.row.view and node not in own_memory:
        node = node.args[0]
    return node


def sharing_memory(
    nodes: Sequence[Node], others: Collection[Node], own_memory: Container[Node]
) -> list[bool]:
    """Which of them could lie in the memory of an earlier one, or of one of `others`.

    Those in `own_memory` are written to new tensors, even if they are views in the graph.
    """
    taken, found = {*others, *[_base(node, own_memory) for node in others]}, []
    for node in nodes:
        base = _base(node, own_memory)
        is_unknown = base.source.row is AS_WRITTEN and base not in own_memory
        found.append(node in taken or base in taken or (is_unknown and base.op != "total"))
        taken.add(base)
    return found


def launches(node: Node) -> int:
    """How many kernels torch starts for it, roughly."""
    if node.row.view or node.name == "getitem" or getattr(node.op, "is_view", False):
        return 0
    return 2 if node.name.endswith("_scatter") else 1
