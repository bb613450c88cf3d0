"""Trials run on made-up numbers. On a GPU a bad index among them would end all work there."""

import pytest
import torch
from scan_oracle import check, learn, without_interpreter
from torch.nn import functional as F

import torch_cudnnrnn as cr
from torch_cudnnrnn._scan.graph import device_assertions, trial_noise
from torch_cudnnrnn._scan.plan import first_use


def a_table_that_varies():
    """It is recorded at other lengths, with the call's own indices."""

    def step(state, index):
        h, memory = state
        return (h.tanh() + memory.gather(1, index[:, None]), memory * 0.9), h

    for length in 50, 60, 45:
        check(step, (learn(3, 4), learn(3, length)), torch.full((5, 3), length - 1), strict=False)


def one_last_step():
    """The first-use check takes three."""
    table = learn(8, 4)

    def step(state, x):
        h, position = state
        return (h * x + table[position], position + 1), h

    check(step, (learn(3, 4), torch.full((3,), 7)), learn(1, 3, 4), [table], strict=False)


def probabilities_that_start_at_zero():
    """The first-use check replaces zeros."""

    def step(h, x):
        return h + x, F.binary_cross_entropy(h * 9, torch.ones_like(h), reduction="none")

    check(step, torch.zeros(3, 4), torch.full((4, 3, 4), 0.01), strict=False)


CALLS = [a_table_that_varies, one_last_step, probabilities_that_start_at_zero]


@pytest.mark.parametrize("calls", CALLS)
def test_the_host_raises_before_the_device_could(calls, monkeypatch):
    raised, run = [], trial_noise.TrialNoise.run

    def watched(self, op, args, kwargs):
        try:
            return run(self, op, args, kwargs)
        except (RuntimeError, IndexError):
            with pytest.raises((RuntimeError, IndexError)):
                device_assertions.try_on_host(op, args, kwargs)
            raised.append(op)
            raise

    for module in device_assertions, first_use:
        monkeypatch.setattr(module, "has_assertions", lambda tensor: True)
    monkeypatch.setattr(trial_noise.TrialNoise, "run", watched)
    with without_interpreter():
        calls()
    assert raised


@pytest.mark.parametrize("calls", CALLS)
def test_a_gpu_survives(gpu, calls):
    with torch.device(gpu):
        calls()
    torch.cuda.synchronize()


def test_a_uniform_draw_is_recorded_inside_its_range():
    table = torch.randn(8)

    def step(h, x):
        return h * x, table[(torch.rand(3) * 8).long()]

    assert set(cr.scan(step, learn(3), learn(4, 3), strict=True)[1].unique().tolist()) <= {
        *table.tolist()
    }
