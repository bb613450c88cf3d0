"""How a layer finds its weights. This module alone knows nn.RNNBase's private bookkeeping."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils import parametrize

_CELL_NAMES = frozenset(["weight_ih", "weight_hh", "bias_ih", "bias_hh"])


class _Mirror(list[Any]):
    """torch.nn computes with a weight written into its list, so we must not silently ignore one."""

    def __setitem__(self, index: Any, value: Any) -> None:
        raise ValueError("_flat_weights only mirrors the attributes: assign to the weight's name")


class WeightsByName(nn.RNNBase):
    """nn.RNNBase caches its weights in a list. We read them by name on every call instead, so they
    cannot go stale, and bypass everything that keeps that list up."""

    __getstate__ = nn.Module.__getstate__

    # Past nn.RNNBase, but not past a mixin that follows it.
    def __setattr__(self, name: str, value: Any) -> None:
        super(nn.RNNBase, self).__setattr__(name, value)

    def __setstate__(self, state: Any) -> None:
        super(nn.RNNBase, self).__setstate__(state)

    def _apply(self, *arguments: Any, **keywords: Any) -> Any:
        applied = super(nn.RNNBase, self)._apply(*arguments, **keywords)
        self.flatten_parameters()
        return applied

    def _init_flat_weights(self) -> None:
        pass

    def _update_flat_weights(self) -> None:
        pass

    def _replicate_for_data_parallel(self) -> Any:
        return super(nn.RNNBase, self)._replicate_for_data_parallel()

    @property
    def _flat_weights(self) -> list[Any]:  # type: ignore[override]
        return _Mirror(getattr(self, name, None) for name in self._flat_weights_names)

    @_flat_weights.setter
    def _flat_weights(self, weights: list[Any]) -> None:
        for name, weight in zip(self._flat_weights_names, weights, strict=False):
            computed = isinstance(getattr(type(self), name, None), property)
            if not computed and weight is not getattr(self, name, None):
                raise ValueError(f"_flat_weights only mirrors the attributes: assign to {name}")


def current_weights(layer: nn.RNNBase) -> list[Tensor]:
    names = layer._flat_weights_names
    # Module.__getattr__ would be a large part of a one-step call. A subclass may have properties.
    if type(layer).__module__ == "torch_cudnnrnn.modules" and not is_dynamo_compiling():
        parameters, attributes, found = layer._parameters, layer.__dict__, []
        for name in names:
            weight = parameters.get(name)
            if weight is None or name in attributes:
                break
            found.append(weight)
        else:
            return found  # type: ignore[return-value]
    if getattr(layer, "_is_prepacked", False):
        raise ValueError("expected a layer that has its weights, got a frozen one")
    weights: list[Any] = [getattr(layer, name, None) for name in names]
    for name, weight in zip(names, weights, strict=True):
        if not isinstance(weight, (Tensor, torch.fx.Proxy)):
            raise RuntimeError(f"{name}: expected a tensor, got {type(weight).__name__}")
    return weights


def stored_weights(layer: nn.RNNBase) -> list[Any]:
    """Gives None in the place of a weight that is computed, or is not a parameter."""
    return [layer._parameters.get(name) for name in layer._flat_weights_names]


def cell_weights(cell: nn.RNNCellBase) -> tuple[Any, ...]:
    """Returns the two matrices and the two biases."""
    found = cell._parameters
    if type(cell).__module__ == "torch_cudnnrnn.cells" and cell.__dict__.keys().isdisjoint(
        _CELL_NAMES
    ):
        try:
            return found["weight_ih"], found["weight_hh"], found["bias_ih"], found["bias_hh"]
        except KeyError:
            pass
    return cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh


def remove_input_matrices(layer: nn.RNNBase) -> None:
    """Only the first layer loses them, since the others read the layer below."""
    for names in layer._all_weights[: 2 if layer.bidirectional else 1]:
        layer._flat_weights_names.remove(names[0])
        delattr(layer, names.pop(0))


def add_full_projection(layer: nn.RNNBase) -> None:
    """Gives a new LSTM without projection an uninitialised one, to its own width."""
    layer.proj_size = size = layer.hidden_size
    for names in layer._all_weights:
        for name in names:  # Registering them anew keeps torch.nn's order.
            layer._parameters[name] = layer._parameters.pop(name)
        last = getattr(layer, names[-1])
        names.append("weight_hr" + names[-1].partition("_hh")[2])
        setattr(layer, names[-1], nn.Parameter(last.new_empty(size, size)))
    layer._flat_weights_names = [name for names in layer._all_weights for name in names]


def has_substituted_weights(layer: nn.RNNBase) -> bool:
    """Whether torch's layer computes with a tensor that was written into its list."""
    if parametrize.is_parametrized(layer) or layer._weights_have_changed():
        return False  # Torch will make the list anew.
    pairs = zip(layer._flat_weights_names, layer._flat_weights, strict=False)
    return any(getattr(layer, name, weight) is not weight for name, weight in pairs)


def drop_cached_weights(layer: nn.RNNBase) -> None:
    layer.__dict__.pop("_flat_weights", None)
    layer._flat_weight_refs = []


def cache_weights(layer: nn.RNNBase) -> None:
    layer._init_flat_weights()
