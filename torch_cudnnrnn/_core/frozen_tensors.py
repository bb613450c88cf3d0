"""The weights of a frozen model that stay float tensors, since a scan's step reads them.

Each is marked with a precision. A scan packs what it makes of them, and keeps that while they last.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from . import private
from .kept_inputs import may_change_unseen

_MARK = "_frozen_precision"


class Marker:
    """Marks a module's own tensors again whenever it is copied, unpickled or loaded.

    Pickles name this class, so it must stay importable from here.
    """

    def __init__(self, module: nn.Module, precision: str) -> None:
        self.precision, self.holders = precision, (module._parameters, module._buffers)
        self()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self()

    def __call__(self, *_: Any) -> None:
        for holder in self.holders:
            for tensor in holder.values():
                if tensor is not None and tensor.is_floating_point():
                    setattr(tensor, _MARK, self.precision)


def marker_of(module: nn.Module) -> Marker | None:
    hooks = module._load_state_dict_post_hooks.values()
    return next((hook for hook in hooks if isinstance(hook, Marker)), None)


def mark(module: nn.Module, precision: str) -> None:
    if marker := marker_of(module):
        marker.precision = precision
        marker()
    elif any(t.is_floating_point() for t in (*module.parameters(False), *module.buffers(False))):
        module.register_load_state_dict_post_hook(Marker(module, precision))  # type: ignore[no-untyped-call]


def precisions_of(tensors: Iterable[Tensor]) -> list[str | None]:
    return [getattr(tensor, _MARK, None) for tensor in tensors]


class Witness:
    """Tells whether tensors still have the values that they had, whoever may have written to them.

    Version counters miss writes through `.data` and NumPy. So this keeps copy-on-write clones: they
    take no memory, and any write moves a tensor away from its clone.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._seen = _seen(tensors, [None] * len(tensors))

    def holds_for(self, tensors: Sequence[Tensor]) -> bool:
        clones, addresses, aliases = self._seen
        if [*map(private.data_address, tensors)] == addresses and all(
            map(Tensor.is_set_to, tensors, aliases)
        ):
            return True
        # Code that only reads may have asked for the right to write, as torch.save does.
        for tensor, clone in zip(tensors, clones, strict=True):
            is_alike = (tensor.shape, tensor.dtype) == (clone.shape, clone.dtype) and tensor.is_cpu
            if not (is_alike and torch.equal(_bytes_of(tensor), _bytes_of(clone))):
                return False
        self._seen = _seen(tensors, clones)
        return True


def _seen(tensors: Sequence[Tensor], copies: Sequence[Tensor | None]) -> tuple[Any, Any, Any]:
    clones, addresses = [], []
    for tensor, copy in zip(tensors, copies, strict=True):
        # A write must not move a tensor away from NumPy, a file or another process.
        lazy = None if may_change_unseen(tensor) else private.lazy_clone(tensor)
        clones.append(next((t for t in (lazy, copy) if t is not None), None))
        addresses.append(None if lazy is None else private.data_address(lazy))
    pairs = zip(tensors, clones, strict=True)
    return (
        [t.detach().clone() if c is None else c for t, c in pairs],
        addresses,
        [*map(Tensor.detach, tensors)],
    )


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)
