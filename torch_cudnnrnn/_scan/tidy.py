"""The second tracing of a step, which leaves few kinds of operation and none twice."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core.private import for_scan
from .errors import NotNativeError
from .graph import VIEWS, Node, ancestors, aten, full, is_random, map_nodes, name_of
from .native.operations import RULES
from .noise import forked_generator
from .tracer import Tracer

_SAME = frozenset(["alias", "detach", "lift_fresh"])
_RESHAPES = frozenset(["view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "reshape"])
_FILLED = {"zeros": 0, "ones": 1, "empty": 0, "empty_strided": 0, "zero": 0}
_FILLED_WITH = {"full": 1, "full_like": 1, "new_full": 2, "scalar_tensor": 0, "fill": 1}


def _swapped(x: Tensor, a: int = 0, b: int = -1) -> Tensor:
    order = list(range(x.dim()))
    if order:
        order[a], order[b] = order[b], order[a]
    return x.permute(order)


def _pieces(x: Tensor, sizes: Any, dim: int = 0) -> list[Tensor]:
    length = x.shape[dim]
    if isinstance(sizes, int):
        sizes = [min(sizes, length - start) for start in range(0, length, sizes or 1)] or [0]
    return [x.narrow(dim, sum(sizes[:i]), size) for i, size in enumerate(sizes)]


def _copied(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(target.device, target.dtype).expand(target.shape)


# For every device: they launch nothing more.
_SIMPLER: dict[str, Callable[..., Any]] = {
    "t": _swapped,
    "transpose": _swapped,
    **dict.fromkeys(
        ["split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes"], _pieces
    ),
    "unbind": lambda x, dim=0: [x.select(dim, i) for i in range(x.shape[dim])],
    "copy": _copied,
    "fill": _copied,
}


def _layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: Any,
    mean: Tensor,
    rstd: Tensor,
    gain: Any,
    bias: Any,
    wanted: Any,
) -> Any:
    """Parts the weights' gradients, which are off the cycle, from the input's."""
    if not wanted[1] and not wanted[2]:
        return NotImplemented
    backward = aten.native_layer_norm_backward.default
    of_input = backward(grad, x, shape, mean, rstd, gain, None, [True, False, False])[0]
    return (
        of_input if wanted[0] else None,
        (grad * ((x - mean) * rstd)).to(gain.dtype).sum_to_size(shape) if wanted[1] else None,
        grad.to(bias.dtype).sum_to_size(shape) if wanted[2] else None,
    )


def _add_product(product: Callable[..., Tensor]) -> Callable[..., Any]:
    def rule(x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
        if product is torch.mm and beta == alpha == 1:
            return NotImplemented
        found = product(a, b) if alpha == 1 else alpha * product(a, b)
        return found if beta == 0 else torch.add(found, x, alpha=beta)

    return rule


def _repeat(x: Tensor, counts: Any) -> Tensor:
    shape = (1,) * (len(counts) - x.dim()) + tuple(x.shape)
    pairs = list(zip(counts, shape, strict=True))
    spread = x.reshape([n for _, size in pairs for n in (1, size)])
    return spread.expand([n for pair in pairs for n in pair]).reshape([a * b for a, b in pairs])


# For the interpreter.
_NATIVE: dict[str, Callable[..., Any]] = {
    "native_layer_norm_backward": _layer_norm_backward,
    "log_sigmoid_backward": lambda grad, x, buffer: grad * torch.sigmoid(-x),
    "addmm": _add_product(torch.mm),
    "baddbmm": _add_product(torch.bmm),
    "addmv": _add_product(torch.mv),
    "mv": lambda a, b: torch.mm(a, b[:, None])[:, 0],
    "dot": lambda a, b: (a * b).sum(0),
    "repeat": _repeat,
}


def _frozen(value: Any) -> Any:
    """As a key, in which 1, 1.0 and True differ, and so do 0.0 and -0.0."""
    if isinstance(value, tuple):
        return tuple(map(_frozen, value))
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
        if name.endswith("_") or name.startswith("as_strided") or "out" in kwargs:
            raise NotNativeError(f"{name} has no form that leaves its input alone", self.line)
        if name in _RESHAPES and op is not aten.view.dtype:
            return self._reshape(op, args)
        if (value := _fill_value(name, args)) is not None:
            return self._filled(op(*args, **kwargs), value)
        given = self.as_nodes(args, kwargs)
        key = _frozen((op, given[0], tuple(given[1].items())))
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
        key = _frozen((tuple(result.shape), result.dtype, result.device, value))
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
        rule = _SIMPLER.get(name) or (_NATIVE.get(name) if self._native else None)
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
        while node.name in VIEWS or node.name == "getitem":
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
