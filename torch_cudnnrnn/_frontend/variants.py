"""The options that cuDNN and the engine's own cells lack: their checks, attributes and weights."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .options import OUR_OPTIONS, is_number

_LIBRARIES = ("torch.", "torch_cudnnrnn.", "builtins")
GAINS = ("gain_ih", "gain_hh")
LSTM_GAINS = (*GAINS, "gain_c", "bias_c")


class Variant(NamedTuple):
    layer_norm: bool = False
    recurrent_dropout: float = 0.0
    zoneout: float = 0.0
    activation: Callable[[Tensor], Tensor] = torch.tanh
    recurrent_activation: Callable[[Tensor], Tensor] = torch.sigmoid
    reset_after: bool = True


PLAIN = Variant()
_RATES = ("recurrent_dropout", "zoneout")
_FUNCTIONS = ("activation", "recurrent_activation")


class Default:
    """Stands for an option that a layer has not been given.

    Subclasses have long had their own `layer_norm` or `activation`, which must neither be hidden
    nor be taken for ours.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, layer: Any, owner: type) -> Any:
        if layer is not None:
            for members in layer._modules, layer._parameters, layer._buffers:
                if self._name in members:
                    return members[self._name]
        return getattr(PLAIN, self._name)


def variant_of(layer: Any) -> Variant:
    if not getattr(layer, "_varied", False):
        return PLAIN
    given = layer._options
    return Variant(*[getattr(layer if name in given else PLAIN, name) for name in Variant._fields])


def changes(variant: Variant) -> dict[str, Any]:
    return {name: variant[i] for i, name in enumerate(Variant._fields) if variant[i] != PLAIN[i]}


def options_in_use(layer: Any, training: bool) -> list[str]:
    """Names the options that make a call differ from the plain layer's."""
    changed = changes(variant_of(layer))
    return [name for name in changed if training or name != "recurrent_dropout"]


def check_rates(variant: Variant) -> None:
    for name, rate in (
        ("recurrent_dropout", variant.recurrent_dropout),
        ("zoneout", variant.zoneout),
    ):
        if not is_number(rate):
            raise TypeError(f"{name}: expected a number, got {type(rate).__name__}")
        if not 0 <= rate <= 1:
            raise ValueError(f"{name}: expected a probability from 0 to 1, got {rate}")


def _check(layer: Any, variant: Variant) -> None:
    for name in "layer_norm", "reset_after":
        if not isinstance(value := getattr(variant, name), bool):
            raise TypeError(f"{name}: expected a bool, got {type(value).__name__}")
    check_rates(variant)
    changed, kind = changes(variant), layer.mode.partition("_")[0]
    for name in changed.keys() & _FUNCTIONS:
        if not callable(changed[name]) or isinstance(changed[name], type):
            raise TypeError(
                f"{name}: expected a function such as torch.relu, got {changed[name]!r}"
            )
        if kind == "RNN":
            raise ValueError(f"{name} is only supported for LSTM and GRU; RNN has nonlinearity")
    if not variant.reset_after and kind != "GRU":
        raise ValueError(f"reset_after=False is only supported for GRU, not {kind}")
    if variant.layer_norm and not variant.reset_after:
        raise ValueError(
            "layer_norm cannot be combined with reset_after=False: it normalises the recurrent "
            "product as one, and that computes it in two parts"
        )
    if variant.layer_norm and layer.input_mode == "skip_input":
        raise ValueError(
            "layer_norm cannot be combined with input_mode='skip_input', which leaves no input "
            "product to normalise"
        )
    if changed and layer.algorithm != "auto":
        raise ValueError(
            f"algorithm={layer.algorithm!r} cannot be combined with {next(iter(changed))}, "
            "which does not run on cuDNN"
        )


def adopt(layer: Any, variant: Variant) -> None:
    """Gives a new layer its options, and the weights that they need."""
    _check(layer, variant)
    for name, value in changes(variant).items():
        if _has_its_own(layer, name):
            raise TypeError(
                f"{name}: {type(layer).__name__} has an attribute of its own by that name"
            )
        _store(layer, name, value)
    like = layer.weight_hh_l0
    for names in _gain_names(layer):
        for role, name in names.items():
            size = like.shape[0] if role in GAINS else layer.hidden_size
            layer._parameters[name] = nn.Parameter(like.new_empty(size))
    reset_gains(layer)


def _store(layer: Any, name: str, value: Any) -> None:
    layer._options = (*dict.fromkeys([*(layer._options if layer._varied else ()), name]),)
    layer._varied = True
    if not isinstance(value, nn.Module):
        layer._modules.pop(name, None)
    value = float(value) if name in _RATES else value
    nn.Module.__setattr__(layer, name, value)


def set_if_option(layer: Any, name: str, value: Any) -> bool:
    """Returns False if the name is not meant as our option, but as an attribute of the user's."""
    is_ours = layer._varied and name in layer._options
    if not is_ours and _has_its_own(layer, name):
        return False
    is_rate = name in _RATES and layer._varied and is_number(value)
    if _in_a_method_of(layer) and not is_rate:
        if is_ours and value != getattr(layer, name):
            raise ValueError(
                f"{name}: {type(layer).__name__} gave its cell {getattr(layer, name)!r} by this "
                f"name, and now assigns {value!r} to it; give your own attribute another name"
            )
        return bool(is_ours)
    if not is_ours and name not in _FUNCTIONS and isinstance(value, (nn.Module, Tensor)):
        return False
    variant = variant_of(layer)._replace(**{name: value})
    _check(layer, variant)
    if variant.layer_norm and not hasattr(layer, "gain_hh_l0"):
        raise ValueError("layer_norm: it needs weights, so pass it when you make the layer")
    if layer._is_prepacked and changes(variant._replace(recurrent_dropout=0.0)):
        raise ValueError(f"cannot set {name} of a frozen layer: change the original and freeze it")
    if layer._varied or changes(variant):
        _store(layer, name, value)
    return True


def _has_its_own(layer: Any, name: str) -> bool:
    """Whether the layer has an attribute by this name that did not come from us."""
    holders = vars(layer), layer._modules, layer._parameters, layer._buffers
    is_overridden = not isinstance(inspect.getattr_static(type(layer), name), Default)
    return is_overridden or any(name in holder for holder in holders)


def _in_a_method_of(layer: Any) -> bool:
    """Whether a subclass's own code is running. What that assigns is the subclass's business."""
    own = [cls for cls in type(layer).__mro__ if not cls.__module__.startswith(_LIBRARIES)]
    methods = {name for cls in own for name in vars(cls)} - {"__setattr__"}
    frame = inspect.currentframe()
    while methods and (frame := frame and frame.f_back):
        code = frame.f_code
        first = code.co_varnames[0] if code.co_name in methods and code.co_argcount else None
        if first and frame.f_locals.get(first) is layer:
            return True
    return False


def _gain_names(layer: Any) -> list[dict[str, str]]:
    """By role, for each layer and direction."""
    roles = (LSTM_GAINS if layer.mode == "LSTM" else GAINS) if variant_of(layer).layer_norm else ()
    return [
        {role: f"{role}_l{index}{suffix}" for role in roles}
        for index in range(layer.num_layers)
        for suffix in ("", "_reverse")[: 1 + bool(layer.bidirectional)]
    ]


def gains_of(layer: Any) -> list[dict[str, Tensor]]:
    return [
        {role: getattr(layer, name) for role, name in names.items()} for names in _gain_names(layer)
    ]


def reset_gains(layer: Any) -> None:
    for gains in gains_of(layer):
        for role, gain in gains.items():
            nn.init.constant_(gain, 0 if role == "bias_c" else 1)


def changed_options(layer: Any) -> dict[str, Any]:
    own = {name: getattr(layer, name) for name in OUR_OPTIONS}
    return {n: v for n, v in own.items() if v != OUR_OPTIONS[n]} | changes(variant_of(layer))


def options_torch_lacks(layer: Any) -> dict[str, Any]:
    lacking = changed_options(layer)
    lacking.pop("algorithm", None)  # it never changes the function computed
    if layer.proj_size == layer.hidden_size:
        lacking["proj_size"] = layer.proj_size
    return lacking
