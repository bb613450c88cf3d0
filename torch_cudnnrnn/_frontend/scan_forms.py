"""Brings the other forms of a scan to the plain one: a length in the place of xs, batch_first,
numbers in the state, no steps at all, and until."""

import contextlib
import functools
import operator
from typing import Any

import torch
from torch import Tensor

from .._core.copying import for_a_trial
from .._core.listening import listening
from .._core.private import compiling, dispatch_modes, transforms_active
from .._scan.graph.trial_noise import TrialNoise
from .._scan.masks import check_lengths, check_shapes
from .._scan.python_loop import call_freely, call_step, check_like, wraps_a_step
from .._scan.trees import (
    describe,
    has_numbers,
    leaves,
    leaves_like,
    rebuild,
    with_numbers_replaced,
)
from .._scan.value_checks import is_captured
from .inputs import as_step_tensor
from .packing import map_leaves
from .scan_call import check_call, check_flags, check_step, checked_scan

_FIRST_PIECE = 16  # steps, after which until is first asked whether all have ended


@wraps_a_step
def _without_input(step: Any, state: Any, x: Tensor) -> Any:
    return step(state, None)


def with_length(step: Any, init: Any, xs: Any, length: Any, time_dim: int = 0) -> tuple[Any, Any]:
    """Returns a step and its xs, which are made up if there are none."""
    inputs = leaves("xs", xs)
    if length is None:
        if xs is None:
            raise ValueError("xs: expected at least one tensor, or a length, got neither")
        return step, xs
    is_int = isinstance(length, (int, torch.SymInt))
    if not is_int and (isinstance(length, (Tensor, list, tuple)) or getattr(length, "ndim", 0) > 0):
        raise TypeError(
            f"length: expected the number of steps, got a {type(length).__name__}. "
            "For one number per sequence, pass lengths."
        )
    if isinstance(length, bool) or not (is_int or hasattr(length, "__index__")):
        raise TypeError(f"length: expected an int, got {type(length).__name__}")
    length = length if is_int else operator.index(length)
    if length < 0:
        raise ValueError(f"length: expected at least 0, got {length}")
    for x in inputs:
        if x.dim() and x.shape[min(time_dim, x.dim() - 1)] != length:
            raise ValueError(f"xs: expected {length} steps, as length says, got {list(x.shape)}")
    if inputs:
        return step, xs
    check_step(step)
    given = _without_numbers(init)
    ticks = torch.zeros(length, dtype=torch.bool, device=given[0].device if given else None)
    return functools.partial(_without_input, step), ticks


def _without_numbers(init: Any) -> list[Tensor]:
    return leaves("init", with_numbers_replaced(init, lambda number: None))  # type: ignore[arg-type,return-value]


def swapped(name: str, tree: Any) -> Any:
    """A tensor with one number for each step has no batch to swap with."""
    return map_leaves(name, lambda t: t.transpose(0, 1) if t.dim() > 1 else t, tree)


def with_tensors(init: Any, xs: Any) -> Any:
    """A float gets the dtype of the call's other real numbers, but at least float32."""
    given = _without_numbers(init) + leaves("xs", xs)
    reals = [tensor.dtype for tensor in given if tensor.is_floating_point()]
    real = functools.reduce(torch.promote_types, [torch.float32, *reals]) if reals else None

    def as_tensor(number: Any) -> Tensor:
        dtype = real if isinstance(number, float) else None
        return torch.full((), number, dtype=dtype, device=given[0].device if given else None)

    return with_numbers_replaced(init, as_tensor)


def _one_step(step: Any, init: Any, x: Any) -> tuple[Any, Any]:
    """It may give a state that began as a number any dtype and shape."""
    new, y = call_freely(step, init, init, x)
    return rebuild(init, iter(new)), y


def _after_numbers(step: Any, init: Any, xs: Any, reverse: bool, strict: bool) -> tuple[Any, Any]:
    state, y = _one_step(step, init, map_leaves("xs", lambda x: x[-1 if reverse else 0], xs))
    if leaves("xs", xs)[0].shape[0] == 1:
        return state, map_leaves("y", lambda t: torch.stack([t]), y)
    rest = map_leaves("xs", lambda x: x[:-1] if reverse else x[1:], xs)
    state, ys = checked_scan(step, state, rest, None, None, reverse, strict)
    pairs = [*zip(leaves_like("y", ys, y), leaves("y", ys), strict=True)]
    for first, later in pairs:
        check_like("y", first.to(later.dtype), later[0])
    joined = [torch.cat([b, a[None]] if reverse else [a[None], b]) for a, b in pairs]
    return state, rebuild(ys, iter(joined))


def _on_a_copy(step: Any, init: Any, x: Any) -> tuple[Any, Any]:
    """Takes one step for the shapes of its results. A compiler drops it from the graph."""
    state, x = map_leaves("init", Tensor.clone, (init, x))
    if compiling():
        return _one_step(step, state, x)
    with TrialNoise(), listening(None):
        return _one_step(for_a_trial(step) or step, state, x)


def _no_steps(step: Any, init: Any, xs: Any) -> tuple[Any, Any]:
    def outputs(number: int) -> Any:
        x = map_leaves("xs", lambda x: x.new_full(x.shape[1:], number), xs)
        return map_leaves("y", lambda y: y[None][:0], _on_a_copy(step, init, x)[1])

    if not compiling():
        with contextlib.suppress(RuntimeError, ValueError, IndexError):  # It may refuse zeros.
            return init, outputs(0)
    return init, outputs(int(not compiling()))


def _spread_out(step: Any, init: Any, given: Any, xs: Any) -> Any:
    """Gives each state that was `given` as a number the shape and dtype that the step makes."""
    with torch.no_grad():
        new = leaves("state", _on_a_copy(step, init, map_leaves("xs", lambda x: x[0], xs))[0])
    found = leaves("init", with_numbers_replaced(given, lambda number: new[0].new_empty(0)))
    triples = zip(leaves("init", init), found, new, strict=True)
    spread = [a if a is b else a.to(c.dtype).expand(c.shape).clone() for a, b, c in triples]
    return rebuild(init, iter(spread))


def _ended(until: Any, state: Any) -> Tensor:
    ended = until(state)
    if not isinstance(ended, Tensor) or ended.dtype != torch.bool or ended.dim() > 1:
        found = (
            f"{ended.dtype} of shape {list(ended.shape)}"
            if isinstance(ended, Tensor)
            else describe(ended)
        )
        raise TypeError(f"until: expected it to return one boolean per sequence, got {found}")
    return ended


@wraps_a_step
def _asking(step: Any, until: Any, state: Any, x: Any) -> Any:
    new, y = call_step(step, state[0], state[0], x)
    own = rebuild(state[0], iter(new))
    return (own, _ended(until, own)), y


@wraps_a_step
def _as_a_batch(step: Any, state: Any, x: Any) -> Any:
    own, x = map_leaves("state", lambda t: t[0], (state, x))
    new, y = call_step(step, own, own, x)
    return map_leaves("state", lambda t: t[None], (rebuild(own, iter(new)), y))


def _of_the_only(until: Any, state: Any) -> Tensor:
    return _ended(until, map_leaves("state", lambda t: t[0], state))[None]


def _until(
    step: Any, init: Any, xs: Any, until: Any, lengths: Any, resets: Any, strict: bool
) -> tuple[Any, Any]:
    """Goes in pieces of growing length, between which it looks whether all have ended."""
    with torch.no_grad():
        ended = torch.zeros_like(_ended(until, init))
    if not ended.dim():
        if lengths is not None or resets is not None:
            raise TypeError("until: expected it to return one boolean per sequence, got only one")
        init, xs = (
            map_leaves("init", lambda t: t[None], init),
            map_leaves("xs", lambda x: x[:, None], xs),
        )
        only = functools.partial(_as_a_batch, step), functools.partial(_of_the_only, until)
        state, ys = _until(only[0], init, xs, only[1], None, None, strict)
        return map_leaves("state", lambda t: t[0], state), map_leaves("y", lambda y: y[:, 0], ys)
    states, inputs = check_call(step, init, xs)
    steps, step = inputs[0].shape[0], functools.partial(_asking, step, until)
    if lengths is None:
        lengths = torch.full(ended.shape, steps, device=ended.device)
    lengths = as_step_tensor("lengths", lengths, inputs[0])
    resets = None if resets is None else as_step_tensor("resets", resets, inputs[0], 2)
    if lengths.dim() == 1 and lengths.shape != ended.shape:
        raise ValueError(f"until: expected {lengths.shape[0]} booleans, got {ended.shape[0]}")
    check_shapes(states, inputs, lengths, resets)
    if (
        compiling()
        or transforms_active()
        or dispatch_modes()
        or ended.is_meta
        or is_captured(ended)
    ):
        (state, _), ys = checked_scan(step, (init, ended), xs, lengths, resets, False, strict, True)
        return state, ys
    check_lengths(lengths, steps)
    left, state, done = lengths.to(ended.device, torch.int64), init, 0
    pieces: list[list[Tensor]] = []
    while not pieces or left.any():
        count = max(1, min(max(_FIRST_PIECE, done // 2), int(left.max()) if len(left) else 0))
        piece = map_leaves("xs", operator.itemgetter(slice(done, done + count)), (xs, resets))
        (state, now), ys = checked_scan(
            step, (state, ended), piece[0], left.clamp(max=count), piece[1], False, strict, True
        )
        left, done = (left - count).clamp(min=0).masked_fill(now, 0), done + count
        pieces.append(leaves("y", ys))
    rest = [y.new_zeros(steps - done, *y.shape[1:]) for y in pieces[0]]
    return state, rebuild(ys, map(torch.cat, zip(*pieces, rest, strict=True)))


def any_scan(
    step: Any,
    init: Any,
    xs: Any,
    lengths: Any,
    resets: Any,
    until: Any,
    reverse: bool,
    strict: bool,
) -> tuple[Any, Any]:
    """Takes time-major xs."""
    check_flags(reverse=reverse, strict=strict)
    if until is not None and not callable(until):
        raise TypeError(f"until: expected a function of the state, got {type(until).__name__}")
    if until is not None and reverse:
        raise ValueError("until: expected None with reverse=True, as the ends are not yet known")
    given, has_free_start = init, has_numbers(init)
    init = with_tensors(init, xs) if has_free_start else init
    inputs = leaves("xs", xs)
    if inputs and inputs[0].dim() and inputs[0].shape[0] == 0:
        check_call(step, init, xs, least_steps=0)
        if lengths is not None:
            check_lengths(as_step_tensor("lengths", lengths, inputs[0]), 0)
        return _no_steps(step, init, xs)
    if has_free_start:
        check_call(step, init, xs)
        if lengths is None and resets is None and until is None and not compiling():
            return _after_numbers(step, init, xs, reverse, strict)
        init = _spread_out(step, init, given, xs)
    if until is not None:
        return _until(step, init, xs, until, lengths, resets, strict)
    return checked_scan(step, init, xs, lengths, resets, reverse, strict)
