"""LSTMCell, GRUCell and RNNCell, against torch.nn's."""

import copy
import pickle

import pytest
import torch
from cases import (
    CELLS,
    LAYOUTS,
    as_list,
    assert_near_exact,
    assert_same,
    make_cell,
    plans,
    relaid,
    threaded,
    with_gradients,
)
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import torch_cudnnrnn as cr

each_cell = pytest.mark.parametrize("cell", CELLS)


def decode(module, x, state=None):
    for step in x:
        state = module(step, state)
    return as_list(state)


@given(
    cell=st.sampled_from(CELLS),
    sizes=st.tuples(*[st.sampled_from([1, 2, 5, 16, 33, 70, 300])] * 2),
    batch=st.sampled_from([(), (0,), (1,), (3,), (7,), (16,), (40,)]),
    flags=st.tuples(st.booleans(), st.booleans()),
    wanted=st.lists(st.booleans(), min_size=7, max_size=7).filter(lambda w: any(w[-2:])),
    layout=st.sampled_from(LAYOUTS),
    plan=plans,
)
def test_results_and_gradients(isa, cell, sizes, batch, flags, wanted, layout, plan):
    (bias, has_hx), outcomes = flags, []
    for package in cr, nn:
        module = make_cell(cell, *sizes, package=package, bias=bias)
        shapes = [(3, *batch, sizes[0])] + [(*batch, sizes[1])] * has_hx * (1 + (cell == "lstm"))
        x, *states = (relaid(torch.randn(shape, dtype=torch.float64), layout) for shape in shapes)
        tensors = [x, *states, *module.parameters()]
        for tensor, want in zip(tensors[::-1], wanted[::-1], strict=False):
            tensor.requires_grad_(want).data = relaid(tensor.data, layout)
        hx = tuple(states) if len(states) == 2 else (states or [None])[0]
        with threaded(*plan):
            outcomes.append(
                with_gradients(decode(module, x, hx), [t for t in tensors if t.requires_grad])
            )
            with torch.inference_mode():
                outcomes[-1] += decode(module, x, hx)
    assert_same(*outcomes)


@each_cell
def test_looks_like_torchs_cell_and_runs_on_the_engine(cell):
    ours, theirs = (make_cell(cell, 3, 4, package=package) for package in (cr, nn))
    assert isinstance(ours, type(theirs)) and repr(ours) == repr(theirs)
    assert_same(ours.state_dict(), theirs.state_dict(), 0)
    for twin in ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)):
        assert "Step" in type(as_list(twin(torch.ones(2, 3).double()))[0].grad_fn).__name__


@each_cell
def test_on_any_device(device, cell):
    x = torch.randn(3, 2, 3, dtype=torch.float64)
    ours, theirs = make_cell(cell, 3, 4).to(device), make_cell(cell, 3, 4, package=nn)
    assert_same(
        *(
            with_gradients(decode(m, x.to(m.weight_hh)), list(m.parameters()))
            for m in (ours, theirs)
        )
    )


@each_cell
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_narrower_dtypes(cell, dtype):
    ours, x = make_cell(cell, 20, 33).to(dtype), torch.randn(5, 20).to(dtype)
    exact = cr.revert(copy.deepcopy(ours)).double()
    found = with_gradients(as_list(ours(x)), list(ours.parameters()))
    expected = with_gradients(as_list(exact(x.double())), list(exact.parameters()))
    assert_near_exact(found, dtype, expected, 8 * torch.finfo(dtype).eps)


def penalty(f, x, parameters):
    (slope,) = torch.autograd.grad(f(x).sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), parameters, materialize_grads=True)


def jacobian_penalty(f, x, parameters):
    jacobian = torch.autograd.functional.jacobian(f, x, create_graph=True, vectorize=True)
    return torch.autograd.grad(jacobian.square().sum(), parameters, materialize_grads=True)


def dual(f, x, parameters):
    with torch.no_grad(), forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent


def frozen_with_the_input_changed(f, x, parameters):
    for parameter in parameters:
        parameter.requires_grad_(False)
    y = x * 2
    y += f(y)[:, :3]
    return torch.autograd.grad(y.sum(), x)


USES = {
    "jacobian": lambda f, x, _: torch.autograd.functional.jacobian(f, x, vectorize=True),
    "jacrev": lambda f, x, _: torch.func.jacrev(f)(x),
    "vmap_over_backward": lambda f, x, _: torch.vmap(
        lambda g, y=f(x): torch.autograd.grad(y, x, g)  # noqa: B008
    )(torch.ones(3, 2, 4, dtype=x.dtype)),
    "checkpoint": lambda f, x, p: torch.autograd.grad(
        checkpoint(f, x, use_reentrant=False).sum(), p
    ),
    "compile": lambda f, x, p: with_gradients(
        [torch.compile(f, fullgraph=True, backend="aot_eager")(x)], p
    ),
} | {use.__name__: use for use in (penalty, jacobian_penalty, dual, frozen_with_the_input_changed)}


@each_cell
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_the_rest_of_torch(fresh_compiler, cell, use):
    def run(module):
        x = torch.linspace(-2, 2, 18, dtype=torch.float64).view(3, 2, 3).requires_grad_()
        return use(lambda x: decode(module, x)[0], x, list(module.parameters()))

    expected = run(make_cell(cell, 3, 4, package=nn))
    assert_same(run(make_cell(cell, 3, 4)), expected)
    with cr.accelerate():
        assert_same(run(make_cell(cell, 3, 4, package=nn)), expected)


@each_cell
def test_autocast_gives_torchs_dtypes_and_values(cell):
    x = torch.randn(3, 2, 3)
    with torch.autocast("cpu"):
        ours, theirs = (decode(make_cell(cell, 3, 4, package=p).float(), x) for p in (cr, nn))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_a_changed_weight_takes_effect_at_once():
    ours, theirs = (make_cell("gru", 3, 4, package=package) for package in (cr, nn))
    x = torch.ones(2, 2, 3, dtype=torch.float64)
    for module in ours, theirs:
        decode(module, x)
        module.weight_ih.data.mul_(2)
        weight = module.weight_hh
        del module.weight_hh
        module.weight_hh = weight.cos()
    assert_same(decode(ours, x), decode(theirs, x))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(2, 2, 3),), "Expected input to be 1D or 2D, got 3D"),
        ((torch.ones(2, 5),), "input_size. Expected 3, got 5"),
        ((torch.ones(2, 3).double(),), "weight_ih: expected dtype float64, got float32"),
        ((torch.ones(2, 3).long(),), "input: expected a floating-point dtype"),
        (
            (torch.ones(2, 3), (torch.ones(1, 4),) * 2),
            r"hx\[0\]: expected shape \[2, 4\], got \[1, 4\]",
        ),
        ((torch.ones(2, 3), (torch.ones(2, 4), torch.ones(2, 5))), r"hx\[1\]: expected shape"),
        ((torch.ones(2, 3), (torch.ones(2, 4), None)), "hx: expected a pair of tensors"),
        (([1.0, 2.0, 3.0],), "input: expected a Tensor, got list"),
    ],
)
def test_bad_calls(arguments, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        cr.LSTMCell(3, 4)(*arguments)


def test_an_error_names_the_shapes_of_an_unbatched_call():
    with pytest.raises(RuntimeError, match=r"hx\[0\]: expected shape \[3\], got \[2, 3\]"):
        cr.LSTMCell(5, 3)(torch.zeros(5), (torch.zeros(2, 3), torch.zeros(2, 3)))
    with pytest.raises(RuntimeError, match=r"input: expected shape \[5\], got \[4\]"):
        cr.GRUCell(5, 3)(torch.zeros(4))
