"""Recurrences that users write themselves. Pickles name this module, so Recurrent must stay here.

What traces a user's step is imported on first use, because Dynamo takes seconds to import.
"""

from collections.abc import Callable
from typing import Any, overload

import torch
from torch import nn

from ._core.listening import note
from ._frontend.cell_layer import run_cell
from ._frontend.explanation import explain_module
from ._frontend.packing import Padded
from ._frontend.scan_call import check_call, checked_scan
from ._scan.call import ScanCall
from ._scan.trees import describe, leaves, leaves_like, rebuild

__all__ = ["Recurrent", "explain", "scan"]

Step = Callable[[Any, Any], tuple[Any, Any]]


def scan(
    step: Step,
    init: Any,
    xs: Any,
    *,
    lengths: Any = None,
    resets: Any = None,
    reverse: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    """Runs ``state, y = step(state, x)`` for each x along the first dimension of `xs`.

    Returns the last state and the stacked ys, as the Python loop would.

    Args:
        step: ordinary PyTorch, which may close over modules, tensors and numbers.
        init: tensors of shape ``[B, ...]``, alone or in tuples, lists and dicts.
        xs: likewise, of shape ``[T, B, ...]``.
        lengths: ``[B]``. Beyond its length a sequence keeps its state and gives zeros.
        resets: ``[T, B]``. Where true, every state is zeroed before that step.
        reverse: run from the last step to the first. The ys keep the order of `xs`.
        strict: raise, rather than warn and loop in Python, if the step cannot run natively.
    """
    return checked_scan(step, init, xs, lengths, resets, reverse, strict)


@overload
def explain(step: Step, init: Any, xs: Any, *, source: bool = False) -> str: ...
@overload
def explain(module: nn.Module, /, *args: Any, **kwargs: Any) -> str: ...


def explain(*args: Any, **kwargs: Any) -> str:
    """Says what runs a model's recurrent parts, or a step of :func:`scan`, and why.

    ``explain(module, *args, **kwargs)`` calls the module once, and reports on each recurrent layer,
    cell and scan in it. The module, the arguments and the random generators stay as they were.

    ``explain(step, init, xs)`` says what :func:`scan` runs before, inside and after the loop, or
    why it is not native. With ``source=True`` it adds the CUDA C++ of any generated kernels.

    A module with exactly two more arguments could be meant either way. It is a model if the
    call succeeds and runs a scan, or a layer over several steps. Otherwise it is a step if
    ``module(init, xs[0])`` returns ``(state, y)`` with a state shaped like `init`.
    """
    if args and isinstance(args[0], nn.Module):
        report = explain_module(args[0], args[1:], kwargs, Recurrent)
        if report is not None:
            return report
    return _explain_step(*args, **kwargs)


def _explain_step(step: Step, init: Any, xs: Any, *, source: bool = False) -> str:
    from ._scan.explain import explain_step

    check_call(step, init, xs)
    if not isinstance(source, bool):
        raise TypeError(f"source: expected a bool, got {source!r}")
    return explain_step(ScanCall(step, init, xs), source)


class Recurrent(nn.Module):
    """A layer that runs ``cell(x, state)`` over a sequence with :func:`scan`.

    The cell returns its new state, whose first tensor is the output, or ``(output, state)``. A
    `reverse_cell` runs backwards: the outputs are joined, and the state is a pair.
    """

    def __init__(
        self,
        cell: Callable[..., Any],
        reverse_cell: Callable[..., Any] | None = None,
        *,
        batch_first: bool = False,
    ) -> None:
        super().__init__()
        for name, given in (
            ("cell", cell),
            ("reverse_cell", cell if reverse_cell is None else reverse_cell),
        ):
            if not callable(given) or isinstance(given, type):
                raise TypeError(f"{name}: expected a module or a function, got {given!r}")
        if not isinstance(batch_first, bool):
            raise TypeError(f"batch_first: expected a bool, got {batch_first!r}")
        self.cell, self.reverse_cell, self.batch_first = cell, reverse_cell, batch_first

    def forward(
        self, input: Any, hx: Any = None, *, lengths: Any = None, resets: Any = None
    ) -> tuple[Any, Any]:
        """A tuple as `input` gives the cell more arguments, after the state."""
        note("Runs its cell with scan.")
        padded = Padded(input, lengths, resets, self.batch_first)
        if self.reverse_cell is None:
            output, state = run_cell(self.cell, padded, hx, False)
            return padded.restore(output), state
        if hx is not None and not (isinstance(hx, (tuple, list)) and len(hx) == 2):
            raise TypeError(f"hx: expected a pair of states, one for each cell, got {describe(hx)}")
        ahead, first = run_cell(self.cell, padded, hx and hx[0], False)
        behind, second = run_cell(self.reverse_cell, padded, hx and hx[1], True)
        pairs = zip(leaves("output", ahead), leaves_like("output", ahead, behind), strict=True)
        joined = [
            torch.cat([a, b], -1) if a.dim() > 2 else torch.stack([a, b], -1) for a, b in pairs
        ]
        return padded.restore(rebuild(ahead, iter(joined))), (first, second)

    def extra_repr(self) -> str:
        return "batch_first=True" if self.batch_first else ""
