"""The second tracing of a step, which leaves few kinds of operation and none twice."""

from typing import Any

import torch
from torch import Tensor

from ..._core.private import for_scan
from ..errors import NotNativeError
from .nodes import Node, ancestors, aten, flattened, full, laid_out, map_nodes
from .operators import Operator, is_impure, is_random, name_of, row_of
from .tracer import Tracer, strides_of


def _as_key(value: Any) -> Any:
    """In a key, 1, 1.0 and True must differ, and so must 0.0 and -0.0."""
    if isinstance(value, tuple):
        return tuple(map(_as_key, value))
    return repr(value) if isinstance(value, (int, float, complex)) else value


class Simplifier(Tracer):
    def __init__(self, for_program: bool) -> None:
        super().__init__()
        self.replayed: Node | None = None  # the node of the first tracing that is being run
        self._for_program = for_program
        self._known: dict[Any, Node] = {}
        self._expanding: list[Any] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The dispatcher wants a new object for each result, even one that we had before.
        result = self._trace(op, args, kwargs or {})
        fresh = map_nodes(result, aten.alias.default, Tensor)
        return list(fresh) if isinstance(result, list) else fresh

    def _trace(self, op: Any, args: Any, kwargs: Any) -> Any:
        name, row = name_of(op), row_of(op)
        if (
            (name.endswith("_") and not name.startswith("__"))
            or name.startswith("as_strided")
            or "out" in kwargs
        ):
            raise NotNativeError(f"{name} has no form that leaves its input alone", self.line)
        if row.reshapes:
            return self._reshape(op, args)
        if row.fills and (value := row.fills(*args)) is not None:
            return self._filled(op(*args, **kwargs), value)
        given = self.as_nodes(args, kwargs)
        key = _as_key((op, given[0], tuple(given[1].items())))
        if key in self._known and not is_impure(op):
            return self.values[self._known[key]]
        self._expanding.append(op)
        try:
            with self:
                result = self._expand(op, row, args, kwargs)
        finally:
            self._expanding.pop()
        if result is not NotImplemented:
            return result
        strides = self._strides_for(op, args, kwargs) if row.keeps_strides else ()
        if strides:
            wanted = iter(strides)
            given_values = (args, tuple(kwargs.values()))
            args, named = map_nodes(given_values, lambda t: laid_out(t, next(wanted)), Tensor)
            kwargs = dict(zip(kwargs, named, strict=True))
        result = self.noise.run(op, args, kwargs)
        if isinstance(result, Tensor) and not result.numel() and not is_random(op):
            return self._filled(result, 0)
        self._known[key] = self.note(op, *given, result, strides)
        return result

    def _strides_for(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Gives the strides that autograd saw when it chose the formulas of the gradient."""
        if self.replayed is not None and self.replayed.op is op and not self._expanding:
            return self.replayed.strides
        return strides_of(args, kwargs)

    def _reshape(self, op: Any, args: Any) -> Any:
        """Unlike a view, it asks nothing of the strides, which differ for many steps at once."""
        tensor, name = args[0], name_of(op)
        shape = op(*args).shape if name.endswith("squeeze") else args[1]
        result, node = tensor.reshape(shape), self.node_of(tensor)
        key = (aten.reshape.default, node, result.shape)
        if key not in self._known:
            self._known[key] = self.note(key[0], (node, tuple(result.shape)), {}, result)
        return self.values[self._known[key]]

    def _filled(self, result: Tensor, value: Any) -> Any:
        """It does not depend on the tensor that gave it its shape."""
        key = _as_key((tuple(result.shape), result.dtype, result.device, value))
        if key not in self._known:
            self._known[key] = full(result, value)
            self.bind(
                self._known[key],
                torch.full(result.shape, value, dtype=result.dtype, device=result.device),
            )
        return self.values[self._known[key]]

    def _expand(self, op: Any, row: Operator, args: Any, kwargs: Any) -> Any:
        if row.expand and (result := row.expand(*args, **kwargs)) is not NotImplemented:
            return result
        # Inside a rule, torch's composite operations come here whole.
        nested = len(self._expanding) > 1
        if nested and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if not self._for_program:
            return NotImplemented
        if row.expand_for_program:
            return row.expand_for_program(*args, **kwargs)
        if name_of(op) == "scatter":
            return self._scatter_at_maximum(*args, **kwargs)
        if row.decomposes and op not in self._expanding[:-1]:
            return self._decompose(op, args, kwargs)
        return NotImplemented

    def _scatter_at_maximum(
        self, x: Tensor, dim: int, index: Tensor, source: Any, **others: Any
    ) -> Any:
        """The gradient of max(dim). Any other index could be out of range, which must raise."""
        node, dim = self.node_of(index), dim % max(x.dim(), 1)
        while node.row.view or (node.name == "getitem" and node.args[1] == 1):
            node = node.args[0]
        shape = (*x.shape[:dim], 1, *x.shape[dim + 1 :])
        if (
            node.name not in ("max", "min", "argmax", "argmin")
            or others
            or len(node.args) < 2
            or node.args[1] is None
            or not node.args[0].shape
            or not index.shape == getattr(source, "shape", shape) == shape
            or node.args[0].shape[node.args[1]] > x.shape[dim]
        ):
            return NotImplemented
        # Floats hold every position exactly, and a program compares them in vectors.
        exact = torch.float32 if x.shape[dim] <= 2**24 else torch.int64
        positions = torch.arange(x.shape[dim], dtype=exact, device=x.device)
        source = source if isinstance(source, Tensor) else x.new_full((), source)
        return torch.where(positions.reshape(-1, *[1] * (x.dim() - dim - 1)) == index, source, x)

    def _decompose(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Torch's own decomposition, if a program can hold all that it leads to."""
        given = Node(op, *self.as_nodes(args, kwargs))
        if not given.varying or (decomposition := for_scan("decomposition_table").get(op)) is None:
            return NotImplemented
        try:
            result = decomposition(*args, **kwargs)
        except (RuntimeError, AssertionError):
            return NotImplemented
        roots = [self.node_of(item) for item in flattened(result) if isinstance(item, Tensor)]
        made = [node for node in ancestors(roots, given.inputs) if node not in given.inputs]
        native = roots and all(node.row.lower or not node.varying for node in made)
        return result if native else NotImplemented
