"""The third schedule: at each step, torch runs the products and whatever we lack, and a generated
kernel runs all that lies between two of those."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

from ...errors import NotNativeError
from ...graph.loop import Loop, needed_from
from ...graph.nodes import Node, ancestors, launches
from ...program.instructions import Check
from ...program.values import UnsupportedError
from ...program.views import Buffer, Role
from ...sizes import Sizes
from ...value_checks import require
from ..in_torch import StepByStep, inputs_of
from ..lowering import Lowering
from ..straight_line import Call
from ..target import Values
from .kernel import Kernel
from .one_launch import PRODUCTS, WIDEST, row_width

# A launch of ours costs the host about as much as this many of torch's.
_LAUNCH_COST = 3


class _Division:
    """Cuts a cycle into parts, each a node for torch or a kernel.

    A view belongs to no part. Whichever part reads one makes it, so that it is never stored.
    """

    def __init__(self, loop: Loop, nodes: Sequence[Node], axes: Mapping[Node, Any]) -> None:
        self._loop, self.axes = loop, dict(axes)
        self._views = {node for node in nodes if node.row.view}
        self._pending = [node for node in nodes if node not in self._views]
        self._for_torch = {
            node
            for node in self._pending
            if node.name in PRODUCTS or row_width(node, loop.batch) > WIDEST
        }
        self.kept = needed_from({*self._pending, *loop.carried}, loop)
        self.parts: list[Node | Kernel] = []
        while self._pending:
            self._add_torch_part()
            self._add_kernel()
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
        made = set(self.parts)
        self.parts += [n for n in ancestors(nodes, outside) if n in inside and n not in made]

    def _add_torch_part(self) -> None:
        nodes = self._take(lambda node, _: node.source in self._for_torch)
        self._in_torch(nodes)
        self._finish(nodes)

    def _add_kernel(self) -> None:
        lowering = Lowering(self._loop.batch, self._loop.device, self.axes)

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
        if sum(map(launches, nodes)) < _LAUNCH_COST:
            self._for_torch.update(nodes)
            return
        self._finish(nodes)
        later = [*inputs_of(self._pending), *self._loop.carried.values(), *self.kept]
        for node in [node for node in nodes if node in {*map(self._base, later)}]:
            lowering.write_stream(node, Role.RESULT)
        self.axes |= {n: value.axis for n in nodes if hasattr(value := lowering.values[n], "axis")}
        kernel = Kernel(lowering.program(), self._loop.device, loops=False)
        self._in_torch([buffer.owner for buffer in kernel.inputs if buffer.owner in self._views])
        self.parts.append(kernel)


def _launching(kernel: Kernel, placed: Sequence[Buffer]) -> Call:
    """The `placed` outputs go straight into their streams, whose pieces follow the inputs."""
    count = len(kernel.inputs)

    def launch(sizes: Sizes, *given: Tensor) -> Sequence[Tensor]:
        pieces = iter(given[count:])
        outputs = [next(pieces) if b in placed else kernel.empty(b, sizes) for b in kernel.outputs]
        return kernel.launch(given[:count], sizes, outputs=outputs)

    inputs = [*[buffer.owner for buffer in kernel.inputs], *placed]
    return Call(launch, inputs, [buffer.owner for buffer in kernel.outputs])


class Stepwise:
    def __init__(self, loop: Loop, axes: Mapping[Node, Any], why: NotNativeError) -> None:
        self.nodes = [node for node in loop.nodes if node.source in loop.cycle]
        division = _Division(loop, self.nodes, axes)
        self.axes, self.outputs = division.axes, division.kept
        self.kernels = [part for part in division.parts if isinstance(part, Kernel)]
        self._placed = {
            buffer: kernel
            for kernel in self.kernels
            for buffer in kernel.outputs
            if isinstance(buffer.owner, Check) or buffer.owner in self.outputs
        }
        lines = [
            _launching(part, [b for b in part.outputs if b in self._placed])
            if isinstance(part, Kernel)
            else part
            for part in division.parts
        ]
        written = [buffer.owner for buffer in self._placed]
        stacked = [node for node in self.outputs if node not in written]
        self._cycle = StepByStep(loop, lines, stacked, [*self._placed])
        self.inputs = self._cycle.inputs
        self.launches = sum(launches(line) if isinstance(line, Node) else 1 for line in lines)
        self.schedule = (
            f"step by step in {self.launches} launches, {len(self.kernels)} of them generated; "
            f"not in one, since {why}"
        )

    def run(
        self, values: Values, states: dict[Node, Tensor], steps: int, reverse: bool, sizes: Sizes
    ) -> None:
        streams = {b: kernel.empty(b, sizes, steps) for b, kernel in self._placed.items()}
        local: dict[Any, Tensor] = {**values, **streams}
        self._cycle.run(local, states, steps, reverse, sizes)
        for buffer, stream in streams.items():
            if isinstance(buffer.owner, Check):
                require(stream == 0, buffer.owner.failure)
            else:
                local[buffer.owner] = stream
        values |= {node: local[node] for node in self.outputs}
