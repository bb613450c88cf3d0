"""The activations that the layers' options are given, made safe to put into a step."""

import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Activation = Callable[[Tensor], Tensor]
_PLAIN = (bool, int, float, str, type(None))
_C_FUNCTIONS = (types.BuiltinFunctionType, types.MethodDescriptorType)


class _Pure(NamedTuple):
    """One of torch's own with constant arguments. Equal ones compute the same."""

    function: Any
    keywords: tuple[tuple[str, Any], ...] = ()
    attributes: tuple[tuple[str, Any], ...] | None = None  # a module's, where it is a forward

    def __call__(self, x: Tensor) -> Tensor:
        # It may work in place.
        if self.attributes is None:
            return self.function(x.clone(), **dict(self.keywords))
        return self.function(types.SimpleNamespace(**dict(self.attributes)), x.clone())


def _is_torchs(function: Any) -> bool:
    owner = getattr(getattr(function, "__objclass__", function), "__module__", None) or ""
    if isinstance(function, _C_FUNCTIONS):
        return owner.partition(".")[0] == "torch" and not isinstance(
            getattr(function, "__self__", None), Tensor
        )
    namespace = getattr(function, "__globals__", None)
    return namespace is vars(nn.functional) or namespace is vars(nn.modules.activation)


def as_pure(function: Any) -> Any:
    """Gives None unless it is known to read nothing that can change. Dynamo must then watch it."""
    if function is torch.tanh or function is torch.sigmoid:
        return function
    if isinstance(function, nn.Module):
        # Its weights, submodules and hooks would be in containers among the attributes.
        members = {
            k: v for k, v in vars(function).items() if not (isinstance(v, (dict, set)) and not v)
        }
        is_stock = type(function).__module__ == nn.modules.activation.__name__
        found = (
            _Pure(type(function).forward, attributes=tuple(members.items())) if is_stock else None
        )
    elif isinstance(function, functools.partial):
        found = None if function.args else _Pure(function.func, tuple(function.keywords.items()))
    else:
        found = None if isinstance(function, types.MethodType) else _Pure(function)
    if found is None or not _is_torchs(found.function):
        return None
    constants = (*found.keywords, *(found.attributes or ()))
    return found if all(isinstance(value, _PLAIN) for _, value in constants) else None


def as_harmless(function: Any) -> Activation:
    if function is torch.tanh or function is torch.sigmoid:
        return function
    return functools.partial(_on_a_copy, function)


def _on_a_copy(function: Any, x: Tensor) -> Tensor:
    """An activation may work in place, and may have weights of a narrower dtype than `x`."""
    own = list(function.parameters()) if isinstance(function, nn.Module) else []
    return function(x.to(own[0].dtype if own else x.dtype, copy=True)).to(x.dtype)
