"""A graph as a loop over the steps, and which of its nodes lie on the cycle."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from .nodes import Node, ancestors, descendants
from .noise import Draw


@dataclass
class Loop:
    """The forward or the backward pass, before it is staged."""

    batch: int  # the rows of a program
    device: torch.device
    carried: dict[Node, Node]  # each state's next value
    given: Collection[Node]  # those that vary come with time in front
    streams: Sequence[Node]  # wanted for every step
    results: Sequence[Node]  # wanted once
    hidden: Collection[Node] = ()  # the streams that never reach the user
    draws: Mapping[Node, Draw] = field(default_factory=dict)  # the given nodes that are noise
    # Where each state has the rows, unless that is in front. None stands for one row in all.
    dims: Mapping[Node, int | None] = field(default_factory=dict)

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


def needed_from(inner: Collection[Node], loop: Loop, done: Collection[Node] = ()) -> list[Node]:
    """The nodes of `inner` that the results or the later stages read."""
    roots = [node for node in (*loop.streams, *loop.results) if node not in done]
    reached = ancestors(roots, {*loop.given, *inner, *done})
    return [node for node in reached if node in inner]
