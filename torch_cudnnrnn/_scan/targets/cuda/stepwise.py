"""The third schedule: at each step, torch runs the products and whatever we lack, and a generated
kernel runs all that lies between two of those."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ...errors import NotNativeError
from ...graph.loop import Loop
from ...graph.nodes import Node, launches
from ...program.instructions import Check
from ...program.views import Buffer
from ...sizes import Sizes
from ...value_checks import require
from ..division import Division
from ..in_torch import StepByStep
from ..straight_line import Call
from ..target import Values
from .kernel import Kernel
from .one_launch import PRODUCTS, WIDEST, row_width

# A launch of ours costs the host about as much as this many of torch's.
_LAUNCH_COST = 3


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
        division = Division(
            loop,
            axes,
            lambda node: (
                node.name in PRODUCTS
                or node.name.startswith("convolution")
                or row_width(node, loop.batch) > WIDEST
            ),
            lambda nodes: sum(map(launches, nodes)) >= _LAUNCH_COST,
            is_interpreted=False,
        )
        self.nodes, self.axes, self.outputs = division.nodes, division.axes, division.kept
        parts = [
            part if isinstance(part, Node) else Kernel(part, loop.device, loops=False)
            for part in division.parts
        ]
        self.kernels = [part for part in parts if isinstance(part, Kernel)]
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
            for part in parts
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
