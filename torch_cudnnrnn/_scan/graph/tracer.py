"""Writes down the ATen operations that run on real tensors."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._core.private import DispatchMode, storage_identity, written_arguments
from ..errors import CHANGES_OUTSIDE, ONE_WAY, WRITES_ITS_STATE, NotNativeError
from .nodes import Node, aten, flattened, launches, map_nodes
from .noise import Draw
from .operators import from_draws, is_random, makes_a_shape_from_data, name_of, row_of
from .trial_noise import TrialNoise


def strides_of(args: Any, kwargs: Any) -> list[Any]:
    given = flattened((args, tuple(kwargs.values())))
    return [item.stride() for item in given if isinstance(item, Tensor)]


def _place(tensor: Tensor) -> Any:
    """Two tensors at one place are one value, whichever of autograd's aliases they are."""
    if tensor.layout != torch.strided:
        raise NotNativeError("it makes a sparse tensor")
    layout = (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
    return storage_identity(tensor), layout, tensor.is_conj(), tensor.is_neg()


class Tracer(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.line, self.noise = "", TrialNoise()
        self.nodes: list[Node] = []
        # This also keeps the tensors alive, so that no place is used twice.
        self.values: dict[Node, Any] = {}
        self._by_place: dict[Any, Node] = {}

    def bind(self, node: Node, value: Any) -> Any:
        self.values[node] = value
        if isinstance(value, Tensor):
            self._by_place.setdefault(_place(value), node)
        return value

    def node_of(self, tensor: Tensor) -> Node:
        if (node := self._by_place.get(_place(tensor))) is None:
            if tensor.requires_grad:
                raise NotNativeError("it uses a tensor that Dynamo did not report", self.line)
            node = Node("constant", (tensor,), like=tensor)
            self.bind(node, tensor)
        return node

    def as_nodes(self, args: Any, kwargs: Any) -> tuple[Any, dict[str, Any]]:
        named = {key: map_nodes(value, self.node_of, Tensor) for key, value in kwargs.items()}
        return map_nodes(args, self.node_of, Tensor), named

    def note(self, op: Any, args: Any, kwargs: Any, result: Any, strides: Any = ()) -> Node:
        """Adds a node for an operation. The tensors among its arguments must be nodes already."""
        single = isinstance(result, Tensor)
        like = result if single else None
        node = Node(op, args, kwargs, like=like, line=self.line, strides=strides)
        self.nodes.append(node)
        self.bind(node, result)
        for index, item in enumerate(() if single or result is None else result):
            if isinstance(item, Tensor):
                self.note(operator.getitem, (node, index), {}, item)
        return node


class RawTracer(Tracer):
    """Keeps writes in place as they come. Refuses what cannot be repeated for another step."""

    def __init__(self) -> None:
        super().__init__()
        self.writes = False
        self.draws: dict[Node, Draw] = {}
        self.random: list[Node] = []  # the draws and the other random results, in order
        self.read: list[Node] = []  # fixed inputs whose number the graph holds
        self.checks: list[Node] = []  # truth values that must hold at every step
        self.saved_launches = 0  # by the loop, where it has one operator and this has several
        self.guesses: list[Node] = []  # those of the checks that stand for a branch
        self.states: set[Any] = set()  # their storages
        self._inputs: set[Any] = set()

    def add_input(self, word: str, tensor: Tensor, varying: bool) -> Node:
        node = Node(word, like=tensor, varying=varying)
        self._inputs.add(storage_identity(tensor))
        self.bind(node, tensor)
        return node

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is aten.lift_fresh.default:
            op = aten.clone.default  # the step may write to it
        if name_of(op) == "_local_scalar_dense":
            node = self.node_of(args[0])
            if node.op == "input" and not node.varying:
                self.read.append(node)
                return op(*args)
        if (condition := row_of(op).requires) is not None:
            with self:
                self.checks.append(self.node_of(condition(*args, **kwargs)))
            self.guesses += self.checks[-1:] if args[1:2] == (ONE_WAY,) else []
            return None
        self._check(op, args, kwargs)
        if (result := self._replaced(op, args, kwargs)) is not NotImplemented:
            return result
        if is_random(op):
            return self._random(op, args, kwargs)
        given = self.as_nodes(args, kwargs)
        strides = strides_of(args, kwargs) if row_of(op).keeps_strides else ()
        result = self.noise.run(op, args, kwargs)
        if torch.Tag.inplace_view in op.tags:
            op = _out_of_place(op, self.line)
        if not isinstance(result, (Tensor, tuple, list)):
            if result is None:  # a check, which must hold at every step
                raise NotNativeError(f"{name_of(op)} has no result but its effect", self.line)
            return result
        self.note(op, *given, result, strides)
        return result

    def _check(self, op: Any, args: Any, kwargs: Any) -> None:
        name = name_of(op)
        if not hasattr(op, "tags"):
            raise NotNativeError(f"it calls {name}", self.line)
        if torch.Tag.data_dependent_output in op.tags or makes_a_shape_from_data(op, args):
            raise NotNativeError(f"{name} makes a number or a shape from data", self.line)
        if name.startswith("as_strided"):
            raise NotNativeError(f"{name} depends on how a tensor lies in memory", self.line)
        if torch.Tag.inplace_view in op.tags:
            return
        for tensor in written_arguments(op, args, kwargs):
            if storage_identity(tensor) in self._inputs or self.node_of(tensor).op == "constant":
                is_state = storage_identity(tensor) in self.states
                reason = f"{name} {WRITES_ITS_STATE if is_state else CHANGES_OUTSIDE}"
                raise NotNativeError(reason, self.line, may_settle=True)
            self.writes = True

    def _replaced(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Records others in the operator's place, if its row has a rule that takes these."""
        before, rule = len(self.nodes), row_of(op).expand_at_once
        if rule is None and not is_random(op):
            return NotImplemented
        with self:
            result = rule(*args, **kwargs) if rule else from_draws(op, args, kwargs, self._draw)
        if result is not NotImplemented:
            self.saved_launches += sum(map(launches, self.nodes[before:])) - 1
        return result

    def _random(self, op: Any, args: Any, kwargs: Any) -> Any:
        given = self.as_nodes(args, kwargs)
        result = self.noise.run(op, args, kwargs)
        if not isinstance(result, Tensor) or written_arguments(op, args, kwargs):
            raise NotNativeError(f"{name_of(op)} draws random numbers of its own", self.line)
        self.random.append(self.note(op, *given, result, strides_of(args, kwargs)))
        return result

    def _draw(self, draw: Draw) -> Tensor:
        example = draw.example()
        self._by_place.pop(_place(example))
        node = self.add_input("noise", example, varying=True)
        self.draws[node] = draw
        self.random.append(node)
        return example.clone()


def _out_of_place(op: Any, line: str) -> Callable[..., Any]:
    name, overload = str(op).split(".")[1:]
    if name not in ("squeeze_", "unsqueeze_", "t_", "transpose_", "detach_"):
        raise NotNativeError(f"{name} changes how a tensor lies in memory", line)
    return getattr(getattr(aten, name[:-1]), "int" if name == "transpose_" else overload)  # type: ignore[no-any-return]
