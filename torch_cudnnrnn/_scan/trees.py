"""Nested tuples, lists and dicts of tensors. Dynamo traces these functions."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

Tensors = Sequence[Tensor]
# A step on the leaves: from the states and one step's inputs to the new states and the outputs.
FlatStep = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]


def leaves(name: str, tree: Any) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    if tree is None:
        return []
    if not isinstance(tree, (tuple, list, dict)):
        raise TypeError(
            f"{name}: expected tensors, alone or in tuples, lists and dicts, "
            f"got {type(tree).__name__}"
        )
    found = []
    for branch in tree.values() if isinstance(tree, dict) else tree:
        found += leaves(name, branch)
    return found


def rebuild(template: Any, given: Iterator[Any]) -> Any:
    """The template's structure around other leaves."""
    if isinstance(template, (tuple, list)):
        branches = [rebuild(branch, given) for branch in template]
        kind: Any = type(template)
        return kind(*branches) if hasattr(template, "_fields") else kind(branches)
    if isinstance(template, dict):
        return {key: rebuild(branch, given) for key, branch in template.items()}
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
    return tree is None if template is None else isinstance(tree, Tensor)


def _ordered_leaves(template: Any, tree: Any) -> list[Tensor]:
    if not isinstance(template, (tuple, list, dict)):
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
    return type(tree), *[signature(branch, first_dim) for branch in tree or ()]
