"""Picks the way that a user's scan runs. Importing this imports Dynamo."""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .._core import private
from .call import ScanCall
from .graph import cell_shapes
from .python_loop import python_scan
from .runtime.eager import eager_scan
from .trees import Tensors

_LACKING = private.lacking_for_dynamo()
if not _LACKING:
    from .capture.markers import marked_scan
    from .runtime.compiled import whole_scan
    from .runtime.exported import exported_scan

cell_shapes.register()


@torch.compiler.assume_constant_result
def _exporting() -> bool:
    """Dynamo in torch 2.11 would answer this by itself, and always with yes."""
    return torch.compiler.is_exporting()


def run_scan(call: ScanCall, states: Tensors, xs: Tensors) -> Any:
    """Takes the leaves of init and xs. Returns those of the final state, and the outputs."""
    if not private.compiling():
        return eager_scan(call, states, xs)
    if _LACKING:
        return python_scan(call)
    if _exporting():
        return exported_scan(call)
    if is_dynamo_compiling():
        return marked_scan(whole_scan, call, eager_scan)
    return eager_scan(call, states, xs)
