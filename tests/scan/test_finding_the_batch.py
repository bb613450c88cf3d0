"""`lengths` and `resets` never mask a dimension that only has the batch's length by chance."""

import pytest
import torch
from bench.recurrences import CASES
from scan_oracle import check, learn, loop
from torch import nn
from torch.nn import functional as F

import torch_cudnnrnn as cr

pytestmark = pytest.mark.filterwarnings("ignore:scan runs this step")
MASKS = [{"lengths": [3, 1]}, {"resets": torch.tensor([[0, 0], [1, 0], [0, 0]])}]


def stacked():
    cells = [nn.GRUCell(5, 4), cr.GRUCell(4, 4)]

    def step(h, x):
        first = cells[0](x, h[0])
        return torch.stack([first, cells[1](first, h[1])]), first

    return step, torch.zeros(2, 2, 4), torch.randn(3, 2, 5)


def shared(use):
    def make():
        weight = torch.randn(2, 5)
        xs = torch.randn(3, 2, 5), torch.randn(3, 2)
        return lambda h, x: (h + x[0] + use(x[1], weight), h), torch.zeros(2, 5), xs

    return make


def through_a_layer():
    layer = cr.GRU(5, 4, 2)
    return lambda h, x: (layer(x[None], h)[1], x), torch.zeros(2, 2, 4), torch.randn(3, 2, 5)


def logging(h, x):
    print(end="")
    return h + x, x


WRONG = {
    "a shared term": lambda: (lambda h, x: (h + x, h), torch.zeros(2, 2), torch.randn(3, 2)),
    "a shared factor": shared(lambda x, weight: x @ weight),
    "a shared pair": shared(lambda x, weight: x[0] * x[1]),
    "a shared input that is joined": lambda: (
        lambda h, x: (torch.cat([h, x.expand(2, -1)], 1)[:, 2:] * 2, h),
        torch.zeros(2, 5),
        torch.randn(3, 2),
    ),
    "a shared input that is repeated": lambda: (
        lambda h, x: (h + F.logsigmoid(x).repeat(2, 1), h),
        torch.zeros(2, 2),
        torch.randn(3, 2),
    ),
    "shared weights": lambda: (lambda h, w: (h @ w, h), torch.ones(2, 2), torch.randn(3, 2, 2)),
}


@pytest.mark.parametrize("masks", MASKS, ids=["lengths", "resets"])
@pytest.mark.parametrize("name", WRONG)
def test_a_batch_that_lies_elsewhere_is_refused(name, masks):
    step, init, xs = WRONG[name]()
    for _ in range(2):
        with pytest.raises(ValueError, match=f"{next(iter(masks))}: expected the batch"):
            cr.scan(step, init, xs, **masks)


def behind(function):
    return lambda: (
        lambda h, x: (h / 2 + function(x), x),
        torch.randn(2, 2, 3),
        torch.randn(3, 2, 5),
    )


LAYERS_FIRST = {
    "a sum": lambda: (lambda h, x: (h + x, x), torch.randn(2, 2, 1), torch.randn(3, 2, 1)),
    "in the loop": lambda: (logging, torch.randn(2, 2, 1), torch.randn(3, 2, 1)),
    "a stack of cells": stacked,
    "behind a convolution": behind(lambda x: F.conv1d(x[:, None], x.new_ones(1, 1, 3))[:, 0]),
    "behind a lookup": behind(lambda x: torch.arange(25.0).view(5, 5)[x.argmax(1)][:, :3]),
    "behind a transform": behind(lambda x: torch.fft.irfft(torch.fft.rfft(x), 3)),
    "a layer for one step": through_a_layer,
}


@pytest.mark.parametrize("masks", MASKS, ids=["lengths", "resets"])
@pytest.mark.parametrize("name", LAYERS_FIRST)
def test_the_batch_is_found_behind_as_many_layers(name, masks):
    step, init, xs = LAYERS_FIRST[name]()

    def batch_first(h, x):
        h, y = step(h.transpose(0, 1).contiguous(), x)
        return h.transpose(0, 1), y

    masks = {key: value if key == "lengths" else value.bool() for key, value in masks.items()}
    h, ys = loop(batch_first, init.transpose(0, 1), xs, **masks)
    torch.testing.assert_close(cr.scan(step, init, xs, **masks), (h.transpose(0, 1), ys))


@pytest.mark.parametrize("make", CASES, ids=lambda make: make.__name__)
def test_the_samples_pass_when_all_sizes_coincide(make):
    case = make(4, 4, 4, 4)
    cr.scan(*case[:3], lengths=[4, 1, 2, 3], strict=True)


@pytest.mark.parametrize("masks", MASKS, ids=["lengths", "resets"])
def test_a_shared_state_of_the_batchs_length_is_left_alone(masks):
    def step(state, x):
        gain = torch.tanh(state[1] @ state[1] + 1)
        return (state[0] @ gain + x, gain), x

    init, xs = (torch.randn(2, 2), torch.randn(2, 2)), torch.randn(3, 2, 2)
    gain = cr.scan(step, init, xs, **masks)[0][1]
    torch.testing.assert_close(gain, loop(step, init, xs)[0][1])


def test_sequences_may_still_interact():
    def step(h, x):
        return torch.tanh(h - h.mean(0) + (h @ h.t()).softmax(1) @ x[0] * x[1][:, None]), h @ h.t()

    check(
        step,
        learn(3, 3),
        (learn(4, 3, 3), learn(4, 3)),
        strict=False,
        resets=torch.rand(4, 3) < 0.3,
    )


SPARSE = torch.eye(3, dtype=torch.float64).to_sparse()
VALID = {
    "row by row": lambda h, x: (torch.stack([h[b] * x[b] for b in range(3)]), h),
    "in two groups": lambda h, x: (h + torch.cat([x[:2].sin(), x[2:].cos()]), h),
    "a mean over the batch": lambda h, x: (h + x.mean(0), h),
    "a sparse product": lambda h, x: (h + (SPARSE @ x.t()).t(), h),
    "an output with the batch last": lambda h, x: (h + x, h.t()),
}


@pytest.mark.parametrize("name", VALID)
def test_no_false_refusal(name):
    check(VALID[name], learn(3, 3), learn(4, 3, 3), strict=False, resets=torch.rand(4, 3) < 0.3)


def test_a_shared_input_that_is_cut_up_and_joined_again():
    def step(h, x):
        return h + torch.cat([x[:2].sin(), x[2:].cos()]), h

    with pytest.raises(ValueError, match="expected the batch"):
        cr.scan(step, torch.zeros(4, 4), torch.randn(3, 4), lengths=[3, 1, 2, 3])


def test_lengths_need_the_batch_first_in_the_output():
    with pytest.raises(ValueError, match="expected the batch first in output 0"):
        step = lambda h, x: (h + x, torch.stack([h, x]))  # noqa: E731
        cr.scan(step, torch.zeros(2, 5), torch.ones(3, 2, 5), lengths=[3, 1])
