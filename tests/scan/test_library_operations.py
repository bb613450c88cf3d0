"""The operations that libraries' cells need beyond products and elementwise functions."""

import math

import pytest
import torch
from bench.library_recurrences import selective_scan
from cases import assert_same
from scan_oracle import check, learn, loop
from torch import distributions, nn
from torch.nn import functional as F

import torch_cudnnrnn as cr

T, B, H = 5, 3, 4


def on_the_cycle(function, shape, *weights, batch=B):
    """The function's result feeds the state, and is the output."""

    def step(h, x):
        y = function(h + x)
        return torch.tanh(h / 2 + y.flatten(1).sin().mean(1).view(-1, *[1] * len(shape))), y

    check(step, learn(batch, *shape), learn(T, batch, *shape), weights)


def _best(v):
    return v.argmax(1, keepdim=True)


INDEXING = {
    "embedding": lambda v, w: F.embedding(v.argmax(1), w),
    "embedding with padding": lambda v, w: F.embedding(v.argmin(1), w, padding_idx=1),
    "a weight's row": lambda v, w: w[v.argmax(1)],
    "a negative index": lambda v, w: w[v.argmax(1) - H],
    "index_select": lambda v, w: w.index_select(0, v.argmax(1)),
    "gather": lambda v, w: v.gather(1, torch.cat([_best(v), _best(-v), _best(v)], 1)),
    "scatter": lambda v, w: v.scatter(1, _best(v), v[:, :1] * w[0, 0]),
    "scatter a number": lambda v, w: v.scatter(1, _best(v), 0.5),
    "scatter_add": lambda v, w: v.scatter_add(1, _best(v).expand(-1, 2), v[:, :2]),
    "one_hot": lambda v, w: F.one_hot(v.argmax(1), H) * v,
    "topk": lambda v, w: v.topk(2).values * w[v.topk(2).indices].sum(-1),
    "a list": lambda v, w: v[:, [3, 0, 0]],
    "each row's own": lambda v, w: v[torch.arange(len(v)), v.argmin(1)][:, None],
}


@pytest.mark.parametrize("name", INDEXING)
@pytest.mark.parametrize("batch", [1, 17])
def test_indexing(name, batch):
    weight = learn(H, H)
    on_the_cycle(lambda v: INDEXING[name](v, weight), [H], weight, batch=batch)


@pytest.mark.parametrize(
    "lookup",
    [
        lambda h, i: F.embedding(i, torch.ones(H, H)),
        lambda h, i: torch.ones(H, H)[i],
        lambda h, i: h.gather(1, i[:, None]),
        lambda h, i: h.scatter(1, i[:, None], 1.0),
        lambda h, i: F.one_hot(i, H),
    ],
)
@pytest.mark.parametrize("wrong", [H, -H - 1, 2**40])
def test_an_index_out_of_range_on_the_cycle_raises(lookup, wrong):
    def step(h, offset):
        return h / 2 + lookup(h, h.argmax(1) * 0 + offset), h

    offsets = torch.zeros(9, B, dtype=torch.long)
    cr.scan(step, torch.zeros(B, H), offsets, strict=True)
    offsets[7, 1] = wrong
    with pytest.raises((IndexError, RuntimeError)) as expected:
        loop(step, torch.zeros(B, H), offsets)
    with pytest.raises(expected.type, match=str(expected.value)[:12]):
        cr.scan(step, torch.zeros(B, H), offsets)


WINDOWS = {
    "1-d": (lambda: nn.Conv1d(4, 2, 3, stride=2, padding=2, dilation=2), [4, 9]),
    "groups": (lambda: nn.Conv1d(4, 4, 2, groups=2, padding="same", bias=False), [4, 6]),
    "2-d": (lambda: nn.Conv2d(2, 3, (3, 2), (2, 1), (1, 0), (1, 2)), [2, 5, 6]),
    **{
        mode: (lambda mode=mode: nn.Conv2d(2, 2, 3, padding=1, padding_mode=mode), [2, 4, 5])
        for mode in ("reflect", "replicate", "circular")
    },
    "large": (lambda: nn.Conv2d(16, 32, 3, padding=1), [16, 12, 12]),
    "max": (lambda: nn.MaxPool2d(3, 2, 1, ceil_mode=True), [2, 6, 5]),
    "max 1-d": (lambda: nn.MaxPool1d(2, 1, dilation=2), [2, 6]),
    "average": (lambda: nn.AvgPool2d(3, 2, 1, count_include_pad=False), [2, 6, 5]),
    "average 1-d": (lambda: nn.AvgPool1d(2), [2, 7]),
    "adaptive": (lambda: nn.AdaptiveAvgPool2d(2), [2, 4, 6]),
    "unfold": (lambda: nn.Unfold(2, padding=1, stride=2), [2, 3, 4]),
    "Tensor.unfold": (lambda: lambda v: v.unfold(2, 3, 2), [2, 7]),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", WINDOWS)
def test_windows(name):
    module = WINDOWS[name][0]()
    on_the_cycle(module, WINDOWS[name][1], *getattr(module, "parameters", list)())


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("channels", [1, 3])
def test_convolutions_before_between_and_on_cycles(channels, dtype):
    first, gates = nn.Conv2d(channels, 4, 3).to(dtype), nn.Conv2d(4 + 5, 10, 3, padding=1).to(dtype)

    def step(state, frame):
        u = 0.9 * state[0] + F.max_pool2d(first(frame), 2)
        a, b = gates(torch.cat([F.avg_pool2d(u.tanh(), 2, 1), state[1]], 1)).chunk(2, 1)
        return (u, a.sigmoid() * b.tanh()), F.max_pool2d(a, 2)

    init = learn(B, 4, 4, 5).to(dtype), learn(B, 5, 3, 4).to(dtype)
    weights = [*first.parameters(), *gates.parameters()]
    xs, tolerance = learn(T, B, channels, 10, 12).to(dtype), 1e-9 if dtype.itemsize > 4 else 1e-4
    check(step, init, xs, weights, tolerance)


@pytest.mark.parametrize("batch", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("inputs_learn", [False, True])
def test_a_large_state_is_cut_into_rows_of_its_own(batch, inputs_learn):
    step, init, xs, weights = selective_scan(T, batch, 16, 1030)
    xs = [x.requires_grad_(inputs_learn) for x in xs]
    check(step, init, xs, weights)
    check(step, init, xs, weights, lengths=[3, T][:batch], reverse=True)


def _definite(a):
    return a @ a.mT + torch.eye(a.shape[-1])


MATRICES = {
    "solve": lambda a: torch.linalg.solve(a.tanh() / 2 + 2 * torch.eye(3).flip(0), a[..., :2]),
    "inv": lambda a: torch.linalg.inv(_definite(a)),
    "cholesky": lambda a: torch.linalg.cholesky(_definite(a)),
    "cholesky_solve": lambda a: torch.cholesky_solve(a, torch.linalg.cholesky(_definite(a))),
    "triangular": lambda a: torch.linalg.solve_triangular(_definite(a), a, upper=True),
    "logdet": lambda a: torch.logdet(_definite(a))[:, None],
}


@pytest.mark.parametrize("name", MATRICES)
def test_small_matrices(name):
    on_the_cycle(MATRICES[name], [3, 3])


@pytest.mark.parametrize(
    "function", [torch.linalg.inv, torch.linalg.cholesky, lambda a: torch.linalg.solve(a, a)]
)
def test_a_singular_matrix_at_a_late_step_raises_torchs_error(function):
    def step(h, scale):
        return function(_definite(h.tanh()) * scale[:, None, None]), h

    scales = torch.ones(9, B)
    cr.scan(step, torch.zeros(B, 2, 2), scales, strict=True)
    scales[7, 1] = 0
    with pytest.raises(torch.linalg.LinAlgError, match="Batch element 1"):
        cr.scan(step, torch.zeros(B, 2, 2), scales)


def test_a_solve_under_autocast():
    weight = torch.randn(H, H).float()

    def step(h, x):
        return torch.linalg.solve(torch.eye(H).float() * 3, (h + x) @ weight, left=False).tanh(), h

    with torch.autocast("cpu"):
        check(step, learn(B, H).float(), learn(T, B, H).float(), tolerance=3e-2)


def test_a_complex_state():
    pole, mix = learn(2, H), torch.randn(H, H, dtype=torch.complex128, requires_grad=True)

    def step(h, x):
        h = torch.exp(torch.complex(-pole[0].abs(), pole[1])) * h.conj() + (h @ mix) / 4 + x
        h = h / (1 + h.abs())
        return h, (h.real * h.imag, h.angle())

    init = torch.randn(B, H, dtype=torch.complex128, requires_grad=True)
    check(step, init, learn(T, B, H), [pole, mix])


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(H, 5, 2, proj_size=H, batch_first=True),
        lambda: nn.GRU(H, H, 2, bias=False),
        lambda: nn.RNN(H, H, nonlinearity="relu"),
        lambda: cr.GRU(H, H, 2),
        lambda: cr.LSTM(H, H),
    ],
)
def test_a_layer_on_one_step(make):
    layer = make()
    time_dim = int(layer.batch_first)

    def step(state, x):
        y, hx = layer((x + state[1]).unsqueeze(time_dim), state[0])
        return (hx, y.squeeze(time_dim)), y

    with torch.no_grad():
        hx = layer(torch.randn(B, H).unsqueeze(time_dim))[1]
    case = step, (hx, learn(B, H)), learn(T, B, H)
    check(*case, layer.parameters())
    assert "in the loop, in torch" not in cr.explain(*case)


def _same_distribution(a, b):
    """The two-sample Kolmogorov-Smirnov test, at a level of about one in a million."""
    points = torch.cat([a, b]).unique()
    shares = [torch.searchsorted(v.sort().values, points, right=True) / len(v) for v in (a, b)]
    return (shares[0] - shares[1]).abs().max() < 2.7 * math.sqrt(1 / len(a) + 1 / len(b))


DRAWS = {
    "multinomial": lambda p: torch.multinomial(p, 1)[:, 0],
    "without replacement": lambda p: (torch.multinomial(p, 2) * torch.tensor([4, 1])).sum(1),
    "with replacement": lambda p: (torch.multinomial(p, 2, True) * torch.tensor([4, 1])).sum(1),
    "huge weights": lambda p: torch.multinomial(p.float() * 8e37, 2, True)[:, 1],
    "many at once": lambda p: torch.multinomial(p, 9, True)[:, 8],
    "Categorical": lambda p: distributions.Categorical(logits=p).sample(),
    "OneHotCategorical": lambda p: distributions.OneHotCategorical(p).sample() @ p[0].cumsum(0),
    "Gamma": lambda p: distributions.Gamma(p[:, 0], p[:, 3]).rsample(),
    "Gamma above 1": lambda p: distributions.Gamma(p[:, 3], p[:, 0]).rsample(),
    "Beta": lambda p: distributions.Beta(p[:, 0], p[:, 3]).rsample(),
    "Dirichlet": lambda p: distributions.Dirichlet(p + 0.1).rsample()[:, 2],
    "StudentT": lambda p: distributions.StudentT(p[:, 3], p[:, 0], p[:, 2]).rsample(),
    "Poisson": lambda p: distributions.Poisson(p[:, 3]).sample(),
    "NegativeBinomial": lambda p: distributions.NegativeBinomial(p[:, 3], p[:, 0]).sample(),
    "Laplace": lambda p: distributions.Laplace(p[:, 0], p[:, 2]).rsample(),
    "gumbel_softmax": lambda p: F.gumbel_softmax(p, hard=True).argmax(1),
}


@pytest.mark.parametrize("name", DRAWS)
def test_the_distributions_of_draws(name):
    parameters = torch.tensor([0.3, 0.0, 1.0, 2.5]).expand(100, 4)

    def step(last, _):
        drawn = DRAWS[name](parameters + 0 * last[:, None].tanh()).double()
        return drawn, drawn

    ys = cr.scan(step, torch.zeros(100), length=100, strict=True)[1]
    expected = DRAWS[name](parameters.repeat(100, 1)).double()
    assert _same_distribution(ys.flatten(), expected)
    assert not _same_distribution(ys.flatten() * 1.5 + 0.5, expected)
    ranks = ys.flatten().argsort().argsort().view_as(ys) if ys.unique().numel() > 99 else ys
    for pair in (ranks[1:], ranks[:-1]), (ranks[:, 1:], ranks[:, :-1]):
        assert torch.corrcoef(torch.stack([part.flatten() for part in pair]).double())[0, 1] < 0.05


def test_the_gradient_of_a_gamma_draw():
    shape = torch.tensor(2.0, requires_grad=True)

    def step(last, _):
        drawn = distributions.Gamma(shape + 0 * last, 1.0).rsample()
        return drawn, drawn

    ys = cr.scan(step, torch.zeros(100), length=100, strict=True)[1]
    assert torch.autograd.grad(ys.mean(), shape)[0].item() == pytest.approx(1, abs=0.03)


def test_an_assert_on_data():
    def step(h, x):
        assert (h + x < 100).all(), "too large"
        if (x < -100).any():
            raise ValueError("too small")
        return h / 2 + x, h

    init, xs = learn(B, H), torch.randn(9, B, H)
    check(step, init, xs)
    for value, error, words in (200, AssertionError, "too large"), (-200, ValueError, "too small"):
        xs[7, 1, 2] = value
        with pytest.raises(error, match=words):
            cr.scan(step, init, xs)


@pytest.mark.filterwarnings("ignore:scan runs this step")
def test_a_branch_is_native_while_every_step_takes_it_the_same_way():
    def step(h, x):
        if h.abs().max() > 50:
            h = h / 10
        return h / 2 + x, h

    init, xs = learn(B, H), torch.randn(9, B, H)
    check(step, init, xs)
    xs[4, 1, 2] = 200
    for _ in range(2):
        check(step, init, xs, strict=False)


def test_a_stack_is_split_into_its_cycles():
    first, second = nn.GRUCell(H, 64), nn.GRUCell(64, 64)

    def step(state, x):
        h = first(x, state[0])
        return (h, second(h.cumprod(1), state[1])), state[1]

    case = step, (learn(B, 64), learn(B, 64)), learn(T, B, H)
    check(*case, [*first.parameters(), *second.parameters()])
    text = cr.explain(*case)
    assert "Forward, loop 2 of 2" in text
    assert "in the loop, in torch" not in text


@pytest.mark.interpreter
def test_an_operation_that_we_lack_runs_between_native_parts():
    def step(image, flow):
        for _ in range(5):
            image, flow = torch.tanh(image * 0.9 + 0.1), torch.sin(flow + image.mean())
        return F.grid_sample(image, flow, align_corners=False), image

    case = step, learn(B, 2, 5, 5), learn(T, B, 5, 5, 2)
    check(*case, strict=False)
    text = cr.explain(*case)
    assert text.startswith("Partly native")
    assert "grid_sampler_2d" in text.split("in the loop, in torch:")[1]
    assert "tanh" in text.split("inside the loop:")[1].splitlines()[0]
    with pytest.raises(RuntimeError, match=r"strict=True.*grid_sample"):
        cr.scan(*case, strict=True)


def test_batch_norm_on_the_cycle_keeps_its_statistics():
    outcomes, init, xs = [], torch.randn(B, H), learn(9, B, H)
    for scan in loop, cr.scan:
        norm = nn.BatchNorm1d(H)

        def step(h, x, norm=norm):
            return torch.tanh(norm(h + x)), h

        h, ys = scan(step, init, xs)
        grads = torch.autograd.grad(ys.sin().sum(), [xs, *norm.parameters()])
        outcomes.append([h, ys, *grads, *norm.buffers()])
    assert_same(*outcomes, 1e-9)
    assert not cr.explain(step, init, xs).startswith("Not native")
