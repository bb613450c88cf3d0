"""Torch ranks a tensor of no dimensions below the others when it picks a dtype to compute in. With
time in front that tensor has a dimension, so a node for many steps could pick another."""

from collections.abc import Callable, Sequence

import torch

from ..program.dtypes import HALVES, widest
from .nodes import Node
from .operators import Operands


def common_dtype(tensors: Sequence[Node], has_dimensions: Callable[[Node], bool]) -> torch.dtype:
    dtypes = [[t.dtype for t in tensors if has_dimensions(t) == rank] for rank in (False, True)]
    examples = [
        torch.empty([1] * rank, dtype=widest(found), device="cpu")
        for rank, found in enumerate(dtypes)
        if found
    ]
    return torch.result_type(examples[0], examples[-1])


def promoted_inputs(node: Node) -> list[Node]:
    conditions = [node.args[index] for index in node.row.conditions]
    return [used for used in node.inputs if used.shape is not None and used not in conditions]


def promotes_alike_for_many_steps(node: Node) -> bool:
    tensors = promoted_inputs(node)
    if all(t.shape for t in tensors if t.varying):
        return True
    for_one = common_dtype(tensors, lambda t: bool(t.shape))
    return for_one == common_dtype(tensors, lambda t: bool(t.shape) or t.varying)


def dtype_of_operands(node: Node) -> torch.dtype | None:
    """The dtype that torch converts them all to, or None if that is not all that it does."""
    if not node.row.broadcasts or node.row.operands is Operands.AS_GIVEN:
        return None
    if node.row.operands is Operands.AS_COMMON:
        return common_dtype(promoted_inputs(node), lambda t: bool(t.shape))
    # Arithmetic in half precision keeps all the digits of a single number.
    return None if node.dtype in HALVES else node.dtype
