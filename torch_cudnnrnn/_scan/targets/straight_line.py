"""Turns nodes into one Python function with a line for each, since on a GPU the host's time for an
operation is all that a small step costs. The text holds only names that are made up here."""

import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..graph.nodes import Node, flattened
from ..sizes import Sizes, resolved

# These take their operator's arguments as they are, and parse them in half the time.
_BINDINGS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(torch, name)
        for name in "add sub mul div neg abs addcmul lerp exp log sqrt rsqrt sigmoid tanh relu "  # noqa: SIM905
        "maximum minimum where lt le gt ge eq ne mm bmm addmm cat stack permute reshape select "
        "sum amax logsumexp native_layer_norm".split()
    },
    "expand": Tensor.expand,
}
_ARITHMETIC = ("add", "sub", "mul", "div")
_EXACT_WITH_NUMBERS = (torch.float32, torch.float64)  # half precision takes them as float32


class Call(NamedTuple):
    """A line that is no node. Its function gets the sizes and the inputs, and gives the results."""

    function: Callable[..., Sequence[Any]]
    inputs: Sequence[Hashable]
    results: Sequence[Hashable]


def _is_piece(line: Any) -> bool:
    """Whether it is a slice that `split` could make."""
    if not isinstance(line, Node) or line.name != "slice":
        return False
    if len(line.args) < 3 or line.args[4:] not in ((), (1,)):
        return False
    whole, dim, start = line.args[:3]
    return all(type(n) is int and n >= 0 for n in (dim, start, whole.shape[dim], line.shape[dim]))


def _with_splits(lines: Sequence[Node | Call]) -> list[Node | Call]:
    """Slices that cover a tensor are made together, as the user's `chunk` made them."""
    siblings: dict[Any, list[Node]] = {}
    for line in filter(_is_piece, lines):
        siblings.setdefault(line.args[:2], []).append(line)  # type: ignore[union-attr, arg-type]
    replaced: dict[Any, Call | None] = {}
    for (whole, dim), found in siblings.items():
        pieces = sorted(found, key=lambda piece: piece.args[2])
        lengths = [piece.shape[dim] for piece in pieces]
        starts = [sum(lengths[:i]) for i in range(len(pieces) + 1)]
        if len(pieces) > 1 and starts == [*[piece.args[2] for piece in pieces], whole.shape[dim]]:
            replaced |= dict.fromkeys(found)
            replaced[found[0]] = Call(_splitting(lengths, dim), [whole], pieces)
    kept = [replaced.get(line, line) if isinstance(line, Node) else line for line in lines]
    return [line for line in kept if line is not None]


def _splitting(lengths: list[int], dim: int) -> Callable[..., Sequence[Tensor]]:
    return lambda sizes, whole: torch.split_with_sizes(whole, lengths, dim)


class StraightLine:
    def __init__(
        self, given: Sequence[Hashable], lines: Sequence[Node | Call], wanted: Sequence[Hashable]
    ) -> None:
        self._names: dict[Hashable, str] = {}
        self._constants: dict[str, Any] = {}
        head = f"def step({self._listed(given)}):"
        body = [*map(self._line, _with_splits(lines)), f"return ({self._listed(wanted)})"]
        scope: dict[str, Any] = {}
        exec("\n    ".join([head, *body]), scope)
        self._code = scope["step"].__code__
        self._latest: tuple[Sizes | None, Any] = None, None

    def at(self, sizes: Sizes) -> Callable[..., tuple[Any, ...]]:
        if (latest := self._latest)[0] != sizes:
            scope = {name: resolved(value, sizes) for name, value in self._constants.items()}
            latest = self._latest = sizes, types.FunctionType(self._code, scope | {"sizes": sizes})
        return latest[1]  # type: ignore[no-any-return]

    def _listed(self, keys: Sequence[Hashable]) -> str:
        return "".join(f"{self._names.setdefault(key, f'v{len(self._names)}')}, " for key in keys)

    def _argument(self, value: Any) -> str:
        if isinstance(value, Node):
            return self._names[value]
        if any(isinstance(item, Node) for item in flattened(value)):
            return f"({''.join(f'{self._argument(item)}, ' for item in value)})"
        self._constants[name := f"c{len(self._constants)}"] = value
        return name

    def _line(self, line: Node | Call) -> str:
        if isinstance(line, Call):
            call = f"{self._argument(line.function)}(sizes, {self._listed(line.inputs)})"
            return f"({self._listed(line.results)}) = {call}"
        if line.name == "getitem":
            call = f"{self._names[line.args[0]]}[{self._argument(line.args[1])}]"
        elif line.strides or isinstance(line.op, str):
            call = f"{self._argument(_evaluating(line))}(sizes, {self._listed(line.inputs)})"
        else:
            function, args = _quickest(line)
            named = [": ".join(map(self._argument, pair)) for pair in line.kwargs.items()]
            given = [*map(self._argument, args), *[f"**{{{pair}}}" for pair in named]]
            call = f"{self._argument(function)}({', '.join(given)})"
        return f"{self._listed([line])[:-2]} = {call}"


def _evaluating(node: Node) -> Callable[..., Any]:
    return lambda sizes, *inputs: node.evaluate(
        dict(zip(node.inputs, inputs, strict=True)).__getitem__, sizes
    )


def _quickest(node: Node) -> tuple[Callable[..., Any], Sequence[Any]]:
    """A function that does what the node's operator does, and its positional arguments."""
    is_arithmetic = node.name in _ARITHMETIC
    if node.name not in _BINDINGS or node.kwargs or (is_arithmetic and len(node.args) != 2):
        return node.op.op, node.args
    if is_arithmetic and type(number := node.args[1]) in (int, float):
        # Torch would make a tensor of the number, and convert it, at every step.
        x = node.args[0]
        if isinstance(x, Node) and x.dtype is node.dtype and x.dtype in _EXACT_WITH_NUMBERS:
            return _BINDINGS[node.name], (x, torch.tensor(number, dtype=x.dtype, device="cpu"))
    return _BINDINGS[node.name], node.args
