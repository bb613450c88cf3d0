"""Whatever changes between two calls takes effect, and nothing is taken for something else."""

import functools
import types

import pytest
import torch
from bench.recurrences import Spike
from scan_oracle import check, learn
from torch import nn
from torch.nn import functional as F

import torch_cudnnrnn as cr
from torch_cudnnrnn._scan.capture import dynamo

SCALE = 0.5


class Cell(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.linear, self.activation = nn.Linear(width, width), torch.tanh
        self.gate, self.rate, self.repeats = nn.Parameter(torch.randn(width)), 0.5, 1
        self.register_buffer("offset", torch.zeros(width))
        self.options = {"negated": False}

    def forward(self, h, x):
        for _ in range(self.repeats):
            h = self.activation(self.linear(h) * self.rate + x + self.offset) * SCALE
        h = h + Spike.apply(self.gate)
        h = -h if self.options["negated"] else h
        return (h if self.training else 2 * h), h


CHANGES = {
    "a float": lambda cell: setattr(cell, "rate", 0.7),
    "an int": lambda cell: setattr(cell, "repeats", 2),
    "a function": lambda cell: setattr(cell, "activation", torch.sin),
    "a dict": lambda cell: cell.options.update(negated=True),
    "training": lambda cell: cell.eval(),
    "data in place": lambda cell: cell.linear.weight.data.mul_(2),
    "data replaced": lambda cell: setattr(cell.linear.weight, "data", torch.randn(4, 4).t()),
    "data reshaped": lambda cell: setattr(cell.gate, "data", torch.randn(3, 1)),
    "a buffer": lambda cell: setattr(cell, "offset", torch.ones(4)),
    "a parameter": lambda cell: setattr(cell.linear, "bias", None),
    "a submodule": lambda cell: setattr(cell, "linear", nn.LayerNorm(4)),
    "unfrozen": lambda cell: cell.requires_grad_(),
    "a hook": lambda cell: cell.linear.register_forward_hook(lambda m, i, o: o * 3),
    "a hook before": lambda cell: cell.register_forward_pre_hook(lambda m, i: (i[0] * 3, i[1])),
    "a method": lambda cell: setattr(cell.linear, "forward", torch.cos),
    "a parametrization": lambda cell: nn.utils.parametrizations.weight_norm(cell.linear),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_module(change):
    cell, init, xs = Cell(), learn(3, 4), learn(5, 3, 4)
    cell.gate.requires_grad_(False)
    for _ in range(3):
        check(cell, init, xs, cell.parameters())
    CHANGES[change](cell)
    check(cell, init, xs, cell.parameters())


def test_changed_globals_classes_and_global_hooks(monkeypatch):
    cell, init, xs = Cell(), learn(3, 4), learn(5, 3, 4)
    check(cell, init, xs)
    monkeypatch.setitem(globals(), "SCALE", 0.25)
    check(cell, init, xs)
    monkeypatch.setattr(Cell, "forward", lambda self, h, x: (h * x, h))
    check(cell, init, xs)
    with nn.modules.module.register_module_forward_hook(lambda m, i, o: (o[0] * 2, o[1])):
        check(cell, init, xs)


def test_a_float_that_a_plan_holds():
    init, xs, setting = learn(3, 4), learn(5, 3, 4), types.SimpleNamespace()

    def step(h, x):
        return F.leaky_relu(h + x, setting.slope).clamp(max=setting.slope), (x > 0) * setting.slope

    for setting.slope in 0.1, 0.2, 0.3, 0.4, 0.2:
        check(step, init, xs)


def test_many_sizes_stay_native(monkeypatch):
    monkeypatch.setattr(dynamo, "_MOST_GRAPHS", 10)
    for size in range(1, 13):
        cell = nn.RNNCell(2, size)
        step = functools.partial(lambda cell, h, x: (cell(x, h) / len(h), None), cell)
        check(step, learn(size % 5 + 1, size), learn(size, size % 5 + 1, 2), cell.parameters())


def test_aliases():
    shared, xs = learn(4, 4), learn(4, 4, 4)

    def step(state, x):
        a, b, c = state
        return (b, x[0], torch.tanh(a @ shared + c * x[1])), (x[0], x[0], a, shared, b.t())

    for init in (shared, shared, shared), (shared.t(), xs[0], learn(4, 4)):
        check(step, init, (xs, xs), [shared, xs])


def test_weights_that_are_views_of_one_tensor():
    flat = learn(32)
    first, second = flat.view(2, 4, 4)
    check(lambda h, x: ((h @ first + x @ second).tanh(), h), learn(3, 4), learn(5, 3, 4), [flat])


def test_results_and_gradients_share_no_memory():
    first, second = nn.Parameter(torch.randn(4)), nn.Parameter(torch.randn(4))
    init, xs = torch.randn(3, 4), torch.randn(5, 3, 4)

    def step(state, x):
        h = torch.tanh(state[0] + first + second)
        return (h, h, state[2]), (h, h, x, h[:, :2], first)

    state, ys = cr.scan(step, (init, init, init), xs, strict=True)
    for y in ys:
        y.mul_(2)
    ys[0].sum().backward()
    tensors = [*state, *ys, init, xs, first, first.grad, second.grad]
    assert len({t.untyped_storage().data_ptr() for t in tensors}) == len(tensors)


def test_a_custom_gradient_of_a_state_that_starts_without_one():
    weight = learn(4)
    check(
        lambda h, x: (Spike.apply(h) * weight + x, h),
        torch.randn(3, 4),
        torch.randn(5, 3, 4),
        [weight],
    )


def test_grad_modes_in_turn():
    cell, init, xs = Cell(), torch.randn(3, 4), torch.randn(5, 3, 4)
    for mode in torch.inference_mode, torch.enable_grad, torch.no_grad, torch.enable_grad:
        with mode():
            check(cell, init, xs, cell.parameters())


def test_a_method_of_a_plain_class(monkeypatch):
    class Helper:
        def mix(self, h, x):
            return h + self.scaled(x)

        @staticmethod
        def scaled(x):
            return 2 * x

    helper, init, xs = Helper(), learn(3, 4), learn(5, 3, 4)
    for change in (
        lambda: None,
        lambda: monkeypatch.setattr(Helper, "scaled", staticmethod(lambda x: 3 * x)),
        lambda: monkeypatch.setattr(Helper.mix, "__code__", (lambda self, h, x: h * x).__code__),
        lambda: monkeypatch.setattr(Helper, "mix", lambda self, h, x: h - x),
    ):
        change()
        check(lambda h, x: (helper.mix(h, x), h), init, xs)


def test_an_int_that_cannot_be_a_symbol_may_change():
    def indexing(dim, index):
        return lambda h, x: (h + x, h[(*[slice(None)] * dim, index)])

    for dim, index in (1, 0), (2, 1), (1, slice(1, None)), (2, 2), (1, 0):
        check(indexing(dim, index), torch.randn(2, 3, 4), learn(5, 2, 3, 4))
