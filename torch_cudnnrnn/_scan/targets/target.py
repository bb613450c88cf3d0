"""What a plan asks of a target: to run the part of a loop that goes step by step."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Protocol

from torch import Tensor

from ..errors import NotNativeError
from ..graph.loop import Loop
from ..graph.nodes import Node
from ..sizes import Sizes

Values = dict[Node, Any]  # those that vary have time in front


class InnerLoop(Protocol):
    runs_programs: ClassVar[bool]
    # The temporaries of torch's stages around it may take so many bytes for a block of steps.
    block_bytes: ClassVar[int]

    summary: str  # the first line of `explain`
    schedule: str  # how it runs, if it has more ways than one
    sources: tuple[str, ...]  # of the kernels that it generates
    launches: int  # for each step
    nodes: list[Node]  # those that it computes, which include the whole cycle
    inputs: list[Node]
    outputs: list[Node]  # each is written to a new tensor
    axes: Mapping[Node, Any]  # where it has found the batch

    @property
    def in_torch(self) -> Collection[Node]:
        """Those of the cycle that torch runs between native parts."""

    @property
    def obstacle(self) -> NotNativeError | None:
        """Why it must, which `strict` refuses."""

    def __init__(self, loop: Loop, axes: Mapping[Node, Any]) -> None:
        """`axes` are forward's, for a backward loop. It may raise NotNativeError."""

    @classmethod
    def step_by_step(cls, loop: Loop, axes: Mapping[Node, Any], why: NotNativeError) -> "InnerLoop":
        """Takes a cycle that is no single program. `why` is quiet if torch is only the quicker."""

    def run(
        self, values: Values, states: dict[Node, Tensor], steps: int, reverse: bool, sizes: Sizes
    ) -> None:
        """Adds its outputs to `values`, and replaces the `states` by new tensors of the last."""
