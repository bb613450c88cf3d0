"""Finds code that runs with a layer's call and depends on its weights, which freezing removes.

It goes by the names that the code mentions, so it errs towards leaving a layer as it is.
"""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch import nn

from .._core.copying import globals_named_by

# These list what a module holds, which freezing changes.
_LISTINGS = {"parameters", "named_parameters", "buffers", "named_buffers", "state_dict"}
_FIRST_PARAMETER = "parameters(), for the first of them"
_BY_OTHER_NAMES = {"_parameters", "all_weights", "_flat_weights"}


def _words(code: CodeType) -> Iterator[str]:
    chain_follows = None  # the name before the attributes that are being read
    for instruction in dis.get_instructions(code):
        if instruction.opcode not in dis.hasname:
            continue
        name = instruction.argval
        # Code often asks for the first parameter, for its dtype and device alone.
        yield _FIRST_PARAMETER if name == "parameters" and chain_follows == "next" else name
        if name == "parameters" or (instruction.opname == "LOAD_GLOBAL" and name != "iter"):
            chain_follows = name
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words(constant)
        elif isinstance(constant, str):
            yield constant


def _users_code(function: Any) -> CodeType | None:
    function = function.fget if isinstance(function, property) else function
    while isinstance(function, functools.partial):
        function = function.func
    if not inspect.isroutine(function):
        function = getattr(type(function), "__call__", None)  # noqa: B004
    function = inspect.unwrap(function) if function else None
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    return None if package in ("torch", "torch_cudnnrnn") else getattr(function, "__code__", None)


def _words_in_a_call(module: nn.Module) -> set[str]:
    """Collects those of its forward, of its hooks, and of the methods that those mention."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    pending = ["forward", *(w for code in map(_users_code, hooks) if code for w in _words(code))]
    found: set[str] = set()
    while pending:
        if (word := pending.pop()) not in found:
            found.add(word)
            owners = (module, *type(module).__mro__)
            methods = [vars(owner)[word] for owner in owners if word in vars(owner)]
            pending += [w for code in map(_users_code, methods) if code for w in _words(code)]
    return found


def mentions_scan(module: nn.Module) -> bool:
    """Looks into the user's functions that its methods name, too."""
    words = _words_in_a_call(module)
    functions = [vars(cls)[word] for cls in type(module).__mro__ for word in words & {*vars(cls)}]
    seen = set()
    for function in functions:
        if (
            inspect.isfunction(function)
            and function not in seen
            and (code := _users_code(function))
        ):
            seen.add(function)
            words.update(_words(code))
            functions += globals_named_by(function).values()
    return "scan" in words


def use_of_weights(layer: nn.Module, names: list[str], model: nn.Module) -> str | None:
    """Says how the layer itself, or a module of the model that holds it, uses its weights."""
    for holder in model.modules():
        if not any(inner is layer for inner in holder.modules()):
            continue
        kind, replaced = type(holder).__name__, vars(holder).get("forward")
        if replaced and (holder is layer or inspect.isfunction(replaced)):
            return f"{kind}.forward was replaced, by something that may call the original"
        telling = {*names, *_BY_OTHER_NAMES, *_LISTINGS}
        recurrent = [m for m in holder.modules() if isinstance(m, (nn.RNNBase, nn.RNNCellBase))]
        if holder is layer or {*holder.parameters()} <= {
            p for m in recurrent for p in m.parameters()
        }:
            telling.add(_FIRST_PARAMETER)
        if any(child is layer for child in holder.children()):
            telling |= {"setattr", "register_parameter"}
        if used := telling & _words_in_a_call(holder):
            return f"a call of {kind} uses {min(used)}"
    return None
