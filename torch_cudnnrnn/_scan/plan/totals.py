"""Sums over all steps, which is what a weight's gradient is.

A total is moved before every linear operation, so that those run once. What remains is a node
whose terms the loop adds up: sums over some dimensions, or products.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..graph.nodes import Node, ancestors, aten, flattened, is_zero
from ..sizes import Sizes, resolved
from ..targets.images import as_one_batch, is_image


def _is_linear(node: Node) -> bool:
    """Whether it is linear in all that varies. The other terms of a sum must then be zero."""
    node = node.source
    varying = [item for item in flattened((node.args, (*node.kwargs.values(),))) if _varies(item)]
    if any(node.dtype not in (used.dtype, None) for used in varying):
        return False
    if any(item is torch.float16 for item in (*node.args, *node.kwargs.values())):
        return False  # It could not be computed in float32 instead.
    for positions in node.row.linear:
        terms = flattened([node.args[i] for i in positions])
        if sum(map(_varies, terms)) == len(varying) and all(
            _varies(t) or is_zero(t) for t in terms
        ):
            return True
    return False


def _varies(argument: Any) -> bool:
    return isinstance(argument, Node) and argument.varying


def _total(kind: str, terms: tuple[Any, ...], like: Node) -> Node:
    node = Node("total", terms, {"kind": kind}, like=like)
    node.varying, node.dtype = False, _for_totals(like.dtype)
    return node


def _for_totals(dtype: Any) -> Any:
    """A sum over the steps can overflow float16, where each step's term is widened in the loop."""
    return torch.float32 if dtype == torch.float16 else dtype


def _cast(node: Node, dtype: Any) -> Node:
    if node.dtype == dtype:
        return node
    cast = Node(aten._to_copy.default, (node,), {"dtype": dtype}, like=node)
    cast.dtype = dtype
    return cast


def _on_totals(node: Node, totals: Mapping[Node, Node]) -> Node:
    moved = node.with_inputs(lambda n: totals[n] if n.varying else _cast(n, _for_totals(n.dtype)))
    moved.dtype = _for_totals(node.dtype)
    return _joined(moved)


def _term(node: Node) -> tuple[str, Any]:
    if node.name == "sum" and node.args[0].dtype == node.dtype:
        rank = len(node.args[0].shape)
        dims = (*node.args, None)[1] or range(rank)
        return "sum", (node.args[0], tuple(sorted(dim % rank for dim in dims if rank)))
    if node.name in ("mm", "bmm"):
        return "product", node.args
    if node.name == "embedding_dense_backward" and not node.args[4]:
        return "embedding", node.args
    source = node.source
    if source.name == "convolution_backward" and node.args[1] == 1 and not source.args[2].varying:
        return "convolution", source.args
    if node.name == "index_add" and is_zero(node.args[0]) and not node.kwargs:
        _, dim, index, values = node.args
        if dim == 0 and len(index.shape) == 1 and node.shape:
            return "embedding", (values, index, node.shape[0], -1, False)
    if node.name == "index_put" and node.args[3:] == (True,) and is_zero(node.args[0]):
        (index, *others), values = node.args[1:3]
        if (
            not others
            and index.dtype != torch.bool
            and values.shape == (*index.shape, *node.shape[1:])
        ):
            return "embedding", (values, index, node.shape[0], None, False)
    return "sum", (node, ())


def totals_of(roots: Sequence[Node], given: Container[Node]) -> dict[Node, Node]:
    """Gives each root the node that is its sum over the steps."""
    nodes, wanted, moved_through = ancestors(roots, given), set(roots), set()
    for node in reversed(nodes):
        if node not in wanted or node in given or not node.varying:
            continue
        # Autocast's gradients end in a cast to a wider dtype.
        if _is_linear(node) or (node.name == "_to_copy" and _widens(node)):
            moved_through.add(node)
            wanted.update(used for used in node.inputs if used.varying)
    totals: dict[Node, Node] = {}
    for node in filter(wanted.__contains__, nodes):
        if is_zero(node):
            totals[node] = _cast(node, _for_totals(node.dtype))
        elif node in moved_through:
            totals[node] = _on_totals(node, totals)
        else:
            kind, term = ("sum", (node, ())) if node in given or not node.varying else _term(node)
            totals[node] = _total(kind, (term,), node)
    return {root: _cast(totals[root], root.dtype) for root in roots}


def _joined(node: Node) -> Node:
    """The sum of two totals of one kind is one total with the terms of both."""
    if node.name == "add" and not node.kwargs and len(node.inputs) == 2:
        a, b = node.args
        if a.op == b.op == "total" and (a.kwargs, a.shape) == (b.kwargs, b.shape):
            return _total(a.kwargs["kind"], a.args + b.args, node)
    return node


def _widens(cast: Node) -> bool:
    narrow = cast.args[0].dtype
    return narrow.is_floating_point and torch.promote_types(narrow, cast.dtype) == cast.dtype


def add_up(node: Node, over_steps: Callable[[Node], Tensor], sizes: Sizes) -> Tensor:
    """Computes a total in torch. `over_steps` gives a node's values with time in front."""

    def widened(term: Node) -> Tensor:
        return over_steps(term).to(_for_totals(term.dtype))

    parts = [_IN_TORCH[node.kwargs["kind"]](widened, *term) for term in resolved(node.args, sizes)]
    return sum(parts[1:], parts[0]).reshape(resolved(node.shape, sizes))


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


def _convolution(over_steps: Any, grad: Node, x: Node, weight: Node, *settings: Any) -> Tensor:
    streams = over_steps(grad), over_steps(x)
    grads, inputs = (as_one_batch(t) if is_image(x) else t.flatten(0, 1) for t in streams)
    return aten.convolution_backward(grads, inputs, over_steps(weight)[0], *settings)[
        1
    ].contiguous()  # type: ignore[no-any-return]


_IN_TORCH: dict[str, Callable[..., Tensor]] = {
    "sum": _sum,
    "product": _product,
    "embedding": _embedding,
    "convolution": _convolution,
}
