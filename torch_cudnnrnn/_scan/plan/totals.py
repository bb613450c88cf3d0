"""Sums over all steps, which is what a weight's gradient is.

A total is moved before every linear operation, so that those run once. What remains is a node
whose terms the loop adds up: sums over some dimensions, or products.
"""

from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor

from ..graph.nodes import VIEWS, Node, aten, is_zero

# Linear in their first argument, if nothing else varies.
_LINEAR_IN_FIRST = VIEWS | {
    *["neg", "clone", "div", "mean", "flip", "tril", "triu", "roll", "repeat", "index_select"],
    *["_softmax_backward_data", "_log_softmax_backward_data", "cumsum", "diag_embed"],
}
_LINEAR_IN_EITHER = frozenset(["mul", "mm", "bmm"])
# Linear in these arguments together, if each varies or is zero.
_LINEAR_IN_ALL = {
    "add": (0, 1),
    "sub": (0, 1),
    "where": (1, 2),
    "masked_fill": (0, 2),
    "slice_scatter": (0, 1),
    "select_scatter": (0, 1),
    "cat": (0,),
    "stack": (0,),
}


def _is_linear(node: Node) -> bool:
    if node.name == "getitem":
        return _is_linear(node.args[0])
    varying = [used for used in node.inputs if used.varying]
    if node.is_random or any(node.dtype not in (used.dtype, None) for used in varying):
        return False
    if positions := _LINEAR_IN_ALL.get(node.name):
        terms = node.args[0] if len(positions) == 1 else [node.args[i] for i in positions]
        return all(used in terms for used in varying) and all(
            term in varying or is_zero(term) for term in terms
        )
    times_used = sum(arg in varying for arg in node.args)
    if times_used != 1 or len(varying) != 1 or node.kwargs.get("rounding_mode"):
        return False
    in_first = node.name in _LINEAR_IN_FIRST or node.name.endswith("_backward")
    return node.name in _LINEAR_IN_EITHER or (in_first and node.args[0] is varying[0])


def _total(kind: str, terms: tuple[Any, ...], like: Node) -> Node:
    node = Node("total", terms, {"kind": kind}, like=like)
    node.varying = False
    return node


def _term(node: Node) -> tuple[str, Any]:
    if node.name == "sum" and node.args[0].dtype == node.dtype:
        rank = len(node.args[0].shape)
        dims = (*node.args, None)[1] or range(rank)
        return "sum", (node.args[0], tuple(sorted(dim % rank for dim in dims if rank)))
    if node.name in ("mm", "bmm"):
        return "product", node.args
    if node.name == "embedding_dense_backward" and not node.args[4]:
        return "embedding", node.args
    if node.name == "index_put" and node.args[3:] == (True,) and is_zero(node.args[0]):
        (index, *others), values = node.args[1:3]
        if not others and values.shape == (*index.shape, *node.shape[1:]):
            return "embedding", (values, index, node.shape[0], None, False)
    return "sum", (node, ())


def total_maker(given: Container[Node]) -> Callable[[Node], Node]:
    """Returns the function from a node to its sum over the steps."""
    known: dict[Node, Node] = {}

    def total(node: Node) -> Node:
        if node not in known:
            known[node] = make(node)
        return known[node]

    def make(node: Node) -> Node:
        if is_zero(node):
            return node
        if node in given or not node.varying:
            return _total("sum", ((node, ()),), node)
        if node.name == "_to_copy" and _widens(node):  # as autocast's gradients do
            return node.with_inputs(total)
        if not _is_linear(node):
            kind, term = _term(node)
            return _total(kind, (term,), node)
        moved = node.with_inputs(lambda used: total(used) if used.varying else used)
        if moved.name == "add" and not moved.kwargs and len(moved.inputs) == 2:
            a, b = moved.args
            if a.op == b.op == "total" and (a.kwargs, a.shape) == (b.kwargs, b.shape):
                return _total(a.kwargs["kind"], a.args + b.args, moved)
        return moved

    return total


def _widens(cast: Node) -> bool:
    narrow = cast.args[0].dtype
    return narrow.is_floating_point and torch.promote_types(narrow, cast.dtype) == cast.dtype


def add_up(node: Node, over_steps: Callable[[Node], Tensor]) -> Tensor:
    """A total in torch. `over_steps` gives a node's values with time in front."""
    parts = [_IN_TORCH[node.kwargs["kind"]](over_steps, *term) for term in node.args]
    return sum(parts[1:], parts[0]).reshape(node.shape)


def _sum(over_steps: Any, node: Node, dims: tuple[int, ...]) -> Tensor:
    return over_steps(node).sum([0, *[dim + 1 for dim in dims]]).reshape(-1)  # type: ignore[no-any-return]


def _product(over_steps: Any, left: Node, right: Node) -> Tensor:
    across = over_steps(left).movedim(0, -2).flatten(-2)
    return torch.matmul(across, over_steps(right).movedim(0, -3).flatten(-3, -2))


def _embedding(over_steps: Any, grad: Node, index: Node, rows: int, padding: Any, _: Any) -> Tensor:
    indices = over_steps(index).flatten()
    if padding is None:  # from indexing, which counts from the end too
        indices, padding = indices % rows, -1
    grads = over_steps(grad).reshape(len(indices), -1)
    return aten.embedding_dense_backward(grads, indices, rows, padding, False)  # type: ignore[no-any-return]


_IN_TORCH: dict[str, Callable[..., Tensor]] = {
    "sum": _sum,
    "product": _product,
    "embedding": _embedding,
}
