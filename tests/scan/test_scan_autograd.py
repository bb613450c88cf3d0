"""scan among torch's training tools: masks, noise, higher derivatives, autocast and threads."""

import gc
import math
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from bench.recurrences import Spike, layer_norm_lstm, stock_cell
from cases import assert_same
from scan_oracle import (
    Clipped,
    check,
    learn,
    loop,
    loss_of,
    outcome,
    tensors_in,
    without_interpreter,
)
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import torch_cudnnrnn as cr


def native(*arguments, **options):
    return cr.scan(*arguments, strict=True, **options)


@pytest.mark.parametrize("reverse", [False, True])
def test_masks_mean_what_they_mean_in_the_layers(reverse):
    case, layer = stock_cell(6, 4, 3, 5), cr.LSTM(3, 5, bidirectional=True)
    layer.load_state_dict(dict(zip(layer.state_dict(), case.learned * 2, strict=True)))
    options = {"lengths": [6, 0, 3, 1], "resets": torch.rand(6, 4) < 0.4}
    init = (torch.randn(4, 5), torch.randn(4, 5))
    output, (h, c) = layer(case.xs, [s.expand(2, 4, 5) for s in init], **options)
    found = native(case.step, init, case.xs, reverse=reverse, **options)
    assert_same(found, ((h[int(reverse)], c[int(reverse)]), output.chunk(2, -1)[reverse]))


@pytest.mark.filterwarnings("ignore:scan runs this step")
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("first", [lambda h: h, lambda h: h.sort(1).values], ids=["native", "loop"])
def test_padding_reaches_nothing(first, reverse):
    weight, table, lengths = learn(4), learn(5, 4), [3, 0, 5, 1]

    def step(h, x):
        h = torch.sigmoid(first(h) + weight * x[0].log() + F.embedding(x[1], table))
        return h, torch.fft.rfft(h.log() * weight).real

    init, xs, tokens = learn(4, 4), torch.rand(5, 4, 4), torch.randint(5, (5, 4))
    expected = outcome(
        loop(step, init, (xs.requires_grad_(), tokens), lengths, None, reverse),
        [weight, table, init, xs],
    )
    padding = torch.arange(5)[:, None] >= torch.tensor(lengths)
    xs = xs.detach().masked_fill(padding[..., None], math.nan).requires_grad_()
    results = cr.scan(
        step, init, (xs, tokens.masked_fill(padding, -100)), lengths=lengths, reverse=reverse
    )
    assert_same(outcome(results, [weight, table, init, xs]), expected)


def test_an_unused_result_is_not_differentiated():
    weight, unused = learn(4), learn(4)

    def step(state, x):
        h = torch.relu(state[0] * weight + x)
        return (h, (state[1] * unused + h).sqrt()), (h, h.sqrt())

    init, xs = (torch.zeros(3, 4), torch.zeros(3, 4)), torch.randn(5, 3, 4)
    grads = [
        torch.autograd.grad(scan(step, init, xs)[1][0].sum(), [weight, unused], allow_unused=True)
        for scan in (native, loop)
    ]
    assert grads[0][1] is None
    assert_same(*grads)


class Exponential(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.exp())
        return y

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


def test_a_weights_gradient_that_is_clipped_at_each_step():
    weight = learn(4, 4)
    check(
        lambda h, x: (torch.tanh(h @ Clipped.apply(weight) + x), h),
        learn(3, 4),
        learn(5, 3, 4),
        [weight],
    )


def _penalty_gradients(results, learned):
    first = torch.autograd.grad(loss_of(tensors_in(results)), learned, create_graph=True)
    return [*first, *torch.autograd.grad(sum(g.square().sum() for g in first), learned)]


def test_double_backward_through_custom_functions():
    weight, init, xs = learn(4, 4), learn(3, 4), learn(5, 3, 4)

    def step(h, x):
        h = torch.tanh(h @ weight + Spike.apply(h + x) + Exponential.apply(h) * h.detach())
        return h, h

    options = {"lengths": [5, 2, 0], "reverse": True}
    assert_same(
        *[
            _penalty_gradients(scan(step, init, xs, **options), [weight, init, xs])
            for scan in (native, loop)
        ]
    )


def surrogate(backward):
    class Surrogate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, v):
            ctx.save_for_backward(v)
            return v.clone()

    Surrogate.backward = staticmethod(backward)
    return Surrogate


def slope_without_gradient(ctx, grad):
    with torch.no_grad():
        slope = ctx.saved_tensors[0].cos()
    return grad * slope * ctx.saved_tensors[0].sigmoid()


@torch.no_grad()
def all_without_gradient(ctx, grad):
    return grad * ctx.saved_tensors[0].cos()


@pytest.mark.parametrize("backward", [slope_without_gradient, all_without_gradient])
def test_no_grad_in_a_custom_backward(backward):
    function, init, xs = surrogate(backward), learn(3, 4), learn(5, 3, 4)

    def step(h, x):
        return torch.tanh(h + function.apply(h * x) * x), h

    assert_same(*[_penalty_gradients(scan(step, init, xs), [init, xs]) for scan in (native, loop)])


def test_a_custom_function_that_asks_for_none():
    class Two(torch.autograd.Function):
        @staticmethod
        def forward(ctx, v):
            ctx.set_materialize_grads(False)
            return v * 2, v * 3

        @staticmethod
        def backward(ctx, first, second):
            return first if second is None else first * 5 + second

    init, xs = learn(3, 4), learn(5, 3, 4)
    with pytest.warns(UserWarning, match="asks for None"):
        finals = [scan(lambda h, x: Two.apply(h + x), init, xs)[0] for scan in (cr.scan, loop)]
    assert_same(*[outcome(final, [init, xs]) for final in finals])


def test_double_backward_uses_the_step_as_it_was():
    box, xs = [learn(4)], learn(5, 3, 4)
    learned = [box[0], xs]
    results = [
        scan(lambda h, x: (torch.tanh(h * box[0] + x), h), torch.ones(3, 4), xs)
        for scan in (native, loop)
    ]
    box[0] = learn(4)
    assert_same(*[_penalty_gradients(found, learned) for found in results])


NOISE = {
    "dropout": lambda h: F.dropout(h, 0.4),
    "dropout in place": lambda h: F.dropout(h * 1, 0.4, inplace=True),
    "normal": lambda h: h + torch.randn_like(h) + torch.rand(4),
    "bernoulli": lambda h: h * torch.bernoulli(h.detach().sigmoid()),
    "gumbel": lambda h: F.gumbel_softmax(h, hard=True) * h,
    "choice": lambda h: h * torch.multinomial(torch.ones(4), 1),
}


@pytest.mark.parametrize("noise", NOISE)
def test_noise_is_seeded_new_at_each_step_and_the_same_in_backward(noise):
    weight, init, xs = learn(4, 4), learn(3, 4), learn(6, 3, 4)

    def step(h, x):
        h = torch.tanh(NOISE[noise](h) @ weight + x)
        return h, (h, NOISE[noise](torch.ones_like(h)))

    def run(*_):
        torch.manual_seed(1)
        return native(step, init, xs, reverse=True)[1]

    first, drawn = run()
    assert torch.equal(first, run()[0])
    assert not torch.equal(drawn[1:], drawn[:-1])
    assert not torch.equal(drawn, native(step, init, xs, reverse=True)[1][1])
    plain = torch.autograd.grad(loss_of(run()), [weight, xs])
    assert_same(_penalty_gradients(run(), [weight, xs])[:2], plain)
    if noise != "gumbel":  # whose gradient is a surrogate
        assert torch.autograd.gradcheck(lambda *_: run()[0], [weight, xs], fast_mode=True)


def test_dropout_has_its_rate_and_scale():
    _, ys = native(lambda h, x: (h, F.dropout(h, 0.25)), torch.ones(50, 40), torch.zeros(50, 50))
    assert_same(ys.unique(), torch.tensor([0, 4 / 3]))
    assert abs((ys == 0).double().mean() - 0.25) < 0.01


def test_transforms():
    case = layer_norm_lstm(3, 2, 3, 4)

    def everything(scan):
        def run(xs):
            return scan(case.step, case.init, xs)[1]

        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(
                run(forward_ad.make_dual(case.xs, case.xs.cos()))
            ).tangent
        return [
            tangent,
            torch.vmap(run)(torch.stack([case.xs, -case.xs])),
            torch.func.jacrev(run)(case.xs),
            torch.func.jacfwd(run)(case.xs),
            torch.autograd.functional.jacobian(run, case.xs, vectorize=True),
        ]

    assert_same(everything(native), everything(loop))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_dropout(reentrant):
    cell, xs = nn.GRUCell(3, 4), learn(5, 2, 3)

    def run(xs):
        return native(lambda h, x: (cell(x, F.dropout(h, 0.3)), h), torch.ones(2, 4), xs)[1]

    grads = []
    for wrapped in lambda xs: checkpoint(run, xs, use_reentrant=reentrant), run:
        torch.manual_seed(1)
        cell.zero_grad()
        wrapped(xs).square().sum().backward()
        grads.append([p.grad for p in cell.parameters()])
    assert_same(*grads)


def test_the_reserve_belongs_to_its_call_and_is_freed():
    case, saved = stock_cell(5, 3, 4, 6), []
    expected = torch.autograd.grad(loop(*case[:3])[1].sum(), case.learned)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(weakref.ref(t)) or t, lambda t: t
    ):
        ys = native(*case[:3])[1]
    native(case.step, case.init, -case.xs)
    for retain in True, False:
        assert_same(torch.autograd.grad(ys.sum(), case.learned, retain_graph=retain), expected)
    gc.collect()
    assert len(saved) > 7
    assert sum(reference() is not None for reference in saved) <= 7  # the caller's own tensors


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("make", [stock_cell, layer_norm_lstm])
def test_autocast(make, staged):
    torch.set_default_dtype(torch.float32)
    case = make(3, 4, 8, 16)
    with torch.autocast("cpu"), without_interpreter() if staged else torch.enable_grad():
        results = [scan(*case[:3]) for scan in (native, loop)]
    (found, _, grads), (expected, _, exact) = (outcome(r, case.learned) for r in results)
    for a, b in zip(found + grads, expected + exact, strict=True):
        assert a.dtype == b.dtype
        assert (a - b).norm() < 0.03 * b.norm()


def test_autocast_narrows_a_state():
    torch.set_default_dtype(torch.float32)
    cell = nn.RNNCell(3, 4)
    with torch.autocast("cpu"):
        check(
            lambda h, x: (cell(x, h), cell(x, h)),
            torch.zeros(2, 4),
            torch.randn(4, 2, 3),
            cell.parameters(),
            0.05,
        )


def test_a_state_that_only_the_gradient_reads():
    def step(h, x):
        new = h.sin()
        new[:, :] = x
        return new, new

    check(step, learn(3, 2), learn(4, 3, 2))


def test_python_threads():
    cases = [stock_cell(5, 2 + i % 2, 3, 4) for i in range(4)]
    expected = [outcome(loop(*case[:3]), case.learned) for case in cases]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda case: outcome(native(*case[:3]), case.learned), cases * 8))
    assert_same(found, expected * 8)


def test_on_a_gpu(gpu):
    with torch.device(gpu):
        cases = [stock_cell(6, 4, 3, 8), layer_norm_lstm(6, 4, 3, 8)]
        options = {"lengths": torch.tensor([6, 0, 3, 1]), "resets": torch.rand(6, 4) < 0.3}
    for case in cases:
        check(*case)
        check(*case, **options)


class Penalised(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad + 0.1 * ctx.saved_tensors[0].sign()


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("steps", [1, 2, 5])
def test_updates_that_nothing_uses_are_not_differentiated(steps, reverse):
    weight, init, xs = (
        torch.rand(4).requires_grad_(),
        (learn(3, 4), learn(3, 4)),
        torch.rand(steps, 3, 4),
    )
    xs[0 if reverse else -1] = 0

    def step(state, x):
        return (Penalised.apply(state[1] + (weight * x).sqrt()), (weight * x).sqrt()), state[
            0
        ] * weight

    learned = [weight, *init, xs.requires_grad_()]
    results = [scan(step, init, xs, reverse=reverse)[1] for scan in (native, loop)]
    assert_same(*[outcome(ys, learned)[2] for ys in results])


@pytest.mark.parametrize("reverse", [False, True])
def test_padding_does_not_run_on_the_final_state(reverse):
    weight, init = torch.ones(3, requires_grad=True), torch.tensor([[5.0] * 3, [1.0] * 3])

    def step(h, x):
        return h - x * weight, (h * weight).log()

    xs = torch.full((4, 2, 3), 0.5)
    found = native(step, init, xs, lengths=[4, 2], reverse=reverse)[1].sum()
    alone = sum(loop(step, init[b, None], xs[:n, b, None])[1].sum() for b, n in enumerate([4, 2]))
    assert_same(*[torch.autograd.grad(loss, weight) for loss in (found, alone)])
