"""Changes to a graph that move work off the state's cycle, or drop it."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Mapping, Sequence

from ..program.views import replaced
from .nodes import Node, ancestors, aten, descendants, full, sliced

Rewritten = dict[Node, Node]


def _rewritten(nodes: Sequence[Node], rule: Callable[[Node, Node], Node]) -> Rewritten:
    """`rule` gets each node, and its copy whose inputs are rewritten already."""
    new: Rewritten = {}
    for node in nodes:
        new[node] = rule(node, node.with_inputs(lambda used: new.get(used, used)))
    return new


def _product(left: Node, right: Node, addend: Node | None, like: Node) -> Node:
    shape = (left.shape[0], right.shape[1])
    if addend is None:
        return Node(aten.mm.default, (left, right), like=like, shape=shape)
    return Node(aten.addmm.default, (addend, left, right), like=like, shape=shape)


def split_joined_inputs(roots: Sequence[Node], carried: Mapping[Node, Node]) -> Rewritten:
    """cat([x, h]) @ W becomes x @ W1 + h @ W2, so that only h's part stays on the cycle."""
    stateful = descendants(ancestors(carried.values()), carried)

    def rule(old: Node, node: Node) -> Node:
        if old not in stateful or old.name not in ("mm", "addmm") or old.kwargs:
            return node
        joined, weight = node.args[-2:]
        if joined.name != "cat" or weight.varying or (*joined.args, 0)[1] not in (1, -1):
            return node
        pieces, on_cycle = joined.args[0], [piece in stateful for piece in old.args[-2].args[0]]
        if all(on_cycle) or any(p.dtype != joined.dtype or len(p.shape) != 2 for p in pieces):
            return node
        starts = [0, *itertools.accumulate(piece.shape[1] for piece in pieces)]
        found = node.args[0] if old.name == "addmm" else None
        for i in sorted(range(len(pieces)), key=on_cycle.__getitem__):
            found = _product(pieces[i], sliced(weight, 0, starts[i], starts[i + 1]), found, old)
        return found or node

    return _rewritten(ancestors(roots), rule)


def _weights_of(product: Node) -> tuple[int, int] | None:
    """Which argument they are, and which of their dimensions makes the result's second."""
    source = product.source
    if source.name == "mm":
        return 1, 1
    if source.name == "convolution" and source.args[2] is None:
        return (1, 0) if not source.args[6] and source.args[8] == 1 else None
    if source.name == "convolution_backward" and not any(source.args[-1][1:]):
        return (2, 1) if not source.args[7] and source.args[9] == 1 else None
    return None


def _dim_of(part: Node) -> int:
    return (*part.args, 0)[1] % len(part.shape)  # type: ignore[no-any-return]


def split_parted_results(
    roots: Sequence[Node], carried: Mapping[Node, Node], given: Container[Node]
) -> Rewritten:
    """(g @ W)[:, a:b] becomes g @ W[:, a:b] where the cycle needs only some of the columns. So
    does the gradient of some of a convolution's channels."""
    nodes = [node for node in ancestors(roots, given) if node not in given]
    on_cycle = set(ancestors(carried.values(), given))
    users = defaultdict(list)
    for node in nodes:
        for used in node.inputs:
            users[used].append(node)

    def is_parted(product: Node) -> bool:
        parts = users[product]
        return (
            (place := _weights_of(product)) is not None
            and product not in given
            and product not in roots
            and not product.source.args[place[0]].varying
            and all(part.name == "slice" and _dim_of(part) == 1 for part in parts)
            and sum(part.shape[1] for part in parts) <= product.shape[1]
            and sum(part.shape[1] for part in parts if part in on_cycle) < product.shape[1]
        )

    def rule(old: Node, node: Node) -> Node:
        if old.name != "slice" or not is_parted(old.args[0]):
            return node
        product = node.args[0].source
        (index, dim), args = _weights_of(product), [*product.args]  # type: ignore[misc]
        shape = replaced(args[index].shape, dim, old.shape[1])
        args[index] = Node(old.op, (args[index], dim, *old.args[2:]), like=args[index], shape=shape)
        if product.shape is not None:
            return Node(product.op, args, like=product, shape=old.shape)
        args[1] = full(old, 0)
        return Node(operator.getitem, (Node(product.op, args, line=product.line), 0), like=old)

    return _rewritten(nodes, rule)


def without_cotangents(
    roots: Sequence[Node], cotangents: Collection[Node], absent: Collection[Node]
) -> Rewritten:
    """Drops what only the absent cotangents feed. Autograd would not run it, and zeros could meet
    an infinite derivative there."""
    nodes = ancestors(roots)
    alive = descendants(nodes, [node for node in cotangents if node not in absent])
    dead = descendants(nodes, absent) - alive

    def rule(old: Node, node: Node) -> Node:
        if old in dead:
            return node if old.shape is None else full(old, 0)
        if old.name == "add" and not old.kwargs and len(old.inputs) == 2:
            for kept, other in zip(node.args, reversed(old.args), strict=True):
                if other in dead and (kept.shape, kept.dtype) == (old.shape, old.dtype):
                    return kept  # type: ignore[no-any-return]
        return node

    return _rewritten(nodes, rule)
