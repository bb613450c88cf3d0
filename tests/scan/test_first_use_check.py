"""A plan that differs from the user's step is never used, and a right one is never refused."""

import dataclasses
import warnings

import pytest
import torch
from bench.recurrences import CASES, Spike, reset_before_gru
from cases import assert_same
from scan_oracle import Clipped, check, learn, loop, outcome
from torch import nn

import torch_cudnnrnn as cr
from torch_cudnnrnn._scan.capture.substitutes import SUBSTITUTES
from torch_cudnnrnn._scan.graph import operators
from torch_cudnnrnn._scan.plan import first_use
from torch_cudnnrnn._scan.plan.backward import BackwardPass
from torch_cudnnrnn._scan.program.elementwise import call


@pytest.fixture
def plant(monkeypatch):
    """Changes a row of the table of operators."""

    def change(name, **fields):
        row = dataclasses.replace(operators.OPERATORS[name], **fields)
        monkeypatch.setitem(operators.OPERATORS, name, row)
        operators.row_of.cache_clear()

    yield change
    operators.row_of.cache_clear()


def caught(step, init, xs, learned, words, tolerance=1e-9):
    with pytest.warns(UserWarning, match=f"first-use check, since {words}") as told:
        for _ in range(2):
            check(step, init, xs, learned, tolerance, strict=False)
    assert len([warning for warning in told if "scan" in str(warning.message)]) == 1
    with pytest.raises(RuntimeError, match="first-use check"):
        cr.scan(step, init, xs, strict=True)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-3), (torch.float64, 1e-5)])
def test_a_wrong_value(plant, dtype, error):
    plant("sin", lower=lambda x: call("sin", x) * (1 + error))
    init, xs = torch.zeros(3, 4, dtype=dtype), torch.randn(9, 3, 4, dtype=dtype)
    caught(lambda h, x: ((h + x).sin(), h), init, xs, [], "state 0 is off", 1e-6)


def test_a_wrong_factor_of_a_state_that_starts_at_zero(plant):
    plant("neg", lower=lambda x: x)
    caught(lambda h, x: (-h, h + x), torch.zeros(3, 4), torch.randn(9, 3, 4), [], "state 0 is off")


def test_a_wrong_value_beside_a_very_large_one(plant):
    plant("sin", lower=lambda x: call("cos", x))
    init, xs = (torch.zeros(3).float(), torch.full((3,), -1e9).float()), torch.randn(9, 3).float()
    caught(lambda s, x: (((s[0] + x).sin(), s[1]), x), init, xs, [], "state 0 is off", 1e-6)


def test_a_wrong_gradient(plant):
    plant("tanh_backward", lower=lambda grad, y: grad * (1 - y * y) * 1.001)
    weight = learn(4, 4)
    init, xs = torch.zeros(3, 4), torch.randn(9, 3, 4)
    caught(lambda h, x: ((h @ weight + x).tanh(), h), init, xs, [weight], "the gradient of weight")


def test_a_wrong_gradient_beside_noise(plant):
    plant("tanh_backward", lower=lambda grad, y: grad * (1 - y * y) * 1.001)
    call = (lambda h, x: ((torch.dropout(h, 0.3, True) + x).tanh(), h)), learn(3, 4), learn(9, 3, 4)
    with pytest.raises(RuntimeError, match="first-use check, since the gradient"):
        cr.scan(*call, strict=True)


def test_no_false_alarm_on_a_weight_that_becomes_a_state():
    weight, init = learn(3, 4), (learn(3, 4), learn(3, 4))
    check(lambda s, x: ((s[0] * s[1] + x, weight), s[0]), init, learn(5, 3, 4), [weight])


def test_a_total_that_moved_through_what_is_not_linear(plant):
    plant("clamp", linear=((0,),))
    weight, init, xs = learn(4), torch.zeros(3, 4), torch.randn(9, 3, 4)
    step = lambda h, x: ((h + x * Clipped.apply(weight)).tanh(), h)  # noqa: E731
    caught(step, init, xs, [weight], "the gradient of weight")


def test_a_wrong_integer(plant):
    plant("bitwise_xor", lower=lambda a, b: call("or", a, b))
    init, xs = torch.full((3,), 2**60 + 1), torch.ones(9, 3, dtype=torch.int64)
    caught(lambda n, x: (n ^ x, n), init, xs, [], "state 0 is off by 1 ")


def test_a_trace_that_is_not_the_users_step(monkeypatch):
    monkeypatch.setitem(SUBSTITUTES, torch.cos, torch.sin)
    caught(lambda h, x: (torch.cos(h + x), h), learn(3, 4), learn(9, 3, 4), [], "state 0 is off")


def test_the_backward_of_some_of_the_results_is_checked_too(monkeypatch):
    weight, init, xs, run = learn(4), learn(3, 4), learn(9, 3, 4), BackwardPass.run

    def step(h, x):
        h = h * weight + x
        return h, h.sin()

    final = cr.scan(step, init, xs, strict=True)[0]
    monkeypatch.setattr(BackwardPass, "run", lambda *a: {i: 2 * g for i, g in run(*a).items()})
    with pytest.warns(UserWarning, match="first-use check"):
        found = outcome(final, [weight, xs])
    assert_same(found, outcome(loop(step, init, xs)[0], [weight, xs]))


def test_a_fault_in_a_layers_option(plant):
    ours, theirs, xs = cr.LSTM(3, 29), nn.LSTM(3, 29), torch.randn(9, 2, 3)
    ours.load_state_dict(theirs.state_dict())
    plant("sigmoid", lower=lambda x: call("sigmoid", x) * 1.01)
    with pytest.warns(UserWarning, match="first-use check"):
        assert_same(ours(xs, return_states=True)[:2], theirs(xs))


@pytest.mark.parametrize("make", CASES, ids=lambda make: make.__name__)
def test_no_false_alarm_on_a_sample_step(make):
    """They have the benchmark's widths. The other tests of the samples run them in float64."""
    torch.set_default_dtype(torch.float32)
    case = make(T=5)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "scan")
        outcome(cr.scan(*case[:3], strict=True), case.learned)
        # Torch's lerp refuses the mixed dtypes that autocast gives it, in the loop too.
        with torch.autocast("cpu", enabled=make is not reset_before_gru):
            results = cr.scan(*case[:3], strict=True)
        outcome(results, case.learned)


@pytest.mark.parametrize("seed", range(4))
def test_no_false_alarm_when_spikes_flip_on_rounding(seed, monkeypatch):
    """Each potential is 0 in exact arithmetic, so the order of a sum decides the spikes."""
    torch.set_default_dtype(torch.float32)
    torch.manual_seed(seed)
    weight, nudges, nudged = learn(37), [], first_use._nudged
    monkeypatch.setattr(
        first_use, "_nudged", lambda *given: (nudges.append(s) or s for s in nudged(*given))
    )

    def step(v, x):
        spikes = Spike.apply(torch.cat([x * weight, -(x * weight).flip(2)], 2).sum(2))
        return 0.9 * v + spikes, spikes

    cr.scan(step, torch.zeros(8, 16 + seed), torch.randn(5, 8, 16 + seed, 37), strict=True)
    assert nudges, "the plan and the loop were meant to round apart"


def test_the_check_leaves_no_trace():
    cell, seen = nn.GRUCell(4, 4), []
    cell.weight_hh.register_hook(lambda grad: seen.append("weight"))
    scale = 2 * learn(4)
    scale.register_hook(lambda grad: seen.append("scale"))
    init, xs = torch.zeros(3, 4), torch.randn(9, 3, 4)
    generator = torch.get_rng_state()
    ys = cr.scan(lambda h, x: (cell(x, h) + Spike.apply(scale), h), init, xs, strict=True)[1]
    assert (seen, cell.weight_hh.grad, bool(init.any())) == ([], None, False)
    assert torch.equal(generator, torch.get_rng_state())
    ys.sum().backward()
    assert sorted(seen) == ["scale", "weight"]


def test_a_first_call_draws_the_noise_of_any_other():
    def run():
        torch.manual_seed(0)
        return cr.scan(lambda h, x: (h + torch.randn_like(x), h), xs[0], xs, strict=True)

    xs = learn(5, 3, 4)
    assert_same(run(), run(), 0)


def test_a_check_that_saw_only_nan_is_made_again(plant):
    plant("sin", lower=lambda x: call("cos", x))

    def step(h, x):
        return (h + x).sin(), None

    init, xs = torch.ones(3, 4), torch.randn(9, 3, 4)
    assert cr.scan(step, init, xs * torch.nan, strict=True)[0].isnan().all()
    caught(step, init, xs, [], "state 0 is off")
