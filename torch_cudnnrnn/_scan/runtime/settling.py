"""Runs a step that keeps state in attributes, fills caches, or changes its state in place.

Its first step runs in Python, which fills the caches and shows what it changes. For the other steps
those tensors are lifted into the state, and afterwards they are put back.
"""

from __future__ import annotations  # Dynamo cannot evaluate those of inner functions

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.listening import note
from ..._core.private import storage_identity
from ..call import ScanCall
from ..capture.explicit import ExplicitStep, Operands
from ..capture.slots import Slot, Snapshot, overwrite, read, write
from ..errors import WRITES_ITS_STATE, NotNativeError
from ..masks import Masks, masked, still_running
from ..python_loop import call_step, wraps_a_step
from ..trees import FlatStep, Tensors, leaves, rebuild
from .flat_scan import on_a_plan, prepare
from .masked_slots import Rows, with_slots_masked
from .planned import Job
from .users_step import UsersStep


def _swapped(slots: Sequence[Slot], values: Sequence[Any]) -> list[Any]:
    old = [read(slot) for slot in slots]
    for i, slot in enumerate(slots):
        write(slot, values[i])
    return old


@wraps_a_step
def _lifted(step: Any, slots: Sequence[Slot], rows: Rows, masks: Masks, state: Any, x: Any) -> Any:
    (own, held), (own_x, mask_inputs), outputs = state, x, []

    def flat_step(states: Tensors, xs: Tensors) -> tuple[Tensors, Tensors]:
        new, y = call_step(step, own, rebuild(own, iter(states)), rebuild(own_x, iter(xs)))
        outputs.append(y)
        return new, leaves("y", y)

    states, xs = leaves("init", own), [*leaves("xs", own_x), *mask_inputs]
    old = _swapped(slots, held)
    try:
        new, ys = with_slots_masked(masked(flat_step, masks), rows, masks)(states, xs)
    finally:
        found = _swapped(slots, old)
    if masks.until:  # The loop would have stopped.
        goes_on = still_running(masks, states, xs).any()
        pairs = zip(leaves("state", found), leaves("state", held), strict=True)
        found = rebuild(
            found, iter([a if a is b else torch.where(goes_on, a, b) for a, b in pairs])
        )
    return (rebuild(own, iter(new)), found), rebuild(outputs[0], iter(ys))


class Lifted(UsersStep):
    """The steps that follow the first, for as many of its slots as these still change."""

    def __init__(
        self,
        call: ScanCall,
        slots: Sequence[Slot],
        rows: Rows,
        states: Tensors,
        xs: Tensors,
        masks: Masks,
    ) -> None:
        count = masks.own(len(xs), len(states))
        self._own = rebuild(call.init, iter(states))
        self._given = call, masks, (rebuild(call.xs, iter(xs[:count])), list(xs[count:]))
        self._xs, self._own_count, self._rows = xs, len(states), tuple(rows)
        self._take(slots)

    def _take(self, slots: Sequence[Slot]) -> None:
        call, masks, xs = self._given
        self._slots, held = slots, [read(slot) for slot in slots]
        step = functools.partial(_lifted, call.step, tuple(slots), self._rows, masks)
        super().__init__(ScanCall(step, (self._own, held), xs), len(self._xs[0]))
        self.states = leaves("state", (self._own, held))

    def settle(self, insist: bool) -> None:
        """Raises NotNativeError unless the step now changes nothing but its slots."""
        graph, _ = found = self._traced(insist)
        index, changing = self._own_count, []
        for slot in self._slots:
            own = range(index, index := index + len(leaves("state", read(slot))))
            changing += [slot] * any(i not in graph.kept or i in graph.written for i in own)
        if len(changing) < len(self._slots):
            self._take(changing)
            graph, _ = found = self._traced(insist)
        if graph.writes_what_it_returned:
            raise NotNativeError(f"it {WRITES_ITS_STATE}, which it also returns as another result")
        others = Counter(map(storage_identity, (*self.states, *self._xs, *found[1].tensors)))
        if any(others[storage_identity(self.states[i])] > 1 for i in graph.written):
            raise NotNativeError(f"it {WRITES_ITS_STATE}, whose memory it also reads another way")
        if self._given[1].until and any(i >= self._own_count for i in graph.written):
            raise NotNativeError("with until, it changes an attribute in place")
        self._graph, self._operands = found

    def _traced(self, insist: bool) -> tuple[Any, Operands]:
        snapshot = Snapshot(self.call.step)
        try:
            found = self.traced(insist, snapshot.ids)
        finally:
            is_changed = snapshot.restore()  # Dynamo repeats whatever else the step changes.
        if is_changed:
            raise NotNativeError("it changes something outside itself", may_settle=True)
        return found

    def capture(self, insist: bool) -> tuple[ExplicitStep, Operands]:
        return self._graph.on_copies, self._operands

    def real_step(self) -> FlatStep | None:
        step: Any = super().real_step()
        return lambda states, xs: step([state.clone() for state in states], xs)

    def prepared(self, reverse: bool) -> Job:
        return prepare(self, self.states, self._xs, Masks(False, False), reverse, True)[0]

    def run(self, reverse: bool, strict: bool) -> list[Tensor]:
        """Returns the user's own final states, then the outputs."""
        in_place, count = self._graph.written & self._graph.kept, len(self.states)
        states = [s.clone() if i in in_place else s for i, s in enumerate(self.states)]
        results = on_a_plan(self, states, self._xs, Masks(False, False), reverse, strict)
        note(self.lifting)
        for i in in_place:
            overwrite(self.states[i], results[i])
            results[i] = self.states[i]
        held = rebuild(self.call.init[1], iter(results[self._own_count : count]))
        for slot, value in zip(self._slots, held, strict=True):
            write(slot, value)
        return [*results[: self._own_count], *results[count:]]

    @property
    def lifting(self) -> str:
        names = ", ".join(sorted({str(slot.key) for slot in self._slots}))
        return "The first step runs in Python." + f" State in attributes: {names}." * bool(names)
