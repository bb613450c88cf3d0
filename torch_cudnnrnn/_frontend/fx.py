"""The layers under torch.fx, which treats only torch.nn's own as leaves."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.fx import Proxy

from .._core.private import compiling
from .options import SETTINGS
from .variants import changes, variant_of

# While it traces, fx puts a function of its own in this one's place.
STOCK_CALL = nn.Module.__call__


def tracer_of(arguments: Any) -> Any:
    if isinstance(arguments, Proxy):
        return arguments.tracer
    items = arguments.values() if isinstance(arguments, dict) else arguments
    nested = isinstance(arguments, (dict, list, tuple))
    return next(filter(None, map(tracer_of, items)), None) if nested else None


def tracer_for(module: nn.Module, arguments: Any) -> Any:
    """With constant arguments, the tracer shows only in the parameters that it hands out."""
    tracer = tracer_of(arguments)
    if tracer is None and not compiling():
        name = next((name for name, _ in module.named_parameters()), None)
        tracer = name and tracer_of(functools.reduce(getattr, name.split("."), module))
    return tracer


def record_leaf(
    tracer: Any, layer: nn.Module, arguments: Sequence[Any], keywords: dict[str, Any]
) -> Any:
    """Records the call as one node, so that the module's hooks and forward run with the graph."""
    return tracer.create_proxy("call_module", tracer.path_of_module(layer), arguments, keywords)


def settings_of(tracer: Any, layer: nn.RNNBase) -> dict[str, Any]:
    path = tracer.path_of_module(layer)
    # The flag is read as the graph runs, so that eval() still has its effect.
    flag = f"{path}.training" if path else "training"
    training = tracer.create_proxy("get_attr", flag, (), {})
    settings = {name: getattr(layer, name) for name in SETTINGS} | {"training": training}
    if changed := changes(variant_of(layer)):
        raise ValueError(
            f"torch.fx can record a layer with {next(iter(changed))} only as a submodule that is "
            "called, not as the root or through super().forward"
        )
    return settings
