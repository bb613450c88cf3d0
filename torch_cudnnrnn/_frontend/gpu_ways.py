"""The ways to run a plain eager call of the built-in cells on a GPU, and the choice among them.

Dropout has been dealt with above, so that its masks do not depend on the way.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from .._core.arguments import Call
from .._core.call import differentiable, layer_by_layer, step_count, with_differentiable
from .._core.cells import CELLS
from .._core.listening import note
from .._core.native import ops
from .._core.private import any_autocast
from .._cudnn import direct, heuristic, padded, race, runtime, trials
from .._cudnn.algorithms import OUR_CHOICE
from .._cudnn.block import cast_into_block
from .._cudnn.homes import lies_layer_by_layer
from .._cudnn.in_place import refusing_changes
from .._ops.autocast import with_autocast
from .._ops.watchers import needs_gradient
from .._scan.targets.choice import generates_kernels
from .scanned import in_kernels

BY_RULE, ONE_CALL, PACKED, PADDED, KERNELS = "by rule", "one call", "packed", "padded", "kernels"
_MOST_BYTES_ON_CHIP = 256 << 10  # of one direction's recurrent weights, as a large GPU holds them


def run(call: Call) -> list[Tensor]:
    is_full = call.batch_sizes is call.lengths is call.resets is None
    has_kernels = generates_kernels(call.input)
    if is_full and not has_kernels and not lies_layer_by_layer(call):
        return _on_cudnn(call)
    if call.algorithm not in OUR_CHOICE or not runtime.enabled():
        return _by_rule(call, False)
    if not _is_well_formed(call):
        return _on_cudnn(call)  # Validation says what is wrong.
    training = needs_gradient(differentiable(call))
    if not (race.must_not_vary(training) or runtime.load_failure()):
        standing = race.standing_of(_problem(call, training), call.algorithm == "autotune")
        standing.count_call()
        standing.race_if_due(functools.partial(_contenders, call, training), call.input.device)
        if standing.ranking and (winner := standing.ranking[0]) != BY_RULE:
            note(f"Of the ways to run it, '{winner}' was the fastest when timed.")
            if results := _WAYS[winner](call):
                return results
    return _by_rule(call, has_kernels)


def _is_well_formed(call: Call) -> bool:
    """Enough so to be measured."""
    if call.batch_sizes is None:
        return call.input.dim() == 3 and call.input.numel() > 0
    ranks = [tensor.dim() for tensor in (call.input, call.batch_sizes, *call.states[:1])]
    return ranks == [2, 1, 3]


def _problem(call: Call, training: bool) -> tuple[object, ...]:
    x, forms = call.input, (call.batch_sizes is None, call.lengths is None, call.resets is None)
    cast = any_autocast() and torch.get_autocast_dtype(x.device.type)
    size = trials.size_of(call, training, exact_batch=False)
    switches = cast, runtime.math_type(x.dtype), generates_kernels(x), lies_layer_by_layer(call)
    return size, step_count(call).bit_length(), forms, switches


def _by_rule(call: Call, has_kernels: bool) -> list[Tensor]:
    if has_kernels and _kernels_are_likely_faster(call) and (results := _in_kernels(call)):
        return results
    if lies_layer_by_layer(call) and not any_autocast():  # A cast would make one block anyway.
        call = direct.with_steps_on_host(call)
        ops.check.default(*call)
        return layer_by_layer(call, direct.run)
    return _on_cudnn(call)


def _kernels_are_likely_faster(call: Call) -> bool:
    """That is so where cuDNN would wait for the host, or take its standard algorithm."""
    steps = [t for t in (call.lengths, call.resets) if t is not None]
    if step_count(call) == 1 or not (steps or heuristic.is_ragged(call)):
        return False
    is_on_device = bool(steps) and not any(t.is_cpu for t in steps)
    if is_on_device and runtime.capturing_graph(call.input.device):
        return True
    rows = CELLS[call.cell].gates * call.hidden_size + call.proj_size
    size = rows * (call.proj_size or call.hidden_size) * max(4, call.input.element_size())
    if size > _MOST_BYTES_ON_CHIP:
        return False
    if is_on_device:
        return True
    may_pad = padded.is_possible(call) and heuristic.fits_small_h(call, training=True)
    return step_count(call) >= padded.LEAST_STEPS and not may_pad


def _in_kernels(call: Call) -> list[Tensor] | None:
    """A graph cannot hold an upload from pageable memory."""
    on_host = [
        t for t in (call.batch_sizes, call.lengths, call.resets) if t is not None and t.is_cpu
    ]
    if on_host and runtime.capturing_graph(call.input.device):
        return None
    results = in_kernels(call)
    return results and refusing_changes(call, results)


def _on_cudnn(call: Call, pads: bool | None = None) -> list[Tensor]:
    if not any_autocast():
        return direct.run(call, pads)
    return with_autocast(call, functools.partial(direct.run, pads=pads), cast_into_block)


_WAYS: dict[str, Callable[[Call], list[Tensor] | None]] = {
    BY_RULE: lambda call: _by_rule(call, generates_kernels(call.input)),
    ONE_CALL: _on_cudnn,
    PACKED: functools.partial(_on_cudnn, pads=False),
    PADDED: functools.partial(_on_cudnn, pads=True),
    KERNELS: _in_kernels,
}


def _contenders(call: Call, training: bool, may_compile: bool) -> dict[str, Callable[[], object]]:
    has_kernels = generates_kernels(call.input)
    names = [BY_RULE]
    if padded.is_possible(call) and step_count(call) > 1:
        names += [PACKED, PADDED]
    elif has_kernels or lies_layer_by_layer(call):
        names += [ONE_CALL]
    names += [KERNELS] * (has_kernels and may_compile)
    return {name: functools.partial(_rehearse, _WAYS[name], call, training) for name in names}


def _rehearse(way: Callable[[Call], list[Tensor] | None], call: Call, training: bool) -> object:
    """On aliases, so that none of the caller's hooks or gradients learns of it."""
    if not training:
        return way(call)
    aliases = [t.detach().requires_grad_(t.requires_grad) for t in differentiable(call)]
    if not (results := way(with_differentiable(call, aliases))):
        return None
    # The caller may be autograd's only thread for the device.
    with torch.autograd.set_multithreading_enabled(False):
        leaves = [alias for alias in aliases if alias.requires_grad]
        return torch.autograd.grad(results[0], leaves, results[0].detach(), allow_unused=True)
