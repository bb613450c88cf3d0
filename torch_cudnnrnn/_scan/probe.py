"""Finds out whether the pair that a cell returned is its state, or an output and a state."""

import contextlib
import copy
import gc
import weakref
from typing import Any

import torch

from .noise import forked_generator
from .trees import leaves, rebuild, same_structure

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
    try:
        with torch.no_grad(), forked_generator(tensors):
            again = _disposable(cell)(arguments[0], pair, *arguments[1:])
        shapes = [[t.shape for t in leaves("state", tree)] for tree in (pair, again)]
        answer = same_structure(pair, again) and shapes[0] == shapes[1]
    except Exception:
        answer = False
    with contextlib.suppress(TypeError):
        _known[cell] = answer
    return answer


def _disposable(cell: Any) -> Any:
    """So that the trial leaves no trace in its buffers and attributes."""
    try:
        return copy.deepcopy(cell, {id(parameter): parameter for parameter in cell.parameters()})
    except Exception:
        return cell
