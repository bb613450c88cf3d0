"""The CPU's target: the part of a loop that is one call of the interpreter."""

import copy
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from torch import Tensor

from ...errors import NotNativeError
from ...graph.loop import Loop
from ...graph.nodes import Node
from ...program.instructions import Program
from ...sizes import Sizes, typical
from ..placement import Placement
from ..target import Values
from .executable import Executable
from .mixed_loop import MixedLoop

# Off the cycle, larger weights are torch's: each of our threads would pack its own copy.
_MOST_WEIGHTS = 1 << 21


def _has_large_weights(node: Node) -> bool:
    is_product = node.name in ("mm", "addmm")
    weights = (
        [node] if node.op == "total" else [n for n in node.inputs if is_product and not n.varying]
    )
    return any(typical(n.numel) > _MOST_WEIGHTS for n in weights)


class InterpretedLoop:
    runs_programs: ClassVar[bool] = True
    block_bytes: ClassVar[int] = 4 << 20  # so that torch's stages stay in cache
    launches, schedule, obstacle = 0, "", None
    sources: tuple[str, ...] = ()
    in_torch: Collection[Node] = ()
    _is_for_torch = staticmethod(_has_large_weights)

    @classmethod
    def step_by_step(cls, loop: Loop, axes: Mapping[Node, Any], why: NotNativeError) -> Any:
        return MixedLoop(loop, axes, why)

    def __init__(self, loop: Loop, axes: Mapping[Node, Any]) -> None:
        placement = Placement(loop, axes, self._is_for_torch, is_interpreted=True)
        self.nodes, self.program = placement.nodes, placement.program
        self.axes: Mapping[Node, Any] = placement.axes
        self._take(Executable(self.program))

    def _take(self, executable: Executable) -> None:
        self.executable = executable
        self.summary = f"Native, in {str(executable.dtype).removeprefix('torch.')}"
        self.inputs, self.outputs = (
            [buffer.owner for buffer in buffers if buffer.is_tensor]
            for buffers in (executable.inputs, executable.outputs)
        )
        self._read, self._written = (
            [(buffer.owner, buffer.is_tensor) for buffer in buffers]
            for buffers in (executable.inputs, executable.outputs)
        )

    def run(
        self, values: Values, states: dict[Node, Tensor], steps: int, reverse: bool, sizes: Sizes
    ) -> None:
        given = [(values if is_value else states)[node] for node, is_value in self._read]
        results = self.executable.run(given, steps, reverse, sizes)
        for (node, is_value), result in zip(self._written, results, strict=True):
            (values if is_value else states)[node] = result


class FrozenLoop(InterpretedLoop):
    """For a step with frozen weights. They are packed once, so none is too large."""

    _is_for_torch = staticmethod(lambda node: False)

    def with_program(self, final: Program) -> "FrozenLoop":
        other = copy.copy(self)
        other._take(self.executable.with_program(final))
        return other
