"""Higher derivatives, forward mode and torch.func, against torch.nn wherever it can run them."""

import contextlib
import dataclasses
import functools
import threading

import pytest
import torch
from cases import SAMPLES, Case, assert_same, flat, on_reference
from operators import Recorder
from oracle import stretch_by_stretch
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vjp, vmap
from torch.utils.checkpoint import checkpoint

import torch_cudnnrnn as cr


def loss_of(f):
    return lambda *arguments: sum(result.sin().sum() for result in f(*arguments))


def stacked(tree):
    return torch.utils._pytree.tree_map(lambda t: torch.stack([t, t.cos(), -t]), tree)


def gradient_penalty(f, w, x):
    w, x = leaves(w, x)
    (slope,) = torch.autograd.grad(loss_of(f)(w, x), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), [x, *w.values()])


def dual_tensors(f, w, x):
    with torch.no_grad(), forward_ad.dual_level():
        return [forward_ad.unpack_dual(r).tangent for r in f(w, forward_ad.make_dual(x, x.cos()))]


def backward_through_vmap(f, w, x):
    w, xs = {name: t.clone().requires_grad_() for name, t in w.items()}, stacked(x).requires_grad_()
    return torch.autograd.grad(vmap(loss_of(f), (None, 0))(w, xs).sum(), [xs, *w.values()])


def batched_gradients(f, w, x):
    x = x.clone().requires_grad_()
    output = f(w, x)[0]
    return torch.autograd.grad(output, x, stacked(output.detach()), is_grads_batched=True)


def leaves(w, x):
    return {name: t.clone().requires_grad_() for name, t in w.items()}, x.clone().requires_grad_()


def jacobian_penalty(f, w, x):
    w, x = leaves(w, x)
    jacobians = torch.autograd.functional.jacobian(
        lambda x: tuple(r[-1] for r in f(w, x)), x, create_graph=True, vectorize=True
    )
    return torch.autograd.grad(sum(j.square().sum() for j in jacobians), [x, *w.values()])


def batched_weight_gradients_with_a_graph(f, w, x):
    w, x = leaves(w, x)
    output, inputs = f(w, x)[0], [x, *w.values()]
    grads = torch.autograd.grad(
        output, inputs, stacked(output), create_graph=True, is_grads_batched=True
    )
    return grads, torch.autograd.grad(sum(grad.square().sum() for grad in grads), inputs)


def vectorized_hessian_with_a_graph(f, w, x):
    scale = x[0, 0].clone().requires_grad_()
    found = torch.autograd.functional.hessian(
        scaled(f, w, x), scale, create_graph=True, vectorize=True
    )
    return found, torch.autograd.grad(found.square().sum(), scale)


def vectorized_forward_jacobian(f, w, x):
    return torch.autograd.functional.jacobian(
        scaled(f, w, x), x[0, 0], vectorize=True, strategy="forward-mode"
    )


def penalty_under_save_on_cpu(f, w, x):
    with torch.autograd.graph.save_on_cpu():
        return gradient_penalty(f, w, x), jacobian_penalty(f, w, x)


def tangent_of_a_gradient(f, w, x):
    x = x.clone().requires_grad_()
    loss, seed = loss_of(f)(w, x), x.detach().sum()
    with forward_ad.dual_level():
        (slope,) = torch.autograd.grad(loss, x, forward_ad.make_dual(seed, seed.cos()))
        (dual,) = torch.autograd.grad(loss_of(f)(w, forward_ad.make_dual(x, x.cos())), x)
        return [forward_ad.unpack_dual(grad).tangent for grad in (slope, dual)]


def vmap_over_one_backward(f, w, x):
    w = {name: t.clone().requires_grad_() for name, t in w.items()}
    output = f(w, x)[0]
    return vmap(lambda g: torch.autograd.grad(output, list(w.values()), g))(
        stacked(output.detach())
    )


def scaled(f, w, x):
    return lambda scale: loss_of(f)(w, x * scale)


TRANSFORMS = {
    "grad": lambda f, w, x: grad(loss_of(f), (0, 1))(w, x),
    "jvp": lambda f, w, x: jvp(f, (w, x), (w, x)),
    "jacrev": lambda f, w, x: jacrev(f, 1)(w, x),
    "jacrev_of_weights": lambda f, w, x: jacrev(lambda w: f(w, x)[1][-1])(w),
    "hessian": lambda f, w, x: hessian(scaled(f, w, x))(x[0, 0]),
    "rev_over_rev": lambda f, w, x: jacrev(jacrev(scaled(f, w, x)))(x[0, 0]),
    "rev_over_fwd": lambda f, w, x: jacrev(jacfwd(scaled(f, w, x)))(x[0, 0]),
    "fwd_over_fwd": lambda f, w, x: jacfwd(jacfwd(scaled(f, w, x)))(x[0, 0]),
    "third_order": lambda f, w, x: grad(grad(grad(scaled(f, w, x))))(x[0, 0, 0]),
    "jvp_of_pullback": lambda f, w, x: jvp(vjp(loss_of(f), w, x)[1], (x.sum(),), (x.mean(),)),
    "vmap_inputs": lambda f, w, x: vmap(f, (None, 2))(w, stacked(x).movedim(0, 2)),
    "vmap_twice": lambda f, w, x: vmap(vmap(f, (None, 0)), (None, 0))(w, stacked(stacked(x))),
    "vmap_weights": lambda f, w, x: vmap(f, (0, None))(stacked(w), x),
    "ensemble_gradients": lambda f, w, x: vmap(grad(loss_of(f)), (0, None))(stacked(w), x),
    "per_sample_gradients": lambda f, w, x: vmap(grad(loss_of(f)), (None, 0))(w, stacked(x)),
    "per_sample_input_gradients": lambda f, w, x: vmap(grad(loss_of(f), 1), (None, 0))(
        w, stacked(x)
    ),
} | {
    f.__name__: f
    for f in (
        gradient_penalty,
        dual_tensors,
        backward_through_vmap,
        batched_gradients,
        jacobian_penalty,
        batched_weight_gradients_with_a_graph,
        vectorized_hessian_with_a_graph,
        vectorized_forward_jacobian,
        penalty_under_save_on_cpu,
        tangent_of_a_gradient,
        vmap_over_one_backward,
    )
}


def functional(case, device):
    layer, keywords = case.layer(device=device), case.keywords(device)
    x, *states = (tensor.detach() for tensor in case.inputs(device))

    def f(weights, x):
        # States that depend on x, so that their derivatives count too.
        hx = [state * x.mean() for state in states]
        return flat(
            functional_call(
                layer, weights, (x, tuple(hx) if len(hx) == 2 else (hx or [None])[0]), keywords
            )
        )

    return f, {name: weight.detach() for name, weight in layer.named_parameters()}, x


def on_torch_nn(case):
    """As `functional`, sharing no code with the package."""
    layer, (x, *states) = case.layer(nn), (tensor.detach() for tensor in case.inputs())
    zeros = [torch.zeros_like(s) for s in dataclasses.replace(case, has_hx=True).inputs()[1:]]

    def f(weights, x):
        hx = [state * x.mean() for state in states] or zeros
        turned = (lambda t: t.transpose(0, 1)) if case.batch_first else (lambda t: t)
        output, *finals = stretch_by_stretch(case, layer, turned(x), hx, weights)
        return [turned(output), *finals]

    return f, {name: weight.detach() for name, weight in layer.named_parameters()}, x


# torch.nn's layers cannot be mapped over. These run natively, so the reference is independent.
MAPPED = ("vmap_inputs", "vmap_twice", "vmap_weights", "ensemble", "per_sample", "backward_through")


@functools.cache
def expected(case, name):
    if name.startswith(MAPPED):
        with on_reference():
            return TRANSFORMS[name](*functional(case, "cpu"))
    if name == "vectorized_forward_jacobian":  # torch.nn has no rule for the older vmap's tangents
        f, w, x = on_torch_nn(case)
        return jacfwd(scaled(f, w, x))(x[0, 0])
    return TRANSFORMS[name](*on_torch_nn(case))


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("case", SAMPLES.values(), ids=SAMPLES)
def test_transform(device, case, name):
    assert_same(TRANSFORMS[name](*functional(case, device)), expected(case, name))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_tangent_is_seen_beneath_other_transforms(mode):
    with mode():
        if not jvp(torch.sin, (torch.ones(()),), (torch.ones(()),))[1]:
            pytest.skip("this torch has no forward mode here for any operator")
    f, w, x = functional(SAMPLES["gru-lengths-resets"], "cpu")
    xs = stacked(x)
    expected = [
        jvp(on_torch_nn(SAMPLES["gru-lengths-resets"])[0], (w, x), (w, x))[1][0] for x in xs
    ]
    with mode():
        found = jvp(vmap(f, (None, 0)), (w, xs), (w, xs))[1][0]
    assert_same(found, torch.stack(expected))


def test_a_vectorized_jacobian_is_one_native_call():
    layer, x = Case().layer(), Case().inputs()[0]
    with Recorder() as recorder:
        torch.autograd.functional.jacobian(lambda x: layer(x)[0], x, vectorize=True)
    assert recorder.names().count("rnn_backward") == 1


@contextlib.contextmanager
def jvp_in_another_thread():
    inside, done = threading.Event(), threading.Event()

    def wait(x):
        inside.set()
        done.wait()
        return x

    thread = threading.Thread(target=jvp, args=(wait, (torch.ones(1),), (torch.ones(1),)))
    thread.start()
    inside.wait()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_a_jvp_in_another_thread_changes_nothing(device):
    layer, x = Case().layer(device=device), Case().inputs(device)[0]
    with jvp_in_another_thread(), Recorder() as recorder:
        layer(x)[0].sum().backward()
        with torch.no_grad():
            layer(x)
        vmap(lambda x: layer(x)[0])(stacked(x))
    assert recorder.names() == ["rnn_forward", "rnn_backward", "rnn", "rnn_forward"]

    theirs = torch.autograd.grad(Case().layer(nn)(x.cpu())[0].sum(), x)
    before = checkpoint(layer, x, use_reentrant=False)[0].sum()
    with jvp_in_another_thread():
        during = checkpoint(layer, x, use_reentrant=False)[0].sum()
        assert_same(torch.autograd.grad(before, x), theirs)
    assert_same(torch.autograd.grad(during, x), theirs)


@pytest.mark.parametrize(
    "name", ["per_sample_gradients", pytest.param("jvp", marks=pytest.mark.slow), "vmap_inputs"]
)
def test_transform_inside_a_full_graph(fresh_compiler, name):
    f, w, x = functional(SAMPLES["gru-lengths-resets"], "cpu")
    compiled = torch.compile(
        lambda w, x: TRANSFORMS[name](f, w, x), fullgraph=True, backend="aot_eager"
    )
    assert_same(compiled(w, x), TRANSFORMS[name](f, w, x))


def test_vmap_over_inputs_lengths_and_resets_is_one_call(device):
    layer, xs = cr.GRU(3, 4, device=device).double(), torch.randn(6, 5, 3, device=device).double()
    lengths, resets = torch.tensor([5, 0, 3, 1, 4, 2]), torch.rand(6, 5) < 0.3
    with Recorder() as recorder:
        found = vmap(lambda x, n, r: layer(x, lengths=n, resets=r)[0])(xs, lengths, resets)
    assert recorder.names() == ["rnn_forward"]
    assert_same(
        found, layer(xs.transpose(0, 1), lengths=lengths, resets=resets.t())[0].transpose(0, 1)
    )


def test_vmap_over_packed_data(device):
    layer = Case().layer(device=device)
    sizes, data = torch.tensor([3, 2, 2, 1]), torch.randn(4, 8, 5, device=device).double()

    def run(rows):
        output, (h, c) = layer(nn.utils.rnn.PackedSequence(rows, sizes))
        return output.data, h, c

    assert_same(vmap(run)(data), tuple(map(torch.stack, zip(*map(run, data), strict=True))))


def test_forward_mode_checks_its_input_too():
    layer, x = cr.GRU(3, 4), torch.randn(5, 2, 3)
    with pytest.raises(RuntimeError, match=r"lengths\[1\]"):
        jacfwd(lambda x: layer(x, lengths=[1, 6]))(x)
    with pytest.raises(RuntimeError, match="hx: expected shape"):
        jvp(lambda x: layer(x, torch.zeros(1, 1, 4)), (x,), (x,))
