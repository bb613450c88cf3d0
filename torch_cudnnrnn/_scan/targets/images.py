"""Runs convolutions and pooling for many steps as one batch, with the channels last.

On the CPU torch pools several times as fast in that layout, and convolves without reordering.
"""

from collections.abc import Collection, Sequence

from torch import Tensor

from ..graph.nodes import Node, is_zero
from ..sizes import Sizes
from .target import Values

# The positions of each operator's batches of images.
_IMAGES = {
    "convolution": (0,),
    "convolution_backward": (0, 1),
    "max_pool2d_with_indices": (0,),
    "max_pool2d_with_indices_backward": (0, 1, 7),
    "avg_pool2d": (0,),
    "avg_pool2d_backward": (0, 1),
}


def is_image(node: Node) -> bool:
    return bool(node.device.type == "cpu" and node.dtype.is_floating_point and len(node.shape) == 4)


def takes_images(node: Node) -> bool:
    node = node.source
    if (positions := _IMAGES.get(node.name)) is None or node.kwargs:
        return False
    images = [node.args[i] for i in positions]
    if node.name == "convolution_backward" and any(node.args[-1][1:]):
        return False
    return (
        is_image(images[0])
        and all(image.varying or (i and is_zero(image)) for i, image in enumerate(images))
        and not any(
            isinstance(arg, Node) and arg.varying
            for i, arg in enumerate(node.args)
            if i not in positions
        )
    )


def as_one_batch(stream: Tensor) -> Tensor:
    """With one channel both layouts are the same memory, and torch goes by the strides."""
    moved = stream.flatten(0, 1).permute(0, 2, 3, 1)
    return moved.reshape(-1).view(moved.shape).permute(0, 3, 1, 2)


class Images:
    def __init__(self, nodes: Sequence[Node], wanted: Collection[Node]) -> None:
        self._nodes, self._wanted = nodes, [node for node in nodes if node in wanted]

    def run(self, values: Values, steps: int, reverse: bool, sizes: Sizes) -> None:
        local: Values = {}

        def batch_of(used: Node) -> Tensor:
            if used in local or used.varying:
                return local[used] if used in local else as_one_batch(values[used])  # type: ignore[no-any-return]
            # A gradient takes only the shape and the layout of this one.
            count, channels, *sides = values[used].shape
            return values[used].new_empty(steps * count, *sides, channels).permute(0, 3, 1, 2)  # type: ignore[no-any-return]

        for node in self._nodes:
            images = [node.args[i] for i in _IMAGES.get(node.name, (0,))]
            given = {
                used: batch_of(used) if used in images else values[used] for used in node.inputs
            }
            local[node] = node.evaluate(given.__getitem__, sizes)
        values |= {node: local[node].unflatten(0, (steps, -1)) for node in self._wanted}
