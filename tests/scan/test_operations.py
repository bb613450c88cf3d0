"""Each operation on the state's cycle. Several share a step, since tracing one takes a while."""

import contextlib
import math

import pytest
import torch
from scan_oracle import check, learn, without_interpreter
from torch import nn
from torch.nn import functional as F

import torch_cudnnrnn as cr
from torch_cudnnrnn._scan.targets.cpu import interpreted_loop

ANY_NUMBER = {
    "torch": [
        *[torch.exp, torch.expm1, torch.exp2, torch.sin, torch.cos, torch.tan, torch.atan],
        *[torch.sinh, torch.cosh, torch.asinh, torch.erf, torch.erfc, torch.tanh, torch.sigmoid],
        *[torch.abs, torch.neg, torch.sign, torch.square, torch.reciprocal, torch.floor],
        *[torch.ceil, torch.round, torch.trunc, torch.frac, torch.nan_to_num],
    ],
    "activations": [
        *[F.relu, F.relu6, F.elu, F.selu, F.celu, F.leaky_relu, F.gelu, F.silu, F.mish],
        *[F.softplus, F.softsign, F.logsigmoid, F.hardtanh, F.hardswish],
        *[F.hardshrink, F.softshrink, F.tanhshrink],
        lambda a: F.gelu(a, approximate="tanh"),
        lambda a: F.softplus(a, 2.0, 1.0),
        lambda a: F.threshold(a, 0.1, 2.0),
    ],
}
IN_DOMAIN = [
    *[torch.log, torch.log2, torch.log10, torch.log1p, torch.sqrt, torch.rsqrt, torch.asin],
    *[torch.acos, torch.atanh, torch.logit, lambda a: torch.acosh(a + 1)],
    *[lambda a, p=p: a**p for p in (2, 3, 4, 0.5, -0.5, -1, -2, 1.7, 0)],
]
PAIRS = [
    *[torch.add, torch.sub, torch.mul, torch.div, torch.maximum, torch.minimum, torch.atan2],
    *[torch.fmod, torch.remainder, torch.copysign, torch.logaddexp, torch.pow],
    *[torch.lt, torch.le, torch.gt, torch.ge, torch.eq, torch.ne],
    *[torch.logical_and, torch.logical_or, torch.logical_xor],
    lambda a, b: torch.div(a, b, rounding_mode="floor"),
    lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    lambda a, b: torch.lerp(a, b, 0.7),
    lambda a, b: torch.clamp(a, b, b + 1),
    lambda a, b: torch.add(a, b, alpha=3),
    lambda a, b: torch.rsub(a, b, alpha=3),
]


def edited(a):
    a[a > 0.3] = 0.3
    a[:, 0] += 2 * a[:, -1]
    a.diagonal(0, 1, 2).mul_(2)
    return a


ALONG = {
    "sums": [
        lambda a: a.sum((1, 2)),
        lambda a: a.mean(-1),
        lambda a: a.var(1),
        lambda a: a.std(2, correction=0),
        lambda a: sum(torch.var_mean(a, 1)),
        lambda a: a.cumsum(2),
        *[lambda a, p=p: a.norm(p, dim=2) for p in (1, 2, 3, math.inf)],
        lambda a: F.normalize(a, dim=1),
        lambda a: F.cosine_similarity(a, a.flip(1), dim=2),
    ],
    "extremes": [
        lambda a: a.amin((1, 2)),
        lambda a: a.round().amax(2),
        lambda a: (a - a.detach() + a.round()).amax(2),
        lambda a: (a - a.detach() + a.round()).max(1).values,
        lambda a: a.min(2).indices,
        lambda a: a.argmax(1),
        lambda a: F.one_hot(a.argmin(-1), 5),
        lambda a: (a > 0).any(1),
        lambda a: (a > 0).all(2),
        lambda a: (a > 0).sum(2),
        lambda a: a.logsumexp((1, 2)),
        lambda a: F.softmin(a, 1),
    ],
    "layers": [
        lambda a: F.glu(a, 1),
        lambda a: F.group_norm(a, 2, a.new_tensor([1, 2, 3, 4]), a.new_ones(4)),
        lambda a: F.prelu(a, a.new_full((4,), 0.2)),
        lambda a: F.rms_norm(a, (4, 5)),
        lambda a: F.batch_norm(a, a.new_zeros(4), a.new_ones(4)),
        lambda a: F.scaled_dot_product_attention(
            a[:, None], a[:, None], a[:, None], is_causal=True
        ),
    ],
    "movements": [
        lambda a: F.pad(a, (1, -2, 0, 1), value=0.5),
        lambda a: a.repeat(1, 2, 3),
        lambda a: a.repeat_interleave(2, dim=2),
        lambda a: a[..., 1:].diagonal(1, 1, 2),
        lambda a: torch.diag_embed(a[:, 0]),
        lambda a: a.tril(),
        lambda a: edited(a[..., :4] * 1),
        lambda a: edited(a[:, :1, :1] * 1),
        lambda a: a.movedim(0, 2).sin().movedim(2, 0),
        lambda a: torch.stack(a.split([2, 0, 2], 1)[::2], -1),
        lambda a: torch.cat([a[:, :0], a], 1)[:, ::3, 1::2],
        lambda a: torch.baddbmm(a[..., :4], a, a.mT, beta=0.5, alpha=2),
        lambda a: a @ a.new_ones(5),
    ],
}


def on_the_cycle(functions, *arguments):
    """Each result feeds the state, and so does its gradient, so none can be left to torch."""

    def step(state, x):
        given = [a + 0.01 * state.tanh().view(-1, *[1] * (a.dim() - 1)) for a in x]
        results = [function(*given) for function in functions]
        return sum(r.reshape(len(r), -1)[:, 0].to(state.dtype).sin() for r in results), results

    return step, arguments[0].new_zeros(arguments[0].shape[1]), arguments


@pytest.mark.parametrize("group", ANY_NUMBER)
def test_functions(group):
    check(*on_the_cycle(ANY_NUMBER[group], (3 * torch.randn(3, 2, 11)).requires_grad_()))


def test_hardsigmoid():
    """Torch's own gradient has 1/6 in float32 even for float64, and is off by 3e-8."""
    check(
        *on_the_cycle([F.hardsigmoid], (3 * torch.randn(3, 2, 11)).requires_grad_()), tolerance=1e-7
    )


def test_functions_with_a_domain():
    check(*on_the_cycle(IN_DOMAIN, (0.1 + 0.8 * torch.rand(3, 2, 11)).requires_grad_()))


def test_functions_of_two():
    functions = [*PAIRS[:11], lambda a, b: a.abs() ** b, lambda a, b: 2**b, *PAIRS[12:]]
    check(*on_the_cycle(functions, learn(3, 2, 3, 11), learn(3, 2, 1, 11)))


@pytest.mark.parametrize("group", ALONG)
@pytest.mark.parametrize("batch", [1, 4])
def test_along_dimensions(group, batch):
    check(*on_the_cycle(ALONG[group], learn(3, batch, 4, 5)))


def _awkward_numbers(dtype):
    info = torch.finfo(dtype)
    sizes = [0, info.tiny / 8, info.tiny, 1e-20, 1e-6, 0.5, 1, 1.5, 2.5, 30, 87.5, 88.6, 100, 5000]
    sizes += [709.5, 1e9, info.max, math.inf, math.nan]
    return torch.tensor([sign * size for size in sizes for sign in (1, -1)], dtype=dtype)


def _through_states(functions, *arguments):
    """With no sum in between, which would lose the sign of a zero."""

    def step(state, x):
        return (state[0], [function(*state[0]) for function in functions]), None

    given = [argument[None] for argument in arguments]
    init = (given, [function(*given) for function in functions])
    with torch.no_grad():
        return cr.scan(step, init, torch.zeros(1, 1), strict=True)[0][1], init[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_functions_to_a_few_units_in_the_last_place(isa, dtype):
    functions = [*ANY_NUMBER["torch"], *IN_DOMAIN, F.relu, F.softplus, F.logsigmoid]
    numbers = torch.cat([_awkward_numbers(dtype), torch.randn(3000, dtype=dtype) * 4])
    found, _ = _through_states(functions, numbers)
    info = torch.finfo(dtype)
    for function, result in zip(functions, found, strict=True):
        # Torch's own float32 erf is a rough one on AArch64.
        given = numbers.double() if function is torch.erf else numbers
        exact = function(given[None]).to(result.dtype)
        slack = 2 * info.eps if function in (torch.sin, torch.cos, torch.logit) else info.tiny
        torch.testing.assert_close(
            result,
            exact,
            rtol=8 * info.eps,
            atol=slack,
            equal_nan=True,
            msg=lambda m, f=function: f"{f}: {m}",
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_pairs_of_awkward_numbers(isa, dtype):
    numbers = torch.tensor(
        [0, -0.0, 1, -1, 0.1, -2.5, 7, math.inf, -math.inf, math.nan], dtype=dtype
    )
    found, expected = _through_states(PAIRS, *torch.cartesian_prod(numbers, numbers).t())
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_gradients_at_nan_and_infinity(dtype):
    functions = [*ANY_NUMBER["torch"], *ANY_NUMBER["activations"], F.hardsigmoid, *IN_DOMAIN]
    # Torch's kernels have a scalar tail, which treats NaN in its own way.
    numbers = torch.tensor([math.nan, math.inf, -math.inf, 0.25] * 16, dtype=dtype)
    given = [numbers[None].clone().requires_grad_() for _ in functions]

    def step(state, x):
        return [function(h) for function, h in zip(functions, state, strict=True)], None

    found, expected = (
        torch.autograd.grad([h.sum() for h in results], given)
        for results in (cr.scan(step, given, torch.zeros(1, 1), strict=True)[0], step(given, 0)[0])
    )
    differing = {
        index: (getattr(functions[index], "__name__", ""), a[0, :3].tolist(), b[0, :3].tolist())
        for index, (a, b) in enumerate(zip(found, expected, strict=True))
        if not torch.allclose(a, b, equal_nan=True)
    }
    assert not differing


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_logarithms_of_exact_powers_and_the_top_of_sinh(isa, dtype):
    twos, tens = torch.arange(-149, 128).to(dtype), torch.arange(11).to(dtype)
    functions = [lambda a: a[:, :277].log2(), lambda a: a[:, 277:].log10()]
    found, _ = _through_states(functions, torch.cat([2 ** twos.double(), 10**tens]).to(dtype))
    assert [result[0].tolist() for result in found] == [twos.tolist(), tens.tolist()]
    top = math.log(torch.finfo(dtype).max)
    numbers = torch.tensor([79.9, 80.1, top, top + 0.6, -top - 0.6], dtype=dtype)
    found, _ = _through_states([torch.sinh, torch.cosh], numbers)
    for result, function in zip(found, (math.sinh, math.cosh), strict=True):
        exact = torch.tensor([[function(number) for number in numbers.tolist()]], dtype=dtype)
        torch.testing.assert_close(result, exact, rtol=8 * torch.finfo(dtype).eps, atol=0)


def test_a_spread_beside_a_large_mean(isa):
    rows = torch.tensor([101.3, 101325.3, 3e9, 101325.3]).float()[:, None].repeat(1, 48)
    rows[3] += torch.randn(48).float()
    functions = [
        lambda a: F.layer_norm(a, (48,)),
        lambda a: F.group_norm(a, 4),
        lambda a: a.var(2),
        lambda a: a.std(2),
        lambda a: torch.var_mean(a, 2)[0],
    ]
    found, _ = _through_states(functions, rows)
    for result, function in zip(found, functions, strict=True):
        torch.testing.assert_close(result, function(rows[None].double()).float())


@pytest.mark.parametrize("target", [contextlib.nullcontext, without_interpreter])
@pytest.mark.parametrize("large", [False, True])
def test_a_total_does_not_overflow_float16(target, large, monkeypatch):
    torch.set_default_dtype(torch.float32)
    monkeypatch.setattr(interpreted_loop, "_MOST_WEIGHTS", 0 if large else 1 << 21)
    weight, bias, xs = torch.ones(4, 4).requires_grad_(), learn(4), torch.ones(300, 256, 4)

    def step(h, x):
        return h, F.linear(x, (weight * 1).half().t() * 0.5, bias * 1)

    with torch.autocast("cpu", torch.float16), target():
        ys = cr.scan(step, xs[0], xs, strict=True)[1]
    found = torch.autograd.grad(ys.float().sum(), [weight, bias])
    assert [grad.unique().item() for grad in found] == [300 * 128, 300 * 256]


@pytest.mark.parametrize("target", [contextlib.nullcontext, without_interpreter])
def test_fused_attention(target):
    keys, mask = learn(3, 2, 5, 4), torch.randn(3, 1, 2, 5)
    mask[0, 0, 0] = -math.inf
    attention = nn.MultiheadAttention(4, 2, batch_first=True)

    def step(h, x):
        h = F.scaled_dot_product_attention(
            h + x, keys, keys.sin(), mask, scale=0.3, enable_gqa=True
        )
        return h + attention(h[:, 0], keys[:, 0], keys[:, 1], need_weights=False)[0][:, None], h

    with target():
        check(step, learn(3, 4, 2, 4), learn(4, 3, 4, 2, 4), [keys, *attention.parameters()])


def test_reductions_pass_on_nan_and_infinity(isa):
    rows = torch.randn(5, 19)
    rows[0, 17], rows[1, 3], rows[2], rows[3, 5:] = math.nan, math.inf, -math.inf, -math.inf
    folds = [torch.amax, torch.amin, torch.sum, torch.prod, torch.logsumexp, torch.softmax]
    folds += [torch.log_softmax, torch.argmax, torch.argmin]
    functions = [lambda a, f=f, d=d: f(a, d) for f in folds for d in (1, 2)]
    torch.testing.assert_close(*_through_states(functions, rows), equal_nan=True)


@pytest.mark.parametrize("wide", [torch.float32, torch.float64])
def test_casts_round_as_torch_does(isa, wide):
    numbers = torch.cat(
        [
            _awkward_numbers(torch.float32),
            torch.randn(999).float() * 1e-5,
            torch.tensor([65519.0, 65520, 257, 259]).float(),
        ]
    )
    dtypes = [torch.float16, torch.bfloat16, torch.float32, torch.bool]
    found, expected = _through_states([lambda a, d=d: a.to(d) for d in dtypes], numbers.to(wide))
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("package", [nn, cr])
def test_stock_cells(package):
    cells = [
        package.LSTMCell(3, 4),
        package.GRUCell(4, 5),
        package.RNNCell(5, 6, nonlinearity="relu"),
    ]

    def step(state, x):
        first = cells[0](x, state[0])
        second = cells[1](first[0], state[1])
        return (first, second, cells[2](second, state[2])), second

    init = ((learn(2, 4), learn(2, 4)), learn(2, 5), learn(2, 6))
    with cr.accelerate():
        check(step, init, learn(6, 2, 3), [p for cell in cells for p in cell.parameters()])


def test_integer_and_boolean_states():
    def step(state, x):
        voltage, rest, fired, count = state
        voltage = torch.where(rest > 0, 0.0, 0.9 * voltage + x[0] * x[1])
        now = voltage > 0.5
        rest = torch.where(now, 3, (rest - 1).clamp(min=0))
        return (voltage, rest, fired | now, count + now.sum(1) % 2 + x[1][:, 0] // 2), (now, rest)

    init = (learn(3, 5), torch.zeros(3, 5).int(), torch.zeros(3, 5).bool(), torch.zeros(3).long())
    check(step, init, (learn(9, 3, 5), torch.randint(-2, 4, (9, 3, 1))))


def test_any_operation_off_the_cycle():
    table, kernel, raw, head = learn(7, 4), learn(2, 1, 3), learn(4, 4), learn(4, 3)

    def step(h, x):
        token, signal = x
        features = F.conv1d(signal[:, None], kernel).flatten(1) - signal.mean(0)
        h = torch.tanh(h @ torch.matrix_exp(raw - raw.t()) + features + table[token - 7])
        spectrum = torch.fft.rfft(h).abs()
        loss = F.cross_entropy(h @ head, token % 3)
        return h, (spectrum, h.sort(1).values, h @ h.t(), loss, F.conv1d(h[:, None], kernel))

    xs = (torch.randint(7, (5, 3)), learn(5, 3, 4))
    check(step, learn(3, 4), xs, [table, kernel, raw, head])


def test_an_input_whose_batch_lies_elsewhere():
    weights = learn(5, 4, 4)

    def step(h, x):
        square, rate, weight = x
        return torch.tanh(h @ weight + square.sin().t()) * rate, h

    check(step, learn(4, 4), (learn(5, 4, 4), learn(5), weights))


def test_an_index_out_of_range_raises():
    embedding = nn.Embedding(4, 3)

    def step(h, token):
        return h + embedding(token), None

    cr.scan(step, torch.zeros(2, 3), torch.tensor([[0, 1], [2, 3]]), strict=True)
    with pytest.raises(IndexError):
        cr.scan(step, torch.zeros(2, 3), torch.tensor([[0, 1], [2, 4]]), strict=True)


def test_float64_is_never_narrowed():
    times = (1.7e9 + torch.arange(4.0))[:, None].expand(4, 2)
    end = torch.full((2,), 1.7e9 + 1.5)
    check(lambda h, t: (h + (t < end), None), torch.zeros(2).float(), times)
    bias = learn(3)
    ys = cr.scan(lambda h, x: (h + x, x + bias), torch.zeros(2, 3), torch.ones(5, 2, 3))[1]
    (grad,) = torch.autograd.grad(ys, bias, torch.full_like(ys, 1e-60))
    assert torch.allclose(grad, torch.full((3,), 1e-59), rtol=1e-12, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_comparison_rounds_its_number(dtype):
    bound = torch.tensor(0.7)

    def step(count, x):
        return count + (x > 0.1) + 2 * (x == 0.1) + 4 * (x >= bound), None

    check(step, torch.zeros(2), torch.tensor([[0.1, 0.7]] * 3).to(dtype))
