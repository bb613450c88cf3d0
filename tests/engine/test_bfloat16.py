"""Wide bfloat16 layers, whose products take AMX where the processor has it."""

import dataclasses

import pytest
import torch
from cases import Case, cases, on_reference, plans, threaded
from hypothesis import given
from hypothesis import strategies as st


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


def assert_rounded_once(found, truths):
    """The allowance beside the last rounding is a tenth of what rounding one operand would add."""
    for ours, truth in zip(found, truths, strict=True):
        allowed = 2**-8 * truth.abs() + 2**-13 * truth.abs().max()
        assert ((ours - truth).abs() <= allowed).all()


@given(wide_cases(), plans)
def test_only_the_results_are_rounded(case, plan):
    layer, inputs = case.layer(dtype=torch.bfloat16), case.inputs(dtype=torch.bfloat16)
    with threaded(*plan):
        found = run(case, layer, inputs)
    assert_rounded_once(found, exact(case, layer, inputs))


@given(wide_cases(), plans)
def test_autocast_rounds_at_most_the_matrices(case, plan):
    layer, inputs = case.layer(dtype=torch.float32), case.inputs(dtype=torch.float32)
    for weight in layer.parameters():
        if weight.dim() == 2:
            weight.data.copy_(weight.bfloat16())
    with threaded(*plan):
        found = run(case, layer, inputs, autocast=True)
    assert_rounded_once(found, exact(case, layer, inputs))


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
    found, truth = run(case, layer, [x])[0], exact(case, layer, [x])[0]
    assert torch.equal(found.isnan(), truth.isnan())
    assert_rounded_once([found.nan_to_num()], [truth.nan_to_num()])


@pytest.mark.parametrize("poison", [torch.inf, -torch.inf])
def test_an_infinite_weight_saturates_its_gate(poison):
    case = Case("rnn_tanh", steps=5, batch=19, hidden=104, layers=1)
    layer, inputs = case.layer(dtype=torch.bfloat16), case.inputs(dtype=torch.bfloat16)
    layer.weight_hh_l0.data[7, 7] = poison  # It meets exactly 1 or -1, among inexact numbers.
    assert_rounded_once(run(case, layer, inputs)[:2], exact(case, layer, inputs)[:2])
