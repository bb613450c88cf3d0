"""Has lengths and resets reach the state that a step keeps in attributes."""

from __future__ import annotations  # Dynamo cannot evaluate those of inner functions

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..._core import private
from ..capture.slots import Slot, Snapshot, overwrite, read, tensors_in, write
from ..masks import Dims, Masks, masked, not_reset, still_running, where_rows
from ..observe.batch import Follower
from ..trees import FlatStep, Tensors, rebuild
from ..value_checks import is_captured
from .watching import watcher_of

Rows = Sequence[tuple[Slot, Dims]]  # the slots that hold something for each sequence, and where
_WATCHED_STEPS = 2  # The first may also fill caches, which are no state.


def _has_rows(tensor: Any, dim: int | None, mask: Tensor) -> bool:
    return dim is not None and tensor.dim() > dim and tensor.shape[dim] == mask.shape[0]


def _zeroed(value: Any, dims: Dims, kept: Tensor) -> Any:
    if len(tensors := tensors_in(value)) != len(dims):
        return value
    pairs = zip(tensors, dims, strict=True)
    return rebuild(
        value,
        iter([where_rows(kept, t, None, d) if _has_rows(t, d, kept) else t for t, d in pairs]),
    )


def _parts(value: Any) -> list[Any]:
    return [value] if isinstance(value, (int, float)) else tensors_in(value)


def _all_fit(old: Any, new: Any) -> bool:
    """Whether the old value broadcasts to the new one."""
    shapes = [[getattr(part, "shape", ())[::-1] for part in _parts(value)] for value in (old, new)]
    return len(shapes[0]) == len(shapes[1]) and all(
        len(a) <= len(b) and all(size in (1, b[i]) for i, size in enumerate(a))
        for a, b in zip(*shapes, strict=True)
    )


def _held(new: Any, old: Any, dims: Dims, inside: Tensor) -> Any:
    """Keeps the `old` value in the rows that are not `inside`, if there was one."""
    if len(tensors := tensors_in(new)) != len(dims) or not _all_fit(old, new):
        return new
    found = []
    for tensor, before, dim in zip(tensors, _parts(old), dims, strict=True):
        before = before if isinstance(before, Tensor) else tensor.new_full((), before)
        has_rows = _has_rows(tensor, dim, inside)
        found.append(where_rows(inside, tensor, before.to(tensor.dtype), dim if has_rows else None))
    return rebuild(new, iter(found))


def with_slots_masked(step: FlatStep, rows: Rows, masks: Masks) -> FlatStep:
    """Takes a step that is itself masked."""

    def run(states: Tensors, inputs: Tensors) -> tuple[Tensors, Tensors]:
        old = [read(slot) for slot, _ in rows]
        for i, (slot, dims) in enumerate(rows):
            if masks.resets:
                old[i] = _zeroed(old[i], dims, not_reset(masks, states, inputs))
            if tensors := tensors_in(old[i]):  # The step may write to them.
                write(slot, rebuild(old[i], iter([tensor.clone() for tensor in tensors])))
        results = step(states, inputs)
        for i, (slot, dims) in enumerate(rows if masks.padded else ()):
            write(slot, _held(read(slot), old[i], dims, still_running(masks, states, inputs)))
        return results

    return run if rows else step


class SlotFinder:
    """Serves one call's Python loop, whose first steps show it the `rows`."""

    def __init__(self, users_step: Any, masks: Masks, reverse: bool) -> None:
        self._users_step, self.masks, self._reverse = users_step, masks, reverse
        self.rows: Rows = ()
        self.steps_left = _WATCHED_STEPS * masks.are_used
        self._unset: list[Slot] = []  # They hold nothing for the sequences that start later.

    def masked(self, step: FlatStep) -> FlatStep:
        step = masked(step, self.masks)

        def run(states: Tensors, inputs: Tensors) -> tuple[Tensors, Tensors]:
            if self.steps_left:
                return self._watched(step, states, inputs)
            return with_slots_masked(step, self.rows, self.masks)(states, inputs)

        return run if self.steps_left or self.rows else step

    def _watched(self, step: FlatStep, states: Tensors, inputs: Tensors) -> tuple[Tensors, Tensors]:
        masks, is_plain = self.masks, not watcher_of([*states, *inputs])
        can_read = is_plain and not (inputs[-1].is_meta or is_captured(inputs[-1]))
        pads = masks.padded and not (can_read and still_running(masks, states, inputs).all())
        is_masked = pads or (masks.resets and not (can_read and not inputs[-1].any()))
        snapshot = Snapshot(self._users_step, with_values=is_masked)
        follower = Follower(len(inputs[-1]))
        is_followed = is_plain and not private.lacking_for_plans()
        if self.rows:  # An attribute may be the very state, whose use must not count as its own.
            states = [state.view_as(state) for state in states]
        shared = [s for i, s in enumerate(states) if is_masked and masks.dim_of(i) is None]
        earlier = [(private.version_of(state), state.clone()) for state in shared]
        with follower if is_followed else contextlib.nullcontext():
            results = step(states, inputs)

        def was_read(slot: Slot) -> bool:
            old = tensors_in(snapshot.before(slot))
            return any(map(follower.has_read, old)) if is_followed else bool(old)

        slots = snapshot.changed_slots() or []
        known: list[Any] = [(x, 0) for x in inputs[: masks.own(len(inputs), len(states))]]
        known += [(state, masks.dim_of(i)) for i, state in enumerate(states)]
        found = [(slot, follower.batch_dims(tensors_in(read(slot)), known)) for slot in slots]
        for slot, dims in found:
            for tensor, dim in zip(tensors_in(read(slot)), dims, strict=True):
                if dim is None and was_read(slot):
                    follower.refuse_merged(tensor, f"the attribute {slot.key}", masks)
        self.rows = [(slot, dims) for slot, dims in found if any(d is not None for d in dims)]
        self.steps_left = self.steps_left - 1 if slots else 0
        if self._reverse:
            self._check_starts(snapshot, was_read, pads)
        if is_masked and any(was_read(slot) for slot, _ in self.rows):
            snapshot.restore()  # The step is taken again, now that the masks know their slots.
            for state, (version, value) in zip(shared, earlier, strict=True):
                if private.version_of(state) != version or state.is_inference():
                    overwrite(state, value)
            return with_slots_masked(step, self.rows, masks)(states, inputs)
        for slot, dims in self.rows if pads else ():
            inside = still_running(masks, states, inputs)
            write(slot, _held(read(slot), snapshot.before(slot), dims, inside))
        return results

    def _check_starts(
        self, snapshot: Snapshot, was_read: Callable[[Slot], bool], pads: bool
    ) -> None:
        unset, self._unset = self._unset, []
        for slot, _ in self.rows:
            if any(slot.owner is other.owner and slot.key == other.key for other in unset):
                if was_read(slot):
                    raise ValueError(
                        f"lengths: with reverse=True, expected the attribute {slot.key} to have a "
                        "value before the first step, for the shorter sequences to start from, "
                        "got none of its shape"
                    )
            elif pads and self.steps_left and not _all_fit(snapshot.before(slot), read(slot)):
                self._unset.append(slot)
