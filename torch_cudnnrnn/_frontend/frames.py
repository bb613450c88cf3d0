"""The quick path of a frozen module that runs on scan, for a call that is like an earlier one."""

import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._scan.runtime.repeats import Repeat, collecting, nothing_watches
from .._scan.trees import is_flat, leaves, rebuild, signature
from .options import SETTINGS
from .packing import swapped_back
from .variants import Variant

_MOST_BATCHES = 64
# By a module's id, which is quicker to find than a weak reference, and then by the batch's size.
_by_module: dict[int, dict[int, Any]] = {}


def repeated(module: Any, input: Any, hx: Any) -> Any:
    """Gives None unless the call is like one that `run_remembering` has seen."""
    if is_dynamo_compiling() or type(input) is not Tensor or not nothing_watches():
        return None
    if (known := _by_module.get(id(module))) is None or input.ndim < 2:
        return None
    frames = known.get(input.size(0 if module.batch_first else 1))
    return frames and frames.run(module, input, hx)


def run_remembering(module: Any, input: Any, hx: Any, general: Callable[[], Any], kind: Any) -> Any:
    """`general` makes the call, and `kind` is the class below that can repeat it."""
    if is_dynamo_compiling() or type(input) is not Tensor or not nothing_watches():
        return general()
    with collecting() as repeats:
        results = general()
    if all(repeats) and len(repeats) == kind.scans_in(module, input, hx):
        if id(module) not in _by_module:
            weakref.finalize(module, _by_module.pop, id(module), None)
        if len(known := _by_module.setdefault(id(module), {})) >= _MOST_BATCHES:
            known.clear()
        known[input.size(0 if module.batch_first else 1)] = kind(module, repeats, hx, results)
    return results


def _skeleton(tree: Any) -> Any:
    """Has the structure of the tree, and keeps none of its memory alive."""
    return rebuild(tree, iter([torch.empty(0) for _ in leaves("", tree)]))


class CellFrames:
    @staticmethod
    def scans_in(module: Any, input: Tensor, hx: Any) -> int:
        return -1 if hx is None else 1

    def __init__(self, module: Any, repeats: list[Repeat], hx: Any, results: Any) -> None:
        self._cell, self._repeat, self._y = module.cell, repeats[0], _skeleton(results[0])
        self._is_flat, self._form = is_flat(hx), signature(hx)

    def run(self, module: Any, input: Tensor, hx: Any) -> Any:
        if module._modules.get("cell") is not self._cell:
            return None
        if is_tuple := self._is_flat and type(hx) is tuple:
            given = [*hx]
        elif signature(hx) == self._form:
            given = leaves("hx", hx)
        else:
            return None
        count, batch_first = len(given), module.batch_first
        given.append(input.transpose(0, 1) if batch_first else input)
        if (results := self._repeat.run(given)) is None:
            return None
        y = results[count] if type(self._y) is Tensor else rebuild(self._y, iter(results[count:]))
        state = tuple(results[:count]) if is_tuple else rebuild(hx, iter(results))
        return swapped_back(y) if batch_first else y, state


_OPTIONS = operator.attrgetter(*SETTINGS, *Variant._fields)


class LayerFrames:
    @staticmethod
    def scans_in(layer: Any, input: Tensor, hx: Any) -> int:
        """Only stored weights can be told to be the same by their identity."""
        has_own_weights = {*layer._flat_weights_names} <= layer._parameters.keys() - vars(
            layer
        ).keys()
        is_usual = type(layer).__module__ == "torch_cudnnrnn.modules" and not layer._modules
        if not (has_own_weights and is_usual and input.dim() == 3) or layer.training:
            return -1
        return int(layer.num_layers * (1 + layer.bidirectional))

    def __init__(self, layer: Any, repeats: list[Repeat], hx: Any, results: Any) -> None:
        self._repeats, self._options = repeats, _OPTIONS(layer)
        self._weights, self._attributes = [*layer._parameters.values()], len(vars(layer))
        self._zeros = [torch.zeros_like(state) for state in leaves("", results[1])]
        self._ways = 1 + bool(layer.bidirectional)

    def run(self, layer: Any, input: Tensor, hx: Any) -> Any:
        weights, count = layer._parameters.values(), len(self._zeros)
        is_same = len(weights) == len(self._weights) and all(
            map(operator.is_, weights, self._weights)
        )
        if not is_same or len(vars(layer)) != self._attributes or _OPTIONS(layer) != self._options:
            return None
        states = self._zeros if hx is None else (hx,) if count == 1 else hx
        if type(states) not in (tuple, list) or len(states) != count or input.dim() != 3:
            return None
        for state, zeros in zip(states, self._zeros, strict=True):
            if type(state) is not Tensor or state.is_nested or state.shape != zeros.shape:
                return None
        x, outputs, finals = input.transpose(0, 1) if layer.batch_first else input, [], []
        for repeat, *starts in zip(self._repeats, *map(Tensor.unbind, states), strict=True):
            if (results := repeat.run([*starts, x])) is None:
                return None
            finals.append(results[:count])
            outputs.append(results[count])
            if len(outputs) == self._ways:
                x, outputs = torch.cat(outputs, 2) if self._ways == 2 else outputs[0], []
        last = [torch.stack(each) for each in zip(*finals, strict=True)]
        return x.transpose(0, 1) if layer.batch_first else x, last[0] if count == 1 else (*last,)
