"""The target of a GPU whose kernels are turned on: it takes the first schedule that fits."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from ...errors import NotNativeError
from ...graph.loop import Loop
from ...graph.nodes import Node
from ..in_torch import TorchLoop
from .one_launch import OneLaunch
from .stepwise import Stepwise


class KernelLoop:
    runs_programs: ClassVar[bool] = True
    block_bytes: ClassVar[int] = TorchLoop.block_bytes
    obstacle = None  # On a GPU no schedule is far behind for want of an operation.
    in_torch: Collection[Node] = ()

    @classmethod
    def step_by_step(cls, loop: Loop, axes: Mapping[Node, Any], why: NotNativeError) -> Any:
        return cls(loop, axes, why)

    def __init__(
        self, loop: Loop, axes: Mapping[Node, Any], why: NotNativeError | None = None
    ) -> None:
        chosen = OneLaunch(loop, axes) if why is None else Stepwise(loop, axes, why)
        self.nodes, self.inputs, self.outputs = chosen.nodes, chosen.inputs, chosen.outputs
        self.axes: Mapping[Node, Any] = chosen.axes
        self.launches, self.run = chosen.launches, chosen.run
        self.schedule, self.kernels = chosen.schedule, chosen.kernels
        self.summary = f"Native, in generated kernels on {loop.device}"
        self.sources = tuple(kernel.source.text for kernel in self.kernels)
