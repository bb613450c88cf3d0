"""What Dynamo's guards and graph leave out, found in the Python code that it traced."""

import gc
import types
from collections.abc import Sequence
from typing import Any

from ..errors import NotNativeError, is_users

# A traced step would be told about stand-ins, which always need a gradient.
_QUESTIONS = ("requires_grad", "grad_fn", "is_leaf", "register_hook", "retain_grad")


class Methods:
    """Dynamo has no guard against a method that is replaced in its class, as a notebook may."""

    def __init__(self) -> None:
        self._seen: dict[Any, tuple[dict[str, Any], str, Any, Any, types.CodeType]] = {}

    def have_changed(self) -> bool:
        return any(
            members.get(name) is not member or function.__code__ is not code
            for members, name, member, function, code in list(self._seen.values())
        )

    def watch(self, functions: Sequence[Any], holders: Sequence[Any]) -> None:
        traced = set(functions)
        of_classes = [h for h in holders if "__module__" in h and "__qualname__" not in h]
        for members in of_classes:
            for name, member in list(members.items()):
                function = getattr(member, "__func__", None) or getattr(member, "fget", member)
                if isinstance(function, types.FunctionType) and function in traced:
                    seen = members, name, member, function, function.__code__
                    self._seen[id(members), name] = seen


def inspect_code(codes: Sequence[types.CodeType], stack_traces: str, methods: Methods) -> None:
    """Raises if the graph would not do what the code does. `stack_traces` are its operations'."""
    own = [code for code in codes if is_users(code.co_filename)]
    for code in own:
        for name in _QUESTIONS:
            if name in code.co_names and code.co_name != "backward":
                raise NotNativeError(f"it uses {name}", f"{code.co_filename}:{code.co_firstlineno}")
    watched = [*own, *[code for code in codes if code.co_name == "forward"]]
    functions = [f for f in gc.get_referrers(*watched) if isinstance(f, types.FunctionType)]
    referrers = gc.get_referrers(*functions)
    wrappers = [r for r in referrers if isinstance(r, (staticmethod, classmethod, property))]
    holders = [
        r
        for r in (*referrers, *(gc.get_referrers(*wrappers) if wrappers else ()))
        if type(r) is dict
    ]
    methods.watch(functions, holders)
    for members in holders:
        if "cache_parameters" in members and (cached := members.get("__wrapped__")) in functions:
            code = cached.__code__
            if f", in {code.co_name}\n" in stack_traces:
                line = f"{code.co_filename}:{code.co_firstlineno}"
                raise NotNativeError(f"{code.co_name} keeps a tensor in a cache", line)
