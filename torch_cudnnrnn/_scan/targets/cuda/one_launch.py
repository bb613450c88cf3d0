"""The first two schedules: one kernel takes all the steps."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...errors import NotNativeError
from ...graph.loop import Loop
from ...graph.nodes import Node
from ...program.instructions import Check
from ...program.views import Role
from ...sizes import Sizes, typical
from ...value_checks import require
from ..placement import Placement
from ..target import Values
from .gpu import Limits
from .kernel import Kernel
from .layout import Layout

PRODUCTS = frozenset(["mm", "addmm", "bmm"])
# Beyond so many elements of a row, torch's kernels win, since they use the whole GPU.
WIDEST = 1 << 15
_WIDEST_OFF_CYCLE = 1 << 11
# A multiprocessor reads about this much from L2, or gets through about so many terms, in the
# 20 microseconds that the host needs to launch a step's kernels.
_MOST_STREAMED_BYTES, _MOST_WORK = 2 << 20, 1 << 20


def row_width(node: Node, batch: int) -> int:
    """Of the largest tensor that the node makes, or that varies among those it reads."""
    tensors = [n for n in (node, *node.inputs) if n.shape is not None and n.varying]
    return int(max((typical(n.numel) for n in tensors), default=0) // typical(batch))


class OneLaunch:
    launches = 0

    def __init__(self, loop: Loop, axes: Mapping[Node, Any]) -> None:
        """Raises NotNativeError if the cycle is not native, or is too large for this to pay."""
        widest = max((row_width(node, loop.batch) for node in loop.cycle), default=0)
        if widest > WIDEST:
            raise NotNativeError("its rows are wide", quiet=True)

        def is_for_torch(node: Node) -> bool:
            is_product = node.name in PRODUCTS or node.kwargs.get("kind") == "product"
            return is_product or row_width(node, loop.batch) > max(widest, _WIDEST_OFF_CYCLE)

        placement = Placement(loop, axes, is_for_torch, is_interpreted=False)
        self.nodes, self.program, self.axes = placement.nodes, placement.program, placement.axes
        self._kernel = kernel = Kernel(self.program, loop.device, loops=True)
        _check_cost(kernel.layout, kernel.limits)
        self.kernels = [kernel] if kernel.outputs else []
        self._carried = loop.carried
        self._is_state = [b.role is Role.FIXED and b.owner in loop.carried for b in kernel.inputs]
        self.inputs = [
            b.owner for b in kernel.inputs if b.role is Role.STREAM or not b.owner.varying
        ]
        self.outputs = [
            buffer.owner
            for buffer in kernel.outputs
            if isinstance(buffer.owner, Node)
            and not (buffer.role is Role.ROW_TOTAL and buffer.owner in loop.carried)
        ]
        self.schedule = "one launch" + _where_weights_lie(kernel.layout)

    def run(
        self, values: Values, states: dict[Node, Tensor], steps: int, reverse: bool, sizes: Sizes
    ) -> None:
        if not self.kernels:
            return
        inputs = [
            (states if is_state else values)[buffer.owner]
            for buffer, is_state in zip(self._kernel.inputs, self._is_state, strict=True)
        ]
        results = self._kernel.launch(inputs, sizes, steps, reverse)
        for buffer, result in zip(self._kernel.outputs, results, strict=True):
            node = buffer.owner
            if isinstance(node, Check):
                require(result == 0, node.failure)
            elif buffer.role is Role.TOTAL:
                values[node] = torch.sum(result, 0).to(node.dtype)
            elif buffer.role is Role.ROW_TOTAL:
                (states if node in self._carried else values)[node] = result.to(node.dtype)
            else:
                values[node] = result


def _check_cost(layout: Layout, limits: Limits) -> None:
    if layout.work > _MOST_WORK:
        raise NotNativeError("its rows take much work", quiet=True)
    if layout.streamed_bytes:
        # Each row reads these weights anew, where cuBLAS would read them once for the batch.
        turns = _MOST_STREAMED_BYTES // layout.streamed_bytes
        if 2 * layout.packed_bytes > limits.l2_bytes or not turns:
            raise NotNativeError("its weights are large", quiet=True)
        if layout.batch > turns * limits.multiprocessors:
            raise NotNativeError("its weights are large for so many sequences", quiet=True)


def _where_weights_lie(layout: Layout) -> str:
    if not layout.streamed_bytes:
        return ", with the weights on the chip"
    return (
        f", reading {max(1, layout.streamed_bytes // 1024)} KiB of the weights from L2 at each step"
    )
