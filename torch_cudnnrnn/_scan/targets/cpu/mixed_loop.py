"""A cycle on the CPU in which torch runs some operations, and the interpreter those in between."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ...errors import NotNativeError
from ...graph.loop import Loop
from ...graph.nodes import Node, launches
from ...program.instructions import Program
from ...program.views import Role
from ...sizes import Sizes, typical
from ..division import Division
from ..in_torch import StepByStep
from ..straight_line import Call
from .executable import Executable

# A call of the interpreter costs as much as this many small operations of torch's. Torch takes as
# long to go through that many elements as to start one.
_CALL_COST, _ELEMENTS_PER_CALL = 8, 4096


def _is_for_torch(node: Node) -> bool:
    """The interpreter would pack a product's weights at every step."""
    return node.name in ("mm", "addmm", "convolution", "convolution_backward")


def _pays(nodes: Sequence[Node]) -> bool:
    elements = sum(typical(node.numel) for node in nodes if node.shape is not None)
    count = sum(map(launches, nodes))
    return count > 1 and count + elements / _ELEMENTS_PER_CALL >= _CALL_COST


def _calling(program: Program) -> Call:
    executable = Executable(program)
    are_streams = [buffer.role is Role.STREAM for buffer in executable.inputs]

    def run(sizes: Sizes, *given: Tensor) -> list[Tensor]:
        pairs = zip(given, are_streams, strict=True)
        inputs = [tensor.unsqueeze(0) if is_stream else tensor for tensor, is_stream in pairs]
        return [result.squeeze(0) for result in executable.run(inputs, 1, False, sizes)]

    read, written = ([b.owner for b in found] for found in (executable.inputs, executable.outputs))
    return Call(run, read, written)


class MixedLoop:
    sources: tuple[str, ...] = ()

    def __init__(self, loop: Loop, axes: Mapping[Node, Any], why: NotNativeError) -> None:
        division = Division(loop, axes, _is_for_torch, _pays, is_interpreted=True)
        self.nodes, self.axes, self.outputs = division.nodes, division.axes, division.kept
        self.in_torch = [node for node in self.nodes if node not in division.in_programs]
        self.obstacle = None if why.quiet else why
        self.summary = "Native" if why.quiet else "Partly native"
        self.schedule = f"step by step with torch, since {why}"
        lines = [part if isinstance(part, Node) else _calling(part) for part in division.parts]
        self.launches = sum(launches(line) if isinstance(line, Node) else 1 for line in lines)
        cycle = StepByStep(loop, lines, self.outputs)
        self.inputs, self.run = cycle.inputs, cycle.run
