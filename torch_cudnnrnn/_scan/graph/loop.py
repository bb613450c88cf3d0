"""Sorts a loop's nodes by what they depend on, and so by when they run."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from .nodes import Node, ancestors, descendants


@dataclass
class Loop:
    """Forward or backward, before it is staged."""

    batch: int
    carried: dict[Node, Node]  # each state's next value
    given: Collection[Node]  # those that vary come with time in front
    streams: Sequence[Node]  # wanted for every step
    results: Sequence[Node]  # wanted once
    hidden: Collection[Node] = ()  # the streams that never reach the user

    nodes: list[Node] = field(init=False)  # all that it computes
    stateful: set[Node] = field(init=False)
    cycle: set[Node] = field(init=False)

    def __post_init__(self) -> None:
        self.given = frozenset(self.given)
        roots = [*self.carried.values(), *self.streams, *self.results]
        found = ancestors(roots, self.given)
        self.nodes = [node for node in found if node not in self.given and node not in self.carried]
        self.stateful = descendants(self.nodes, self.carried)
        self.cycle = self.stateful.intersection(ancestors(self.carried.values(), self.given))

    @property
    def totals(self) -> list[Node]:
        return [node for node in self.nodes if node.op == "total"]


@dataclass
class Stages:
    """What torch runs around the part that goes step by step."""

    once: list[Node]
    before: list[Node]
    after: list[Node]
    totals: list[Node]
    final: list[Node]  # what follows from the totals


def stage(loop: Loop, inner_inputs: Iterable[Node], inner_outputs: Collection[Node]) -> Stages:
    known = {*loop.given, *inner_outputs}
    early = [node for node in ancestors(inner_inputs, loop.given) if node not in loop.given]
    early += [
        n for n in loop.nodes if n.name == "getitem" and n.args[0] in early and n not in early
    ]
    wanted = ancestors([*loop.streams, *loop.results], known.union(early))
    late = [node for node in wanted if node not in known and node not in early]
    totals = [node for node in late if node.op == "total"]
    follows = descendants(late, loop.totals)
    fixed = [node for node in (*early, *late) if not node.varying and node not in follows]
    return Stages(
        once=sorted(fixed, key=lambda node: node.order),
        before=[node for node in early if node.varying],
        after=[node for node in late if node.varying],
        totals=totals,
        final=[node for node in late if node in follows and node.op != "total"],
    )


def needed_from(inner: Collection[Node], loop: Loop, done: Collection[Node] = ()) -> list[Node]:
    """The nodes of `inner` that the results or the later stages read."""
    roots = [node for node in (*loop.streams, *loop.results) if node not in done]
    reached = ancestors(roots, {*loop.given, *inner, *done})
    return [node for node in reached if node in inner]


def last_uses(nodes: Sequence[Node], kept: Collection[Node]) -> Mapping[Node, list[Node]]:
    """For each node, those of `nodes` that can be freed after it."""
    last = {used: node for node in nodes for used in node.inputs}
    freed: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        if node in last and node not in kept:
            freed[last[node]].append(node)
    return freed
