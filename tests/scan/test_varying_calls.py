"""Shapes and numbers that change from call to call are right, and are not planned each time."""

import math
import random
import subprocess
import sys
import types
import warnings

import pytest
import torch
from bench.recurrences import attention_decoder, crf_partition, layer_norm_lstm
from cases import assert_same
from scan_oracle import check, counting_work, learn, without_interpreter
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import torch_cudnnrnn as cr
from torch_cudnnrnn._scan.plan import cache

BATCHES = random.Random(0).sample(range(1, 70), 30)


@pytest.mark.parametrize("make", [layer_norm_lstm, attention_decoder, crf_partition])
def test_batch_sizes(make):
    with counting_work() as counts:
        for batch in BATCHES:
            lengths = torch.randint(4, (batch,)) if make is layer_norm_lstm else None
            check(*make(3, batch, 5, 6), lengths=lengths)
    assert 1 <= counts["plans"] <= 4
    assert counts["traces"] <= 3


@pytest.mark.parametrize("in_torch", [False, True])
def test_a_batch_and_a_source_length(in_torch):
    query, choice = nn.Linear(6, 6), random.Random(0)

    def decode(batch, length):
        memory, keep = learn(batch, length, 6), torch.rand(batch, length) < 0.8
        keep[:, 0] = True

        def step(h, x):
            scores = (memory @ query(h)[..., None])[..., 0].masked_fill(~keep, -math.inf)
            weights = scores.softmax(1)
            return torch.tanh(x + (weights[..., None] * memory).mean(1)), weights

        check(step, learn(batch, 6), learn(3, batch, 6), [memory, *query.parameters()])

    with counting_work() as counts, without_interpreter() if in_torch else torch.enable_grad():
        for _ in range(25):
            decode(choice.randint(2, 15), choice.randint(2, 40))
    assert 1 <= counts["plans"] <= 5


SHAPE_DEPENDENT = {
    "a slice that ends": lambda h, m: h + m[:, :20].sum(1, True),
    "a slice from the end": lambda h, m: h + m[:, -12:].sum(1, True),
    "a stride": lambda h, m: h + m[:, ::3].sum(1, True),
    "a half": lambda h, m: h + m[:, m.shape[1] // 2 :].sum(1, True),
    "a root": lambda h, m: h / math.sqrt(m.shape[1]),
    "a branch": lambda h, m: h * 2 if m.shape[1] > 25 else h,
    "a residue": lambda h, m: h * (m.shape[1] % 2 + 1),
    "chunks": lambda h, m: h + (m * h[:, :1]).chunk(4, 1)[-1].sum(1, True),
    "a variance": lambda h, m: h + (m * h[:, :1]).var(1, keepdim=True),
    "a roll": lambda h, m: h + (m * h[:, :1]).roll(9, 1)[:, :1],
    "a minimum": lambda h, m: h * min(m.shape[1], 30),
    "a shape": lambda h, m: h + (m * h[:, :1]).flatten().view(m.shape).mean(1, True),
}


@pytest.mark.parametrize("name", SHAPE_DEPENDENT)
def test_a_step_that_depends_on_a_size_in_its_own_way(name):
    function, weight = SHAPE_DEPENDENT[name], learn(3)
    for length in 14, 16, 18, 5, 41, 2, 21:
        memory = learn(2, length)

        def step(h, x, memory=memory):
            return torch.tanh(function(h, memory) * weight + x), h

        check(step, learn(2, 3), learn(3, 2, 3), [memory, weight])


class Top(torch.autograd.Function):
    @staticmethod
    def forward(ctx, m):
        return m * (m.shape[1] // 25 + 1)

    @staticmethod
    def backward(ctx, grad):
        return grad / min(grad.shape[1], 32) * (1 + (grad.shape[1] % 4 == 0))


# Dynamo's graph of the step shows none of these minima and thresholds.
HIDDEN = {
    "a custom function": lambda m: Top.apply(m).sum(1, True),
    "a checkpoint": lambda m: checkpoint(
        lambda m: m.sum(1, True) / min(m.shape[1], 32), m, use_reentrant=False
    ),
    "svd": lambda m: torch.linalg.matrix_norm((m[..., None] * MIX).sin(), "nuc")[:, None],
    "trace": lambda m: (m[0, :, None] * MIX).trace(),
}
MIX = torch.linspace(1, 40, 32, dtype=torch.float64)


@pytest.mark.parametrize("name", HIDDEN)
def test_size_arithmetic_that_no_trace_shows(name):
    def step(h, x):
        return torch.tanh(h + HIDDEN[name](x)), h

    for length in 14, 18, 21, 16, 50, 3:
        check(step, learn(2, 3), learn(3, 2, length), tolerance=1e-7)


@pytest.mark.interpreter
def test_a_size_that_cannot_be_planned_spoils_no_other():
    def step(h, x):
        return torch.tanh(F.pad(h, (2, -2)) + x), h

    for length in 9, 10, 2, 14, 200, 3:
        check(step, learn(3, length), learn(4, 3, length), strict=length > 2)


@pytest.mark.parametrize(
    "leak",
    [lambda tau: 1 / tau, lambda tau: math.exp(-1 / tau), lambda tau: 1 - math.log1p(tau) / 4],
)
def test_an_annealed_float_is_traced_and_planned_once_it_has_changed(leak):
    init, xs, setting = learn(3, 4), learn(5, 3, 4), types.SimpleNamespace()
    with counting_work() as counts:
        for call in range(12):
            setting.tau = 2.0 + call / 3
            check(lambda h, x: (leak(setting.tau) * h + x, h), init, xs)
    assert 1 <= counts["plans"] <= counts["traces"] <= 2


@pytest.mark.filterwarnings("ignore:scan runs this step")
def test_a_branch_on_an_annealed_float():
    init, xs, setting = learn(3, 4), learn(5, 3, 4), types.SimpleNamespace()

    def step(h, x):
        leak = math.exp(-1 / setting.tau)
        assert leak < 0.95, "too slow a leak"
        return (leak * h if leak > 0.7 else -h) + x, h

    for setting.tau in 1.0, 1.5, 2.0, 4.0, 8.0, 1.2:
        check(step, init, xs, strict=False)
    setting.tau = 100.0
    with pytest.raises(AssertionError, match="too slow"):
        cr.scan(step, init, xs)


def test_a_step_that_needs_a_plan_for_each_call_takes_the_loop_until_it_settles():
    init, xs, setting = learn(3, 4), learn(50, 3, 4), types.SimpleNamespace()

    def step(h, x):
        return F.leaky_relu(h / 2 + x, setting.slope), h

    with counting_work() as counts, pytest.warns(UserWarning, match="changes at most calls"):
        for call in range(40):
            setting.slope = call / 100
            check(step, init, xs[:5], strict=False)
    assert counts["traces"] < 12 and counts["plans"] < 20
    long = xs.detach().repeat(40, 1, 1)
    with counting_work() as counts, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(20):
            cr.scan(step, init, long)
    assert counts["plans"] == 1


@pytest.mark.filterwarnings("ignore:scan runs this step")
@pytest.mark.interpreter
def test_a_failure_is_remembered_for_all_sizes(monkeypatch):
    def work(step):
        with counting_work() as counts:
            for batch in BATCHES[:10]:
                check(step, learn(batch + 1, 4), learn(3, batch + 1, 4), strict=False)
        return counts

    assert 1 <= work(lambda h, x: (h.as_strided(h.shape, (4, 1)) + x, h))["recordings"] <= 4
    assert work(lambda h, x: (h + x if h.sum().item() > 0 else h, h))["traces"] == 1
    monkeypatch.setattr(cache, "Plan", lambda *_: 1 / 0)
    assert 1 <= work(lambda h, x: (h - x, h))["recordings"] <= 4


def test_a_scheduled_rate_of_a_layer_needs_no_plan():
    layer, xs = cr.LSTM(3, 7, zoneout=0.5, recurrent_dropout=0.5), torch.randn(5, 2, 3)
    for mode in layer.train, layer.eval:
        mode()(xs)
        with counting_work() as counts:
            for layer.zoneout in 0.1, 0.2, 0.3:
                layer.recurrent_dropout = layer.zoneout
                found = layer(xs)
        assert not counts
    fresh = cr.LSTM(3, 7, zoneout=0.3).eval()
    fresh.load_state_dict(layer.state_dict())
    assert_same(found, fresh(xs))


@pytest.mark.slow
def test_the_layers_options_and_second_derivatives_import_no_dynamo():
    program = """
import sys, warnings, torch, torch_cudnnrnn as cr
warnings.filterwarnings("error", "scan")
x = torch.randn(9, 2, 3, requires_grad=True)
for layer in [
    cr.LSTM(3, 4, layer_norm=True, zoneout=0.1, recurrent_dropout=0.1, bidirectional=True),
    cr.GRU(3, 4, reset_after=False, activation=torch.relu),
    cr.GRU(3, 4, recurrent_activation=torch.nn.Hardsigmoid()),
]:
    layer(x, lengths=[9, 4])[0].sum().backward()
(grad,) = torch.autograd.grad(cr.LSTM(3, 4)(x)[0].sum(), x, create_graph=True)
grad.square().sum().backward()
assert "torch_cudnnrnn._scan.runtime.explicit" in sys.modules
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
