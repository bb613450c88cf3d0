"""Whatever changes between two calls takes effect, and nothing is taken for something else."""

import functools
import os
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


def test_classes_that_gain_methods(monkeypatch):
    class Middle(nn.Linear):
        pass

    class Layer(Middle):
        pass

    layer, init, xs = Layer(4, 4), learn(3, 4), learn(5, 3, 4)
    for change in (
        lambda: None,
        lambda: setattr(Middle, "forward", lambda self, v: v * 2),
        lambda: setattr(Layer, "forward", lambda self, v: v * 3),
        lambda: delattr(Layer, "forward"),
        lambda: monkeypatch.setattr(torch.Tensor, "erf", torch.Tensor.sin),
        monkeypatch.undo,
    ):
        change()
        check(lambda h, x: (layer(h).erf() + x, h), init, xs)


@pytest.mark.parametrize(
    "read",
    [
        lambda: float(os.getenv("SCAN_RATE", "1")),
        lambda: float(os.environ.get("SCAN_RATE", "1")),
        lambda: 2 if "SCAN_RATE" in os.environ else 1,
    ],
)
def test_the_environment(read, monkeypatch):
    init, xs = learn(3, 4), learn(5, 3, 4)
    for value in None, "0.5", "0.25", None:
        monkeypatch.setenv("SCAN_RATE", value) if value else monkeypatch.delenv("SCAN_RATE", False)
        check(lambda h, x: (h * read() + x, h), init, xs)


def test_a_key_that_was_missing():
    options, init, xs = {"other": 1}, learn(3, 4), learn(5, 3, 4)

    def step(h, x):
        try:
            return h * options["rate"] + x, h
        except KeyError:
            return h + x, h

    check(step, init, xs)
    options["rate"] = options.pop("other") / 2
    check(step, init, xs)


@pytest.mark.filterwarnings("ignore:scan runs this step")
@pytest.mark.parametrize("mark", ["allow_in_graph", "assume_constant_result"])
def test_a_function_that_is_marked_for_the_compiler(mark):
    rate, init, xs = [0.5], learn(3, 4), learn(5, 3, 4)
    scaled = torch.compiler.allow_in_graph(lambda v: v * rate[0])
    constant = torch.compiler.assume_constant_result(lambda: rate[0])
    step = (
        (lambda h, x: (scaled(h) + x, h)) if "graph" in mark else lambda h, x: (h * constant(), h)
    )
    for rate[0] in 0.5, 0.9, 0.1:
        check(step, init, xs, strict="graph" in mark)


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v, given):
        ctx.given = given
        return v * 1

    @staticmethod
    def backward(ctx, grad):
        return grad * SCALE * ctx.given, None


def test_python_state_in_a_custom_backward(monkeypatch):
    init, xs, setting = learn(3, 4), learn(5, 3, 4), types.SimpleNamespace(given=2.0)

    def step(h, x):
        return h + Scaled.apply(x, setting.given), None

    for factor in 1.0, 2.0, 3.0:
        monkeypatch.setitem(globals(), "SCALE", factor)
        loss, expected = cr.scan(step, init, xs, strict=True)[0].sum(), factor * setting.given
        setting.given += 1  # Forward has read this one already.
        assert torch.autograd.grad(loss, xs, retain_graph=True)[0].unique().item() == expected
        monkeypatch.setitem(globals(), "SCALE", -1.0)
        with pytest.raises(RuntimeError, match=f"was {factor} in forward and is now -1.0"):
            loss.backward()


@pytest.mark.parametrize("kind", ["key", "attribute", "length"])
def test_what_a_custom_backward_found_missing(kind):
    options, holder, items = {}, types.SimpleNamespace(slope=torch.tensor(1.0)), [0]

    class Reading(torch.autograd.Function):
        @staticmethod
        def forward(ctx, v):
            return v * 1

        @staticmethod
        def backward(ctx, grad):
            return grad * options.get("k", 1) * getattr(holder, "k", 1) * len(items) * holder.slope

    xs = learn(5, 3, 4)
    loss = cr.scan(lambda h, x: (h + Reading.apply(x), None), xs[0].detach(), xs)[0].sum()
    holder.slope = torch.tensor(1.0)
    assert torch.autograd.grad(loss, xs, retain_graph=True)[0].eq(1).all()
    {"key": options, "attribute": vars(holder)}.get(kind, {}).update(k=2)
    items += [0] * (kind == "length")
    with pytest.raises(RuntimeError, match="in forward and is now"):
        loss.backward()


def test_python_state_in_a_custom_operators_gradient():
    factor, init, xs = [1.0], learn(3, 4), learn(5, 3, 4)

    @torch.library.custom_op("scan_tests::scaled", mutates_args=())
    def scaled(v: torch.Tensor) -> torch.Tensor:
        return v.clone()

    scaled.register_fake(torch.empty_like)
    scaled.register_autograd(lambda ctx, grad: grad * factor[0])
    with pytest.warns(UserWarning, match="the Python in a custom operator uses factor"):
        for factor[0] in 1.0, 2.0:
            check(lambda h, x: (h + scaled(x), h), init, xs, strict=False)


SLOPE, SLOPES = 1.0, [1.0]


class Settings:
    slope = 1.0


class _Sloped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        return v * Settings.slope

    @staticmethod
    def backward(ctx, grad):
        return grad * SLOPE


def _operator_made_of(name, kernel):
    library = torch.library.Library("scan_tests", "FRAGMENT")
    library.define(f"{name}(Tensor v) -> Tensor")
    library.impl(name, kernel, "AutogradCPU")
    library.impl(name, torch.clone, "CompositeExplicitAutograd")
    return library, getattr(torch.ops.scan_tests, name)


def test_constants_in_a_custom_operator_are_watched(monkeypatch):
    _library, sloped = _operator_made_of("sloped", lambda v: _Sloped.apply(v))
    case = lambda h, x: (torch.tanh(sloped(h + x)), h), learn(3, 4), learn(5, 3, 4)
    check(*case)
    monkeypatch.setitem(globals(), "SLOPE", 2.0)
    check(*case)
    monkeypatch.setattr(Settings, "slope", 3.0)
    check(*case)
    h, _ = cr.scan(*case)
    monkeypatch.setitem(globals(), "SLOPE", 4.0)
    with pytest.raises(RuntimeError, match="has changed since forward"):
        h.sum().backward()


def test_a_gradient_that_is_registered_with_an_operator():
    @torch.library.custom_op("scan_tests::spike", mutates_args=())
    def spike(v: torch.Tensor) -> torch.Tensor:
        return (v > 0).to(v.dtype)

    spike.register_fake(torch.empty_like)
    spike.register_autograd(lambda ctx, grad: grad * SLOPE)
    check(lambda h, x: (torch.tanh(h + spike(x)), h), learn(3, 4), learn(5, 3, 4))


@pytest.mark.filterwarnings("ignore:scan runs this step")
def test_a_list_in_a_custom_operator_takes_the_loop():
    _library, listed = _operator_made_of("listed", lambda v: v * SLOPES[0])
    case = lambda h, x: (torch.tanh(listed(h + x)), h), torch.zeros(3, 4), torch.randn(5, 3, 4)
    for SLOPES[0] in 2.0, 1.0:
        check(*case, strict=False)
    assert "uses SLOPES" in cr.explain(*case)


@pytest.mark.filterwarnings("ignore:scan runs this step")
def test_a_step_that_asks_whether_it_is_at_the_start():
    init, xs = (learn(3, 4), learn(3, 4)), learn(5, 3, 4)
    for is_start in lambda state: state is init, lambda state: state[1] is init[1]:

        def step(state, x, is_start=is_start):
            return ((x, x) if is_start(state) else (state[0] + x, state[1])), state[0]

        check(step, init, xs, strict=False)
        check(step, init, xs, strict=False, lengths=[5, 2, 1])


@pytest.mark.filterwarnings("ignore:scan runs this step", "ignore:Dynamo detected")
@pytest.mark.parametrize("decorate", [lambda f: f, torch.no_grad()])
def test_a_mask_in_a_cache(decorate):
    @functools.cache
    @decorate
    def mask():
        return torch.rand(8, 8) > 0.5

    for _ in range(2):
        mask.cache_clear()
        ys = cr.scan(lambda h, x: (h + x, x * mask()), torch.zeros(8, 8), torch.ones(6, 8, 8))[1]
        assert (ys == mask()).all()


def test_a_step_that_was_mended_becomes_native():
    class Step(nn.Module):
        def forward(self, h, x):
            if self.logs:
                print(end="")
            return h + x, h

    step, init, xs = Step(), learn(3, 4), learn(5, 3, 4)
    step.logs = True
    with pytest.warns(UserWarning, match="Python loop"):
        cr.scan(step, init, xs)
    step.logs = False
    assert "Scan" in cr.scan(step, init, xs)[1].grad_fn.name()
