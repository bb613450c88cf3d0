"""Recurrences that users write themselves. Pickles name this module, so Recurrent must stay here.

What traces a user's step is imported on first use, because Dynamo takes seconds to import.
"""

import functools
from collections.abc import Callable
from typing import Any, overload

import torch
from torch import nn

from ._core.listening import note
from ._frontend.cell_layer import run_cell
from ._frontend.explanation import explain_module
from ._frontend.frames import CellFrames, repeated, run_remembering
from ._frontend.inputs import as_step_tensor
from ._frontend.packing import Padded
from ._frontend.scan_call import check_call, check_flags
from ._frontend.scan_forms import any_scan, swapped, with_length, with_tensors
from ._scan.call import ScanCall
from ._scan.trees import describe, leaves, leaves_like, rebuild

__all__ = ["Recurrent", "explain", "scan"]

Step = Callable[[Any, Any], tuple[Any, Any]]


def scan(
    step: Step,
    init: Any,
    xs: Any = None,
    *,
    length: int | None = None,
    until: Callable[[Any], torch.Tensor] | None = None,
    batch_first: bool = False,
    lengths: Any = None,
    resets: Any = None,
    reverse: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    """Runs ``state, y = step(state, x)`` for each x along the first dimension of `xs`.

    Returns the last state and the stacked ys, as the Python loop would.

    Args:
        step: ordinary PyTorch, which may close over modules, tensors and numbers.
        init: tensors of any shape or numbers, alone or in tuples, lists, dicts and dataclasses.
        xs: tensors likewise, of shape ``[T, ...]``. Without any, the step gets None.
        length: the number of steps, which is needed only without `xs`.
        until: gives one boolean per sequence from a new state. True ends that sequence.
        batch_first: `xs`, `resets` and the ys are ``[B, T, ...]``.
        lengths: ``[B]``. Beyond its length a sequence keeps its state and gives zeros.
        resets: ``[T, B]``. Where true, every state is zeroed before that step.
        reverse: run from the last step to the first. The ys keep the order of `xs`.
        strict: raise, rather than warn and loop in Python, if the step cannot run natively.
    """
    check_flags(batch_first=batch_first)
    if length is not None or xs is None:
        step, xs = with_length(step, init, xs, length, int(batch_first))
    if not batch_first:
        return any_scan(step, init, xs, lengths, resets, until, reverse, strict)
    xs = swapped("xs", xs)
    if resets is not None:
        resets = swapped(
            "resets", as_step_tensor("resets", resets, check_call(step, (), xs, 0)[1][0], 2)
        )
    state, ys = any_scan(step, init, xs, lengths, resets, until, reverse, strict)
    return state, swapped("y", ys)


@overload
def explain(
    step: Step, init: Any, xs: Any = None, *, length: int | None = None, source: bool = False
) -> str: ...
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
    if unknown := kwargs.keys() - {"step", "init", "xs", "length", "source"}:
        raise TypeError(
            f"explain: expected only length= and source= for a step, got {min(unknown)}="
        )
    return _explain_step(*args, **kwargs)


def _explain_step(
    step: Step, init: Any, xs: Any = None, *, length: int | None = None, source: bool = False
) -> str:
    from ._scan.explain import explain_step

    step, xs = with_length(step, init, xs, length)
    init = with_tensors(init, xs)
    check_call(step, init, xs)
    if not isinstance(source, bool):
        raise TypeError(f"source: expected a bool, got {source!r}")
    return explain_step(ScanCall(step, init, xs), source)


class Recurrent(nn.Module):
    """A layer that runs ``cell(x, state)`` over a sequence with :func:`scan`.

    The cell returns its new state, whose first tensor is the output, or ``(output, state)``. A
    `reverse_cell` runs backwards: the outputs are joined, and the state is a pair.
    """

    strict = _scans_are_frozen = False  # A pickled layer may not have its own.

    def __init__(
        self,
        cell: Callable[..., Any],
        reverse_cell: Callable[..., Any] | None = None,
        *,
        batch_first: bool = False,
        strict: bool = False,
    ) -> None:
        super().__init__()
        for name, given in (
            ("cell", cell),
            ("reverse_cell", cell if reverse_cell is None else reverse_cell),
        ):
            if not callable(given) or isinstance(given, type):
                raise TypeError(f"{name}: expected a module or a function, got {given!r}")
        for name, flag in ("batch_first", batch_first), ("strict", strict):
            if not isinstance(flag, bool):
                raise TypeError(f"{name}: expected a bool, got {flag!r}")
        self.strict = strict
        self.cell, self.reverse_cell, self.batch_first = cell, reverse_cell, batch_first

    def forward(
        self,
        input: Any,
        hx: Any = None,
        *,
        lengths: Any = None,
        resets: Any = None,
        mask: Any = None,
    ) -> tuple[Any, Any]:
        """A tuple as `input` gives the cell more arguments, after the state."""
        if (
            self._scans_are_frozen
            and lengths is resets is mask is None
            and self.reverse_cell is None
        ):
            if results := repeated(self, input, hx):
                return results  # type: ignore[no-any-return]
            general = functools.partial(self._run, input, hx, None, None, None)
            return run_remembering(self, input, hx, general, CellFrames)  # type: ignore[no-any-return]
        return self._run(input, hx, lengths, resets, mask)

    def _run(self, input: Any, hx: Any, lengths: Any, resets: Any, mask: Any) -> tuple[Any, Any]:
        note("Runs its cell with scan.")
        padded = Padded(input, lengths, resets, mask, self.batch_first)
        if self.reverse_cell is None:
            output, state = run_cell(self.cell, padded, hx, False, self.strict)
            return padded.restore(output), state
        if hx is not None and not (isinstance(hx, (tuple, list)) and len(hx) == 2):
            raise TypeError(f"hx: expected a pair of states, one for each cell, got {describe(hx)}")
        ahead, first = run_cell(self.cell, padded, hx and hx[0], False, self.strict)
        behind, second = run_cell(self.reverse_cell, padded, hx and hx[1], True, self.strict)
        pairs = zip(leaves("output", ahead), leaves_like("output", ahead, behind), strict=True)
        joined = [
            torch.cat([a, b], -1) if a.dim() > 2 else torch.stack([a, b], -1) for a, b in pairs
        ]
        return padded.restore(rebuild(ahead, iter(joined))), (first, second)

    def extra_repr(self) -> str:
        return ", ".join(
            f"{name}=True" for name in ("batch_first", "strict") if getattr(self, name)
        )
