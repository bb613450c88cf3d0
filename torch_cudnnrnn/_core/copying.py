"""A deep copy that cannot lead back to the original.

`copy.deepcopy` shares functions and weak references, so a copied model would still run the
original's layers through a lambda. It also refuses a tensor with a history, such as a kept state.
"""

import contextlib
import copy
import dataclasses
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from types import CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any, TypeVar

from torch import Tensor, nn

Thing = TypeVar("Thing")
_REBOUND = (weakref.ref, MethodType)


def independent_copy(
    root: Thing, belongs: Callable[[Any], bool], shares: Callable[[Any], bool] = lambda _: False
) -> Thing:
    """A function is copied too if it leads to something that `belongs` to the original.

    The copy `shares` the tensors for which that is true.
    """
    found, leading = _explore(root, belongs)
    for value in found:
        if any(id(method) in leading for method in _local_methods(value)):
            raise ValueError(
                f"cannot copy the model: a method of {type(value).__name__} closes over one of its "
                "modules or tensors. Make that an attribute instead."
            )
    memo: dict[int, Any] = {id(value): value for value in found if shares(value)}
    for value in found:
        if isinstance(value, Tensor) and not value.is_leaf:
            memo[id(value)] = value.detach().clone()
        elif isinstance(value, CellType) and id(value) in leading:
            memo[id(value)] = CellType()
    functions = [f for f in found if isinstance(f, FunctionType) and id(f) in leading]
    for function in functions:
        memo[id(function)] = _hollow_copy(function, memo, leading)

    def copied(value: Any) -> Any:
        if isinstance(value, MethodType) and id(value) in leading:
            return MethodType(copied(value.__func__), copied(value.__self__))
        if isinstance(value, weakref.ref) and id(value) in leading:
            return weakref.ref(copied(value()))
        return copy.deepcopy(value, memo) if id(value) in leading else value

    made = copy.deepcopy(root, memo)
    for value in found:
        if id(value) not in leading or id(value) not in memo:
            continue
        twin = memo[id(value)]
        if isinstance(value, CellType):
            twin.cell_contents = copied(value.cell_contents)
        elif isinstance(value, FunctionType):
            twin.__defaults__ = (*map(copied, value.__defaults__ or ()),) or None
            twin.__kwdefaults__ = {k: copied(v) for k, v in (value.__kwdefaults__ or {}).items()}
            vars(twin).update({k: copied(v) for k, v in vars(value).items()})
            named = _named_globals(value)
            twin.__globals__.update({k: copied(v) for k, v in named.items() if id(v) in leading})
        elif isinstance(value, nn.Module):
            references = {k: v for k, v in vars(value).items() if type(v) in _REBOUND}
            vars(twin).update({k: copied(v) for k, v in references.items()})
    return made


def _hollow_copy(function: FunctionType, memo: dict[int, Any], leading: set[int]) -> FunctionType:
    cells = tuple(memo.get(id(cell), cell) for cell in function.__closure__ or ())
    names_ours = any(id(value) in leading for value in _named_globals(function).values())
    namespace = dict(function.__globals__) if names_ours else function.__globals__
    return FunctionType(function.__code__, namespace, function.__name__, None, cells)


def _named_globals(function: FunctionType) -> dict[str, Any]:
    """Other globals are not followed, since they lead to all of the program."""
    return {
        name: value
        for name, value in globals_named_by(function).items()
        if isinstance(value, (nn.Module, Tensor)) or is_helper_of(value, function)
    }


def globals_named_by(function: FunctionType) -> dict[str, Any]:
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return {name: function.__globals__.get(name) for code in codes for name in code.co_names}


def is_helper_of(value: Any, function: FunctionType) -> bool:
    return isinstance(value, FunctionType) and value.__globals__ is function.__globals__


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, (tuple, list, set)):
        return value
    if isinstance(value, FunctionType):
        defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        return *(value.__closure__ or ()), *defaults, vars(value), *_named_globals(value).values()
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if type(value) is weakref.ref:
        return [value()]
    if isinstance(value, CellType):
        with contextlib.suppress(ValueError):  # The cell is empty.
            return [value.cell_contents]
    is_record = isinstance(value, (nn.Module, SimpleNamespace)) or dataclasses.is_dataclass(value)
    members = (
        getattr(value, "__dict__", None) if is_record and not isinstance(value, type) else None
    )
    return members, *_local_methods(value)


def _local_methods(value: Any) -> list[Any]:
    """A class that a function made may close over anything, and a copy has the same class."""
    local = [cls for cls in type(value).__mro__ if "<locals>" in cls.__qualname__]
    members = [member for cls in local for member in vars(cls).values()]
    return [cell for m in members if isinstance(m, FunctionType) for cell in m.__closure__ or ()]


def held_by(root: Any) -> list[Any]:
    return _explore(root, lambda _: False)[0]


def _explore(root: Any, belongs: Callable[[Any], bool]) -> tuple[list[Any], set[int]]:
    """Returns all that the root holds, and the ids of what leads to something that `belongs`."""
    found, holders, pending = {id(root): root}, defaultdict(list), [root]
    while pending:
        holder = pending.pop()
        for part in _parts(holder):
            holders[id(part)].append(id(holder))
            if id(part) not in found:
                found[id(part)] = part
                pending.append(part)
    leading, waiting = set(), [key for key, value in found.items() if belongs(value)]
    while waiting:
        if (key := waiting.pop()) not in leading:
            leading.add(key)
            waiting += holders[key]
    return [*found.values()], leading


def for_a_trial(thing: Any) -> Any:
    """Gives a copy that shares only the parameters, or None if it holds something like a lock."""
    try:
        return independent_copy(
            thing, lambda v: isinstance(v, (nn.Module, Tensor)), lambda v: type(v) is nn.Parameter
        )
    except Exception:
        return None
