"""The second tracing of a step, which leaves few kinds of operation and none twice."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from ..._core.private import for_scan
from ..errors import NotNativeError
from .expansions import FOR_EVERY_DEVICE, FOR_INTERPRETER
from .nodes import VIEWS, Node, ancestors, aten, full, is_random, map_nodes, name_of
from .noise import forked_generator
from .operators import RULES
from .tracer import Tracer

_SAME = frozenset(["alias", "detach", "lift_fresh"])
_RESHAPES = frozenset(["view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "reshape"])
_FILLED = {"zeros": 0, "ones": 1, "empty": 0, "empty_strided": 0, "zero": 0}
_FILLED_WITH = {"full": 1, "full_like": 1, "new_full": 2, "scalar_tensor": 0, "fill": 1}


def _is_prepacked(value: Any) -> Any:
    """As a key, in which 1, 1.0 and True differ, and so do 0.0 and -0.0."""
    if isinstance(value, tuple):
        return tuple(map(_is_prepacked, value))
    return repr(value) if isinstance(value, (int, float)) else value


class TidyTracer(Tracer):
    def __init__(self, native: bool) -> None:
        super().__init__()
        self._native = native
        self._known: dict[Any, Node] = {}
        self._expanding: list[Any] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The dispatcher wants a new object for each result, even one that we had before.
        result = self._trace(op, args, kwargs or {})
        fresh = map_nodes(result, aten.alias.default, Tensor)
        return list(fresh) if isinstance(result, list) else fresh

    def _trace(self, op: Any, args: Any, kwargs: Any) -> Any:
        name = name_of(op)
        if name in _SAME:
            return args[0]
        if (
            (name.endswith("_") and not name.startswith("__"))
            or name.startswith("as_strided")
            or "out" in kwargs
        ):
            raise NotNativeError(f"{name} has no form that leaves its input alone", self.line)
        if name in _RESHAPES and op is not aten.view.dtype:
            return self._reshape(op, args)
        if (value := _fill_value(name, args)) is not None:
            return self._filled(op(*args, **kwargs), value)
        given = self.as_nodes(args, kwargs)
        key = _is_prepacked((op, given[0], tuple(given[1].items())))
        if key in self._known and not is_random(op):
            return self.values[self._known[key]]
        self._expanding.append(op)
        try:
            with self:
                result = self._expand(op, name, args, kwargs)
        finally:
            self._expanding.pop()
        if result is NotImplemented:
            with forked_generator(args) if is_random(op) else contextlib.nullcontext():
                result = op(*args, **kwargs)
            if isinstance(result, Tensor) and not result.numel() and not is_random(op):
                return self._filled(result, 0)
            self._known[key] = self.note(op, *given, result)
        return result

    def _reshape(self, op: Any, args: Any) -> Any:
        """Unlike a view, it asks nothing of the strides, which differ for all steps at once."""
        tensor, name = args[0], name_of(op)
        shape = op(*args).shape if name.endswith("squeeze") else args[1]
        result, node = tensor.reshape(shape), self.node_of(tensor)
        key = (aten.reshape.default, node, result.shape)
        if key not in self._known:
            self._known[key] = self.note(key[0], (node, tuple(result.shape)), {}, result)
        return self.values[self._known[key]]

    def _filled(self, result: Tensor, value: Any) -> Any:
        """It does not depend on the tensor that gave it its shape."""
        key = _is_prepacked((tuple(result.shape), result.dtype, result.device, value))
        if key not in self._known:
            self._known[key] = full(result, value)
            self.bind(
                self._known[key],
                torch.full(result.shape, value, dtype=result.dtype, device=result.device),
            )
        return self.values[self._known[key]]

    def _expand(self, op: Any, name: str, args: Any, kwargs: Any) -> Any:
        # Inside a rule, torch's composite operations come here whole.
        nested = len(self._expanding) > 1
        if nested and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        rule = FOR_EVERY_DEVICE.get(name) or (FOR_INTERPRETER.get(name) if self._native else None)
        if rule:
            return rule(*args, **kwargs)
        if not self._native or name in RULES or op in self._expanding[:-1] or is_random(op):
            return NotImplemented
        if name == "scatter":
            return self._scatter_at_maximum(*args, **kwargs)
        return self._decompose(op, args, kwargs)

    def _scatter_at_maximum(
        self, x: Tensor, dim: int, index: Tensor, source: Any, **others: Any
    ) -> Any:
        """The gradient of max(dim). Any other index could be out of range, which must raise."""
        node, dim = self.node_of(index), dim % max(x.dim(), 1)
        while node.name in VIEWS or (node.name == "getitem" and node.args[1] == 1):
            node = node.args[0]
        shape = (*x.shape[:dim], 1, *x.shape[dim + 1 :])
        if (
            node.name not in ("max", "min", "argmax", "argmin")
            or others
            or len(node.args) < 2
            or node.args[1] is None
            or node.args[0].shape[node.args[1]] > x.shape[dim]
            or not index.shape == getattr(source, "shape", shape) == shape
        ):
            return NotImplemented
        positions = torch.arange(x.shape[dim], device=x.device)
        source = source if isinstance(source, Tensor) else x.new_full((), source)
        return torch.where(positions.reshape(-1, *[1] * (x.dim() - dim - 1)) == index, source, x)

    def _decompose(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Torch's own decomposition, if the interpreter can run all that it leads to."""
        given = Node(op, *self.as_nodes(args, kwargs))
        if not given.varying or (decomposition := for_scan("decomposition_table").get(op)) is None:
            return NotImplemented
        try:
            result = decomposition(*args, **kwargs)
        except (RuntimeError, AssertionError):
            return NotImplemented
        roots: list[Node] = []
        map_nodes(result, lambda tensor: roots.append(self.node_of(tensor)), Tensor)
        made = [node for node in ancestors(roots, given.inputs) if node not in given.inputs]
        native = roots and all(node.name in RULES or not node.varying for node in made)
        return result if native else NotImplemented


def _fill_value(name: str, args: Any) -> Any:
    if name in _FILLED_WITH:
        value = args[_FILLED_WITH[name]]
        return None if isinstance(value, Tensor) else value
    return _FILLED.get(name.removeprefix("new_").removesuffix("_like"))
