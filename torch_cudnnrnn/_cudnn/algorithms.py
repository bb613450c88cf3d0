"""Chooses among cuDNN's algorithms: by rule at first, and by a race once a size keeps recurring."""

import functools
from collections.abc import Callable
from typing import Any

from .._core.arguments import Call
from .._core.call import step_count
from .._core.native import ops
from . import driver, heuristic, probe, race, runtime, trials
from .driver import CODES, NAMES, STANDARD, Choice
from .stretches import find_stretches, raggedness_of
from .trials import PASSED, WRONG

OUR_CHOICE = ("auto", "autotune")
_DYNAMIC, _SMALL_H = CODES["persist_dynamic"], CODES[heuristic.SMALL_H]
_MOST_SETTLED = 4096
_FIRST_OPTION = Call._fields.index("cell")

_settled: dict[Any, tuple[Choice, race.Standing | None]] = {}


def _exact_key(call: Call, training: bool) -> tuple[Any, ...] | None:
    """All that decides how a full batch runs, torch's switches included."""
    is_full = call.batch_sizes is call.lengths is call.resets is None
    if not (is_full and runtime.enabled()) or (call.clip_min is not None and call.states):
        return None
    x, fixed = call.input, _keeps_to_the_rule(call, training)
    options = call[_FIRST_OPTION:]
    return x.device, x.dtype, x.shape, options, runtime.math_type(x.dtype), fixed, training


def _keeps_to_the_rule(call: Call, training: bool) -> bool:
    """Autotune races at the first call, so the two runs of a checkpoint agree."""
    return race.must_not_vary(training and call.algorithm == "auto")


def is_settled(call: Call, training: bool) -> bool:
    return _exact_key(call, training) in _settled


def settled(call: Call, training: bool) -> Choice | None:
    """How such a call last ran as one cuDNN call. It then needs nothing else from Python."""
    choice, standing = _settled.get(_exact_key(call, training), (None, None))
    if standing is not None:
        standing.count_call()
        if standing.is_due():
            return None
    return choice


def settle(call: Call, training: bool, choice: Choice) -> None:
    key = _exact_key(call, training)
    if key and not runtime.capturing_graph(call.input.device):  # A capture puts checks off.
        if len(_settled) >= _MOST_SETTLED:
            _settled.clear()
        _settled[key] = choice, _standing(call, choice.math_type, training)


def choose(calls: list[Call], math_type: int, training: bool) -> int:
    """Picks one algorithm for all the full or packed batches that a call was cut into."""
    call, name = calls[0], calls[0].algorithm
    is_ragged = len(calls) > 1 or heuristic.is_ragged(call)
    if name == "standard" or (is_ragged and name in OUR_CHOICE):
        return STANDARD
    ops.check.default(*call)
    if name in OUR_CHOICE:
        return _fastest(call, math_type, training)
    obstacle = heuristic.RAGGED if is_ragged else heuristic.obstacle(name, call, training)
    if obstacle:
        raise RuntimeError(f"algorithm='{name}' cannot serve {obstacle}; use 'auto' or 'autotune'")
    is_wrong = trials.verdict(call, Choice(CODES[name], math_type), training) == WRONG
    return STANDARD if is_wrong else CODES[name]


def needs_float32(call: Call, math_type: int, training: bool) -> bool:
    """Whether a small layer's kernel is wrong in half precision. It is the fastest even widened."""
    if call.input.dtype.itemsize != 2 or call.algorithm not in OUR_CHOICE:
        return False
    ops.check.default(*call)
    if not call.input.numel() or heuristic.likely_fastest(call, training) != heuristic.SMALL_H:
        return False
    if trials.verdict_if_it_runs(call, Choice(_SMALL_H, math_type), training) != WRONG:
        return False
    if call.lengths is None and (call.resets is None or step_count(call) == 1):
        return True
    return find_stretches(raggedness_of(call)) is None


def reason_for(call: Call, choice: Choice, training: bool) -> str:
    """Puts into words why `choose` gave this call, one of those it was cut into, this algorithm."""
    asked, name = call.algorithm, NAMES[choice.algorithm]
    if asked == name:
        return "that was asked for"
    if asked in OUR_CHOICE and heuristic.is_ragged(call):
        return f"no other serves {heuristic.RAGGED}"
    if asked == "autotune" and runtime.deterministic():
        return "autotune is off in deterministic mode"
    standing = _standing(call, choice.math_type, training)
    if standing and choice.algorithm in standing.ranking:
        is_alone = len(standing.ranking) == 1
        return "no other can serve this call" if is_alone else "it was the fastest when timed"
    wanted = heuristic.likely_fastest(call, training) if asked in OUR_CHOICE else asked
    if wanted == name:
        return "it is likely the fastest for these sizes, options and GPU"
    if trials.known_verdict(call, Choice(CODES[wanted], choice.math_type), training):
        return f"'{wanted}' failed its trial at these sizes, or cuDNN refused it"
    return f"'{wanted}' could not be tried on this call"


def can_give_up(call: Call, choice: Choice, training: bool, error: RuntimeError) -> bool:
    """Whether the standard algorithm may take over from one that cuDNN has just refused."""
    if choice.algorithm == STANDARD or call.algorithm in CODES or not driver.is_refusal(error):
        return False
    trials.record(call, choice, training, trials.REFUSED)
    race.standings.pop(_problem(call, choice.math_type, training), None)
    _settled.clear()
    return True


def _problem(call: Call, math_type: int, training: bool) -> tuple[Any, ...]:
    """Lengths within a factor of two share a race."""
    size = trials.size_of(call, training, exact_batch=call.algorithm == "autotune")
    return size, math_type, step_count(call).bit_length()


def _standing(call: Call, math_type: int, training: bool) -> race.Standing | None:
    if call.algorithm not in OUR_CHOICE or _keeps_to_the_rule(call, training):
        return None
    return race.standing_of(_problem(call, math_type, training), call.algorithm == "autotune")


def _fastest(call: Call, math_type: int, training: bool) -> int:
    standing, ranking = _standing(call, math_type, training), []
    if standing:
        standing.count_call()
        contenders = functools.partial(_contenders, call, math_type, training)
        if standing.race_if_due(contenders, call.input.device):
            _settled.clear()
        ranking = standing.ranking
    if not ranking and call.algorithm == "auto":
        ranking = [CODES[heuristic.likely_fastest(call, training)]]
    for code in ranking:
        # Only a race may compile, which the dynamic algorithm does for each batch size.
        compiles = code == _DYNAMIC and call.algorithm == "auto"
        verdict = trials.known_verdict if compiles else trials.verdict_if_it_runs
        if verdict(call, Choice(code, math_type), training) == PASSED:
            return code
    return STANDARD


def _contenders(
    call: Call, math_type: int, training: bool, may_compile: bool
) -> dict[int, Callable[[], object]]:
    favourite, is_auto = CODES[heuristic.likely_fastest(call, training)], call.algorithm == "auto"
    codes = [code for name, code in CODES.items() if not heuristic.obstacle(name, call, training)]
    # Where the kernel for small layers serves, the dynamic one has never come near it.
    if _DYNAMIC in codes and (not may_compile or (is_auto and favourite == _SMALL_H)):
        codes.remove(_DYNAMIC)

    def run(choice: Choice) -> object:
        if trials.verdict_if_it_runs(call, choice, training) != PASSED:
            return None
        # The call may be a padded one, which counts on this of whatever "auto" picks.
        is_new = is_auto and call.cell == "lstm" and choice.algorithm not in (favourite, STANDARD)
        if is_new and not probe.holds_memory(
            call.input.device, call.input.dtype, *choice, training
        ):
            return None
        return driver.results_and_gradients(call, choice, training)

    return {code: functools.partial(run, Choice(code, math_type)) for code in (favourite, *codes)}
