"""Runs nodes as torch operations: once, for a block of steps, or round the cycle."""

import contextlib
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..._core.private import has_vmap_rule
from ..graph.loop import Loop, needed_from
from ..graph.nodes import Node, launches
from ..sizes import Sizes
from .target import Values


def evaluate(nodes: Sequence[Node], values: Values, sizes: Sizes) -> None:
    for node in nodes:
        values[node] = node.evaluate(values.__getitem__, sizes)


def over_steps(values: Values, node: Node, steps: int) -> Tensor:
    value: Tensor = values[node]
    return value if node.varying else value.expand(steps, *value.shape)


def inputs_of(nodes: Sequence[Node]) -> list[Node]:
    inside = set(nodes)
    return [*{used: None for node in nodes for used in node.inputs if used not in inside}]


def _serves_many_steps(node: Node) -> bool:
    node = node.source
    return (
        node.row.many_steps
        and not any(node.args[i].varying for i in node.row.fixed_for_many_steps)
        and has_vmap_rule(node.op)
    )


class _Segment:
    """Nodes that run together: under one vmap if `mapped`, and otherwise step by step."""

    def __init__(self, nodes: Sequence[Node], wanted: Collection[Node], mapped: bool) -> None:
        self._nodes, self._mapped = nodes, mapped
        self._takes_streams = all(node.row.takes_streams for node in nodes)
        self._wanted = [node for node in nodes if node in wanted]
        self._streams = [node for node in inputs_of(nodes) if node.varying]
        last_user = {used: node for node in nodes for used in node.inputs}
        self._freed: dict[Node, list[Node]] = {node: [] for node in nodes}
        for node in nodes:
            if node in last_user and node not in wanted:
                self._freed[last_user[node]].append(node)

    def _one_step(self, values: Values, sizes: Sizes, *slices: Any) -> tuple[Tensor, ...]:
        local = values | dict(zip(self._streams, slices, strict=True))
        for node in self._nodes:
            local[node] = node.evaluate(local.__getitem__, sizes)
            for dead in self._freed[node]:
                del local[dead]
        return tuple(local[node] for node in self._wanted)

    def run(self, values: Values, steps: int, reverse: bool, sizes: Sizes) -> None:
        streams = [values[node] for node in self._streams]
        step = functools.partial(self._one_step, values, sizes)
        found: Any = None
        if self._mapped and self._takes_streams:
            found = step(*streams)
        elif self._mapped and steps > 1:
            # Some rules refuse some arguments. A true error comes again below.
            with contextlib.suppress(RuntimeError):
                found = torch.vmap(step)(*streams)
        elif self._mapped:
            found = [result[None] for result in step(*[stream[0] for stream in streams])]
        if found is None:
            order = slice(None, None, -1 if reverse else 1)
            each = [step(*[stream[t] for stream in streams]) for t in range(steps)[order]]
            found = [torch.stack(parts) for parts in zip(*each[order], strict=True)]
        for node, value in zip(self._wanted, found, strict=True):
            values[node] = value.to(node.dtype)


class OffCycle:
    """Nodes that do not feed the next state, in as few segments as their rows allow."""

    def __init__(self, nodes: Sequence[Node], wanted: Collection[Node]) -> None:
        # The segments alternate, and the even ones are mapped.
        places: dict[Node, int] = {}
        for node in nodes:
            earliest = max((places.get(used, 0) for used in node.inputs), default=0)
            places[node] = earliest + (earliest % 2 == _serves_many_steps(node))
        crossing = {u for n in nodes for u in n.inputs if places.get(u, places[n]) != places[n]}
        self._segments = [
            _Segment([n for n in nodes if places[n] == place], {*wanted, *crossing}, place % 2 == 0)
            for place in sorted(set(places.values()))
        ]

    def run(self, values: Values, steps: int, reverse: bool, sizes: Sizes) -> None:
        for segment in self._segments:
            segment.run(values, steps, reverse, sizes)


class TorchLoop:
    """The target of a device that runs no programs: torch's operations, one step at a time."""

    runs_programs: ClassVar[bool] = False
    block_bytes: ClassVar[int] = 256 << 20  # a block launches every kernel off the cycle again
    schedule, sources = "", ()

    def __init__(self, loop: Loop, axes: Mapping[Node, Any]) -> None:
        self.nodes = [node for node in loop.nodes if node.source in loop.cycle]
        self.summary = f"Staged as torch operations on {loop.device}"
        self.launches = sum(map(launches, self.nodes))
        self._carried, self.axes = loop.carried, axes
        read = dict.fromkeys([*inputs_of(self.nodes), *loop.carried.values()])
        self.inputs = [node for node in read if node not in loop.stateful]
        self.outputs = needed_from({*self.nodes, *loop.carried}, loop)

    def run(
        self, values: Values, states: dict[Node, Tensor], steps: int, reverse: bool, sizes: Sizes
    ) -> None:
        local = {node: values[node] for node in self.inputs}
        slices = {node: values[node].unbind() for node in self.inputs if node.varying}
        history: dict[Node, list[Tensor]] = {node: [] for node in self.outputs}
        for t in reversed(range(steps)) if reverse else range(steps):
            local |= states
            for node, parts in slices.items():
                local[node] = parts[t]
            evaluate(self.nodes, local, sizes)
            for node, parts_so_far in history.items():
                parts_so_far.append(local[node])
            states |= {old: local[new] for old, new in self._carried.items()}
        for node in self.outputs:
            values[node] = torch.stack(history.pop(node)[:: -1 if reverse else 1])
        states |= {node: state.clone() for node, state in states.items()}
