"""Wide bfloat16 layers, whose products take AMX or AVX512-BF16 where the processor has them."""

import dataclasses

import pytest
import torch
from cases import Case, cases, on_reference, plans, threaded
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import torch_cudnnrnn as cr
from torch_cudnnrnn._core.native import ops


@st.composite
def wide_cases(draw):
    """Sizes on both sides of a tile's 16 lines and its depth of 32, and of a square of four."""
    case = draw(cases(dropout=False))
    hidden = draw(st.sampled_from([48, 49, 63, 64, 65, 96, 150, 290]))
    copies = draw(st.sampled_from([1, 1, 2, 4]))
    return dataclasses.replace(
        case,
        # One rounding can flip a relu or a clipped value, which moves its gradient a long way.
        cell=case.cell.replace("relu", "tanh"),
        clip=None,
        hidden=hidden,
        input_size=hidden if case.skip else case.input_size,
        proj=case.proj % hidden,
        batch=case.batch * copies,
        lengths=case.lengths and case.lengths * copies,
    )


def run(case, layer, inputs, autocast=False):
    with torch.autocast("cpu", enabled=autocast):
        results = case.call(layer, *inputs)
    torch.manual_seed(0)
    grads = [torch.randn(result.shape).bfloat16().to(result.dtype) for result in results]
    return [*results, *torch.autograd.grad(results, [*inputs, *layer.parameters()], grads)]


def exact(case, layer, inputs):
    wide = case.layer()
    wide.load_state_dict(layer.state_dict())
    with on_reference():
        return run(case, wide, [tensor.detach().double().requires_grad_() for tensor in inputs])


class RoundedFactors(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            args = (*args[:-2], *(factor.bfloat16().to(factor.dtype) for factor in args[-2:]))
        return operator(*args, **(kwargs or {}))


def assert_matches_the_reference(found, case, layer, inputs):
    """The allowance beside the last rounding is a tenth of what rounding one factor would add.

    AVX512-BF16 does round the factors, and may err as the reference does when it rounds them.
    """
    truths = rounded = exact(case, layer, inputs)
    if ops.cpu_bfloat16_multiplier() == "AVX512-BF16":
        with RoundedFactors():
            rounded = exact(case, layer, inputs)
    for ours, truth, other in zip(found, truths, rounded, strict=False):
        assert torch.equal(ours.isnan(), truth.isnan())
        ours, truth, other = ours.nan_to_num(), truth.nan_to_num(), other.nan_to_num()
        slack = 2**-13 * truth.abs().max() + 4 * (other - truth).abs().max()
        assert ((ours - truth).abs() <= 2**-8 * truth.abs() + slack).all()


@given(wide_cases(), plans)
def test_bfloat16_layers_match_the_reference(isa, case, plan):
    layer, inputs = case.layer(dtype=torch.bfloat16), case.inputs(dtype=torch.bfloat16)
    with threaded(*plan):
        found = run(case, layer, inputs)
    assert_matches_the_reference(found, case, layer, inputs)


@given(wide_cases(), plans)
def test_layers_under_autocast_match_the_reference(isa, case, plan):
    layer, inputs = case.layer(dtype=torch.float32), case.inputs(dtype=torch.float32)
    for weight in layer.parameters():
        if weight.dim() == 2:
            weight.data.copy_(weight.bfloat16())
    with threaded(*plan):
        found = run(case, layer, inputs, autocast=True)
    assert_matches_the_reference(found, case, layer, inputs)


@given(
    st.sampled_from(
        [(1, 5), (1, 9), (1, 17), (1, 128), (1, 129), (2, 3), (3, 1), (3, 43), (3, 90)]
    ),
    st.integers(1, 70),
    st.integers(48, 200),
    st.tuples(st.booleans(), st.booleans()),
    plans,
)
def test_no_product_is_lost_or_misplaced(shape, inputs, hidden, forms, plan):
    """Small whole numbers survive any rounding, so each sum has to be exact."""
    autocast, transposed = forms
    torch.manual_seed(hidden)
    stock = torch.nn.RNN(inputs, hidden, nonlinearity="relu", dtype=torch.float64)
    for weight in stock.parameters():
        weight.data = torch.randint_like(weight, -1, 2) * (torch.rand_like(weight) < 4 / hidden)
    dtype = torch.float32 if autocast else torch.bfloat16
    layer = cr.RNN(inputs, hidden, nonlinearity="relu", dtype=dtype)
    layer.load_state_dict(stock.state_dict())
    for weight in (layer.weight_ih_l0, layer.weight_hh_l0) if transposed else ():
        weight.data = weight.data.t().contiguous().t()
    x, h = torch.randint(-1, 2, (*shape, inputs)), torch.randint(2, (1, shape[1], hidden))
    grad = torch.randint(-1, 2, (*shape, hidden))

    def results(module, dtype):
        given = [tensor.to(dtype).requires_grad_() for tensor in (x, h)]
        with torch.autocast("cpu", enabled=autocast and module is layer):
            output = module(*given)[0]
        wanted = [*given, *module.parameters()]
        return [output, *torch.autograd.grad(output, wanted, grad.to(output.dtype))]

    with threaded(*plan):
        found = results(layer, dtype)
    for ours, truth in zip(found, results(stock, torch.float64), strict=True):
        assert torch.equal(ours, truth.to(ours.dtype))


@pytest.mark.parametrize("name", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize("steps", [1, 40])
def test_the_error_is_at_most_that_of_torchs_own_kernels(name, steps):
    torch.manual_seed(0)
    stock = getattr(torch.nn, name)(96, 128, 2, dtype=torch.bfloat16)
    x, grad = torch.randn(steps, 16, 96).bfloat16(), torch.randn(steps, 16, 128).bfloat16()

    def results(package, dtype):
        layer = getattr(package, name)(96, 128, 2, dtype=dtype)
        layer.load_state_dict(stock.state_dict())
        given = x.to(dtype).requires_grad_()
        output = layer(given)[0]
        return [output, *torch.autograd.grad(output, [given, *layer.parameters()], grad.to(dtype))]

    truths = results(torch.nn, torch.float64)
    pairs = zip(results(cr, torch.bfloat16), results(torch.nn, torch.bfloat16), strict=True)
    for (ours, theirs), truth in zip(pairs, truths, strict=True):
        assert (ours - truth).norm() <= (theirs - truth).norm()


def test_autocast_rounds_matrices_to_nearest_or_not_at_all():
    case = Case("rnn_relu", 1, 40, 64, 64, 1, bidirectional=False, bias=False, has_hx=False)
    layer, x = case.layer(dtype=torch.float32), torch.eye(40, 64)[None]
    weight = layer.weight_ih_l0.data.abs_()
    weight[0, 0] = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)  # a NaN
    with torch.autocast("cpu"):
        output = layer(x)[0][0]
    assert output[:, 0].isnan().all()
    assert torch.equal(output[:, 1:], weight.t()[:40, 1:].bfloat16())


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf, 3e38])
def test_a_poisoned_input_stays_in_its_sequence(poison):
    case = Case("gru", steps=5, batch=19, input_size=33, hidden=72, has_hx=False)
    layer, (x,) = case.layer(dtype=torch.bfloat16), case.inputs(dtype=torch.bfloat16)
    x.data[2, 3, 32] = poison
    assert_matches_the_reference(run(case, layer, [x])[:1], case, layer, [x])


@pytest.mark.parametrize("poison", [torch.inf, -torch.inf])
def test_an_infinite_weight_saturates_its_gate(poison):
    case = Case("rnn_tanh", steps=5, batch=19, hidden=104, layers=1)
    layer, inputs = case.layer(dtype=torch.bfloat16), case.inputs(dtype=torch.bfloat16)
    layer.weight_hh_l0.data[7, 7] = poison  # It meets exactly 1 or -1, among inexact numbers.
    assert_matches_the_reference(run(case, layer, inputs)[:2], case, layer, inputs)
