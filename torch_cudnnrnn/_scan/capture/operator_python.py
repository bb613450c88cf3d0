"""Guards the Python inside custom operators: their gradients, and kernels made of other operators.

A recording goes through that code, but Dynamo does not. So it may only read its arguments, and
constants and functions that can be found again by name.
"""

import builtins
import contextlib
import dis
import functools
import gc
import importlib.util
import sys
import sysconfig
import threading
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ..errors import NotNativeError, is_ours, is_users

_ABSENT = object()
_NOT_USERS = ("<eval_with_key>", "<frozen", sysconfig.get_path("stdlib"))
_CONSTANTS = (bool, int, float, complex, str, bytes, type(None), slice, torch.dtype, torch.device)
_PURE_PACKAGES = ("torch", "math", "operator", "_operator", "typing", "itertools", "builtins")
_IMPURE = ("print", "open", "input", "eval", "exec", "globals", "vars", "getattr", "setattr", "id")
_CHANGES = ("STORE_GLOBAL", "DELETE_GLOBAL")
_ENTRIES = ("_call", "gradients")  # our functions that run a step's operators and their gradients


def _is_users(code: types.CodeType) -> bool:
    file = code.co_filename
    return is_users(file) and (not file.startswith(_NOT_USERS) or "-packages" in file)


def _is_recorded(frame: Any) -> bool:
    """An operator's own kernel is called from a dispatch mode, and runs again at every step."""
    caller = frame
    while caller.f_back and is_users(caller.f_code.co_filename):
        caller = caller.f_back
    if caller.f_globals.get("__name__", "").startswith("torch.fx."):  # It draws progress bars.
        return False
    while frame and not is_ours(frame.f_code.co_filename):
        if frame.f_code.co_name in ("__del__", "<module>"):  # These happen to run meanwhile.
            return False
        frame = frame.f_back
    return bool(frame) and frame.f_code.co_name in _ENTRIES


def _is_constant(value: Any) -> bool:
    if isinstance(value, (tuple, frozenset)):
        return all(map(_is_constant, value))
    return isinstance(value, _CONSTANTS)


def _is_pure(value: Any) -> bool:
    name = value.__name__ if isinstance(value, types.ModuleType) else None
    package = str(name or getattr(value, "__module__", "")).partition(".")[0]
    return package in _PURE_PACKAGES and (bool(name) or callable(value))


def _is_argument(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        is_a_setting = isinstance(value, list) and not all(
            isinstance(item, (int, torch.Tensor, type(None))) for item in value
        )
        return not is_a_setting and all(map(_is_argument, value))
    kinds = torch.Tensor, torch.autograd.function.FunctionCtx, types.FunctionType, Iterator
    return isinstance(value, kinds) or _is_constant(value) or _is_pure(value)


class OperatorPython:
    def __init__(self) -> None:
        self._guards: dict[tuple[int, str], tuple[Mapping[str, Any], Any]] = {}
        self._seen: set[types.CodeType] = set()
        self._made_inside: set[types.CodeType] = set()
        self._is_collecting = False
        self._problem: NotNativeError | None = None

    def holds(self) -> bool:
        return all(
            (now := members.get(name, _ABSENT)) is old
            or (_is_constant(now) and repr(now) == repr(old))
            for (_, name), (members, old) in [*self._guards.items()]
        )

    def check_before_backward(self) -> None:
        if not self.holds():
            raise RuntimeError(
                "scan: a custom operator in the step reads a Python value that has changed since "
                "forward. Pass it as an argument, or change it after backward."
            )

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        if sys.getprofile() and sys.gettrace():
            raise NotNativeError("a profiler and a debugger hide its custom operators", quiet=True)
        hook = sys.settrace if sys.getprofile() else sys.setprofile
        thread = threading.get_ident()

        def note(when: str, phase: str, _: Any) -> None:
            """Finalizers and the collector's other callbacks are no part of the step."""
            if phase == when and threading.get_ident() == thread:
                self._is_collecting = phase == "start"

        first, last = functools.partial(note, "start"), functools.partial(note, "stop")
        gc.callbacks[:] = first, *gc.callbacks, last
        hook(self._see)
        try:
            yield
        finally:
            hook(None)
            gc.callbacks.remove(first)
            gc.callbacks.remove(last)
        if self._problem:
            raise self._problem.anew()
        if not self.holds():
            raise NotNativeError("a custom operator changes something outside itself")

    def _see(self, frame: types.FrameType, event: str, _: Any) -> None:
        code = frame.f_code
        if event != "call" or self._is_collecting or code in self._seen:
            return
        # Torch's dataclasses have code that lies in no file.
        is_torchs = str(frame.f_globals.get("__name__")).startswith("torch.")
        if is_torchs or not _is_users(code) or not _is_recorded(frame):
            return
        self._seen.add(code)
        self._made_inside.update(c for c in code.co_consts if isinstance(c, types.CodeType))
        if name := self._unguarded(frame):
            reason = f"the Python in a custom operator uses {name}, which scan cannot watch"
            self._problem = NotNativeError(reason, f"{code.co_filename}:{code.co_firstlineno}")

    def _unguarded(self, frame: types.FrameType) -> str | None:
        """Guards what the frame names. Returns the first name for which that is not enough."""
        code = frame.f_code
        if code not in self._made_inside:  # Otherwise it has only what its maker had.
            given = [name for name, value in frame.f_locals.items() if not _is_argument(value)]
            if names := [*code.co_freevars, *given]:
                return names[0]
        instructions = [
            each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"
        ]
        for i, instruction in enumerate(instructions):
            name, members = instruction.argval, frame.f_globals
            if instruction.opname == "IMPORT_NAME":
                relative, members = "." * instructions[i - 2].argval + name, sys.modules
                name = importlib.util.resolve_name(relative, frame.f_globals.get("__package__"))
            elif instruction.opname in _CHANGES:
                return str(name)
            elif instruction.opname != "LOAD_GLOBAL":
                continue
            if name in _IMPURE or not self._guard(members, name, code.co_names):
                return str(name)
        return None

    def _guard(self, members: Mapping[str, Any], name: str, names: tuple[str, ...]) -> bool:
        """Also guards the members by any of the `names`, if it is a module or a class."""
        value = members.get(name, _ABSENT)
        self._guards.setdefault((id(members), name), (members, value))
        if value is _ABSENT or _is_constant(value) or _is_pure(value):
            return value is not _ABSENT or hasattr(builtins, name)
        value = getattr(value, "__func__", value) if type(value) is staticmethod else value
        if isinstance(value, types.FunctionType):
            owners: Any = [value] * _is_users(value.__code__)
        elif isinstance(value, type):
            owners = [cls for cls in value.__mro__ if not _is_pure(cls)]
        else:
            owners = [value] * isinstance(value, types.ModuleType)
        others = tuple(other for other in names if other != name)
        return bool(owners) and all(
            self._guard(found, other, others)
            for found in map(vars, owners)
            for other in others
            if other in found
        )
