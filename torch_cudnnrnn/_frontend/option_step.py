"""One layer and direction with options, as a scan of the reference's cell."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.arguments import Call
from .._core.call import directions
from .._core.private import compiling
from .._reference.cells import STEPS, Variation, Weights, input_product
from .._reference.rnn import step_masks
from .._scan.capture.explicit import ExplicitStep, Operands
from .._scan.runtime.explicit import Request
from .activations import as_harmless, as_pure
from .scan_call import checked_scan
from .variants import Variant

StepMasks = tuple[Tensor | None, Tensor | None]


class _Form(NamedTuple):
    kind: Variation
    training: bool
    return_states: bool
    padded: bool = False  # These two say which masks follow the step's input.
    resets: bool = False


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


def _masked_step(
    tensors: dict[str, Any], form: _Form, states: Sequence[Tensor], xs: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    if form.resets:
        states = [torch.where(xs[-1], 0, state) for state in states]
    if not form.padded:
        return _step(tensors, form, states, xs)
    inside = xs[1]
    new, ys = _step(tensors, form, [torch.where(inside, state, 0) for state in states], xs)
    kept = [torch.where(inside, n, state) for n, state in zip(new, states, strict=True)]
    return kept, [torch.where(inside, y, 0) for y in ys]


def masks_if_zeros_will_do(call: Call, variant: Variant) -> list[StepMasks] | None:
    """Gives each direction's, for all the layers.

    Scan's own masks fill the padding with values that any step accepts, at the price of many more
    operations. The usual activations accept zeros.
    """
    if compiling() or (call.lengths is None and call.resets is None):
        return None
    if variant.activation is not torch.tanh or variant.recurrent_activation is not torch.sigmoid:
        return None
    return [step_masks(call, reverse) for reverse in (False, True)[: directions(call)]]


def _bound(tensors: Sequence[Tensor], roles: Sequence[str], form: _Form, widths: Any) -> Any:
    return functools.partial(_masked_step, dict(zip(roles, tensors, strict=True)), form)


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
    masks: StepMasks | None,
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
    xs, lengths, resets = [x], call.lengths, call.resets
    if masks is not None:
        (inside, anew), lengths, resets = masks, None, None
        form = form._replace(padded=inside is not None, resets=anew is not None)
        xs = [x if inside is None else torch.where(inside, x, 0)]
        xs += [mask for mask in masks if mask is not None]
    operands = Operands([*tensors.values()], (tuple(tensors), form, widths))
    return Request(_EXPLICIT, operands, states, xs, lengths, resets, reverse)
