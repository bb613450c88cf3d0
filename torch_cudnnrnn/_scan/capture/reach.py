"""Shows in a few microseconds that nothing a step can read has changed.

Dynamo's guards take longer than a frame's arithmetic, and far longer once its weights have emptied
the cache. This is the stricter test: where it fails, or cannot be made, the guards decide.
"""

import dis
import functools
import itertools
import operator
import types
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.frozen_tensors import precisions_of
from ..call import ScanCall
from ..errors import is_users
from .unguarded import MUTABLE_TYPE

_MOST_ITEMS = 256  # in a container, and so many containers in all
_CONSTANTS = (
    *(bool, int, float, complex, str, bytes, range, type(None), type(...)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType),
)
# With these, code reads what it does not name.
_REFLECTION = {"getattr", "vars", "globals", "attrgetter", "__dict__", "__getattr__"}
_OF_A_MODULE = {"_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks"}
_PLAIN_LOOK_UPS = object.__getattribute__, types.SimpleNamespace.__getattribute__
_OF_A_FUNCTION = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__")
_CONTENTS, _FORM = operator.attrgetter("cell_contents"), operator.attrgetter("shape", "dtype")


class _UnknownError(Exception):
    pass


def _has_only_its_dict(value: Any) -> bool:
    """A class in C may keep more, as `threading.local` does for each thread."""
    is_plain = type(value).__getattribute__ in _PLAIN_LOOK_UPS
    return is_plain and hasattr(value, "__dict__") and not getattr(value, "__slots__", ())


def _last_name(members: dict[str, Any]) -> str | None:
    """A new name comes last, and so shows even if another has gone."""
    return next(reversed(members), None)


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


@functools.lru_cache(1024)
def _globals_read_by(code: types.CodeType) -> list[str]:
    found = [i for inner in _nested(code) for i in dis.get_instructions(inner)]
    if any(i.opname == "IMPORT_NAME" for i in found):
        raise _UnknownError
    return [*{i.argval: None for i in found if i.opname == "LOAD_GLOBAL"}]


class Reach:
    """All that the traced `codes` can have read, starting from the step."""

    @classmethod
    def of(cls, step: Any, codes: Collection[types.CodeType]) -> "Reach | None":
        try:
            return cls(step, codes)
        except (_UnknownError, ValueError, RecursionError):  # An empty cell raises the second.
            return None

    def __init__(self, step: Any, codes: Collection[types.CodeType]) -> None:
        self._codes = {*codes}
        users = {code for code in codes if is_users(code.co_filename)}
        self._names = {name for code in codes for name in code.co_names}
        self._names |= {code.co_name for code in codes}
        self._names |= {c for code in users for c in code.co_consts if isinstance(c, str)}
        self._asks_for_names = any("hasattr" in code.co_names for code in users)
        self.seen: dict[int, Any] = {}
        self._views: list[Any] = []  # of the containers' items, which stay up to date
        self._cells: list[types.CellType] = []
        self._members: list[tuple[Any, str]] = []
        self._measured: dict[Any, list[Any]] = {}
        self._reached = {ScanCall.__new__.__code__}  # It is ours, but has no file.
        self._visit(step)
        if not users <= self._reached or any(_REFLECTION & {*code.co_names} for code in users):
            raise _UnknownError
        self._holders, self._keys = [h for h, _ in self._members], [k for _, k in self._members]
        self._objects, self._measures = [*self._each_object()], self._each_measure()

    def _each_object(self) -> Iterator[Any]:
        members = map(operator.getitem, self._holders, self._keys)
        return itertools.chain(members, map(_CONTENTS, self._cells), *self._views)

    def _each_measure(self) -> list[Any]:
        found = [torch.is_grad_enabled(), torch.get_default_dtype()]
        for measure, things in self._measured.items():
            found += map(measure, things)
        return found

    def is_unchanged(self) -> bool:
        try:
            if self._each_measure() != self._measures:
                return False
            return all(map(operator.is_, self._each_object(), self._objects))
        except (KeyError, ValueError, RuntimeError):  # A name, or a cell's content, has gone.
            return False

    def _measure(self, measure: Any, thing: Any) -> None:
        self._measured.setdefault(measure, []).append(thing)

    def _visit(self, value: Any) -> None:
        if isinstance(value, _CONSTANTS) or id(value) in self.seen:
            return
        self.seen[id(value)] = value
        for part in self._parts(value):
            self._visit(part)

    def _parts(self, value: Any) -> Iterator[Any]:
        """Takes note of what can change in the value itself, and yields what it leads to."""
        if isinstance(value, Tensor):
            if not any(precisions_of([value])):  # A frozen one has its witness.
                self._measure(_FORM, value)
            yield from self._parts_of_namespace(vars(value))
        elif isinstance(value, (dict, list, set, tuple, frozenset)):
            if not isinstance(value, (tuple, frozenset)):
                self._watch(value)
            yield from value.values() if isinstance(value, dict) else value
            yield type(value)
            yield getattr(value, "__dict__", None) or None
        elif isinstance(value, types.FunctionType):
            yield from self._parts_of_function(value)
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, (types.MethodType, types.BuiltinFunctionType)):
            yield getattr(value, "__func__", None)
            if not isinstance(value.__self__, types.ModuleType):
                yield value.__self__
        elif isinstance(value, (staticmethod, classmethod, property)):
            yield value.fget if isinstance(value, property) else value.__func__
        elif isinstance(value, types.ModuleType):
            yield from self._parts_of_namespace(vars(value))
        elif isinstance(value, type):
            for cls in value.__mro__:
                if cls.__flags__ & MUTABLE_TYPE and (cls is value or id(cls) not in self.seen):
                    self.seen[id(cls)] = cls
                    self._measure(len, vars(cls))
                    yield from self._named(vars(cls))
        elif _has_only_its_dict(value):
            self._measure(len, members := vars(value))
            self._measure(type, value)
            names = self._names | _OF_A_MODULE if isinstance(value, nn.Module) else self._names
            self._measure(_last_name, members)
            yield from (type(value), *self._named(members, names))
        else:
            raise _UnknownError

    def _watch(self, container: Any) -> None:
        if max(len(container), len(self._views)) > _MOST_ITEMS:
            raise _UnknownError
        self._measure(len, container)
        if container:
            self._views += (
                (container, container.values()) if isinstance(container, dict) else [container]
            )

    def _parts_of_namespace(self, members: dict[str, Any]) -> Iterator[Any]:
        if self._asks_for_names:
            self._measure(len, members)
        return self._named(members)

    def _named(self, members: Any, names: Any = None) -> Iterator[Any]:
        for name in (self._names if names is None else {*names}) & members.keys():
            self._members.append((members, name))
            yield members[name]

    def _parts_of_function(self, function: types.FunctionType) -> Iterator[Any]:
        """Only its identity matters unless Dynamo went into it."""
        code = function.__code__
        yield getattr(function, "__wrapped__", None)
        if code not in self._codes:
            return
        self._reached.update(_nested(code))
        for cell in function.__closure__ or ():
            self._cells.append(cell)
            yield cell.cell_contents
        if is_users(code.co_filename):
            self._measure(_OF_A_FUNCTION, function)
            yield from (function.__defaults__, function.__kwdefaults__, vars(function))
        if not str(function.__module__).startswith("torch_cudnnrnn."):
            yield from self._named(function.__globals__, _globals_read_by(code))
