"""Finds the attributes and items, in what a step can reach, that one call of it changes."""

import contextlib
import functools
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._core.copying import globals_named_by, is_helper_of
from ..._core.private import has_plain_storage, transient_buffers, version_of
from ..errors import is_users
from ..trees import fields_of

_ABSENT = object()
_MOST_ITEMS = 256  # A longer list or dict holds data, and is not searched.
_LEAVES = (bool, int, float, str, type(None), Tensor, nn.Parameter, type, types.ModuleType)
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"_buffers", "_modules"}


class Slot(NamedTuple):
    owner: Any
    key: Any
    is_item: bool


def read(slot: Slot) -> Any:
    """Gives None for one that the step has yet to make."""
    if not slot.is_item:
        return getattr(slot.owner, slot.key, None)
    return slot.owner.get(slot.key) if isinstance(slot.owner, dict) else slot.owner[slot.key]


def write(slot: Slot, value: Any) -> None:
    if slot.is_item:
        slot.owner[slot.key] = value
    else:
        setattr(slot.owner, slot.key, value)


def _is_data(value: Any, function: types.FunctionType) -> bool:
    """Other globals would lead to all of the program."""
    is_own = type(value).__module__ == function.__module__
    return is_own or isinstance(value, (nn.Module, dict, list, types.SimpleNamespace))


def _parts(value: Any) -> Any:
    if isinstance(value, nn.Module):
        return [part for name, part in vars(value).items() if name not in _OF_EVERY_MODULE]
    if isinstance(value, (dict, list, tuple)):
        return value.values() if isinstance(value, dict) else value
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, types.FunctionType):
        cells = []
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is empty.
                cells.append(cell.cell_contents)
        found = globals_named_by(value).values() if is_users(value.__code__.co_filename) else ()
        named = [each for each in found if is_helper_of(each, value) or _is_data(each, value)]
        return *cells, *named, value.__defaults__
    return getattr(value, "__dict__", {}).values()


def _holders(root: Any) -> Iterator[tuple[Any, Any]]:
    """Yields each dict and list, with the object that it belongs to."""
    seen, pending = set(), [(root, None)]
    while pending:
        value, owner = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, (dict, list, tuple)):
            if len(value) > _MOST_ITEMS:
                continue
            if not isinstance(value, tuple):
                yield value, owner
        elif type(value).__module__ not in ("builtins", "functools") and hasattr(value, "__dict__"):
            yield vars(value), value
        pending += [(part, value) for part in _parts(value) if not isinstance(part, _LEAVES)]


def tensors_in(value: Any) -> list[Tensor]:
    """Gives none unless it is made of plain tensors alone."""
    if type(value) is Tensor:
        return [value] if value.layout == torch.strided else []
    named = value if isinstance(value, dict) else fields_of(value)
    parts = value if isinstance(value, (tuple, list)) else (named or {}).values()
    found = [tensors_in(part) for part in parts]
    return [tensor for part in found for tensor in part] if all(map(len, found)) else []


def overwrite(tensor: Tensor, value: Tensor) -> None:
    """Batch norm's backward keeps its statistics, and does not expect them to count a change."""
    (tensor if tensor.requires_grad or value.requires_grad else tensor.data).copy_(value)


def _items(holder: Any) -> Any:
    return holder.items() if isinstance(holder, dict) else enumerate(holder)


def _are_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in (int, float, str) and a == b)


class Snapshot:
    def __init__(self, step: Any, with_values: bool = False) -> None:
        """With values, it can also undo writes to tensors."""
        self._found = [(holder, owner, holder.copy()) for holder, owner in _holders(step)]
        tensors = [
            v for _, _, before in self._found for _, v in _items(before) if type(v) is Tensor
        ]
        self._versions = {id(tensor): version_of(tensor) for tensor in tensors}
        self._values = {
            id(tensor): tensor.clone() for tensor in tensors if with_values or tensor.is_inference()
        }
        self._before: dict[tuple[int, Any], Any] = {}
        self._written: list[Tensor] = []

    def before(self, slot: Slot) -> Any:
        """Takes one of the `changed_slots`."""
        return self._before[id(slot.owner), slot.key]

    @property
    def ids(self) -> set[int]:
        """Of the objects whose changes it would see."""
        things = [thing for holder, owner, _ in self._found for thing in (holder, owner)]
        # Assigning to a buffer also says again whether it is persistent.
        sets = [transient_buffers(thing) for thing in things if isinstance(thing, nn.Module)]
        return {*map(id, things), *map(id, sets)}

    def _changed(self) -> Iterator[tuple[Any, Any, Any]]:
        for holder, owner, before in self._found:
            old, new = (h.values() if isinstance(h, dict) else h for h in (before, holder))
            if len(old) != len(new) or not all(map(_are_same, old, new)):
                yield holder, owner, before

    def restore(self) -> bool:
        """Says whether anything had changed."""
        for tensor in self._written:
            overwrite(tensor, self._values[id(tensor)])
        changed = [*self._changed()]
        for holder, _, before in changed:
            holder.clear()
            (holder.update if isinstance(holder, dict) else holder.extend)(before)
        return bool(changed)

    def _is_written(self, tensor: Tensor) -> bool:
        if tensor.is_inference() and has_plain_storage(tensor) and not tensor.is_meta:
            old = self._values[id(tensor)]  # It counts no writes.
            return bool(((tensor != old) & ((old == old) | (tensor == tensor))).any())
        return self._versions[id(tensor)] != version_of(tensor)

    def changed_slots(self) -> list[Slot] | None:
        """Gives those that hold new or rewritten tensors, or None if nothing at all has changed."""
        slots, is_changed = [], False
        for holder, owner, before in self._found:
            old = dict(_items(before))
            keys = [key for key, new in _items(holder) if not _are_same(old.get(key, _ABSENT), new)]
            written = [
                key
                for key, new in _items(holder)
                if id(new) in self._versions and self._is_written(new)
            ]
            is_changed = is_changed or bool(keys or written) or len(old) != len(holder)
            if isinstance(holder, list) and len(old) != len(holder):
                continue
            # Batch norm updates its other statistics without a trace.
            if written and isinstance(owner, nn.Module) and holder is not vars(owner):
                written = [*holder]
            for key in dict.fromkeys([*keys, *written]):
                if tensors_in(holder[key]):
                    is_attribute = isinstance(key, str) and getattr(owner, key, None) is holder[key]
                    slots.append(Slot(owner if is_attribute else holder, key, not is_attribute))
                    self._before[id(slots[-1].owner), key] = old.get(key)
            self._written += [holder[key] for key in written if id(holder[key]) in self._values]
        return slots if is_changed else None
