"""Runs a user's cell over a sequence, in one direction."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._core.private import compiling, transforms_active
from .._core.sequences import mirrored
from .._scan.masks import check_lengths, masks_for, where_rows, with_masks
from .._scan.trees import describe, leaves, leaves_like, rebuild, same_structure
from .packing import Padded, map_leaves
from .scan_call import checked_scan

_STOCK_FORWARDS = ("torch.nn.modules.rnn", "torch_cudnnrnn.cells")


def _step(cell: Any, state: Any, arguments: Any) -> tuple[Any, Any]:
    result = cell(arguments[0], state, *arguments[1:])
    if same_structure(state, result):
        return result, leaves("state", result)[0]
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        raise TypeError(
            f"cell: expected it to return a state like {describe(state)}, or (output, state), "
            f"got {describe(result)}"
        )
    return result[1], result[0]


def run_cell(cell: Any, padded: Padded, hx: Any, reverse: bool, strict: bool) -> tuple[Any, Any]:
    """Returns the time-major output and the final state."""
    arguments, lengths, resets = padded.arguments, padded.lengths, padded.resets
    if hx is None:
        hx = _stock_zeros(cell, arguments[0])
    if hx is None:
        return _from_nothing(cell, arguments, lengths, resets, reverse, strict)
    leaves("hx", hx)
    state, output = checked_scan(
        functools.partial(_step, cell), hx, arguments, lengths, resets, reverse, strict
    )
    return output, state


def _stock_zeros(cell: Any, input: Any) -> Any:
    """Torch's cells take None for zeros, so their first step need not run in Python."""
    if not isinstance(cell, nn.RNNCellBase) or not isinstance(input, Tensor) or input.dim() != 3:
        return None
    if type(cell).__module__ not in _STOCK_FORWARDS:
        return None
    zeros = input.new_zeros(input.shape[1], cell.hidden_size)
    return (zeros, zeros) if isinstance(cell, nn.LSTMCell) else zeros


def _from_nothing(
    cell: Any, arguments: Any, lengths: Any, resets: Any, reverse: bool, strict: bool
) -> tuple[Any, Any]:
    """The cell makes its own first state, so each sequence's first step runs in Python."""
    inputs = leaves("input", arguments)
    count, steps = len(inputs), inputs[0].shape[0]
    if reverse and lengths is not None and any(x.dim() == 1 for x in inputs):
        return _back_from_each_end(cell, arguments, lengths, resets, strict)
    inputs = with_masks([], inputs, lengths, resets, reverse, masks_for([], lengths, resets))
    lengths = None if lengths is None else lengths.to(inputs[0].device, torch.int64)
    if reverse:
        inputs = [mirrored(x, lengths) for x in inputs]
    resets = None if resets is None else inputs[-1]
    arguments = rebuild(arguments, iter(inputs[:count]))

    first = map_leaves("input", lambda x: x[0], arguments)
    state, y = _first_step(cell, first, None if resets is None else resets[0])
    if lengths is not None:
        state, y = map_leaves("state", lambda t: where_rows(lengths > 0, t, None), (state, y))
    if steps == 1:
        output = map_leaves("output", lambda t: t.unsqueeze(0).clone(), y)
    else:
        state, output = _other_steps(
            functools.partial(_step, cell), state, y, arguments, lengths, resets, strict
        )
    if reverse:
        output = map_leaves("output", lambda t: mirrored(t, lengths), output)
    return output, state


def _back_from_each_end(
    cell: Any, arguments: Any, lengths: Tensor, resets: Any, strict: bool
) -> tuple[Any, Any]:
    """An input that the sequences share cannot be mirrored within each one's length. So the first
    step runs once for each length, and the others run in reverse where they are."""
    inputs = leaves("input", arguments)
    if not _can_read(lengths):
        raise ValueError(
            "hx: expected a state, got None. Compiled or transformed, a reverse cell cannot make "
            "its own from an input of shape [T] with lengths."
        )
    steps, device = inputs[0].shape[0], inputs[0].device
    check_lengths(lengths, steps)
    lengths, first = lengths.to(device, torch.int64), None
    rows = torch.arange(len(lengths), device=device)
    last = (lengths - 1).clamp(min=0)
    for length in sorted({*lengths.tolist()} - {0}) or [1]:
        # The other rows borrow the input of one that ends here.
        ends = lengths == length
        source = torch.where(ends, rows, ends.int().argmax()) if len(rows) else rows
        given = [x[length - 1, source] if x.dim() > 1 else x[length - 1] for x in inputs]
        found = _first_step(cell, rebuild(arguments, iter(given)), None)
        earlier: Any = leaves("state", first) or [None] * len(leaves("state", found))
        pairs = zip(leaves("state", found), earlier, strict=True)
        first = rebuild(found, iter([where_rows(ends, *pair) for pair in pairs]))
    start, y = first  # type: ignore[misc]
    if resets is not None:
        kept = (resets.to(device)[last, rows] == 0) | (lengths < 2)
        start = map_leaves("state", lambda t: where_rows(kept, t, None), start)
    state, ys = checked_scan(
        functools.partial(_step, cell), start, arguments, last, resets, True, strict
    )
    at_end = torch.arange(steps, device=device)[:, None] == lengths - 1
    pairs = zip(leaves_like("output", ys, y), leaves("output", ys), strict=True)
    return rebuild(ys, iter([where_rows(at_end, a.expand_as(b), b) for a, b in pairs])), state


def _first_step(cell: Any, arguments: Any, anew: Tensor | None) -> tuple[Any, Any]:
    result = cell(arguments[0], None, *arguments[1:])
    if not leaves("cell's result", result):
        raise TypeError(f"cell: expected it to return a state, got {describe(result)}")
    state, y = result, leaves("state", result)[0]
    if (
        isinstance(result, (tuple, list))
        and len(result) == 2
        and not _is_state(cell, arguments, result)
    ):
        y, state = result
    if anew is None or (_can_read(anew) and not anew.any()):
        return state, y
    # The other rows must not start from zeros, of which the cell might make NaN.
    start = map_leaves("state", lambda t: where_rows(~anew, t.detach(), None), state)
    from_zeros = _step(cell, start, arguments)
    pairs = zip(
        leaves_like("state", (state, y), from_zeros), leaves("state", (state, y)), strict=True
    )
    return rebuild((state, y), iter([where_rows(anew, *pair) for pair in pairs]))  # type: ignore[no-any-return]


def _can_read(tensor: Tensor) -> bool:
    return not (compiling() or transforms_active() or tensor.is_meta)


def _is_state(cell: Any, arguments: Any, pair: Any) -> bool:
    """(h, c) and (output, state) look alike. Only the cell knows which it takes back."""
    if pair[0] is None:
        return False
    from .returned_pair import takes_back

    tensors = leaves("cell's result", (arguments, pair))
    cell = id(cell) if is_dynamo_compiling() and isinstance(cell, nn.Module) else cell
    return takes_back(cell, rebuild((arguments, pair), iter([0] * len(tensors))), *tensors)  # type: ignore[no-any-return]


def _other_steps(
    step: Any, state: Any, y: Any, arguments: Any, lengths: Any, resets: Any, strict: bool
) -> tuple[Any, Any]:
    x = leaves("input", arguments)[0]
    if compiling():
        # A length of T - 1 would need its own graph at 1. The first step goes last, as padding.
        lengths = (
            torch.full((x.shape[1],), x.shape[0], device=x.device) if lengths is None else lengths
        )
    later = (lambda t: t.roll(-1, 0)) if compiling() else (lambda t: t[1:])
    rest = None if lengths is None else torch.where(lengths > 0, lengths - 1, lengths)
    arguments, resets = map_leaves("input", later, (arguments, resets))
    state, ys = checked_scan(step, state, arguments, rest, resets, False, strict)
    pairs = zip(leaves_like("output", ys, y), leaves("output", ys), strict=True)
    return state, rebuild(
        ys, iter([torch.cat([a.unsqueeze(0), b])[: x.shape[0]] for a, b in pairs])
    )
