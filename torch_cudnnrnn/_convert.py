"""Swaps torch.nn's layers and cells for ours, and back.

A module changes class and stays the same object, so its parameters, hooks, ties and flags, and
every reference to it, carry on.
"""

import dis
import inspect
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any, TypeVar

from torch import nn

from ._frontend import conversion
from ._frontend.options import OUR_OPTIONS
from ._frontend.weights import has_substituted_weights

Model = TypeVar("Model", bound=nn.Module)
# Torch's forward calls these and ours does not, so overriding one would silently stop mattering.
_BYPASSED = (
    *("permute_hidden", "check_input", "check_forward_args", "check_hidden_size"),
    *("get_expected_hidden_size", "get_expected_cell_size"),
    *("_init_flat_weights", "_update_flat_weights", "_weights_have_changed"),
)
_ADVICE = "torch_cudnnrnn.accelerate() reaches torch's kernels wherever they are called"


def named_modules(model: nn.Module) -> dict[str, Any]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    return dict(model.named_modules())


def _code_of(cls: type) -> Iterator[CodeType]:
    """Yields the code of its own methods, and of the functions within them."""
    functions = [inspect.unwrap(f) for f in vars(cls).values() if inspect.isfunction(f)]
    pending = [function.__code__ for function in functions if inspect.isfunction(function)]
    while pending:
        yield (code := pending.pop())
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def _calls_super_on_its_own_class(code: CodeType) -> bool:
    """super(type(self), self) never ends in a class derived from this one."""
    words = [instruction.argval for instruction in dis.get_instructions(code)]
    following = [words[i + 1 : i + 3] for i, word in enumerate(words) if word == "super"]
    return any(pair in (["type", "self"], ["self", "__class__"]) for pair in following)


def _subclass_obstacle(cls: type, base: type) -> str | None:
    for own in cls.__mro__[: cls.__mro__.index(base)]:
        uses = [set(code.co_names) for code in _code_of(own)]
        if "forward" in vars(own) and not any({"super", "forward"} <= names for names in uses):
            return f"{own.__name__}.forward does not call super().forward"
        if any(map(_calls_super_on_its_own_class, _code_of(own))):
            return f"{own.__name__} passes super the class of self"
        if issubclass(base, nn.RNNBase) and any("_flat_weights" in names for names in uses):
            return f"{own.__name__} uses _flat_weights, which our forward does not read"
    return None


def _layer_obstacle(layer: nn.RNNBase, base: type) -> str | None:
    order = type(layer).__mro__
    if (following := order[order.index(base) + 1]) is not nn.RNNBase:
        return f"{following.__name__} lies between {base.__name__} and RNNBase"
    for name in _BYPASSED:
        if name in vars(layer) or getattr(type(layer), name, None) is not getattr(base, name, None):
            return f"it overrides {name}, which our forward does not call"
    for name in OUR_OPTIONS:
        if hasattr(layer, name):
            return f"it has an attribute {name}, which our layer would take for its option"
    if str(layer.mode).partition("_")[0] != base.__name__:
        return f"its mode is {layer.mode!r}"
    if has_substituted_weights(layer):
        return "its _flat_weights were written to, and our forward does not read them"
    return None


def obstacle(module: nn.Module) -> str | None:
    """Says why a recurrent module that is not ours must stay as it is."""
    cls = conversion.own_class(module)
    base = conversion.torch_base(cls)
    if base is None:
        if hasattr(module, "original_name"):
            return "it is TorchScript"
        return "it does not derive from one of torch.nn's three layers and three cells"
    if isinstance(module, nn.RNNBase) and (reason := _layer_obstacle(module, base)):
        return reason
    return _subclass_obstacle(cls, base)


def convert(model: Model) -> Model:
    """Turns torch.nn's recurrent layers and cells into ours, in place, subclasses included.

    Warns of each one that it leaves as it is, and if there is none.
    """
    recurrent = {name: m for name, m in named_modules(model).items() if conversion.is_recurrent(m)}
    if not recurrent:
        found_none = f"convert found no recurrent layer or cell in {type(model).__name__}"
        warnings.warn(f"{found_none}. {_ADVICE}.", stacklevel=2)
    for name, module in recurrent.items():
        if isinstance(module, conversion.Twinned):
            continue
        reason = obstacle(module)
        if reason is None:
            try:
                conversion.become_ours(module)
            except Exception as error:  # from its metaclass or __init_subclass__
                reason = f"its class cannot be derived from ({error})"
        if reason:
            kind = getattr(module, "original_name", type(module).__name__)
            skipped = f"convert skipped {name or 'the model'} ({kind}): {reason}"
            warnings.warn(f"{skipped}. {_ADVICE}.", stacklevel=2)
    return model


def revert(model: Model) -> Model:
    """Undoes `convert`. Changes nothing if any layer is one that torch.nn cannot express."""
    ours = {
        name: m for name, m in named_modules(model).items() if isinstance(m, conversion.Twinned)
    }
    for name, module in ours.items():
        conversion.check_revertible(module, f"revert {name or 'the layer'}")
    for module in ours.values():
        conversion.become_torchs(module)
    return model
