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
from ..masks import Dims, Masks, batch_dim
from ..trees import FlatStep, Tensors

Dim = tuple[int, int]  # a tensor's id, and one of its dimensions
Placed = Sequence[tuple[Tensor, int]]  # each with the dimension that is taken for its batch
_KEEP_DIMS = {"clone", "_to_copy", "cat", "repeat", "native_layer_norm"}
_LAYERS = {"torch_cudnnrnn.rnn", "torch_cudnnrnn.rnn_forward"}
_REDUCE = {"sum", "mean", "amax", "amin", "logsumexp"}
_MERGES = {"view", "_unsafe_view", "repeat"}
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv"}


class Follower(Onlooker):
    def __init__(self, batch: int) -> None:
        super().__init__()
        self._batch = batch
        self._parents: dict[Dim, Dim] = {}
        self._alive: list[Any] = []  # so that no id is used twice
        self.lost: set[Dim] = set()  # They went into an operation with no rule.
        self.consumed: set[Dim] = set()  # They were indexed, or contracted.
        self._merged: dict[int, set[int]] = {}  # the lengths that the batch is a factor of
        self._likely: list[Any] = []  # links that may help to find the batch, but prove nothing
        self.made: list[Tensor] = []
        self.rejoins_rows = False  # A step may take the batch apart, and stack it again.

    def find(self, dim: Dim) -> Dim:
        while dim in self._parents:
            dim = self._parents[dim]
        return dim

    def trust_likely_links(self) -> None:
        for link in self._likely:
            self.link(*link)

    def has_read(self, tensor: Tensor) -> bool:
        return any(tensor is given for given in self._alive)

    def beside(self, classes: set[Dim]) -> set[Dim]:
        """A dimension that stands beside the batch in one tensor is not the batch."""
        found = [{self.find((id(t), dim)) for dim in range(t.dim())} for t in self.made]
        return set().union(*[dims for dims in found if dims & classes])

    def batch_dims(self, tensors: Tensors, known: Sequence[tuple[Tensor, int | None]]) -> Dims:
        """Where it has lost the batch it goes by length, but for what may be a statistic."""
        self.trust_likely_links()
        batch = {self.find((id(t), dim)) for t, dim in known if dim is not None and t.dim()}
        others = self.beside(batch)
        is_a_width = any(
            t.shape.count(self._batch) > (type(t) is Tensor) for t in (*self._alive, *self.made)
        )

        def dim_of(tensor: Tensor) -> int | None:
            dims = [dim for dim, size in enumerate(tensor.shape) if size == self._batch]
            classes = {dim: self.find((id(tensor), dim)) for dim in dims}
            possible = [dim for dim in dims if classes[dim] not in others]
            possible *= tensor.dim() > 1 or not is_a_width
            return (*[dim for dim in dims if classes[dim] in batch], *possible, None)[0]

        return tuple(map(dim_of, tensors))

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

    def _follow_merged(self, name: str, given: Tensors, made: Tensors) -> None:
        lengths = set().union(*[self._merged.get(id(tensor), ()) for tensor in given])
        for out in made:
            if name in _MERGES and self._batch in given[0].shape and self._batch not in out.shape:
                lengths |= {n for n in out.shape if n % self._batch == 0} - {*given[0].shape}
            if found := lengths.intersection(out.shape):
                self._merged[id(out)] = found

    def refuse_merged(self, tensor: Tensor, owner: str, masks: Masks) -> None:
        """Takes a tensor in which no dimension is the batch."""
        if self._batch > 1 and id(tensor) in self._merged:
            raise ValueError(
                f"{'lengths' if masks.padded else 'resets'}: expected the batch as a dimension of "
                f"its own in {owner}, got it merged with another in {list(tensor.shape)}"
            )

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        given, made = (
            [t for t in flattened(part) if has_plain_storage(t)] for part in (args, result)
        )
        self._alive += given
        self.made += made
        self._follow_merged(name_of(op), given, made)
        self.rejoins_rows |= name_of(op) in ("stack", "cat") and len(args[0]) == self._batch
        links = list(_links(name_of(op), op, args, given, made))
        for link in links:
            self.link(*link)
        if made and given and not links:
            self._likely += _likely_links(name_of(op), given, made)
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


def _likely_links(name: str, given: Tensors, made: Tensors) -> Iterator[Any]:
    """Most operators that have no rule keep the leading dimensions of what they work on."""
    x = given[-1] if name == "index" else given[0]
    for out in made:
        for dim in range(min(x.dim(), out.dim())):
            if x.shape[dim] != out.shape[dim] or (dim and "convolution" in name):
                break
            yield x, dim, out, dim


def _is_dense_product(name: str, args: Any) -> bool:
    return name in _PRODUCTS and all(map(has_plain_storage, args[-2:]))


def _from_the_right(tensor: Tensor, out: Tensor) -> Iterator[Any]:
    return ((tensor, -dim, out, -dim) for dim in range(1, min(tensor.dim(), out.dim()) + 1))


def _followed(step: FlatStep, batch: int, states: Tensors, xs: Tensors) -> tuple[Any, Any, Any]:
    with Follower(batch) as follower:
        new, ys = step(states, xs)
    for before, after in zip(states, new, strict=True):
        for dim in range(before.dim()):
            follower.link(before, dim, after, dim)
    return follower, new, ys


def with_batch_found(
    step: FlatStep, masks: Masks, batch: int, states: Tensors, xs: Tensors
) -> Masks:
    """The batch is what the step lines up with the inputs' first dimension, or with the only one
    of its length in a state. Where that leaves a choice, it is the first."""
    follower, _, ys = _followed(step, batch, states, xs)
    follower.trust_likely_links()
    sure = {follower.find((id(x), 0)) for x in xs if x.dim() > 1}
    others = follower.beside(sure) - sure
    sure |= {
        follower.find((id(state), state.shape.index(batch)))
        for state in states
        if state.shape.count(batch) == 1
    } - others
    # A vector that is added to the last dimension is more likely features that all rows share.
    known = sure | {follower.find((id(x), 0)) for x in xs if x.dim()}

    def dims_of(tensor: Tensor) -> list[int]:
        return [dim for dim, size in enumerate(tensor.shape) if size == batch]

    def dim_of(tensor: Tensor) -> int | None:
        found = {dim: follower.find((id(tensor), dim)) for dim in dims_of(tensor)}
        lined_up = [d for d in found if found[d] in (sure if d == tensor.dim() - 1 else known)]
        return (*lined_up, *[dim for dim in found if found[dim] not in others], None)[0]

    of_states = tuple(map(dim_of, states))
    if all(dim is None for dim in of_states):
        return masks
    of_outputs = tuple([(*dims_of(y), None)[0] if (d := dim_of(y)) is None else d for y in ys])
    if {*of_states, *of_outputs} == {0}:
        return masks
    return masks._replace(of_states=of_states, of_outputs=of_outputs)


def following_the_batch(step: FlatStep, masks: Masks) -> FlatStep:
    """The step's first call then raises a ValueError if the batch is not where the `masks` take it
    to be in each state, and first in each input that has a dimension beside time."""
    is_first = True

    def run(states: Tensors, xs: Tensors) -> tuple[Tensors, Tensors]:
        nonlocal is_first
        if not is_first:
            return step(states, xs)
        is_first = False
        batched = [(s, dim) for i, s in enumerate(states) if (dim := masks.dim_of(i)) is not None]
        batch = batched[0][0].shape[batched[0][1]]
        if batch < 2:
            return step(states, xs)
        follower, new, ys = _followed(step, batch, states, xs)
        for index, state in enumerate(new):
            if masks.dim_of(index) is None:
                follower.refuse_merged(state, f"state {index}", masks)
        dims = masks.of_outputs or [batch_dim(y, batch) for y in ys]
        outputs = [
            (y, dim) for y, dim in zip(ys, dims, strict=True) if masks.padded and dim is not None
        ]
        _check(follower, batched, xs, outputs, "lengths" if masks.padded else "resets")
        return new, ys

    return run


def _check(follower: Follower, states: Placed, xs: Tensors, ys: Placed, masks: str) -> None:
    def classes(tensors: Placed) -> set[Dim]:
        return {follower.find((id(tensor), dim)) for tensor, dim in tensors if tensor.dim()}

    inputs = [(x, 0) for x in xs]
    carried, all_batches = classes([*states, *ys]), classes([*states, *inputs, *ys])
    for owner, tensors in ("state", states), ("input", inputs):
        for index, (tensor, own) in enumerate(tensors):
            for dim in range(tensor.dim()):
                if dim != own and follower.find((id(tensor), dim)) in all_batches:
                    raise ValueError(
                        f"{masks}: expected the batch once in a state, and second in every "
                        f"tensor of xs. But the step lines one of those dimensions up with "
                        f"dimension {dim + (owner == 'input')} of {owner} {index}. Move the batch, "
                        "or expand an input that the sequences share."
                    )
    of_states = classes(states)
    for index, (y, own) in enumerate(ys):
        dims = [follower.find((id(y), dim)) for dim in range(y.dim())]
        if dims[own] not in of_states and of_states.intersection(dims):
            raise ValueError(f"{masks}: expected the batch first in output {index}, got it later")
    lost, consumed = ({*map(follower.find, dims)} for dims in (follower.lost, follower.consumed))
    unrelated = set() if follower.rejoins_rows else consumed - lost
    unrelated |= follower.beside(of_states)
    for index, x in enumerate(xs):
        if x.dim() and follower.find((id(x), 0)) in unrelated - carried:
            raise ValueError(
                f"{masks}: expected the batch in dimension 1 of input {index}, but the step uses "
                "that dimension as features. Expand an input that the sequences share."
            )
