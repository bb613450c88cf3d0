"""Decides which of a loop's nodes go into its program: all that can, and the whole cycle."""

from collections.abc import Callable, Mapping

from ..errors import NotNativeError
from ..graph.loop import Loop, needed_from
from ..graph.nodes import Node, ancestors
from ..program.values import Axis, QuickerInTorchError, UnsupportedError
from ..program.views import Role
from ..sizes import typical
from .lowering import Lowering


class Placement:
    """The program, the `nodes` that it computes, and where it has the batch of each."""

    def __init__(
        self,
        loop: Loop,
        axes: Mapping[Node, Axis | None],
        is_for_torch: Callable[[Node], bool],
        is_interpreted: bool,
    ) -> None:
        """`is_for_torch` is asked about each node off the cycle."""
        self._loop, self._is_for_torch, self._in_torch = loop, is_for_torch, set[Node]()
        left_out = None
        # Whenever torch has been given more, what depends on that must be lowered again.
        while left_out != len(self._in_torch):
            left_out = len(self._in_torch)
            lowering = Lowering(loop, axes, is_interpreted)
            self._lower(lowering)
        self.program = lowering.program()
        self.axes = {n: getattr(value, "axis", None) for n, value in lowering.values.items()}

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
                is_quicker = node.row.off_cycle_in_torch or self._is_for_torch(node)
                if node not in loop.cycle and is_quicker:
                    raise QuickerInTorchError
                lowering.compute(node)
                self.nodes.append(node)
            except UnsupportedError as problem:
                if node in loop.cycle:
                    return self._refuse(node, node.name, problem)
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
        # Torch can make a view for nothing, and often needs the whole tensor too.
        inner -= {
            node
            for node in inner
            if node.row.view
            and node not in loop.streams
            and typical(node.args[0].numel) <= typical(node.numel)
        }
        for node in needed_from(inner, loop, totals):
            is_hidden = node in loop.hidden or node not in loop.streams
            lowering.write_stream(node, Role.RESERVE if is_hidden else Role.RESULT)

    def _leave_to_torch(self, roots: list[Node]) -> bool:
        """Torch gets all that they need and that is free of the state. Says if any was new."""
        loop, before = self._loop, len(self._in_torch)
        found = ancestors(roots, loop.given)
        self._in_torch.update(
            n for n in found if n.varying and n not in loop.stateful and n not in loop.given
        )
        return len(self._in_torch) > before

    def _refuse(self, node: Node, subject: str, problem: UnsupportedError) -> None:
        # An input may have been split where we guessed its batch to be. From torch it comes whole.
        if not self._leave_to_torch([node]):
            reason = f"on the state's cycle, {subject} {problem}"
            raise NotNativeError(reason, node.line, quiet=isinstance(problem, QuickerInTorchError))

    def _must(self, node: Node, subject: str, action: Callable[..., None], *nodes: Node) -> None:
        try:
            action(*nodes)
        except UnsupportedError as problem:
            self._refuse(node, subject, problem)
