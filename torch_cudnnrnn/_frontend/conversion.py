"""Each of our modules has a twin in torch.nn, which it can become, and come from."""

import copy
import copyreg
import functools
import inspect
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from .._core import patches
from .._core.private import is_tracing
from . import frozen, fx
from .options import OUR_OPTIONS
from .prepacking import adapt_checkpoint, matrix_names
from .variants import options_torch_lacks
from .weights import cache_weights, drop_cached_weights

OURS: dict[type, type] = {}  # It maps each class of torch.nn to our twin of it.


class Twinned(nn.Module):
    _is_prepacked = False

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        last = cls.__bases__[-1]
        if cls.__module__.startswith("torch_cudnnrnn.") and last.__name__ == cls.__name__:
            OURS.setdefault(last, cls)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if nn.Module.__call__ is not fx.STOCK_CALL:
            tracer = fx.tracer_for(self, (arguments, keywords))
            if tracer is not None and tracer.root is not self:
                return fx.record_leaf(tracer, self, arguments, keywords)
        if len(arguments) > 2 and is_tracing() and torch.onnx.is_in_onnx_export():
            # The TorchScript exporter passes all of a bare layer's arguments by position.
            given = zip(
                inspect.signature(self.forward).parameters.values(), arguments, strict=False
            )
            named = {p.name: value for p, value in given if p.kind is p.KEYWORD_ONLY}
            arguments = arguments[: len(arguments) - len(named)]
            keywords |= {k: bool(v) if k == "return_states" else v for k, v in named.items()}
        return super().__call__(*arguments, **keywords)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_prepacked and frozen.is_built_in(name):
            raise ValueError(
                f"cannot set {name} of a frozen layer: change the original and freeze it"
            )
        super().__setattr__(name, value)

    def reset_parameters(self) -> None:
        if self._is_prepacked:
            raise ValueError("cannot reset the parameters of a frozen layer")
        super().reset_parameters()  # type: ignore[misc]

    def extra_repr(self) -> str:
        more = frozen.describe(self, matrix_names(self)) if self._is_prepacked else ""
        return super().extra_repr() + more

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *rest: Any, **keywords: Any
    ) -> None:
        adapt_checkpoint(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest, **keywords)

    def __prepare_scriptable__(self) -> nn.Module:
        """Hands TorchScript a torch.nn module that shares this one's parameters."""
        check_revertible(self, "script this layer")
        twin = _shallow_copy(self)
        become_torchs(twin)
        return twin


def is_recurrent(module: nn.Module) -> bool:
    if isinstance(module, (nn.RNNBase, nn.RNNCellBase)):
        return True
    # Scripted and quantized modules keep only the name.
    name = getattr(module, "original_name", None)
    if name is None and type(module).__module__.startswith("torch."):
        name = type(module).__name__
    return name in [cls.__name__ for cls in OURS]


def torch_base(cls: type) -> type | None:
    return next((base for base in cls.__mro__ if base in OURS), None)


@functools.cache
def converted_class(cls: type) -> type:
    """Returns our twin, or for a subclass of torch's a class whose super().forward is ours."""
    if cls in OURS:
        return OURS[cls]

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        make, arguments, *rest = super(made, self).__reduce_ex__(max(protocol, 2))
        if make is copyreg.__newobj__ and arguments[0] is made:  # type: ignore[attr-defined]
            return new_converted, (cls, *arguments[1:]), *rest
        return make, arguments, *rest

    members = {
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__doc__": cls.__doc__,
        "__reduce_ex__": __reduce_ex__,
        "_converted_from": cls,
    }
    made: Any = type(cls)(cls.__name__, (cls, OURS[torch_base(cls)]), members)  # type: ignore[index,misc]
    return made  # type: ignore[no-any-return]


def new_converted(cls: type, *arguments: Any) -> Any:
    """Pickles of converted subclasses name this function, as torch_cudnnrnn.modules has it."""
    made: Any = converted_class(cls)
    return made.__new__(made, *arguments)


new_converted.__module__ = "torch_cudnnrnn.modules"


def own_class(module: nn.Module) -> type:
    """Looks beneath the class that torch makes for a parametrized module."""
    return parametrize.type_before_parametrizations(module)


def drop_parametrizations(module: nn.Module) -> None:
    """Drops their weights too. Torch's own function would change a class that deep copies share."""
    module.__class__ = own_class(module)
    del module.parametrizations
    hooks = module._load_state_dict_pre_hooks  # weight_norm's would keep it from being pickled
    for key, hook in list(hooks.items()):
        if getattr(getattr(hook, "hook", hook), "__module__", "") == parametrizations.__name__:
            del hooks[key]


def _torch_class(module: nn.Module) -> type | None:
    cls = own_class(module)
    return torch_base(cls) if cls in OURS.values() else vars(cls).get("_converted_from")


def _change_class(module: nn.Module, cls: Any) -> None:
    if parametrize.is_parametrized(module):
        # The parametrized class is made anew, since deep copies share the old one.
        cls = type(cls)(type(module).__name__, (cls,), dict(vars(type(module))))
    module.__class__ = cls


def become_ours(module: nn.Module) -> None:
    _change_class(module, converted_class(own_class(module)))
    if isinstance(module, nn.RNNBase):
        drop_cached_weights(module)
        module.flatten_parameters()


def check_revertible(module: nn.Module, action: str) -> None:
    if getattr(module, "_is_prepacked", False):
        raise ValueError(f"cannot {action}: it is frozen; use the model that freeze was given")
    cls = _torch_class(module)
    if cls is None:
        raise ValueError(
            f"cannot {action}: torch.nn has no twin of the subclass {own_class(module).__name__}"
        )
    lacking = options_torch_lacks(module) if isinstance(module, nn.RNNBase) else {}
    for name, value in lacking.items():
        raise ValueError(f"cannot {action}: torch.nn.{cls.__name__} has no {name}={value!r}")


def become_torchs(module: nn.Module) -> None:
    _change_class(module, _torch_class(module))
    if isinstance(module, nn.RNNBase):
        for name in OUR_OPTIONS:
            module.__dict__.pop(name, None)
        cache_weights(module)


def _shallow_copy(module: nn.Module) -> Any:
    twin = object.__new__(type(module))
    twin.__dict__.update(module.__dict__)
    return twin


def copy_around_ours(module: nn.Module, copies: dict[int, Any]) -> nn.Module:
    """Makes shallow copies of the modules that hold ours, for TorchScript to put the twins into."""
    if id(module) not in copies:
        copies[id(module)] = module
        if any(isinstance(inner, Twinned) and inner is not module for inner in module.modules()):
            holder = copies[id(module)] = _shallow_copy(module)
            children = holder.__dict__["_modules"] = copy.copy(module._modules)
            for name, child in children.items():
                children[name] = None if child is None else copy_around_ours(child, copies)
    return copies[id(module)]  # type: ignore[no-any-return]


def register() -> None:
    patches.let_dynamo_trace(Twinned)
    patches.before_scripting(lambda model: copy_around_ours(model, {}))
