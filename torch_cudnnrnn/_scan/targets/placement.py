"""Decides which of a loop's nodes the interpreter runs: all that it can, and the whole cycle."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..._core.native import ops
from ..errors import NotNativeError
from ..graph.loop import Loop, needed_from
from ..graph.nodes import VIEWS, Node, ancestors
from ..program.builder import Builder
from ..program.instructions import Kind
from ..program.values import Axis, UnsupportedError
from .cpu.encode import encode
from .cpu.layout import is_better_across_rows
from .lowering import INEXACT, Lowering

# Off the cycle, larger weights are torch's: each of our threads would pack its own copy.
_MOST_WEIGHTS = 1 << 21


def _needs_float64(node: Node) -> bool:
    """Beside a tensor of floats, one of no dimensions counts only as a number."""
    floats = [used for used in node.inputs if used.dtype and used.dtype.is_floating_point]
    deciding = [used for used in floats if used.shape] or floats
    return any(found.dtype == torch.float64 for found in (node, *deciding))


class NativeLoop:
    """The part of a loop that is one call of the interpreter."""

    def __init__(self, loop: Loop, axes: Mapping[Node, Axis | None]) -> None:
        wide = any(
            _needs_float64(n) for n in (*loop.nodes, *loop.carried) if n.varying or n.op == "total"
        )
        self.dtype = torch.float64 if wide else torch.float32
        self._loop, self._in_torch = loop, set[Node]()
        lowering = self._place(axes, across_rows=False)
        self.program = encode(lowering.builder, lowering.states)
        if is_better_across_rows([found for _, found in self.program.instructions], loop.batch):
            lowering = self._place(axes, across_rows=True)
            self.program = encode(lowering.builder, lowering.states)
        self.axes = {n: getattr(v, "axis", None) for n, v in lowering.values.items()}
        self._numbers = torch.tensor(lowering.builder.numbers, dtype=self.dtype, device="cpu")
        self._reads = [(owner, owner in loop.carried) for owner in self.program.inputs]
        self.inputs = [
            o for o in self.program.inputs if isinstance(o, Node) and o not in loop.carried
        ]
        written = [buffer for buffer in self.program.outputs if buffer.kind != Kind.STATE]
        self.outputs = [buffer.owner for buffer in written if buffer.owner is not INEXACT]

    def _place(self, axes: Mapping[Node, Axis | None], across_rows: bool) -> Lowering:
        """Starts again whenever torch has been given more."""
        while True:
            left_out = len(self._in_torch)
            lowering = Lowering(Builder(self._loop.batch, across_rows), self.dtype, axes)
            self._lower(lowering)
            if len(self._in_torch) == left_out:
                return lowering

    def _lower(self, lowering: Lowering) -> None:
        loop = self._loop
        self.nodes: list[Node] = []
        for state in loop.carried:
            self._must(state, "a state", lowering.add_state, state)
        later: set[Node] = set()
        for node in loop.nodes:
            if node in self._in_torch or not (node.varying or node.op == "total"):
                continue
            if not later.isdisjoint(node.inputs):
                later.add(node)
                continue
            try:
                self._check_size(node)
                (lowering.add_total if node.op == "total" else lowering.compute)(node)
                self.nodes.append(node)
            except UnsupportedError as problem:
                if node in loop.cycle:
                    return self._refuse(node, f"{node.name} {problem}")
                if node in loop.stateful or node.op == "total":
                    later.add(node)
                else:
                    self._leave_to_torch([node])
        for old, new in loop.carried.items():
            self._must(new, "the new state", lowering.write_state, old, new)
        self._write_streams(lowering)

    def _write_streams(self, lowering: Lowering) -> None:
        loop = self._loop
        totals = [node for node in self.nodes if node.op == "total"]
        inner = {*self.nodes, *loop.carried}.difference(totals)
        # Torch can make a view or pick a result for nothing, and often needs the whole too.
        inner -= {
            node
            for node in inner
            if node.name in VIEWS and node.args[0].numel <= node.numel and node not in loop.streams
        }
        for node in needed_from(inner, loop, totals):
            is_hidden = node in loop.hidden or node not in loop.streams
            lowering.write_stream(node, Kind.RESERVE if is_hidden else Kind.RESULT)

    def _check_size(self, node: Node) -> None:
        if node.op == "total":
            weights = [node]
        else:
            weights = [n for n in node.inputs if not n.varying and node.name in ("mm", "addmm")]
        if node not in self._loop.cycle and any(n.numel > _MOST_WEIGHTS for n in weights):
            raise UnsupportedError("is large")

    def _leave_to_torch(self, roots: list[Node]) -> bool:
        """With all that they need, as far as that is free of the state. Says if any was new."""
        loop, before = self._loop, len(self._in_torch)
        found = ancestors(roots, loop.given)
        self._in_torch.update(
            n for n in found if n.varying and n not in loop.stateful and n not in loop.given
        )
        return len(self._in_torch) > before

    def _refuse(self, node: Node, reason: str) -> None:
        # An input may have been split where we guessed its batch to be. From torch it comes whole.
        if not self._leave_to_torch([node]):
            raise NotNativeError(f"on the state's cycle, {reason}", node.line)

    def _must(self, node: Node, subject: str, action: object, *nodes: Node) -> None:
        try:
            action(*nodes)  # type: ignore[operator]
        except UnsupportedError as problem:
            self._refuse(node, f"{subject} {problem}")

    def run(
        self, values: dict[Node, Tensor], states: dict[Node, Tensor], steps: int, reverse: bool
    ) -> None:
        """Adds its outputs to `values`, and replaces the `states` by the final ones."""
        inputs = [
            states[owner] if is_state else values.get(owner, self._numbers)
            for owner, is_state in self._reads
        ]
        results = _run_program(
            self.program.words, inputs, steps, reverse, self.dtype is torch.float64
        )
        for buffer, result in zip(self.program.outputs, results, strict=True):
            node = buffer.owner
            if node is INEXACT:
                if result.item():
                    raise NotNativeError(f"an integer grew beyond what {self.dtype} holds exactly")
            else:
                found = result if node.dtype is self.dtype else result.to(node.dtype)
                (states if buffer.kind is Kind.STATE else values)[node] = found


_run_program = ops.run_program.default
