"""Runs nodes as torch operations: once, for all steps at once, or step by step."""

import contextlib
import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.private import has_vmap_rule
from ..graph.loop import Loop, last_uses, needed_from
from ..graph.nodes import Node

Values = dict[Node, Any]


def evaluate(nodes: Sequence[Node], values: Values) -> None:
    for node in nodes:
        values[node] = node.args[0] if node.op == "constant" else node.evaluate(values.__getitem__)


def over_steps(values: Values, node: Node, steps: int) -> Tensor:
    value: Tensor = values[node]
    return value if node.varying else value.expand(steps, *value.shape)


def _inputs_of(nodes: Sequence[Node]) -> list[Node]:
    inside = set(nodes)
    return [*{used: None for node in nodes for used in node.inputs if used not in inside}]


class AllSteps:
    """Nodes that do not feed the next state, so that one call of each serves every step."""

    def __init__(self, nodes: Sequence[Node], wanted: Collection[Node]) -> None:
        self.nodes = nodes
        self._wanted = [node for node in nodes if node in wanted]
        self._freed = last_uses(nodes, wanted)
        self.inputs = _inputs_of(nodes)
        self._streams = [node for node in self.inputs if node.varying]
        self._mapped = all(not node.is_random and has_vmap_rule(node.op) for node in nodes)

    def _one_step(self, values: Values, *slices: Any) -> tuple[Tensor, ...]:
        local = values | dict(zip(self._streams, slices, strict=True))
        for node in self.nodes:
            local[node] = node.evaluate(local.__getitem__)
            for dead in self._freed[node]:
                del local[dead]
        return tuple(local[node] for node in self._wanted)

    def run(self, values: Values, steps: int) -> None:
        if not self._wanted:
            return
        streams = [values[node] for node in self._streams]
        found: Any = None
        if self._mapped:
            # Some rules refuse some arguments. A true error comes again below.
            with contextlib.suppress(RuntimeError):
                found = torch.vmap(functools.partial(self._one_step, values))(*streams)
        if found is None:
            each = [self._one_step(values, *[s[t] for s in streams]) for t in range(steps)]
            found = [torch.stack(parts) for parts in zip(*each, strict=True)]
        for node, value in zip(self._wanted, found, strict=True):
            values[node] = value.to(node.dtype)


class TorchLoop:
    """The state's cycle, on a device that has no interpreter."""

    def __init__(self, loop: Loop) -> None:
        # The parts of one operation's result cost nothing more.
        self.nodes = [
            node
            for node in loop.nodes
            if node in loop.cycle or (node.name == "getitem" and node.args[0] in loop.cycle)
        ]
        self._carried = loop.carried
        read = dict.fromkeys([*_inputs_of(self.nodes), *loop.carried.values()])
        self.inputs = [node for node in read if node not in loop.stateful]
        self.outputs = needed_from({*self.nodes, *loop.carried}, loop)

    def run(self, values: Values, states: dict[Node, Tensor], steps: int, reverse: bool) -> None:
        local = {node: values[node] for node in self.inputs}
        slices = {node: values[node].unbind() for node in self.inputs if node.varying}
        history: dict[Node, list[Tensor]] = {node: [] for node in self.outputs}
        for t in reversed(range(steps)) if reverse else range(steps):
            local |= states
            for node, parts in slices.items():
                local[node] = parts[t]
            evaluate(self.nodes, local)
            for node, parts_so_far in history.items():
                parts_so_far.append(local[node])
            states |= {old: local[new] for old, new in self._carried.items()}
        for node in self.outputs:
            values[node] = torch.stack(history.pop(node)[:: -1 if reverse else 1])
        states |= {node: state.clone() for node, state in states.items()}
