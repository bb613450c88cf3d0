"""Undoes what a call does to a module, to its arguments and to the random generators."""

import collections
import contextlib
import copy
import dataclasses
import random
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


@contextlib.contextmanager
def undone_afterwards(*values: Any) -> Iterator[tuple[Any, ...]]:
    """Yields what the call should use in place of `values`.

    A deep copy of a module would not do: its hooks and closures would still reach the original.
    So the module itself runs, and all that it holds is put back afterwards, even after an error.
    """
    with contextlib.ExitStack() as undo:
        guard = _Guard(undo)
        guard.protect([random, np.random, torch.default_generator])
        yield guard.protect(values)


class _Guard:
    def __init__(self, undo: contextlib.ExitStack) -> None:
        self._undo = undo
        # By id. Each original is kept beside its substitute, so that no id is used twice.
        self._seen: dict[int, tuple[Any, Any]] = {}
        self._devices = {torch.device("cpu"), torch.device("meta")}

    def protect(self, value: Any) -> Any:
        """Returns a copy of a tensor or of a tuple that holds one, and anything else as it is."""
        if id(value) not in self._seen:
            self._seen[id(value)] = value, value  # A container may hold itself.
            self._seen[id(value)] = value, self._substitute_for(value)
        return self._seen[id(value)][1]

    def _substitute_for(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            self._save_generator_of(value.device)
            if not isinstance(value, nn.Parameter) and not nn.parameter.is_lazy(value):
                return _separate_copy(value)
            self._save_in_place(value)
        elif isinstance(value, tuple):
            items = [self.protect(item) for item in value]
            if any(item is not original for item, original in zip(items, value, strict=True)):
                return value._make(items) if hasattr(value, "_make") else type(value)(items)
        elif isinstance(value, dict):
            self._refill(value, list(value.items()), _fill_dict)
        elif isinstance(value, (list, collections.deque)):
            self._refill(value, list(value), _fill_sequence)
        elif isinstance(value, set):
            self._undo.callback(_fill_set, value, set(value))
        elif isinstance(value, np.ndarray) and value.flags.writeable:
            self._undo.callback(np.copyto, value, value.copy())
        elif isinstance(value, torch.jit.ScriptModule):
            self._save_scripted(value)
        elif _is_record(value):
            self._undo.callback(_restore_class, value, type(value))
            self.protect(vars(value))
        else:
            self._save_if_generator(value)
        return value

    def _refill(self, container: Any, contents: list[Any], fill: Any) -> None:
        substitutes = [self.protect(item) for item in contents]
        self._undo.callback(_fill_if_changed, container, contents, fill)
        _fill_if_changed(container, substitutes, fill)

    def _save_in_place(self, parameter: Tensor) -> None:
        """Parameters stay where they lie, since that decides whether cuDNN must copy them."""
        kind, memory = type(parameter), parameter.data
        has_values = not memory.is_meta and memory.layout is torch.strided
        values = memory.clone() if has_values else None
        is_lazy = nn.parameter.is_lazy(parameter)
        requires_grad, grad = parameter.requires_grad, parameter.grad if parameter.is_leaf else None
        if grad is not None:
            parameter.grad = grad.clone()

        def restore() -> None:
            if values is not None and not torch.equal(memory, values):
                with torch.inference_mode(memory.is_inference()):
                    memory.copy_(values)
            if is_lazy or (type(memory) is Tensor and has_values and _has_moved(parameter, memory)):
                parameter.data, parameter.__class__ = memory, kind
            if parameter.requires_grad != requires_grad:
                parameter.requires_grad = requires_grad
            parameter.grad = grad

        self._undo.callback(restore)

    def _save_scripted(self, module: nn.Module) -> None:
        """TorchScript keeps its tensors in C++, rather than in dicts that could take copies."""
        for inner in module.modules():
            for name, tensor in (
                *inner.named_parameters("", False),
                *inner.named_buffers("", False),
            ):
                self._undo.callback(setattr, inner, name, tensor)
                self._save_generator_of(tensor.device)
                self._save_in_place(tensor)

    def _save_generator_of(self, device: torch.device) -> None:
        if device not in self._devices:
            self._devices.add(device)
            module = torch.get_device_module(device)
            self._undo.callback(module.set_rng_state, module.get_rng_state(device), device)

    def _save_if_generator(self, value: Any) -> None:
        if value is random or type(value) is random.Random:
            self._undo.callback(value.setstate, value.getstate())
        elif value is np.random or isinstance(value, (np.random.RandomState, torch.Generator)):
            self._undo.callback(value.set_state, value.get_state())  # type: ignore[arg-type]
        elif isinstance(value, np.random.Generator):
            source = value.bit_generator
            self._undo.callback(setattr, source, "state", copy.deepcopy(source.state))


def _is_record(value: Any) -> bool:
    """Other objects are left alone, since they may lead to a logger, a lock or a whole data set."""
    is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
    is_known = is_dataclass or isinstance(value, (nn.Module, SimpleNamespace))
    return is_known and hasattr(value, "__dict__")


def _restore_class(record: Any, kind: type) -> None:
    """A lazy module changes its class at its first call."""
    if type(record) is not kind:
        record.__class__ = kind


def _separate_copy(tensor: Tensor) -> Tensor:
    """No write, gradient or history reaches the original, but autograd treats both alike."""
    with torch.inference_mode(tensor.is_inference()), torch.enable_grad():
        if not tensor.requires_grad:
            made = tensor.clone()
        else:
            made = tensor.detach().clone().requires_grad_()
            made = made if tensor.is_leaf else made.clone()
    if type(tensor) is Tensor:
        vars(made).update(vars(tensor))
    return made


def _has_moved(parameter: Tensor, memory: Tensor) -> bool:
    alike = parameter.device == memory.device and parameter.dtype == memory.dtype
    return not (alike and parameter.is_set_to(memory))


def _fill_if_changed(container: Any, contents: list[Any], fill: Any) -> None:
    """A container that nothing has changed is not written to, since it may be a read-only kind."""
    now, wanted = list(container), contents
    if isinstance(container, dict):
        now, wanted = ([x for pair in pairs for x in pair] for pairs in (container.items(), wanted))
    if len(now) != len(wanted) or any(a is not b for a, b in zip(now, wanted, strict=True)):
        fill(container, contents)


def _fill_dict(container: Any, items: list[Any]) -> None:
    container.clear()
    for key, value in items:
        container[key] = value


def _fill_sequence(container: Any, items: list[Any]) -> None:
    container.clear()
    container.extend(items)


def _fill_set(container: set[Any], items: set[Any]) -> None:
    container.intersection_update(items)
    container.update(items)
