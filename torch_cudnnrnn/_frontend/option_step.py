"""One layer and direction with options, as a scan of the reference's cell."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.arguments import Call
from .._core.private import compiling
from .._reference.cells import STEPS, Variation, Weights, input_product
from .._scan.capture.explicit import ExplicitStep, Operands
from .._scan.runtime.explicit import Request
from .activations import as_harmless, as_pure
from .scan_call import checked_scan
from .variants import Variant


class _Form(NamedTuple):
    kind: Variation
    training: bool
    return_states: bool


def _step(
    tensors: dict[str, Any], form: _Form, states: Sequence[Tensor], xs: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """`tensors` are the weights, with the mask of recurrent dropout and the rate of zoneout."""
    h, kind = states[0], form.kind
    from_input = input_product(kind.cell, xs[0], tensors)
    new = STEPS[kind.cell](
        from_input, h * tensors["mask"] if "mask" in tensors else h, states, tensors, kind
    )
    if "zoneout" in tensors and form.training:
        new[0] = torch.where(torch.rand_like(h) < tensors["zoneout"], h, new[0])
    elif "zoneout" in tensors:
        new[0] = tensors["zoneout"] * h + (1 - tensors["zoneout"]) * new[0]
    return new, new if form.return_states else new[:1]


def _bound(tensors: Sequence[Tensor], roles: Sequence[str], form: _Form, widths: Any) -> Any:
    return functools.partial(_step, dict(zip(roles, tensors, strict=True)), form)


_EXPLICIT = ExplicitStep(_bound)


def scan_or_request(
    call: Call,
    variant: Variant,
    weights: Weights,
    states: list[Tensor],
    x: Tensor,
    reverse: bool,
    training: bool,
    return_states: bool,
) -> Request | list[Tensor]:
    """Describes an explicit scan if the activations allow one. Otherwise it runs a user's.

    Either gives the final states; then the output, or with `return_states` each state's history.
    """
    tensors = dict(weights)
    if training and variant.recurrent_dropout:
        tensors["mask"] = torch.dropout(torch.ones_like(states[0]), variant.recurrent_dropout, True)
    if variant.zoneout:
        # As a tensor, the rate can follow a schedule with no new plan.
        tensors["zoneout"] = torch.full((), variant.zoneout, dtype=x.dtype, device=x.device)
    functions: Any = variant.activation, variant.recurrent_activation
    pure: Any = [None] if compiling() else [as_pure(function) for function in functions]
    is_explicit = all(pure)
    activation, gate = pure if is_explicit else map(as_harmless, functions)
    clip = call.clip_min, call.clip_max, call.clip_nan
    kind = Variation(call.cell, *clip, activation, gate, variant.reset_after)
    form = _Form(kind, training and bool(variant.zoneout), return_states)
    if not is_explicit:
        step = functools.partial(_step, tensors, form)
        final, history = checked_scan(step, states, [x], call.lengths, call.resets, reverse, False)
        return [*final, *history]
    # Layers of other widths are other steps, which leaves the batch as the one size that varies.
    widths = x.shape[-1], call.hidden_size, call.proj_size
    operands = Operands([*tensors.values()], (tuple(tensors), form, widths))
    return Request(_EXPLICIT, operands, states, [x], call.lengths, call.resets, reverse)
