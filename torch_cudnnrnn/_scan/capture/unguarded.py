"""What a step's Python depends on and Dynamo's guards leave out, among the objects that it read."""

import functools
import operator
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
_BASES = operator.attrgetter("__bases__")
MUTABLE_TYPE = 1 << 9  # the flag of a class that Python code has made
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
        self.modules: set[types.ModuleType] = set()  # Dynamo does not guard that one lacks a name.
        self.reads_environment = self.draws = False
        self._caches: list[Any] = []
        self._constants: list[Any] = []

    def see(self, value: Any) -> None:
        for cls in (*type(value).__mro__, *(value.__mro__ if type in type(value).__mro__ else ())):
            if cls.__flags__ & MUTABLE_TYPE:
                self.classes.add(cls)
        self.reads_environment |= value is os.environ or value is os.getenv
        if type(value) is types.ModuleType:
            self.modules.add(value)
        elif type(value) in (types.MethodType, types.BuiltinMethodType):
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


class _Method(NamedTuple):
    members: Any  # its class's live dictionary
    name: str
    member: Any
    function: Any
    code: types.CodeType


class Watched:
    """The classes and the environment that the graphs of one step's code were traced with."""

    def __init__(self) -> None:
        self._classes: set[type] = set()
        self._modules: set[types.ModuleType] = set()
        self._methods: dict[tuple[type, str], _Method] = {}
        # Other threads read this while a trace adds to it, so it is replaced as a whole.
        self._seen: tuple[Any, ...] = [], [], [], [], [], None

    def add(self, reads: Reads, codes: Collection[types.CodeType]) -> None:
        for cls in filter(_may_be_changed, reads.classes):
            self._classes.add(cls)
            for name, member in list(vars(cls).items()):
                for function in _functions_in(member):
                    if (code := function.__code__) in codes:
                        self._methods[cls, name] = _Method(vars(cls), name, member, function, code)
        if any("hasattr" in code.co_names and is_users(code.co_filename) for code in codes):
            self._modules |= {m for m in reads.modules if m.__name__.partition(".")[0] != "torch"}
        classes = list(self._classes)
        members, bases = [*map(vars, (*classes, *self._modules))], [*map(_BASES, classes)]
        variables = dict(_VARIABLES) if reads.reads_environment else self._seen[-1]
        methods = [*self._methods.values()]
        self._seen = members, [*map(len, members)], classes, bases, methods, variables

    def have_changed(self) -> bool:
        members, sizes, classes, bases, methods, variables = self._seen
        if [*map(len, members)] != sizes or [*map(_BASES, classes)] != bases:
            return True
        for found, name, member, function, code in methods:
            if found.get(name) is not member or function.__code__ is not code:
                return True
        return variables is not None and variables != _VARIABLES


def _may_be_changed(cls: type) -> bool:
    """Nobody adds methods to the machinery that a trace passes through."""
    return not cls.__module__.startswith(("torch._", "torch_cudnnrnn._scan", "abc"))


def _functions_in(member: Any) -> Sequence[Any]:
    kind = type(member)
    if kind is property:
        member = member.fget
    elif kind in (staticmethod, classmethod):
        member = member.__func__
    return [member] if type(member) is types.FunctionType else []
