"""Makes a copy of a model for inference, whose recurrent layers own packed weights."""

import copy
import dataclasses
import warnings
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from . import _convert
from ._core.arguments import Call
from ._frontend import conversion, frozen
from ._frontend.layer import call_for_packing
from ._frontend.options import one_of
from ._frontend.variants import changes, variant_of
from ._frontend.weight_users import use_of_weights
from .cells import cell_of
from .recurrent import Recurrent

Model = TypeVar("Model", bound=nn.Module)
_CELL_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def freeze(model: Model, *, precision: str = "float32") -> Model:
    """A deep copy in eval mode, for a CPU, whose recurrent layers and cells are packed once.

    They are called as before, in float32, and have no gradients. Warns of each one that it leaves
    as it is, and if there is none.

    Args:
        precision: How the weight matrices are stored: "float32", "float16", "bfloat16" or "int8".
    """
    one_of("precision", precision, frozen.PRECISIONS)
    _convert.named_modules(model)
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        made = copy.deepcopy(model, _without_history(model))
        made.eval()
        for parameter in made.parameters():
            parameter.requires_grad_(False)
        modules = _convert.named_modules(made)
        recurrent = {name: m for name, m in modules.items() if conversion.is_recurrent(m)}
        if not recurrent:
            found_none = f"freeze found no recurrent layer or cell in {type(model).__name__}"
            warnings.warn(found_none, stacklevel=2)
        obstacles = {name: _obstacle(module, made) for name, module in recurrent.items()}
        for name, module in recurrent.items():
            if obstacle := obstacles[name] or _freeze_one(module, name or "the model", precision):
                kind = getattr(module, "original_name", type(module).__name__)
                left = f"freeze left {name or 'the model'} ({kind}) as it is: {obstacle}"
                warnings.warn(left, stacklevel=2)
    return made


def _without_history(model: nn.Module) -> dict[int, Any]:
    """Makes a memo for deepcopy, which refuses a tensor with a history, such as a kept state."""
    pending: list[Any] = [vars(module) for module in model.modules()]
    copies: dict[int, Any] = {}
    seen = set()
    while pending:
        value = pending.pop()
        if isinstance(value, Tensor) and not value.is_leaf:
            copies[id(value)] = value.detach().clone()
        elif isinstance(value, (tuple, list, dict)) and id(value) not in seen:
            seen.add(id(value))
            pending += value.values() if isinstance(value, dict) else value
        elif isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(value):
            pending.append(getattr(value, "__dict__", None))
    return copies


def _weight_names(module: Any) -> list[str]:
    if isinstance(module, nn.RNNBase):
        return list(module._flat_weights_names)
    return [name for name in _CELL_WEIGHTS if getattr(module, name, None) is not None]


def _obstacle(module: Any, model: nn.Module) -> str | None:
    if any(isinstance(m, Recurrent) and module in {*m.modules()} for m in model.modules()):
        return "Recurrent runs it faster as it is"
    if not isinstance(module, conversion.Twinned):
        if obstacle := _convert.obstacle(module):
            return obstacle
    elif module._is_prepacked:
        return "it is frozen already"
    elif isinstance(module, nn.RNNBase):
        lacking = [*changes(variant_of(module))]
        lacking += ["input_mode='skip_input'"] * (module.input_mode == "skip_input")  # type: ignore[comparison-overlap]
        if lacking:
            return f"the frozen kernels have no {lacking[0]}"
    names = _weight_names(module)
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
    return use_of_weights(module, names, model)


def _is_out_of_range(weight: Tensor, precision: str) -> bool:
    """Tests only against the range of a float type, since the packers check int8's themselves."""
    narrowest = torch.float16 if precision == "float16" and weight.dim() == 2 else torch.float32
    exact = weight.double().nan_to_num(0, 0, 0)
    return not (exact.to(narrowest) - exact).norm() <= 0.01 * exact.norm()


def _freeze_one(module: Any, name: str, precision: str) -> str | None:
    """Returns why not, if it leaves the module as it is."""
    names = _weight_names(module)
    weights = [getattr(module, each) for each in names]
    for each, weight in zip(names, weights, strict=True):
        if not weight.is_cpu:
            raise ValueError(f"{each} of {name}: expected it on the CPU, got {weight.device}")
        if _is_out_of_range(weight, precision):
            return f"its {each} is too large or too small for {precision}"
    try:
        packed = frozen.pack(_call(module, [weight.float() for weight in weights]), precision)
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


def _call(module: Any, weights: list[Tensor]) -> Call:
    input = weights[0].new_empty(1, 0, module.input_size)
    if isinstance(module, nn.RNNBase):
        return call_for_packing(module, weights, input)
    return frozen.cell_call(module, cell_of(module), input, [], weights)
