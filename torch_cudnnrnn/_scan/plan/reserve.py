"""Chooses the values that forward keeps for backward."""

from collections.abc import Collection, Sequence

from ..graph.nodes import Node, ancestors
from ..graph.operators import Bits
from ..sizes import typical

# Any function of a large outer product is quicker to compute again than to write and read.
_LARGE, _LEAST_SAVING = 1 << 14, 8


def _size(nodes: Collection[Node]) -> int:
    return sum(typical(node.numel) for node in nodes if node.varying)


def _is_large_function(node: Node) -> bool:
    return bool(node.row.broadcasts and node.row.lower and node.shape and _size([node]) >= _LARGE)


def choose_reserve(
    forward_roots: Sequence[Node], gradients: Sequence[Node], free: Collection[Node], thrifty: bool
) -> list[Node]:
    """What autograd would keep; if `thrifty`, less what a few cheap operations bring back."""
    computed = set(ancestors(forward_roots))
    computed |= {node for node in ancestors(gradients) if node.source in computed}
    backward = ancestors(gradients, computed)
    needed = {node for node in backward if node in computed}
    # The gradient of a maximum looks for the element that equals it, so it needs the same bits.
    allowed = {Bits.SAME} if any(node.name == "eq" for node in backward) else set(Bits)

    def can_come_again(node: Node) -> bool:
        if node.row.view:
            return True
        is_complex = any(used.dtype is not None and used.dtype.is_complex for used in node.inputs)
        bits = Bits.CLOSE if is_complex and node.row.cheap else node.row.cheap
        is_cheap = bits in allowed and node.kwargs.get("alpha", 1) == 1
        return thrifty and node.varying and is_cheap

    # For each node, what to keep in its place, beside what is needed anyway.
    kept: dict[Node, frozenset[Node]] = {}
    for node in ancestors(needed):
        kept[node] = frozenset([node])
        if node in free or node.name in ("full", "constant"):
            kept[node] = frozenset()
        elif can_come_again(node):
            others = frozenset().union(*[kept[used] for used in node.inputs if used not in needed])
            if _size(others) < _size([node]) + node.row.view:
                kept[node] = others
        elif thrifty and Bits.CLOSE in allowed and _is_large_function(node):
            others = frozenset().union(*[kept[used] for used in node.inputs if used not in needed])
            if _LEAST_SAVING * _size(others) <= _size([node]):
                kept[node] = others
    return sorted(frozenset().union(*[kept[node] for node in needed]), key=lambda n: n.order)
