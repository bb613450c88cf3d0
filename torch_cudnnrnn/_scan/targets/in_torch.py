"""Runs nodes as torch operations: once, for a block of steps, or round the cycle."""

import contextlib
import functools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from ..._core.private import has_vmap_rule
from ..errors import NotNativeError
from ..graph.loop import Loop, needed_from
from ..graph.nodes import Node, launches
from ..graph.operators import is_impure
from ..graph.promotion import dtype_of_operands, promoted_inputs, promotes_alike_for_many_steps
from ..sizes import Sizes
from .images import Images, takes_images
from .straight_line import Call, StraightLine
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
        and (has_vmap_rule(node.op) or (node.row.takes_streams and _takes_streams(node)))
        and (promotes_alike_for_many_steps(node) or dtype_of_operands(node) is not None)
    )


def _is_linear_layer(node: Node) -> bool:
    if node.name not in ("mm", "addmm") or node.kwargs or len(node.args) != 2 + (node.name != "mm"):
        return False
    *bias, _, weights = node.args
    return not weights.varying and all(not b.varying and len(b.shape) == 1 for b in bias)


def _takes_streams(node: Node) -> bool:
    """Whether it needs no vmap, which costs as much as ten operations, to have time in front."""
    if node.row.broadcasts and node.shape:
        return all(len(used.shape) == len(node.shape) for used in node.inputs if used.varying)
    return node.row.takes_streams or _is_linear_layer(node)


class _Segment:
    """Nodes that run together: under one vmap if `mapped`, and otherwise step by step."""

    def __init__(self, nodes: Sequence[Node], wanted: Collection[Node], mapped: bool) -> None:
        self._nodes, self._mapped = nodes, mapped
        self._takes_streams = mapped and all(map(_takes_streams, nodes))
        self._linear_layers = set(filter(_is_linear_layer, nodes if self._takes_streams else ()))
        self._conversions = {
            node: dict.fromkeys(promoted_inputs(node), dtype_of_operands(node))
            for node in nodes
            if mapped and not promotes_alike_for_many_steps(node)
        }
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
            if node in self._linear_layers:
                *bias, x, weights = [local[arg] for arg in node.args]
                local[node] = functional.linear(x, weights.t(), *bias)
            elif dtypes := self._conversions.get(node):
                given = {used: local[used].to(dtypes.get(used, used.dtype)) for used in node.inputs}
                local[node] = node.evaluate(given.__getitem__, sizes)
            else:
                local[node] = node.evaluate(local.__getitem__, sizes)
            for dead in self._freed[node]:
                del local[dead]
        return tuple(local[node] for node in self._wanted)

    def run(self, values: Values, steps: int, reverse: bool, sizes: Sizes) -> None:
        streams = [values[node] for node in self._streams]
        step = functools.partial(self._one_step, values, sizes)
        found: Any = None
        if self._takes_streams:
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
        # The kinds of segment take turns.
        places: dict[Node, int] = {}
        for node in nodes:
            earliest = max((places.get(used, 0) for used in node.inputs), default=0)
            kind = 1 if takes_images(node) else 0 if _serves_many_steps(node) else 2
            places[node] = earliest + (kind - earliest) % 3
        crossing = {u for n in nodes for u in n.inputs if places.get(u, places[n]) != places[n]}
        self._segments: list[Images | _Segment] = []
        for place in sorted(set(places.values())):
            parts = [node for node in nodes if places[node] == place], {*wanted, *crossing}
            is_images = place % 3 == 1
            self._segments.append(Images(*parts) if is_images else _Segment(*parts, place % 3 == 0))

    def run(self, values: Values, steps: int, reverse: bool, sizes: Sizes) -> None:
        for segment in self._segments:
            segment.run(values, steps, reverse, sizes)


class StepByStep:
    """Goes round a cycle with a function of one step, and keeps the history of some values."""

    def __init__(
        self,
        loop: Loop,
        lines: Sequence[Node | Call],
        kept: Sequence[Node],
        places: Sequence[Hashable] = (),
    ) -> None:
        """The lines may also read `places`, which like a stream have a tensor for each step."""
        nodes = [line for line in lines if isinstance(line, Node)]
        read = [used for line in lines for used in line.inputs if isinstance(used, Node)]
        read += loop.carried.values()
        self.inputs = [node for node in dict.fromkeys(read) if node not in loop.stateful]
        self._fixed = [node for node in self.inputs if not node.varying]
        self._streams = [*[node for node in self.inputs if node.varying], *places]
        self._states, self._kept = [*loop.carried], kept
        given = [*self._fixed, *self._states, *self._streams]
        self._step = StraightLine(given, lines, [*loop.carried.values(), *kept])
        # It saves time on each operation, but a user's operator could keep a tensor made in it.
        self._in_inference_mode = not any(is_impure(node.op) for node in nodes)

    def run(
        self, values: Any, states: dict[Node, Tensor], steps: int, reverse: bool, sizes: Sizes
    ) -> None:
        step = functools.partial(self._step.at(sizes), *[values[node] for node in self._fixed])
        count, order = len(self._states), slice(None, None, -1 if reverse else 1)
        found, history = tuple(states[node] for node in self._states), []
        with torch.inference_mode() if self._in_inference_mode else contextlib.nullcontext():
            slices = [values[key].unbind()[order] for key in self._streams]
            for inputs in zip(*slices, strict=True) if slices else [()] * steps:
                found = step(*found[:count], *inputs)
                history.append(found[count:])
        columns = [*zip(*history[order], strict=True)]
        del history
        for node in reversed(self._kept):
            values[node] = torch.stack(columns.pop())
        states |= {node: last.clone() for node, last in zip(self._states, found, strict=False)}


class TorchLoop:
    """The target of a device that runs no programs: torch's operations, one step at a time."""

    runs_programs: ClassVar[bool] = False
    block_bytes: ClassVar[int] = 256 << 20  # a block launches every kernel off the cycle again
    schedule = ""
    sources: tuple[str, ...] = ()
    obstacle = None
    in_torch: Collection[Node] = ()

    @classmethod
    def step_by_step(cls, loop: Loop, axes: Mapping[Node, Any], why: NotNativeError) -> Any:
        return cls(loop, axes)

    def __init__(self, loop: Loop, axes: Mapping[Node, Any]) -> None:
        self.nodes = [node for node in loop.nodes if node.source in loop.cycle]
        self.summary = f"Staged as torch operations on {loop.device}"
        self.axes, self.launches = axes, sum(map(launches, self.nodes))
        self.outputs = needed_from({*self.nodes, *loop.carried}, loop)
        cycle = StepByStep(loop, self.nodes, self.outputs)
        self.inputs, self.run = cycle.inputs, cycle.run
