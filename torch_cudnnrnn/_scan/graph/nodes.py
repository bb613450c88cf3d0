"""One step as a graph of ATen operations with known shapes."""

import itertools
import math
import operator
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from typing import Any

import torch

aten = torch.ops.aten

# Their results are their first argument's memory, seen otherwise.
VIEWS = frozenset(["reshape", "permute", "expand", "slice", "select", "diagonal"])
_order = itertools.count()


class Node:
    """A value. Its `op` is a callable, or a word for an input or a total."""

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
    ) -> None:
        """`like` gives the dtype, the device and by default the shape. Tuples have none."""
        self.op, self.args, self.kwargs = op, tuple(args), kwargs or {}
        self.name = name_of(op)
        found: dict[Node, None] = {}
        map_nodes((self.args, tuple(self.kwargs.values())), found.setdefault)
        self.inputs = tuple(found)
        # From step to step.
        self.varying: bool = varying or any(node.varying for node in self.inputs)
        self.shape: Any = None if like is None else tuple(like.shape if shape is None else shape)
        self.dtype: Any = getattr(like, "dtype", None)
        self.device: Any = getattr(like, "device", None)
        self.line: str = line or getattr(like, "line", "")
        self.order = next(_order)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_random(self) -> bool:
        return is_random(self.op)

    def with_inputs(self, replace: Callable[["Node"], Any]) -> "Node":
        if all(replace(node) is node for node in self.inputs):
            return self
        return Node(
            self.op,
            map_nodes(self.args, replace),
            {key: map_nodes(value, replace) for key, value in self.kwargs.items()},
            like=None if self.shape is None else self,
            varying=self.is_random,
            line=self.line,
        )

    def evaluate(self, value_of: Callable[["Node"], Any]) -> Any:
        kwargs = {key: map_nodes(value, value_of) for key, value in self.kwargs.items()}
        return self.op(*map_nodes(self.args, value_of), **kwargs)

    def __repr__(self) -> str:
        return f"{self.name}#{self.order}{'' if self.shape is None else list(self.shape)}"


def name_of(op: Any) -> str:
    if op is operator.getitem:
        return "getitem"
    return op if isinstance(op, str) else str(op).removeprefix("aten.").rsplit(".", 1)[0]


def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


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
    if value.name in VIEWS:
        return is_zero(value.args[0])
    return value.name == "full" and value.args[1] == 0


def sliced(node: Node, dim: int, start: int, stop: int) -> Node:
    shape = (*node.shape[:dim], stop - start, *node.shape[dim + 1 :])
    return Node(aten.slice.Tensor, (node, dim, start, stop, 1), like=node, shape=shape)


def _base(node: Node) -> Node:
    return _base(node.args[0]) if node.name in VIEWS else node


def sharing_memory(nodes: Sequence[Node], others: Collection[Node]) -> list[bool]:
    """Which of them could lie in the memory of an earlier one, or of one of `others`."""
    taken, found = {*others, *map(_base, others)}, []
    for node in nodes:
        found.append(node in taken or _base(node) in taken)
        taken.add(_base(node))
    return found
