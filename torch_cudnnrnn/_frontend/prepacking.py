"""Packs the float weights of a layer or a cell: when it is frozen, and when it loads them."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._core.arguments import Call
from .._core.call import replace
from .._core.precisions import (
    Probe,
    can_hold,
    format_for_any_input,
    formats_under_int8,
    probes_for,
)
from . import frozen
from .layer import call_for_packing

_CELL_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
_PROBE_BATCH = 8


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


def matrix_names(module: Any) -> list[str]:
    return [name for name in weight_names(module) if name.startswith("weight")]


def _takes_the_input(name: str) -> bool:
    return name in ("weight_ih", "weight_ih_l0", "weight_ih_l0_reverse")


def _empty_call(module: Any, weights: list[Tensor]) -> Call:
    input = torch.empty(1, 0, module.input_size, dtype=torch.float32, device="cpu")
    if isinstance(module, nn.RNNBase):
        return call_for_packing(module, weights, input)
    return frozen.cell_call(module, cell_of(module), input, [], weights)


def packed_weights(module: Any, weights: Mapping[str, Tensor], precision: str) -> Tensor:
    """Raises a RuntimeError that says why, if these weights cannot be packed."""
    for name, weight in weights.items():
        if not can_hold(precision, weight, by_column=_takes_the_input(name)):
            raise RuntimeError(f"its {name} is too large or too small for {precision}")
    floats = {name: weight.detach().to("cpu", torch.float32) for name, weight in weights.items()}
    call = _empty_call(module, [*floats.values()])
    if precision == "int8":
        return frozen.pack(call, precision, _int8_formats(call, floats))
    return frozen.pack(call, precision, [precision] * len(matrix_names(module)))


def _int8_formats(call: Call, weights: Mapping[str, Tensor]) -> list[str]:
    names = [name for name in weights if name.startswith("weight")]
    is_squashed = call.cell != "rnn_relu"
    bounded = [
        index
        for index, name in enumerate(names)
        if is_squashed and not _takes_the_input(name) and can_hold("float16", weights[name], False)
    ]
    packed = functools.lru_cache(1)(lambda formats: frozen.pack(call, "int8", formats))

    def run(formats: Sequence[str], probe: Probe) -> list[Tensor]:
        noise = probe.noise((_PROBE_BATCH, call.input.shape[2]))
        return frozen.run_frozen(packed(tuple(formats)), replace(call, input=noise))[:1]

    probes = probes_for(_PROBE_BATCH * sum(weights[name].numel() for name in names))
    biases = [weight for name, weight in weights.items() if name.startswith("bias")]
    wide = [format_for_any_input(weights[name], biases) for name in names]
    return formats_under_int8(wide, bounded, probes, run)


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
    if problem := frozen.make_room(module, state_dict.get(key), _empty_call(module, [])):
        raise RuntimeError(f"{key}: {problem}")
