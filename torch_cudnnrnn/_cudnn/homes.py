"""Marks the memory of the blocks that we made, since only there do we know what is in the gaps."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core.arguments import Call
from .._core.call import Layout, layout_of

_ATTRIBUTE = "torch_cudnnrnn_home"  # A storage keeps its attributes, and no copy of it gets them.


class Home(NamedTuple):
    layout: Layout
    bias: bool
    dtype: torch.dtype


def mark(storage: torch.UntypedStorage, home: Home) -> None:
    setattr(storage, _ATTRIBUTE, home)


def home_of(weight: Tensor) -> Home | None:
    try:
        return getattr(weight.untyped_storage(), _ATTRIBUTE, None)
    except (RuntimeError, AttributeError):  # It is no dense tensor, and validation will say so.
        return None


def has_zeros_for_biases(call: Call) -> bool:
    """Takes a call without biases. cuDNN reads whatever lies where they would be."""
    home = home_of(call.weights[0]) if call.weights and call.input.dim() else None
    return home is not None and home == (layout_of(call), False, call.input.dtype)


def lies_layer_by_layer(call: Call) -> bool:
    home = home_of(call.weights[0]) if call.num_layers > 1 else None
    return home is not None and home.layout.num_layers == 1
