"""Cuts a cycle into what torch runs and programs of one step, for all that lies in between."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from ..graph.loop import Loop, needed_from
from ..graph.nodes import Node, ancestors
from ..program.instructions import Program
from ..program.values import UnsupportedError
from ..program.views import Role
from .in_torch import inputs_of
from .lowering import Lowering


class Division:
    """Each of its parts is a node for torch, or a program.

    A view belongs to no part. Whichever part reads one makes it, so that it is never stored.
    """

    def __init__(
        self,
        loop: Loop,
        axes: Mapping[Node, Any],
        is_for_torch: Callable[[Node], bool],
        pays: Callable[[Sequence[Node]], bool],
        is_interpreted: bool,
    ) -> None:
        """`pays` says whether one program for these nodes is quicker than torch."""
        self._loop, self.axes, self._pays = loop, dict(axes), pays
        self._is_interpreted = is_interpreted
        self.nodes = nodes = [node for node in loop.nodes if node.source in loop.cycle]
        self.in_programs: set[Node] = set()
        self._views = {node for node in nodes if node.row.view}
        self._pending = [node for node in nodes if node not in self._views]
        self._for_torch = set(filter(is_for_torch, self._pending))
        self.kept = needed_from({*self._pending, *loop.carried}, loop)
        self.parts: list[Node | Program] = []
        while self._pending:
            self._add_torch_part()
            self._add_program()
        self._in_torch([node for node in loop.carried.values() if node in self._views])

    def _base(self, node: Node) -> Node:
        return self._base(node.args[0]) if node in self._views else node

    def _take(self, accepts: Callable[[Node, Sequence[Node]], bool]) -> list[Node]:
        """The pending nodes that it accepts, and that need no others."""
        waiting, taken = set(self._pending), list[Node]()
        for node in self._pending:
            if waiting.isdisjoint(map(self._base, node.inputs)) and accepts(node, taken):
                waiting.remove(node)
                taken.append(node)
        return taken

    def _finish(self, nodes: Collection[Node]) -> None:
        self._pending = [node for node in self._pending if node not in nodes]

    def _in_torch(self, nodes: Sequence[Node]) -> None:
        inside = {*nodes, *self._views}
        outside = {used for node in inside for used in node.inputs} - inside
        made = {part for part in self.parts if isinstance(part, Node)}
        self.parts += [n for n in ancestors(nodes, outside) if n in inside and n not in made]

    def _add_torch_part(self) -> None:
        nodes = self._take(lambda node, _: node.source in self._for_torch)
        self._in_torch(nodes)
        self._finish(nodes)

    def _add_program(self) -> None:
        lowering = Lowering(self._loop, self.axes, self._is_interpreted)

        def lower(node: Node, taken: Collection[Node]) -> None:
            for view in node.inputs:
                if view in self._views and view not in lowering.values:
                    try:
                        lower(view, taken)
                    except UnsupportedError:  # Torch can make it, unless it is of a value in here.
                        if self._base(view) in taken:
                            raise
            lowering.compute(node)

        def accepts(node: Node, taken: Collection[Node]) -> bool:
            if node.source not in self._for_torch:
                try:
                    lower(node, taken)
                except UnsupportedError:
                    self._for_torch.add(node)
            return node.source not in self._for_torch and node not in self._for_torch

        nodes = self._take(accepts)
        if not self._pays(nodes):
            self._for_torch.update(nodes)
            return
        self._finish(nodes)
        later = [*inputs_of(self._pending), *self._loop.carried.values(), *self.kept]
        for node in [node for node in nodes if node in {*map(self._base, later)}]:
            lowering.write_stream(node, Role.RESULT)
        self.axes |= {n: value.axis for n in nodes if hasattr(value := lowering.values[n], "axis")}
        program = lowering.program()
        read = [buffer.owner for buffer in program.buffers if buffer.role is Role.STREAM]
        self._in_torch([node for node in read if node in self._views])
        self.parts.append(program)
        self.in_programs.update(nodes)
