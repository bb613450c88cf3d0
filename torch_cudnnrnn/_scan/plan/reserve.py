"""Chooses the values that forward keeps for backward."""

from collections.abc import Collection, Sequence

from ..graph.nodes import Node, ancestors
from ..graph.operators import Bits
from ..sizes import typical


def _size(nodes: Collection[Node]) -> int:
    return sum(typical(node.numel) for node in nodes if node.varying)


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
        is_cheap = node.row.cheap in allowed and node.kwargs.get("alpha", 1) == 1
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
    return sorted(frozenset().union(*[kept[node] for node in needed]), key=lambda n: n.order)
