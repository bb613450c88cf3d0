"""Nested tuples, lists, dicts and dataclasses of tensors. Dynamo traces these functions."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

Tensors = Sequence[Tensor]
# A step on the leaves: from the states and one step's inputs to the new states and the outputs.
FlatStep = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]


def fields_of(tree: Any) -> dict[str, Any] | None:
    """Gives a dataclass as a dict."""
    if tree is None or not hasattr(type(tree), "__dataclass_fields__"):
        return None
    names = [field.name for field in dataclasses.fields(tree) if hasattr(tree, field.name)]
    return {name: getattr(tree, name) for name in names}


def _record_like(template: Any, fields: dict[str, Any]) -> Any:
    """Its constructor might compute with them, or set some anew."""
    record = object.__new__(type(template))
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record


def is_flat(tree: Any) -> bool:
    return type(tree) is tuple and all(isinstance(branch, Tensor) for branch in tree)


def with_numbers_replaced(tree: Any, replace: Callable[[Any], Tensor]) -> Any:
    if isinstance(tree, (bool, int, float, complex)):
        return replace(tree)
    if isinstance(tree, (tuple, list)):
        return _sequence_like(tree, [with_numbers_replaced(branch, replace) for branch in tree])
    if (named := tree if isinstance(tree, dict) else fields_of(tree)) is None:
        return tree
    found = {key: with_numbers_replaced(branch, replace) for key, branch in named.items()}
    return found if isinstance(tree, dict) else _record_like(tree, found)


def has_numbers(tree: Any) -> bool:
    if isinstance(tree, Tensor) or tree is None:
        return False
    if isinstance(tree, (tuple, list)):
        return any(has_numbers(branch) for branch in tree)
    if (named := tree if isinstance(tree, dict) else fields_of(tree)) is None:
        return isinstance(tree, (bool, int, float, complex))
    return any(has_numbers(branch) for branch in named.values())


def _sequence_like(template: Any, branches: list[Any]) -> Any:
    kind: Any = type(template)
    return kind(*branches) if hasattr(template, "_fields") else kind(branches)


def leaves(name: str, tree: Any) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    if tree is None:
        return []
    if not isinstance(tree, (tuple, list, dict)):
        if (fields := fields_of(tree)) is not None:
            return leaves(name, fields)
        raise TypeError(
            f"{name}: expected tensors, alone or in tuples, lists, dicts and dataclasses, "
            f"got {type(tree).__name__}"
        )
    found = []
    for branch in tree.values() if isinstance(tree, dict) else tree:
        found += leaves(name, branch)
    return found


def rebuild(template: Any, given: Iterator[Any]) -> Any:
    """The template's structure around other leaves."""
    if isinstance(template, (tuple, list)):
        return _sequence_like(template, [rebuild(branch, given) for branch in template])
    if isinstance(template, dict):
        return {key: rebuild(branch, given) for key, branch in template.items()}
    if not isinstance(template, Tensor) and (fields := fields_of(template)) is not None:
        return _record_like(template, rebuild(fields, given))
    return None if template is None else next(given)


def leaves_like(name: str, template: Any, tree: Any) -> list[Tensor]:
    """The leaves of `tree` in the template's order, since a dict's keys may come in any."""
    if not same_structure(template, tree):
        raise TypeError(
            f"{name}: expected the structure {describe(template)} at every step, "
            f"got {describe(tree)}"
        )
    return _ordered_leaves(template, tree)


def same_structure(template: Any, tree: Any) -> bool:
    if isinstance(template, dict):
        return (
            isinstance(tree, dict)
            and len(tree) == len(template)
            and all(key in tree and same_structure(template[key], tree[key]) for key in template)
        )
    if isinstance(template, (tuple, list)):
        return (
            isinstance(tree, (tuple, list))
            and len(tree) == len(template)
            and all(same_structure(template[i], tree[i]) for i in range(len(tree)))
        )
    if not isinstance(template, Tensor) and (fields := fields_of(template)) is not None:
        return type(tree) is type(template) and same_structure(fields, fields_of(tree))
    return tree is None if template is None else isinstance(tree, Tensor)


def _ordered_leaves(template: Any, tree: Any) -> list[Tensor]:
    if not isinstance(template, (tuple, list, dict)):
        if not isinstance(template, Tensor) and (fields := fields_of(template)) is not None:
            return _ordered_leaves(fields, fields_of(tree))
        return [] if template is None else [tree]
    found = []
    for key in template if isinstance(template, dict) else range(len(template)):
        found += _ordered_leaves(template[key], tree[key])
    return found


def describe(tree: Any) -> str:
    if isinstance(tree, dict):
        return "{" + ", ".join([f"{key!r}: {describe(tree[key])}" for key in tree]) + "}"
    if isinstance(tree, (tuple, list)):
        inside = ", ".join([describe(branch) for branch in tree])
        return f"[{inside}]" if isinstance(tree, list) else f"({inside})"
    if tree is None:
        return "None"
    return "Tensor" if isinstance(tree, Tensor) else type(tree).__name__


def signature(tree: Any, first_dim: int = 0) -> Any:
    """Hashable, and equal for trees that differ only in values and in their leading dimensions."""
    if isinstance(tree, Tensor):
        return tree.shape[first_dim:] if first_dim else tree.shape, tree.dtype, tree.device
    if isinstance(tree, dict):
        return dict, *[(key, signature(branch, first_dim)) for key, branch in tree.items()]
    if not isinstance(tree, (tuple, list)) and tree is not None:
        return type(tree), signature(fields_of(tree), first_dim)
    return type(tree), *[signature(branch, first_dim) for branch in tree or ()]
