"""How "auto" finds the fastest way for a shape that keeps recurring."""

import contextlib
from unittest import mock

import pytest
import stand_in
import torch
from cases import Case, assert_near_exact
from stand_in import ALL, bit
from torch.utils.checkpoint import checkpoint

import torch_cudnnrnn as cr
from torch_cudnnrnn._cudnn import driver, heuristic, race, runtime

STATIC, DYNAMIC = "persist_static", "persist_dynamic"


@pytest.fixture(autouse=True)
def _soon(on_stand_in):
    """The tiny layers here count as too large for the kernel that would be the favourite."""
    with (
        mock.patch.multiple(race, CALLS_BEFORE_ROUND=(5, 10), _QUIET_FOR=0),
        mock.patch.object(heuristic, "_small_h_limit", return_value=0),
    ):
        yield


def fastest_is(*names):
    stand_in.set(slow_algorithms=ALL - sum(map(bit, names)))


def algorithms_of(run, calls):
    return [(run(), driver.NAMES[stand_in.get("algorithm")])[1] for _ in range(calls)]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_recurring_shape_moves_to_the_fastest(fresh_compiler, compiled):
    fastest_is(STATIC)
    case = Case()
    layer = case.layer(dtype=torch.float32)
    layer = torch.compile(layer, backend="aot_eager") if compiled else layer
    assert algorithms_of(lambda: case.run(layer), 12) == ["standard"] * 4 + [STATIC] * 8
    stand_in.reset_counters()
    for _ in range(20):
        assert_near_exact(case.run(layer), torch.float32, case.expected(), 1e-4)
    assert stand_in.get("training_forwards") == 20


def test_what_must_compile_waits_for_the_second_round_and_serves_one_batch():
    fastest_is(DYNAMIC)
    layer, x = cr.GRU(2, 23), torch.ones(3, 5, 2)
    assert DYNAMIC not in algorithms_of(lambda: layer(x), 8)
    assert not stand_in.get("compilations")
    assert algorithms_of(lambda: layer(x), 4)[-1] == DYNAMIC
    stand_in.reset_counters()
    assert DYNAMIC not in algorithms_of(lambda: layer(torch.ones(3, 6, 2)), 20)
    assert not stand_in.get("compilations")


def test_similar_shapes_count_together():
    fastest_is(STATIC)
    layer = cr.GRU(2, 3)
    for steps, batch in zip(range(16, 24), range(33, 40), strict=False):
        layer(torch.ones(steps, batch, 2))
    assert stand_in.get("algorithm") == driver.CODES[STATIC]


@pytest.mark.parametrize(
    "condition",
    [
        lambda: torch.backends.cudnn.flags(enabled=True, deterministic=True),
        lambda: mock.patch.object(torch, "are_deterministic_algorithms_enabled", lambda: True),
        lambda: mock.patch.object(runtime, "capturing_graph", lambda device: True),
    ],
    ids=["cudnn-deterministic", "torch-deterministic", "capture"],
)
def test_nothing_is_timed(condition):
    fastest_is(STATIC)
    layer, x = cr.GRU(2, 3, 2, dropout=0.5).eval(), torch.ones(3, 5, 2)
    layer(x)
    with condition(), mock.patch.object(runtime, "wait_for", side_effect=AssertionError):
        assert algorithms_of(lambda: layer(x), 20) == ["standard"] * 20


def test_deterministic_mode_ignores_an_earlier_winner():
    fastest_is(STATIC)
    layer, x = cr.GRU(2, 3), torch.ones(3, 5, 2)
    assert algorithms_of(lambda: layer(x), 12)[-1] == STATIC
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        assert algorithms_of(lambda: layer(x), 2) == ["standard"] * 2


@pytest.mark.parametrize("algorithm", ["auto", "autotune"])
@pytest.mark.parametrize("lengths", [None, [3, 1]])
def test_no_race_comes_between_the_two_runs_of_a_checkpoint(algorithm, lengths):
    fastest_is(STATIC)
    layer, x = cr.GRU(2, 3, algorithm=algorithm), torch.ones(3, 2, 2, requires_grad=True)
    for _ in range(12):
        output = checkpoint(layer, x, lengths=lengths, use_reentrant=False)[0]
        expected = torch.autograd.grad(layer(x, lengths=lengths)[0].sum(), x)
        torch.testing.assert_close(torch.autograd.grad(output.sum(), x), expected)


def test_races_leave_long_gaps():
    fastest_is(STATIC)
    x = torch.ones(3, 5, 2)
    with mock.patch.object(race, "_QUIET_FOR", 1e9):
        first, second = cr.GRU(2, 3), cr.GRU(2, 4)
        assert algorithms_of(lambda: first(x), 6)[-1] == STATIC
        assert STATIC not in algorithms_of(lambda: second(x), 20)
    race.Standing.quiet_until = 0
    assert algorithms_of(lambda: second(x), 6)[-1] == STATIC


@pytest.mark.parametrize("fault", ["wrong_output", "failing_backward", "leaking_gates"])
def test_a_faulty_contender_is_dropped_in_silence(fault):
    fastest_is(STATIC)
    stand_in.set(**{fault: bit(STATIC)})
    layer, x = cr.LSTM(2, 3), torch.ones(3, 5, 2)
    assert STATIC not in algorithms_of(lambda: layer(x), 12)


@pytest.mark.parametrize("winner", ["standard", STATIC])
@pytest.mark.parametrize("autocast", [False, True])
def test_ragged_calls_are_padded_if_that_is_faster(winner, autocast):
    fastest_is(winner)
    stand_in.set(slow_algorithms=stand_in.get("slow_algorithms") | ALL * (winner == "standard"))
    case = Case(lengths=(4, 1, 2), reset_rate=0.3, layers=1 + (winner == "standard"))
    layer = case.layer(dtype=torch.float32)
    with torch.autocast("cpu", torch.float16) if autocast else contextlib.nullcontext():
        for _ in range(7):
            found = [tensor.float() for tensor in case.run(layer)]
            assert_near_exact(found, torch.float32, case.expected(), 0.02 if autocast else 1e-4)
    assert stand_in.get("algorithm") == driver.CODES[winner]


def test_a_race_leaves_no_trace():
    layer, x, seen = cr.LSTM(2, 3), torch.ones(3, 2, 2, requires_grad=True), []
    for tensor in x, *layer.parameters():
        tensor.register_hook(seen.append)
    state = torch.get_rng_state()
    for _ in range(12):
        layer(x, lengths=[3, 1])
    assert any(standing.ranking for standing in race.standings.values())
    assert not seen and x.grad is None and torch.equal(torch.get_rng_state(), state)
