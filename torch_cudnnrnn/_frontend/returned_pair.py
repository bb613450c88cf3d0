"""Finds out whether the pair that a cell returned is its state, or an output and a state."""

import contextlib
import gc
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from .._core.copying import for_a_trial
from .._core.listening import listening
from .._scan.graph.trial_noise import TrialNoise
from .._scan.trees import leaves, rebuild, same_structure
from .undoing import undone_afterwards

_known: "weakref.WeakKeyDictionary[Any, bool]" = weakref.WeakKeyDictionary()


@torch.compiler.assume_constant_result
def takes_back(cell: Any, structures: Any, *tensors: torch.Tensor) -> bool:
    """`structures` are those of the cell's other arguments and of the pair, around the `tensors`.

    Dynamo in torch 2.11 cannot pass a module as a constant, so it passes the id.
    """
    if isinstance(cell, int):
        cell = next(found for found in gc.get_objects() if id(found) == cell)
    with contextlib.suppress(TypeError, KeyError):
        return _known[cell]
    arguments, pair = rebuild(structures, iter(tensors))
    with torch.no_grad(), TrialNoise(), listening(None):
        with _NoRowsOf(leaves("state", pair[1])):
            is_output_and_state = _fits(cell, arguments, pair[1], pair)
        answer = not is_output_and_state and _fits(cell, arguments, pair, pair)
    with contextlib.suppress(TypeError):
        _known[cell] = answer
    return answer


def _fits(cell: Any, arguments: Any, state: Any, pair: Any) -> bool:
    try:
        with _disposable(cell) as trial:
            again = trial(arguments[0], state, *arguments[1:])
        shapes = [[t.shape for t in leaves("state", tree)] for tree in (pair, again)]
    except Exception:
        return False
    return same_structure(pair, again) and shapes[0] == shapes[1]


class _NoRowsOf(torch.overrides.TorchFunctionMode):
    """A cell that takes a tensor for a tuple would pick rows of the batch, and might not notice."""

    def __init__(self, states: list[torch.Tensor]) -> None:
        super().__init__()
        self._states = states

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        picks = name == "__getitem__" and isinstance(args[1], int)
        if (picks or (name == "unbind" and args[1:] == (0,))) and any(
            args[0] is s for s in self._states
        ):
            raise TypeError("the cell expects a tuple here")
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def _disposable(cell: Any) -> Iterator[Any]:
    """Yields a cell to try, such that the trial leaves no trace in buffers and attributes."""
    made = for_a_trial(cell)
    with undone_afterwards(cell) if made is None else contextlib.nullcontext():
        yield cell if made is None else made
