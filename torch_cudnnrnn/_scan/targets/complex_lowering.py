"""Applies the rules for pairs to a node with complex numbers in it."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from ..graph.nodes import Node, flattened, map_nodes
from ..program.pairs import RULES, Pair, as_pair
from ..program.values import UnsupportedError, Value

_ALSO_LINEAR = {"sum": ((0,),), "constant_pad_nd": ((0,),), "index": ((0,),), "gather": ((0,),)}


def has_complex(node: Node) -> bool:
    return any(each.dtype is not None and each.dtype.is_complex for each in (node, *node.inputs))


def lower_complex(node: Node, value_of: Callable[[Node], Any]) -> Any:
    is_inexact = node.dtype is not None and (node.dtype.is_complex or node.dtype.is_floating_point)
    if not is_inexact or any(used.shape is None for used in node.inputs):
        raise UnsupportedError("is not native for complex numbers")
    real = node.dtype.to_real()

    def operand(used: Node) -> Any:
        is_flags = any(used is node.args[i] for i in node.row.conditions)
        is_index = node.name in ("index", "gather", "index_select") and used is not node.args[0]
        return (
            value_of(used) if is_flags or is_index or 0 in used.shape else value_of(used).to(real)
        )

    if (whole := _whole_part(node, value_of)) is not None:
        return whole
    args, rule = map_nodes(node.args, operand), RULES.get(node.name)
    if rule is None:
        return _on_each_part(node, args)
    try:
        inspect.signature(rule).bind(*args, **node.kwargs)
    except TypeError:
        raise UnsupportedError("is not native with these arguments") from None
    found = rule(*args, **node.kwargs)
    return found.real if isinstance(found, Pair) and not node.dtype.is_complex else found


def _whole_part(node: Node, value_of: Callable[[Node], Any]) -> Any:
    """The gradient of `.real` would be interleaved with zeros, and then multiply those."""
    source = node.args[0] if node.name == "view_as_complex" else node
    while source is not node and source.name == "clone":
        source = source.args[0]
    if source is node or source.name != "select_backward" or source.args[3] != 0:
        return None
    return Pair(value_of(source.args[0])) if source.args[2] in (-1, len(node.shape)) else None


def part_of(node: Node, value_of: Callable[[Node], Any]) -> Value | None:
    """Serves `.real` and `.imag` without the other part, which may then not be computed at all."""
    if node.name != "select" or (pairs := node.args[0]).name != "view_as_real":
        return None
    if node.args[1] not in (-1, len(node.shape)):
        return None
    return value_of(pairs.args[0]).parts[node.args[2]]  # type: ignore[no-any-return]


def _on_each_part(node: Node, args: Any) -> Pair:
    groups = node.row.linear or _ALSO_LINEAR.get(node.name, ())
    positions = {i for i, arg in enumerate(args) if any(type(a) is Pair for a in flattened(arg))}
    group = next((group for group in groups if positions <= set(group)), None)
    pads_with_a_number = node.name == "constant_pad_nd" and any(args[2:])
    if group is None or node.row.lower is None or pads_with_a_number:
        raise UnsupportedError("is not native for complex numbers")
    options = {key: value for key, value in node.kwargs.items() if type(value) is not torch.dtype}

    def on_part(index: int) -> Value:
        def part(operand: Any) -> Any:
            if isinstance(operand, tuple):
                return tuple(map(part, operand))
            return None if operand is None else as_pair(operand).parts[index]

        given = [part(arg) if i in group else arg for i, arg in enumerate(args)]
        return node.row.lower(*given, **options)  # type: ignore[misc,no-any-return]

    pairs = [arg for arg in flattened(args) if isinstance(arg, Pair)]
    return Pair(on_part(0), None if all(pair.imag is None for pair in pairs) else on_part(1))
