"""A seeded slice of tests/support/operator_sweep.py, and the operators that once went wrong."""

import functools
import random

import pytest
import torch
from scan_oracle import Clipped, check, learn, without_interpreter
from torch.nn import functional as F

import torch_cudnnrnn as cr
from torch_cudnnrnn._scan.graph.operators import AS_WRITTEN, OPERATORS, row_of

PARTS, OPERATORS_IN_A_PART, CASES_OF_EACH = 4, 25, 2


@pytest.fixture(params=["interpreted", "in torch"])
def target(request):
    with without_interpreter() if request.param == "in torch" else torch.enable_grad():
        yield


@functools.cache
def sweep():
    """Torch takes seconds to make its samples' table, so only these tests import it."""
    import operator_sweep

    return operator_sweep


@pytest.mark.parametrize(
    "part", [0, *[pytest.param(part, marks=pytest.mark.slow) for part in range(1, PARTS)]]
)
def test_a_slice_of_torchs_samples(part):
    torch.set_default_dtype(torch.float32)
    choice, outcomes = random.Random(part), []
    for op in choice.sample(sweep().operators()[part::PARTS], OPERATORS_IN_A_PART):
        cases = sweep().cases_of(op, seed=part)
        for case in choice.sample(cases, min(len(cases), CASES_OF_EACH)):
            try:
                outcomes.append(sweep().compare(op, *case))
            except AssertionError as error:
                raise AssertionError(f"{op.full_name}, {case[1:]}") from error
    assert outcomes.count("planned") > len(outcomes) / 2


def test_every_row_names_an_operator():
    for key in OPERATORS.keys() - {"getitem"}:
        name, _, overload = key.partition(".")
        assert not overload or overload in getattr(torch.ops.aten, name).overloads()
        assert hasattr(torch.ops.aten, name)
    assert row_of(torch.ops.aten._linalg_slogdet.default) is AS_WRITTEN


def batch_first(*shape):
    return learn(shape[1], shape[0], *shape[2:]).transpose(0, 1)


OFF_THE_CYCLE = {
    "trace": lambda x: torch.trace(x),
    "slogdet": lambda x: torch.linalg.slogdet(x)[1],
    "det": lambda x: torch.linalg.det(x),
    "roll of a scalar": lambda x: x.sum().roll(1),
    "addmv of integers": lambda x: torch.addmv(
        (9 * x[0]).long(), (9 * x).long(), (9 * x[1]).long(), alpha=0.6, beta=1.5
    ).sum(),
    "pdist": lambda x: F.pdist(x).sum(),
    "index_fill": lambda x: x.index_fill(1, x[0].argmax()[None], 2.0).sum(),
}


@pytest.mark.parametrize("name", OFF_THE_CYCLE)
def test_batch_first_inputs_before_and_after_the_cycle(name, target):
    function = OFF_THE_CYCLE[name]

    def step(h, x):
        h = torch.tanh(h + function(x))
        return h, function(h * x)

    check(step, learn(3, 3), batch_first(5, 3, 3))


def test_a_view_that_has_no_row_is_not_returned_as_one(target):
    xs = torch.randn(5, 3, 6)
    _, ys = cr.scan(lambda h, x: (h + x, x.unfold(1, 6, 1)), xs[0], xs, strict=True)
    before = xs.clone()
    ys.zero_()
    assert torch.equal(xs, before)


@torch.library.custom_op("scan_tests::clipped_backward", mutates_args=())
def clipped_backward(grad: torch.Tensor) -> torch.Tensor:
    return grad.clamp(-0.1, 0.1)


clipped_backward.register_fake(torch.empty_like)


class ClippedByAnOperator(Clipped):
    @staticmethod
    def backward(ctx, grad):
        return clipped_backward(grad)


def test_an_operators_name_does_not_make_it_linear(target):
    weight = learn(4, 4)

    def step(h, x):
        return torch.tanh(h @ ClippedByAnOperator.apply(weight) + x), h

    check(step, learn(3, 4), learn(5, 3, 4), [weight])
