"""Sorts the nodes that torch runs by what they depend on, and so by when they run."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from ..graph.loop import Loop
from ..graph.nodes import Node, ancestors, descendants


@dataclass
class Stages:
    """What torch runs around the target's inner loop."""

    once: list[Node]
    before: list[Node]
    after: list[Node]
    totals: list[Node]
    final: list[Node]  # what follows from the totals


def stages_around(
    loop: Loop, inner_inputs: Iterable[Node], inner_outputs: Collection[Node]
) -> Stages:
    needed = set(ancestors(inner_inputs, loop.given)).difference(loop.given)
    early = ancestors(needed.union(n for n in loop.nodes if n.source in needed), loop.given)
    early = [node for node in early if node not in loop.given]
    known = {*loop.given, *inner_outputs, *early}
    late = [node for node in ancestors([*loop.streams, *loop.results], known) if node not in known]
    follows = descendants(late, [*loop.totals, *[n for n in loop.given if n.op == "total"]])
    fixed = [node for node in (*early, *late) if not node.varying and node not in follows]
    return Stages(
        once=sorted(fixed, key=lambda node: node.order),
        before=[node for node in early if node.varying],
        after=[node for node in late if node.varying],
        totals=[node for node in late if node.op == "total"],
        final=[node for node in late if node in follows and node.op != "total"],
    )
