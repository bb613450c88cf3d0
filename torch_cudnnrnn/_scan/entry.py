"""Picks the path of a scan. Importing this imports Dynamo."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core import private
from .errors import NotNativeError
from .runtime.fallback import python_scan

_LACKING = private.lacking_for_scan()
if not _LACKING:
    from .explain import explain_scan
    from .runtime.compiled import traced_scan
    from .runtime.eager import eager_scan
    from .runtime.exported import exported_scan


@torch.compiler.assume_constant_result
def _exporting() -> bool:
    """Dynamo in torch 2.11 would answer for it, and always with yes."""
    return torch.compiler.is_exporting()


def run_scan(
    step: Any,
    init: Any,
    xs: Any,
    lengths: Tensor | None,
    resets: Tensor | None,
    reverse: bool,
    strict: bool,
) -> Any:
    """The leaves of the final state, and the outputs."""
    if _LACKING:
        problem = None if private.compiling() else NotNativeError(f"this torch lacks {_LACKING}")
        return python_scan(step, init, xs, lengths, resets, reverse, strict, problem)
    if private.compiling() and _exporting():
        return exported_scan(step, init, xs, lengths, resets, reverse)
    if is_dynamo_compiling():
        return traced_scan(step, init, xs, lengths, resets, reverse, strict, eager_scan)
    return eager_scan(step, init, xs, lengths, resets, reverse, strict)


def explain(step: Any, init: Any, xs: Any) -> str:
    return f"Not native: this torch lacks {_LACKING}." if _LACKING else explain_scan(step, init, xs)
