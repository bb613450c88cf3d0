"""Follows the batch through one step, since a dimension of the right length need not be it.

Dimensions that an operation lines up are put in one class. An operation with no rule here links
nothing, so it can hide a contradiction, but never make one.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.private import Onlooker, has_plain_storage, storage_identity
from ..graph.nodes import flattened
from ..graph.operators import name_of
from ..trees import FlatStep, Tensors

Dim = tuple[int, int]  # a tensor's id, and one of its dimensions
_KEEP_DIMS = {"clone", "_to_copy", "cat", "repeat", "native_layer_norm"}
_LAYERS = {"torch_cudnnrnn.rnn", "torch_cudnnrnn.rnn_forward"}
_REDUCE = {"sum", "mean", "amax", "amin", "logsumexp"}
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv"}


class _Follower(Onlooker):
    def __init__(self, batch: int) -> None:
        super().__init__()
        self._batch = batch
        self._parents: dict[Dim, Dim] = {}
        self._alive: list[Any] = []  # so that no id is used twice
        self.lost: set[Dim] = set()  # They went into an operation with no rule.
        self.consumed: set[Dim] = set()  # They were indexed, or contracted.
        self.made: list[Tensor] = []
        self.rejoins_rows = False  # A step may take the batch apart, and stack it again.

    def find(self, dim: Dim) -> Dim:
        while dim in self._parents:
            dim = self._parents[dim]
        return dim

    def link(self, a: Tensor, i: int, b: Tensor, j: int) -> None:
        """Shorter dimensions count too, since they may be pieces of one of the batch's length."""
        if 1 < a.shape[i] == b.shape[j] <= self._batch:
            self._join(a, i, b, j)

    def _join(self, a: Tensor, i: int, b: Tensor, j: int) -> None:
        first, second = self.find((id(a), i % a.dim())), self.find((id(b), j % b.dim()))
        if first != second:
            self._parents[first] = second

    def _join_pieces(self, whole: Tensor, pieces: Tensors) -> None:
        for piece in pieces:
            for dim, size in enumerate(whole.shape if piece.dim() == whole.dim() else ()):
                if size == self._batch > piece.shape[dim] > 1:
                    self._join(whole, dim, piece, dim)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        given, made = (
            [t for t in flattened(part) if has_plain_storage(t)] for part in (args, result)
        )
        self._alive += given
        self.made += made
        self.rejoins_rows |= name_of(op) in ("stack", "cat") and len(args[0]) == self._batch
        links = list(_links(name_of(op), op, args, given, made))
        for link in links:
            self.link(*link)
        if made and name_of(op) in ("slice", "split", "split_with_sizes"):
            self._join_pieces(given[0], made)
        elif made and name_of(op) == "cat":
            self._join_pieces(made[0], given)
        linked = {(id(a), i % a.dim()) for a, i, b, j in links if a.shape[i] == b.shape[j]}
        consumes = name_of(op) in {"select", "unbind", *_PRODUCTS}
        rest = {(id(t), dim) for t in given for dim in range(t.dim())} - linked
        (self.consumed if consumes else self.lost).update(rest)
        if _is_dense_product(name_of(op), args):
            self.link(given[-2], -1, given[-1], -min(2, given[-1].dim()))
        return result


def _links(name: str, op: Any, args: Any, given: Tensors, made: Tensors) -> Iterator[Any]:
    """Yields each argument's dimension with the dimension of a result that it becomes."""
    if not given or not made:
        return
    x, out = given[0], made[0]
    if name in _KEEP_DIMS or torch.Tag.pointwise in getattr(op, "tags", ()):
        yield from (link for tensor in given for link in _from_the_right(tensor, out))
    elif _is_dense_product(name, args):
        left, right = given[-2:]
        yield from ((left, dim, out, dim) for dim in range(left.dim() - 1))
        yield from [(right, -1, out, -1)] * (right.dim() > 1) + [(right, 0, out, 0)] * (
            right.dim() > 2
        )
        yield from _from_the_right(x, out) if len(given) > 2 else ()
    elif name == "stack":
        new = (*args, 0)[1] % out.dim()
        yield from ((t, dim, out, dim + (dim >= new)) for t in given for dim in range(t.dim()))
    elif name in _REDUCE and len(args) > 1 and args[1] and x.dim():
        kept = sorted({*range(x.dim())} - {dim % x.dim() for dim in args[1]})
        keeps_rank = out.dim() == x.dim()
        yield from ((x, dim, out, dim if keeps_rank else i) for i, dim in enumerate(kept))
    elif name in _LAYERS and x.dim() == 3:
        others = [t for t in (*args[1], *made) if has_plain_storage(t) and t.dim() == 3]
        yield from ((x, 1, other, 1) for other in others)
    elif name == "embedding":
        yield from ((given[1], dim, out, dim) for dim in range(given[1].dim()))
    elif storage_identity(x) == storage_identity(out):
        for view in made:
            yield from (
                (x, i, view, j)
                for i, stride in enumerate(x.stride())
                for j, other in enumerate(view.stride())
                if stride == other != 0 and x.shape[i] == view.shape[j]
            )
    elif len(given) == 1 and x.shape == out.shape and not name.endswith("_copy"):
        yield from _from_the_right(x, out)


def _is_dense_product(name: str, args: Any) -> bool:
    return name in _PRODUCTS and all(map(has_plain_storage, args[-2:]))


def _from_the_right(tensor: Tensor, out: Tensor) -> Iterator[Any]:
    return ((tensor, -dim, out, -dim) for dim in range(1, min(tensor.dim(), out.dim()) + 1))


def following_the_batch(step: FlatStep, batch: int, masks: str) -> FlatStep:
    """The step's first call then raises a ValueError if the batch is not where the `masks` take it
    to be: first in each state, and in each input that has a dimension beside time."""
    calls_left = int(batch > 1)

    def run(states: Tensors, xs: Tensors) -> tuple[Tensors, Tensors]:
        nonlocal calls_left
        if not calls_left:
            return step(states, xs)
        calls_left = 0
        with _Follower(batch) as follower:
            new, ys = step(states, xs)
        for before, after in zip(states, new, strict=True):
            for dim in range(before.dim()):
                follower.link(before, dim, after, dim)
        _check(follower, states, xs, ys if masks == "lengths" else [], masks)
        return new, ys

    return run


def _check(follower: _Follower, states: Tensors, xs: Tensors, ys: Tensors, masks: str) -> None:
    def classes(tensors: Sequence[Tensor]) -> set[Dim]:
        return {follower.find((id(tensor), 0)) for tensor in tensors if tensor.dim()}

    carried, all_firsts = classes([*states, *ys]), classes([*states, *xs, *ys])
    for owner, tensors in ("state", states), ("input", xs):
        for index, tensor in enumerate(tensors):
            for dim in range(1, tensor.dim()):
                if follower.find((id(tensor), dim)) in all_firsts:
                    raise ValueError(
                        f"{masks}: expected the batch first in every state, and second in every "
                        f"tensor of xs. But the step lines one of those dimensions up with "
                        f"dimension {dim + (owner == 'input')} of {owner} {index}. Move the batch, "
                        "or expand an input that the sequences share."
                    )
    of_states = classes(states)
    for index, y in enumerate(ys):
        dims = [follower.find((id(y), dim)) for dim in range(y.dim())]
        if dims[:1] and dims[0] not in of_states and of_states.intersection(dims):
            raise ValueError(f"{masks}: expected the batch first in output {index}, got it later")
    lost, consumed = ({*map(follower.find, dims)} for dims in (follower.lost, follower.consumed))
    unrelated = set() if follower.rejoins_rows else consumed - lost
    # A dimension that stands beside the batch in one tensor is not the batch.
    for tensor in follower.made:
        beside = {follower.find((id(tensor), dim)) for dim in range(tensor.dim())}
        unrelated |= beside if beside & of_states else set()
    for index, x in enumerate(xs):
        if x.dim() and follower.find((id(x), 0)) in unrelated - carried:
            raise ValueError(
                f"{masks}: expected the batch in dimension 1 of input {index}, but the step uses "
                "that dimension as features. Expand an input that the sequences share."
            )
