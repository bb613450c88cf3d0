"""A scan leaves the process, its other threads and its children as they were."""

import random
import subprocess
import sys
import threading

import pytest
import torch
from scan_oracle import learn
from torch.nn import functional as F

import torch_cudnnrnn as cr
from torch_cudnnrnn._scan.graph import gradients


def test_other_threads_keep_their_random_numbers_and_their_attention():
    numbers, kernels, stop = [], set(), threading.Event()

    def look():
        while not stop.wait(0.0005):
            numbers.extend([int(torch.randint(2**62, ())), random.random()])
            kernels.add(torch.backends.cuda.flash_sdp_enabled())

    def step(h, x):
        noise = torch.multinomial(x.abs().flatten(1), 1).view(-1, 1, 1, 1) * torch.randn_like(h)
        return F.dropout(F.scaled_dot_product_attention(h, x, x), 0.5) + noise, h

    thread = threading.Thread(target=look)
    thread.start()
    try:
        cr.scan(step, learn(3, 1, 2, 4), learn(5, 3, 1, 2, 4), strict=True)[1].sum().backward()
        stop.wait(0.1)
    finally:
        stop.set()
        thread.join()
    assert len(set(numbers)) == len(numbers) > 20
    assert kernels == {True}


def test_a_generator_that_the_step_brings_is_used_once_a_step():
    generator, twin = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)
    with pytest.warns(UserWarning, match="Python loop"):
        ys = cr.scan(lambda h, x: (h, torch.rand(3, generator=generator)), learn(3), learn(4, 3))[1]
    assert torch.equal(ys, torch.stack([torch.rand(3, generator=twin) for _ in range(4)]))


def test_planning_needs_no_other_thread_for_its_gradients(monkeypatch):
    """A GPU's autograd thread may be waiting for the lock that planning holds."""
    seen, backward = [], gradients._Root.backward

    def look(ctx, grad):
        seen.append(torch.autograd.is_multithreading_enabled())
        return backward(ctx, grad)

    monkeypatch.setattr(gradients._Root, "backward", staticmethod(look))
    cr.scan(lambda h, x: (h * x - 3, h), learn(3), learn(4, 3), strict=True)
    assert seen and not any(seen)


_IN_A_NEW_PROCESS = """
import os, torch, torch_cudnnrnn as cr
torch.set_num_threads(2)
w = torch.ones(4, requires_grad=True)
cr.scan(lambda h, x: (h * w + x, h), torch.zeros(3, 4), torch.ones(5, 3, 4), strict=True)
assert torch.distributions.Distribution._validate_args
for _ in range(0 if torch.accelerator.is_available() or not hasattr(os, "fork") else 5):
    if not (child := os.fork()):
        try:
            (w * 2).sum().backward()
        finally:
            os._exit(w.grad is None)
    assert os.waitpid(child, 0)[1] == 0
# The user's own compiler still finds torch as it expects to.
log_prob = torch.compile(
    lambda x: torch.distributions.Normal(x, x).log_prob(x), fullgraph=True, backend="eager"
)
assert log_prob(w).isfinite().all()
"""


@pytest.mark.slow
def test_distributions_still_validate_and_a_forked_child_can_run_backward():
    subprocess.run([sys.executable, "-c", _IN_A_NEW_PROCESS], check=True)
