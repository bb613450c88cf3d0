"""Torch picks some operators only on a GPU. Steps that call them are native, and right.

Here they get kernels for the CPU, which autograd's own formulas then call. On a GPU the stock
modules lead to them.
"""

import pytest
import torch
from cases import assert_same
from scan_oracle import check, counting_work, learn, loop, outcome, without_interpreter
from torch import nn
from torch.nn import functional as F

import torch_cudnnrnn as cr
from torch_cudnnrnn._core.private import autograd_inside_kernel, unregister

aten = torch.ops.aten


def gradients(function, inputs, grads):
    with autograd_inside_kernel(), torch.enable_grad():
        leaves = [None if t is None else t.detach().requires_grad_() for t in inputs]
        found = iter(
            torch.autograd.grad(function(*leaves), [t for t in leaves if t is not None], grads)
        )
    return [None if t is None else next(found) for t in leaves]


def plain_cell(function, of_x, of_h, *states):
    """The CPU's cell, with all its gates as the input."""
    eye = torch.eye(of_x.shape[1])
    if function is torch.lstm_cell:
        return function(of_x + of_h, (states[0], *states), eye, eye[:, : states[0].shape[1]] * 0)
    (xr, xz, xn), (hr, hz, hn) = of_x.chunk(3, 1), of_h.chunk(3, 1)
    return torch.lerp(torch.tanh(xn + torch.sigmoid(xr + hr) * hn), *states, torch.sigmoid(xz + hz))


def _kernels():
    """Their workspaces are only tickets, under which the inputs are remembered."""
    inputs = {}

    def cell(function, gates):
        def forward(of_x, of_h, state, x_bias=None, h_bias=None):
            given = (of_x, of_h) if x_bias is None else (of_x + x_bias, of_h + h_bias)
            inputs[len(inputs)] = function, *given, state
            found = plain_cell(*inputs[len(inputs) - 1])
            ticket = torch.full((len(state), gates * state.shape[1]), len(inputs) - 1.0)
            return *(found if isinstance(found, tuple) else [found]), ticket

        return forward

    def of_cell(ticket, grads):
        function, *given = inputs[int(ticket[0, 0])]
        return gradients(lambda *a: plain_cell(function, *a), given, grads)

    def lstm_backward(of_h, of_c, c, new, ticket, has_bias):
        grads = [torch.zeros_like(c) if grad is None else grad for grad in (of_h, of_c)]
        of_gates, _, of_old = of_cell(ticket, grads)
        return of_gates, of_old, of_gates.sum(0) if has_bias else None

    def gru_backward(grad, ticket, has_bias):
        found = of_cell(ticket, grad)
        return *found, *[of_gates.sum(0) if has_bias else None for of_gates in found[:2]]

    def plain_rms(x, shape, gain, eps=0.1):
        y = x / (x.square().mean([*range(-len(shape), 0)], keepdim=True) + eps).sqrt()
        return y if gain is None else y * gain

    def batch_norm(x, *others):
        assert x.is_contiguous()
        return *torch.native_batch_norm(x, *others), torch.zeros(0).byte()

    def attend(q, k, v, mask, is_causal, scale):
        return aten._scaled_dot_product_attention_math(q, k, v, mask, 0, is_causal, scale=scale)[0]

    def of_attention(tensors, mask, is_causal, scale):
        assert (7,) in [getattr(t, "shape", 0) for t in tensors], (
            "it was not given what its forward kept"
        )
        return gradients(lambda *a: attend(*a, is_causal, scale), [*tensors[1:4], mask], tensors[0])

    def unread(kinds):
        return [torch.zeros(7), *[0 if kind == "i" else torch.zeros(()) for kind in kinds[1:]]]

    def with_mask(kinds):
        def forward(q, k, v, mask, keeps_totals, dropout=0, is_causal=False, scale=None):
            return attend(q, k, v, mask, is_causal, scale), *unread(kinds)

        return forward

    return {
        "_thnn_fused_lstm_cell": cell(torch.lstm_cell, 4),
        "_thnn_fused_lstm_cell_backward_impl": lstm_backward,
        "_thnn_fused_gru_cell": cell(torch.gru_cell, 5),
        "_thnn_fused_gru_cell_backward": gru_backward,
        "_fused_rms_norm": lambda x, shape, gain, eps: (
            plain_rms(x, shape, gain, eps),
            torch.ones(*x.shape[: -len(shape)], *[1] * len(shape)),
        ),
        "_fused_rms_norm_backward": lambda grad, x, shape, _, gain, wanted: tuple(
            gradients(lambda x, gain: plain_rms(x, shape, gain), [x, gain], grad)
        ),
        "cudnn_batch_norm": batch_norm,
        "_scaled_dot_product_efficient_attention": with_mask("ttt"),
        "_scaled_dot_product_efficient_attention_backward": lambda *a, scale=None: tuple(
            of_attention(a, a[4], any(a[11:]), scale)
        ),
        "_scaled_dot_product_flash_attention": lambda q, k, v, p=0, causal=False, scale=None: (
            attend(q, k, v, None, causal, scale),
            *unread("tttiittt"),
        ),
        "_scaled_dot_product_flash_attention_backward": lambda *a, scale=None: tuple(
            of_attention(a, None, a[11], scale)[:3]
        ),
        "_scaled_dot_product_cudnn_attention": with_mask("tttiittt"),
        "_scaled_dot_product_cudnn_attention_backward": lambda *a, scale=None: tuple(
            of_attention(a, a[8], a[14], scale)[:3]
        ),
    }


@pytest.fixture
def on_the_cpu(emulated):
    library = torch.library.Library("aten", "IMPL")
    for name, kernel in _kernels().items():
        library.impl(name, kernel, "CPU")
    yield
    unregister(library)


def check_in_one_launch(step, init, xs, learned, **options):
    check(step, init, xs, learned, **options)
    assert cr.explain(step, init, xs).count(": one launch") == 2


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_cells(on_the_cpu, fresh_compiler, kind, bias):
    cell, is_lstm = kind(3, 8, bias), kind is nn.LSTMCell
    fused = aten._thnn_fused_lstm_cell if is_lstm else aten._thnn_fused_gru_cell

    def step(state, x):
        gates = x @ cell.weight_ih.t(), state[0] @ cell.weight_hh.t()
        new = fused(*gates, state[-1], cell.bias_ih, cell.bias_hh)[:-1]
        return new, new[0]

    def stock(state, x):
        new = cell(x, state) if is_lstm else (cell(x, state[0]),)
        return new, new[0]

    init, xs = (learn(2, 8), learn(2, 8))[: 1 + is_lstm], learn(4, 2, 3)
    check_in_one_launch(step, init, xs, [*cell.parameters()])
    check(stock, init, xs, [*cell.parameters()], scan=lambda _, *a, **k: cr.scan(step, *a, **k))
    compiled = torch.compile(
        lambda init, xs: cr.scan(step, init, xs, strict=True), fullgraph=True, backend="aot_eager"
    )
    learned = [*init, xs, *cell.parameters()]
    assert_same(outcome(compiled(init, xs), learned), outcome(loop(stock, init, xs), learned))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_stock_cells_compile_on_cuda(gpu, fresh_compiler, kind, bias):
    with torch.device(gpu):
        cell, xs = kind(3, 8, bias), learn(4, 2, 3)
        init = (learn(2, 8), learn(2, 8)) if kind is nn.LSTMCell else learn(2, 8)

    def step(state, x):
        return cell(x, state), x

    compiled = torch.compile(lambda: cr.scan(step, init, xs, strict=True), fullgraph=True)
    learned = [xs, *cell.parameters()]
    assert_same(outcome(compiled(), learned), outcome(loop(step, init, xs), learned))


@pytest.mark.parametrize("bias", [True, False])
def test_the_gru_cells_gradient_has_shapes(bias):
    cr.scan(lambda h, x: (h + x, h), torch.ones(1), torch.ones(2, 1))
    with torch.device("meta"):
        given = [learn(2, 24), learn(2, 24), learn(2, 8), *[learn(24) for _ in range(2 * bias)]]
    grads = torch.autograd.grad(aten._thnn_fused_gru_cell(*given)[0].sum(), given)
    assert [grad.shape for grad in grads] == [tensor.shape for tensor in given]


@pytest.mark.parametrize("shape", [(4,), (3, 4)])
def test_norms(on_the_cpu, shape):
    gain, norm = learn(*shape), nn.BatchNorm1d(3).eval()
    statistics = norm.running_mean.normal_(), norm.running_var.uniform_(1, 2)

    def step(h, x):
        h = aten._fused_rms_norm(h + x, shape, gain, 0.1)[0]
        h = aten.cudnn_batch_norm(h, norm.weight, norm.bias, *statistics, False, 0.1, 1e-5)[0]
        return aten._fused_rms_norm(h, shape, None, 0.1)[0], h

    check_in_one_launch(step, learn(2, 3, 4), learn(4, 2, 3, 4), [gain, *norm.parameters()])


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("kind", ["efficient", "flash", "cudnn"])
def test_attention(on_the_cpu, kind, is_causal):
    op = getattr(aten, f"_scaled_dot_product_{kind}_attention")
    keys, mask = learn(2, 2, 3, 4), torch.randn(2, 2, 3, 3, requires_grad=kind == "efficient")

    def step(h, x):
        masking = () if kind == "flash" else (None if is_causal else mask, True)
        return op(h + x, keys, h.sin(), *masking, 0.0, is_causal, scale=0.3)[0], h

    check_in_one_launch(step, learn(2, 2, 3, 4), learn(4, 2, 2, 3, 4), [keys, mask])


def test_attention_beside_noise_can_be_differentiated_twice(on_the_cpu):
    """That takes the loop, whose attention must then be the real one."""
    keys, init = learn(2, 2, 3, 4), learn(2, 2, 3, 4)

    def step(h, x):
        return aten._scaled_dot_product_flash_attention(F.dropout(h + x), keys, keys)[0], h

    last = cr.scan(step, init, learn(3, 2, 2, 3, 4), strict=True)[0].sum()
    found = [torch.autograd.grad(last, init, None, True, twice) for twice in (False, True)]
    torch.testing.assert_close(*found)


def test_one_trace_of_the_gru_cell_serves_all_batches(on_the_cpu):
    def step(h, x):
        return aten._thnn_fused_gru_cell(x, h.repeat(1, 3), h)[0], h

    with counting_work() as counts:
        for batch in 3, 4, 5, 6, 7:
            check(step, learn(batch, 8), learn(2, batch, 24))
    assert counts["traces"] == 2


def test_in_torch_they_get_the_layout_that_they_count_on(on_the_cpu):
    norm = nn.BatchNorm1d(3).eval()
    given = norm.weight, norm.bias, norm.running_mean, norm.running_var

    def step(h, x):
        return h + aten.cudnn_batch_norm(x, *given, False, 0.1, 1e-5)[0], h

    init, xs = learn(2, 3, 4), torch.randn(2, 2, 3, 4)
    expected = cr.scan(step, init, xs.transpose(0, 1).contiguous())
    with without_interpreter():
        cr.scan(step, init, xs, strict=True)
        torch.testing.assert_close(cr.scan(step, init, xs.transpose(0, 1), strict=True), expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-3), (torch.float16, 5e-2)])
def test_cuda_modules_lead_to_them(cuda_kernels, dtype, tolerance):
    torch.set_default_dtype(dtype)
    with torch.device("cuda"):
        parts = nn.ModuleList([nn.GRUCell(3, 16), nn.RMSNorm(16), nn.GroupNorm(2, 16)])
        keys, init, xs = learn(4, 2, 5, 8), learn(4, 16), learn(3, 4, 3)

    def step(h, x):
        h = parts[2](parts[1](parts[0](x, h)))
        return F.scaled_dot_product_attention(h.view(4, 2, 1, 8), keys, keys).view(4, 16), h

    check_in_one_launch(step, init, xs, [keys, *parts.parameters()], tolerance=tolerance)
