"""Values and gradients against torch.nn, the reference and finite differences."""

import dataclasses

import pytest
import torch
from cases import CELLS, Case, assert_near_exact, assert_same, cases, on_reference, plans, threaded
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

MANY = settings(max_examples=max(settings().max_examples, 250))


@MANY
@given(case=cases(), plan=plans)
def test_results_and_gradients_in_float64(device_per_isa, case, plan):
    layer = case.layer(device=device_per_isa)
    with threaded(*plan):
        found = case.run(layer)
        with torch.no_grad():
            torch.manual_seed(case.seed)
            inferred = case.call(layer, *case.inputs(device_per_isa))
    assert_same(found, case.expected(device_per_isa))
    assert_same(inferred, found[: len(inferred)])


@given(case=cases(dropout=False), plan=plans)
def test_results_and_gradients_in_float32(device_per_isa, case, plan):
    # Rounding can carry a value across the kink of relu or of a clip, so those are left out.
    case = dataclasses.replace(case, cell=case.cell.replace("relu", "tanh"), clip=None)
    with threaded(*plan):
        found = case.run(case.layer(device=device_per_isa, dtype=torch.float32))
    for ours, exact in zip(found, case.expected(), strict=True):
        assert ours.dtype == torch.float32
        assert (ours.cpu() - exact).abs().max() <= 1e-5 * (1 + exact.abs().max())


@settings(max_examples=settings().max_examples * 2)
@given(
    case=cases(dropout=False),
    hidden=st.integers(1, 4),
    copies=st.sampled_from([33, 45]),
    plan=plans,
)
def test_a_few_units_and_many_sequences(isa, case, hidden, copies, plan):
    """These have a sequence in each lane."""
    batch, lengths = case.batch * copies, case.lengths and case.lengths * copies
    case = dataclasses.replace(
        case, hidden=hidden, batch=batch, lengths=lengths, proj=0, skip=False
    )
    expected = case.expected()
    with threaded(*plan):
        assert_same(case.run(case.layer()), expected)
        with torch.no_grad():
            inferred = case.call(case.layer(dtype=torch.float32), *case.inputs(dtype=torch.float32))
    assert_near_exact(inferred, torch.float32, expected[: len(inferred)], 1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("steps", "batch"), [(1, 1), (1, 7), (1, 20), (5, 9)])
def test_transposed_weights_get_gradients_that_lie_alike(isa, dtype, steps, batch):
    case = Case("lstm", steps, batch, 37, 50, proj=19, weight_layout="transposed")
    layer = case.layer(dtype=dtype)
    found = case.run(layer)
    dense = dataclasses.replace(case, weight_layout="dense")
    assert_same(found, dense.run(dense.layer(dtype=dtype)), max(1e-5, 2 * torch.finfo(dtype).eps))
    assert found[-1].stride() == layer.weight_hr_l1_reverse.stride() == (1, 19)


@given(case=cases())
def test_reference_matches_torch(case):
    case = dataclasses.replace(
        case, skip=False, clip=None, reset_rate=0.0, lengths=case.lengths if case.packed else None
    )
    with on_reference():
        found = case.run(case.layer())
    assert_same(found, case.run(case.layer(nn)))


def as_function(case, device):
    layer = case.layer(device=device)
    inputs, names = case.inputs(device), [name for name, _ in layer.named_parameters()]

    def function(*tensors):
        weights = dict(zip(names, tensors[len(inputs) :], strict=True))
        torch.manual_seed(case.seed)
        return tuple(
            case.call(
                lambda *args, **kwargs: torch.func.functional_call(layer, weights, args, kwargs),
                *tensors[: len(inputs)],
            )
        )

    tensors = [*inputs, *layer.parameters()]
    return function, [tensor.detach().contiguous().requires_grad_() for tensor in tensors]


def away_from_kinks(case):
    # Without a bias, a relu fed by dead units sits exactly on its kink.
    return dataclasses.replace(case, bias=True) if case.cell == "rnn_relu" else case


@given(case=cases(small=True), plan=plans)
def test_gradcheck(device_per_isa, case, plan):
    function, tensors = as_function(away_from_kinks(case), device_per_isa)
    with threaded(*plan):
        assert torch.autograd.gradcheck(function, tensors, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.slow
@settings(max_examples=settings().max_examples // 3)
@given(case=cases(small=True))
def test_gradgradcheck(device, case):
    function, tensors = as_function(away_from_kinks(case), device)
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(
    ("steps", "batch", "width", "hidden"),
    [(1, 1, 300, 520), (1, 20, 70, 300), (40, 1, 600, 400), (9, 110, 33, 100), (70, 9, 20, 290)],
)
def test_sizes_at_which_the_planner_changes_strategy(isa, cell, steps, batch, width, hidden):
    case = Case(cell, steps, batch, width, hidden, layers=1, bidirectional=batch == 20)
    assert_same(case.run(case.layer()), case.expected())
