"""Packs the float weights of a layer or a cell: when it is frozen, and when it loads them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from . import frozen
from .layer import call_for_packing

_CELL_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def cell_of(module: Any) -> str:
    """Returns the name, in the table of cells, of one of our cells or of torch's."""
    if isinstance(module, nn.RNNCell):
        return f"rnn_{module.nonlinearity}"
    return "lstm" if isinstance(module, nn.LSTMCell) else "gru"


def weight_names(module: Any) -> list[str]:
    if isinstance(module, nn.RNNBase):
        return list(module._flat_weights_names)
    if getattr(module, "_is_prepacked", False):
        return list(_CELL_WEIGHTS[: 4 if module.bias else 2])
    return [name for name in _CELL_WEIGHTS if getattr(module, name, None) is not None]


def _is_out_of_range(name: str, weight: Tensor, precision: str) -> bool:
    """Tests only against the range of a float type, since the packers check int8's themselves."""
    narrowest = torch.float16 if precision == "float16" and weight.dim() == 2 else torch.float32
    exact = weight.double().nan_to_num(0, 0, 0)
    # Each feature of the input has a scale of its own, so a small column may matter as much as any.
    dim = 0 if name in ("weight_ih", "weight_ih_l0", "weight_ih_l0_reverse") else None
    errors, sizes = (
        torch.linalg.vector_norm(t, dim=dim) for t in (exact.to(narrowest) - exact, exact)
    )
    # What is lost below float32's own range, the float layer flushes to zero as well.
    return not (errors <= 0.01 * sizes + torch.finfo(torch.float32).tiny * (dim == 0)).all()


def packed_weights(module: Any, weights: Mapping[str, Tensor], precision: str) -> Tensor:
    """Raises a RuntimeError that says why, if these weights cannot be packed."""
    for name, weight in weights.items():
        if _is_out_of_range(name, weight, precision):
            raise RuntimeError(f"its {name} is too large or too small for {precision}")
    floats = [weight.detach().to("cpu", torch.float32) for weight in weights.values()]
    input = floats[0].new_empty(1, 0, module.input_size)
    if isinstance(module, nn.RNNBase):
        return frozen.pack(call_for_packing(module, floats, input), precision)
    return frozen.pack(frozen.cell_call(module, cell_of(module), input, [], floats), precision)


def adapt_checkpoint(module: Any, state_dict: dict[str, Any], prefix: str) -> None:
    """Packs a checkpoint's float weights for a frozen module, and refuses weights that it cannot
    take. With strict=False, torch would pass over both without a word."""
    key, names = prefix + frozen.BUFFER, weight_names(module)
    if not module._is_prepacked:
        if key in state_dict and not any(prefix + name in state_dict for name in names):
            raise RuntimeError(f"{key}: expected float weights, got frozen ones; freeze this model")
        return
    # Parametrizations and pruning keep a weight under a longer name.
    given = [
        k for k in state_dict if k.startswith(prefix) and any(n in k[len(prefix) :] for n in names)
    ]
    if key not in state_dict and given:
        if lacking := [name for name in names if prefix + name not in state_dict]:
            raise RuntimeError(
                f"{prefix}{lacking[0]}: a frozen layer expected all its plain weights, got only "
                f"{', '.join(given)}; load them into the original and freeze that"
            )
        weights = {name: state_dict.pop(prefix + name) for name in names}
        try:
            state_dict[key] = packed_weights(module, weights, frozen.precision_of(module))
        except RuntimeError as error:
            raise RuntimeError(f"cannot pack {prefix or 'the layer'}'s weights: {error}") from None
    if problem := frozen.mismatch(module, state_dict.get(key)):
        raise RuntimeError(f"{key}: {problem}")
