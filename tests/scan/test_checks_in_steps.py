"""What makes the loop raise makes scan raise, though the step is native while all is well."""

import math

import pytest
import torch
from scan_oracle import check, learn, loop
from torch.distributions import Bernoulli, Normal
from torch.nn import functional as F

import torch_cudnnrnn as cr

# Each is given numbers from 0 to 1, of which one is then replaced by the second item.
CHECKS = {
    "bernoulli": (lambda h, x: h + torch.bernoulli(x), math.nan),
    "bernoulli above 1": (lambda h, x: h + torch.bernoulli(x + 0 * h), 1.5),
    "normal": (lambda h, x: torch.normal(h, x), -1),
    "cross entropy": (lambda h, x: h + F.binary_cross_entropy(x, x.detach(), reduction="none"), 2),
    "one_hot": (lambda h, x: h + F.one_hot(x.long(), 2)[..., 0], 2),
    "a distribution": (lambda h, x: Normal(h, x).rsample(), -1),
    "a distribution's sample": (lambda h, x: h / 2 + Normal(h, 2).log_prob(x).sin(), math.nan),
    "a lazy distribution": (lambda h, x: h + Bernoulli(logits=x).entropy(), math.nan),
    "cholesky": (lambda h, x: h + torch.linalg.cholesky(x.diag_embed()).sum(1), -1),
}


@pytest.mark.parametrize("name", CHECKS)
def test_a_check_at_a_late_step(name, monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    (function, wrong), init, xs = CHECKS[name], torch.zeros(3, 4), torch.rand(9, 3, 4) / 2 + 0.25

    def step(h, x):
        return function(h, x), h

    cr.scan(step, init, xs, strict=True)
    xs[7, 1, 2] = wrong
    with pytest.raises((RuntimeError, ValueError, AssertionError)) as expected:
        loop(step, init, xs)
    with pytest.raises(expected.type):
        cr.scan(step, init, xs)


def test_a_solve_off_the_cycle_is_native():
    def step(h, x):
        return torch.tanh(h + torch.linalg.solve(x + 9 * torch.eye(4), x[:, 0])), h

    check(step, learn(3, 4), learn(5, 3, 4, 4))


def test_padding_fails_no_check():
    xs = torch.full((4, 2, 3), 0.5)
    xs[2:, 1] = math.nan
    cr.scan(lambda h, x: (h + torch.bernoulli(x), h), xs[0], xs, lengths=[4, 2], strict=True)
