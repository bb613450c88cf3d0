"""What a step's Python depends on and Dynamo's guards leave out, among the objects that it read."""

import functools
import os
import random
import types
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from ..._core import private
from ..errors import NotNativeError, is_users
from .step_graph import StepGraph

_CACHE = type(functools.cache(len))
_MATERIALIZE = torch.autograd.function.FunctionCtx.set_materialize_grads.__code__
_MUTABLE_TYPE = 1 << 9  # the flag of a class that Python code has made
# The mapping itself would decode every variable at each comparison.
_VARIABLES = next(found for found in vars(os.environ).values() if type(found) is dict)


def is_users_code(thing: Any) -> bool:
    package = str(getattr(thing, "__module__", "")).partition(".")[0]
    return isinstance(thing, (types.FunctionType, type)) and package not in (
        "torch",
        "torch_cudnnrnn",
    )


def _place_of(function: Any) -> str:
    return f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}"


class Reads:
    """Collects the objects of interest while one step is traced."""

    def __init__(self) -> None:
        self.classes: set[type] = set()
        self.reads_environment = self.draws = False
        self._caches: list[Any] = []
        self._constants: list[Any] = []

    def see(self, value: Any) -> None:
        for cls in (*type(value).__mro__, *(value.__mro__ if type in type(value).__mro__ else ())):
            if cls.__flags__ & _MUTABLE_TYPE:
                self.classes.add(cls)
        self.reads_environment |= value is os.environ or value is os.getenv
        if type(value) in (types.MethodType, types.BuiltinMethodType):
            self.draws |= isinstance(value.__self__, random.Random)
        elif type(value) is _CACHE:
            self._caches.append(value)
        elif type(value) is types.FunctionType and private.is_marked_constant(value):
            self._constants.append(value)

    def check(self, graph: StepGraph, codes: Collection[types.CodeType]) -> None:
        """Raises if the graph would not do what the traced code does."""
        stack_traces = graph.stack_traces()
        if _MATERIALIZE in codes and (line := graph.custom_function_with_several_results()):
            raise NotNativeError("it asks for None in place of an unused result's gradient", line)
        for function in filter(is_users_code, self._constants):
            reason = f"{function.__name__} is marked constant, so a change would go unseen"
            raise NotNativeError(reason, _place_of(function))
        # Dynamo traces through a cache, and so would make a new tensor at each step.
        for function in self._caches:
            while function := getattr(function, "__wrapped__", None):
                code = getattr(function, "__code__", None)
                if code and is_users(code.co_filename) and f", in {code.co_name}\n" in stack_traces:
                    reason = f"{code.co_name} keeps a tensor in a cache"
                    raise NotNativeError(reason, _place_of(function))


class _Class(NamedTuple):
    members: Any  # its live dictionary
    size: int
    bases: tuple[type, ...]
    # Each traced method's name, the member by that name, its function and that one's code.
    methods: dict[str, tuple[Any, Any, types.CodeType]]


class Watched:
    """The classes and the environment that the graphs of one step's code were traced with."""

    def __init__(self) -> None:
        self._classes: dict[type, _Class] = {}
        self._environment: dict[Any, Any] | None = None

    def add(self, reads: Reads, codes: Collection[types.CodeType]) -> None:
        classes = dict(self._classes)  # Other threads may be going through the old one.
        for cls in reads.classes:
            methods = dict(classes[cls].methods) if cls in classes else {}
            for name, member in list(vars(cls).items()):
                for function in _functions_in(member):
                    if function.__code__ in codes:
                        methods[name] = member, function, function.__code__
            classes[cls] = _Class(vars(cls), len(vars(cls)), cls.__mro__, methods)
        self._classes = classes
        if reads.reads_environment:
            self._environment = dict(_VARIABLES)

    def have_changed(self) -> bool:
        for cls, (members, size, bases, methods) in self._classes.items():
            if len(members) != size or cls.__mro__ is not bases:
                return True
            for name, (member, function, code) in methods.items():
                if members.get(name) is not member or function.__code__ is not code:
                    return True
        return self._environment is not None and self._environment != _VARIABLES


def _functions_in(member: Any) -> Sequence[Any]:
    kind = type(member)
    if kind is property:
        member = member.fget
    elif kind in (staticmethod, classmethod):
        member = member.__func__
    return [member] if type(member) is types.FunctionType else []
