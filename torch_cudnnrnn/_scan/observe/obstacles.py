"""Finds all the obstacles in a step at once, in the user's words. A trace stops at the first."""

import inspect
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from ..._core.private import Onlooker, has_plain_storage, storage_identity, written_arguments
from ..errors import CHANGES_OUTSIDE, NotNativeError, is_users
from ..graph.nodes import flattened
from ..graph.operators import makes_a_shape_from_data, may_be_in_a_program, name_of
from ..graph.trial_noise import TrialNoise
from ..trees import FlatStep, Tensors

_READS = {"item", "tolist", "numpy", "__array__", "__float__", "__int__", "__index__", "__format__"}
_SYMBOLS = {"add_": "+=", "sub_": "-=", "mul_": "*=", "div_": "/=", "__setitem__": "an assignment"}
_SYMBOLS |= {"__getitem__": "indexing by a tensor"}


class _Operation(NamedTuple):
    op: Any
    reads: set[int]  # storages
    writes: set[int]
    words: str
    line: str


def _users_line() -> str:
    frame = inspect.currentframe()
    while frame and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


def _storages(value: Any) -> set[int]:
    return {storage_identity(item) for item in flattened(value) if has_plain_storage(item)}


class Obstacles:
    """Watches the first call of a step. In a `trial`, the step leaves tensors and noise alone."""

    def __init__(self, step: FlatStep, trial: bool) -> None:
        self._step, self._noise = step, TrialNoise() if trial else None
        self._has_run = self.has_dropped_a_write = False
        self._found: dict[str, NotNativeError] = {}
        self._operations: list[_Operation] = []
        self._alive: list[Any] = []  # so that no storage's identity is used twice
        self._owners: dict[int, str] = {}
        self._made: set[int] = set()
        self._varying: set[int] = set()
        self._words = self._line = ""

    def __call__(self, states: Tensors, xs: Tensors) -> tuple[Tensors, Tensors]:
        if self._has_run:
            return self._step(states, xs)
        self._has_run = True
        self._owners = dict.fromkeys(_storages(xs), "x") | dict.fromkeys(
            _storages(states), "the state"
        )
        self._varying = set(self._owners)
        with _Functions(self), _Operators(self):
            new, ys = self._step(states, xs)
        if states and states[0].is_cpu:
            self._look_at_the_cycle(_storages(states), _storages(new))
        self._alive.clear()
        return new, ys

    def beside(self, first: NotNativeError) -> NotNativeError:
        """Adds them to the problem that was met first, or words that one better."""
        found = [*self._found.values()]
        if all(other.line != first.line for other in found):
            found.insert(0, first)
        return NotNativeError("; ".join(map(str, found)), uncertain=first.uncertain)

    def _add(self, reason: str, line: str) -> None:
        self._found.setdefault(f"{reason} {line}", NotNativeError(reason, line))

    def enter(self, function: Any, args: Any) -> None:
        name, self._line = getattr(function, "__name__", ""), _users_line()
        self._words = _SYMBOLS.get(name, name.strip("_").replace("linalg_", "linalg."))
        if _storages(args[:1]) & self._varying:
            if name == "__bool__":
                self._add("it branches on a tensor's value", self._line)
            elif name in _READS:
                self._add(f"{self._words} takes a number from data into Python", self._line)

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        written = written_arguments(op, args, kwargs) if hasattr(op, "tags") else []
        outside = [t for t in written if _storages(t) - self._made]
        for tensor in outside:
            owner = self._owners.get(storage_identity(tensor))
            what = f"{CHANGES_OUTSIDE}: {owner}" if owner else CHANGES_OUTSIDE
            self._add(f"{self._words} {what}", self._line)
        if self._noise is None:
            result = op(*args, **kwargs)
        else:
            self.has_dropped_a_write |= bool(outside)
            copies = {id(tensor): tensor.clone() for tensor in outside}
            named = {key: copies.get(id(value), value) for key, value in kwargs.items()}
            result = self._noise.run(op, [copies.get(id(arg), arg) for arg in args], named)
        reads = _storages((args, tuple(kwargs.values())))
        if reads & self._varying and makes_a_shape_from_data(op, args):
            self._add(f"{self._words} makes a shape from data", self._line)
        self._alive += args, result
        self._made |= _storages(result) - reads
        self._varying |= _storages(result) if reads & self._varying else set()
        self._operations.append(_Operation(op, reads, _storages(result), self._words, self._line))
        return result

    def _look_at_the_cycle(self, states: set[int], new: set[int]) -> None:
        stateful = []
        for operation in self._operations:
            if operation.reads & states:
                stateful.append(operation)
                states = states | operation.writes
        on_cycle = []
        for operation in reversed(stateful):
            if operation.writes & new:
                on_cycle.append(operation)
                new = new | operation.reads
        for operation in reversed(on_cycle):
            words = operation.words or name_of(operation.op)
            is_told = any(
                p.line == operation.line and words in p.reason for p in self._found.values()
            )
            if (
                hasattr(operation.op, "tags")
                and not may_be_in_a_program(operation.op)
                and not is_told
            ):
                self._add(
                    f"on the state's cycle, {words} is not a native operation", operation.line
                )


class _Functions(torch.overrides.TorchFunctionMode):
    def __init__(self, obstacles: Obstacles) -> None:
        super().__init__()
        self._obstacles = obstacles

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not is_dynamo_compiling():  # The step may call compiled code.
            self._obstacles.enter(function, args)
        return function(*args, **(kwargs or {}))


class _Operators(Onlooker):
    def __init__(self, obstacles: Obstacles) -> None:
        super().__init__()
        self._obstacles = obstacles

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._obstacles.run(op, args, kwargs or {})
