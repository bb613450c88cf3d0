"""Makes a copy of a model for inference, whose recurrent parts run on packed weights."""

import warnings
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize

from . import _convert
from ._core.copying import held_by, independent_copy
from ._core.frozen_tensors import mark
from ._core.precisions import PRECISIONS
from ._frontend import conversion, frozen
from ._frontend.options import one_of
from ._frontend.prepacking import packed_weights, weight_names
from ._frontend.variants import options_in_use
from ._frontend.weight_users import mentions_scan, use_of_weights
from .recurrent import Recurrent

Model = TypeVar("Model", bound=nn.Module)


def freeze(model: Model, *, precision: str = "float32") -> Model:
    """A deep copy in eval mode, for a CPU, whose recurrent parts have packed weights.

    Those are its layers, cells and scans. They are called as before, in float32. Warns of each
    one that it leaves as it is, and if there is none.

    Args:
        precision: How the weight matrices are stored: "float32", "float16", "bfloat16" or "int8".
    """
    one_of("precision", precision, PRECISIONS)
    _convert.named_modules(model)
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        own = {*map(id, (*model.modules(), *model.parameters(), *model.buffers()))}
        made = independent_copy(model, lambda value: id(value) in own)
        made.eval()
        for parameter in made.parameters():
            parameter.requires_grad_(False)
        modules = _convert.named_modules(made)
        recurrent = {name: m for name, m in modules.items() if conversion.is_recurrent(m)}
        scanning = [m for m in made.modules() if isinstance(m, Recurrent) or mentions_scan(m)]
        if not recurrent and not scanning:
            found_none = f"freeze found no recurrent layer or cell in {type(model).__name__}"
            warnings.warn(found_none, stacklevel=2)
        recurrent = {name: m for name, m in recurrent.items() if not _is_for_scan(m, scanning)}
        obstacles = {name: _obstacle(module, made) for name, module in recurrent.items()}
        for name, module in recurrent.items():
            if obstacle := obstacles[name] or _freeze_one(module, name or "the model", precision):
                kind = getattr(module, "original_name", type(module).__name__)
                left = f"freeze left {name or 'the model'} ({kind}) as it is: {obstacle}"
                warnings.warn(left, stacklevel=2)
        _warn_of_outside_weights(made)
        for module in made.modules():
            if isinstance(module, getattr(torch.jit, "ScriptModule", ())):
                continue  # No step can be traced through it.
            mark(module, precision)
            if isinstance(module, Recurrent) or options_in_use(module, training=False):
                module._scans_are_frozen = True  # type: ignore[assignment]
    return made


def _warn_of_outside_weights(model: nn.Module) -> None:
    own = {*model.parameters()}
    for name, module in model.named_modules():
        held = held_by(module) if isinstance(module, Recurrent) else ()
        if any(isinstance(value, nn.Parameter) and value not in own for value in held):
            why = (
                "its cell reads parameters that are not the model's; make their module a submodule"
            )
            warnings.warn(
                f"freeze left {name or 'the model'} (Recurrent) as it is: {why}", stacklevel=3
            )


def _is_for_scan(module: Any, scanning: list[nn.Module]) -> bool:
    """A step needs float weights to be traced. The scan then packs them itself."""
    if getattr(module, "_is_prepacked", False):
        return False
    if options_in_use(module, training=False):
        return True
    is_cell = isinstance(module, nn.RNNCellBase)
    return any(module in {*m.modules()} for m in scanning if is_cell or isinstance(m, Recurrent))


def _obstacle(module: Any, model: nn.Module) -> str | None:
    if not isinstance(module, conversion.Twinned):
        if obstacle := _convert.obstacle(module):
            return obstacle
    elif module._is_prepacked:
        return "it is frozen already"
    names = weight_names(module)
    for name in names:
        stored = module._parameters.get(name) is not None and name not in vars(module)
        if not stored and not parametrize.is_parametrized(module, name):
            return f"its {name} is not a parameter, so it may change from call to call"
        if getattr(module, name).is_complex():
            return "its weights are complex"
    if parametrize.is_parametrized(module) and not set(module.parametrizations) <= set(names):
        return "it has a parametrization of something other than its weights"
    dtype = getattr(module, names[0]).dtype
    in_layers = {p for m in model.modules() if conversion.is_recurrent(m) for p in m.parameters()}
    if dtype != torch.float32 and any(p.dtype == dtype for p in {*model.parameters()} - in_layers):
        return f"it would take float32 in a model of {dtype}; call model.float() first"
    return use_of_weights(module, names, model) or _kept_method(module, model)


def _kept_method(module: nn.Module, model: nn.Module) -> str | None:
    """A bound method of torch's class would still run torch's code after the class has changed."""
    for held in held_by(model):
        is_its_method = isinstance(held, MethodType) and held.__self__ is module
        if is_its_method and held.__func__.__module__ == nn.RNNBase.__module__:
            return f"the model has kept its method {held.__name__}, which needs its weights"
    return None


def _freeze_one(module: Any, name: str, precision: str) -> str | None:
    """Returns why not, if it leaves the module as it is."""
    names = weight_names(module)
    weights = {each: getattr(module, each) for each in names}
    for each, weight in weights.items():
        if not weight.is_cpu:
            raise ValueError(f"{each} of {name}: expected it on the CPU, got {weight.device}")
    try:
        packed = packed_weights(module, weights, precision)
    except RuntimeError as error:
        if "allocate memory" in str(error):
            raise
        return str(error)
    if not isinstance(module, conversion.Twinned):
        try:
            conversion.become_ours(module)
        except Exception as error:  # from its metaclass or __init_subclass__
            return f"its class cannot be derived from ({error})"
    if parametrize.is_parametrized(module):
        conversion.drop_parametrizations(module)
    for each in names:
        module._parameters.pop(each, None)
    module.register_buffer(frozen.BUFFER, packed)
    module._is_prepacked = True
    return None
