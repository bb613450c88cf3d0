"""Chooses the values that forward keeps for backward."""

import functools
from collections.abc import Collection, Sequence

from ..graph.nodes import VIEWS, Node, ancestors

# They give the same bits in the interpreter and in torch.
_EXACT = VIEWS | {
    *["add", "sub", "rsub", "mul", "div", "neg", "abs", "relu", "clamp", "maximum", "minimum"],
    *["lt", "le", "gt", "ge", "eq", "ne", "where", "masked_fill", "bitwise_not", "logical_not"],
    *["cat", "stack", "clone", "_to_copy"],
}
_ROUNDED = frozenset(["sigmoid", "tanh"])


def choose_reserve(
    forward_roots: Sequence[Node], gradients: Sequence[Node], free: Collection[Node], thrifty: bool
) -> list[Node]:
    """What autograd would keep; if `thrifty`, less what a few cheap operations bring back."""
    computed = set(ancestors(forward_roots))
    everything = ancestors(gradients)
    computed |= {n for n in everything if n.name == "getitem" and n.args[0] in computed}
    backward = ancestors(gradients, computed)
    needed = {node for node in backward if node in computed}
    cheap = _EXACT if thrifty else VIEWS
    # The gradient of a maximum looks for the element that equals it.
    if thrifty and not any(node.name == "eq" for node in backward):
        cheap |= _ROUNDED

    def size(nodes: Collection[Node]) -> int:
        return sum(node.numel for node in nodes if node.varying)

    @functools.cache
    def in_place_of(node: Node) -> frozenset[Node]:
        """What to keep instead of it, beside what is needed anyway."""
        itself = frozenset([node])
        if node in free or node.name in ("full", "constant"):
            return frozenset()
        if node.name not in (cheap if node.varying else VIEWS) or node.kwargs.get("alpha", 1) != 1:
            return itself
        others = frozenset().union(*[in_place_of(n) for n in node.inputs if n not in needed])
        smaller = size(others) < size(itself) + (node.name in VIEWS)
        return others if smaller else itself

    kept = frozenset().union(*map(in_place_of, sorted(needed, key=lambda node: node.order)))
    return sorted(kept, key=lambda node: node.order)
