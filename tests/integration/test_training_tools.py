"""Autocast, checkpointing, saved-tensor hooks and the FLOP counter."""

import dataclasses

import pytest
import torch
import torch._inductor.config
from cases import SAMPLES, Case, Model, assert_same, model_arguments, run_model, with_gradients
from torch import nn
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

each_sample = pytest.mark.parametrize("case", SAMPLES.values(), ids=SAMPLES)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *[(name, backend) for name in SAMPLES for backend in (None, "aot_eager")],
        pytest.param("lstm", "inductor", marks=pytest.mark.slow),
    ],
)
def test_autocast(device, fresh_compiler, name, backend, dtype):
    case = SAMPLES[name]
    model = Model(case.layer(device=device, dtype=torch.float32))
    arguments = model_arguments(case, device, torch.float32)
    with torch.autocast(device, dtype):
        results = (torch.compile(model, fullgraph=True, backend=backend) if backend else model)(
            **arguments
        )
    found = with_gradients(
        results, [*(t for t in arguments.values() if t.requires_grad), *model.parameters()]
    )
    assert [t.dtype for t in found] == [dtype] * len(results) + [torch.float32] * (
        len(found) - len(results)
    )
    assert_same([t.float() for t in found], run_model(model, arguments), 8 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize("hidden", [6, 160])
def test_per_sample_gradients_under_autocast(cell, hidden):
    layer = Case(cell, hidden=hidden).layer(dtype=torch.float32)
    weights, xs = dict(layer.named_parameters()), torch.randn(3, 6, 2, 5)

    def loss(weights, x):
        return torch.func.functional_call(layer, weights, (x,))[0].float().sum()

    of_sample = torch.func.grad(loss, (0, 1))
    with torch.autocast("cpu"):
        found = torch.vmap(of_sample, (None, 0))(weights, xs)
        expected = [of_sample(weights, x) for x in xs]
    assert_same(found, tree_map(lambda *samples: torch.stack(samples), *expected), 1e-4)


def test_autocast_takes_a_half_input_and_leaves_float64_alone():
    x = Case().inputs()[0]
    with torch.autocast("cpu"):
        assert Case().layer(dtype=torch.float32)(x.bfloat16())[0].dtype == torch.bfloat16
        assert Case().layer()(x)[0].dtype == torch.float64


@each_sample
@pytest.mark.parametrize("mode", ["reentrant", "non-reentrant", "compiled"])
def test_checkpointing_with_dropout(device, fresh_compiler, case, mode):
    case = dataclasses.replace(case, dropout=0.4)
    keywords = case.keywords(device)

    def gradients(wrap):
        model, inputs = Model(case.layer(device=device)), case.inputs(device)
        torch.manual_seed(1)
        results = wrap(lambda *tensors: model(*tensors, **keywords))(*inputs)
        sum(result.sin().sum() for result in results).backward()
        return [tensor.grad for tensor in (*inputs, *model.parameters())]

    def checkpointed(f):
        def run(*tensors):
            return checkpoint(f, *tensors, use_reentrant=mode == "reentrant")

        return (
            torch.compile(run, fullgraph=True, backend="aot_eager") if mode == "compiled" else run
        )

    with torch._inductor.config.patch(fallback_random=True):  # else a GPU's masks are not eager's
        assert_same(gradients(checkpointed), gradients(lambda f: f))


def test_a_compiled_checkpoint_replays_its_own_masks(device, fresh_compiler):
    """Without biases a relu layer is homogeneous, so x . gradient is the value, under one mask."""
    case = Case("rnn_relu", bias=False, dropout=0.4, has_hx=False)
    layer, (x,) = case.layer(device=device), case.inputs(device)
    run = torch.compile(
        lambda x: checkpoint(layer, x, use_reentrant=False)[0], fullgraph=True, backend="aot_eager"
    )
    value = run(x).sum()
    assert_same((torch.autograd.grad(value, x)[0] * x).sum(), value)


@each_sample
@pytest.mark.parametrize(
    "hooks",
    [
        torch.autograd.graph.save_on_cpu,
        lambda: torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), torch.clone),
    ],
    ids=["save_on_cpu", "copies"],
)
def test_saved_tensor_hooks(device, case, hooks):
    with hooks():
        found = case.run(case.layer(device=device))
    assert_same(found, case.expected())


def count_flops(case, package, needs_input_grad=True):
    layer, (x, *states) = case.layer(*package), case.inputs()
    with FlopCounterMode(display=False) as counter:
        output = case.call(layer, x.requires_grad_(needs_input_grad), *states)[0]
        forward = counter.get_total_flops()
        output.sum().backward()
    return forward, counter.get_total_flops()


@pytest.mark.parametrize(
    "case", [Case("gru"), Case("rnn_tanh", batch_first=True), Case(proj=2), Case()]
)
@pytest.mark.parametrize("needs_input_grad", [True, False])
def test_flop_counter_agrees_with_torchs_unfused_layer(case, needs_input_grad):
    expected = count_flops(case, [nn], needs_input_grad)  # in float64 it is made of plain products
    assert count_flops(case, [], needs_input_grad) == expected
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        case.call(case.layer(), *case.inputs())
    assert counter.get_total_flops() == expected[0] > 0


def test_autocast_keeps_no_copies_of_the_weights():
    layer, state, saved = Case("gru").layer(dtype=torch.float32), None, set()
    shapes = {weight.shape for weight in layer.parameters()}

    def note(tensor):
        if tensor.shape in shapes:
            saved.add(tensor)
        return tensor

    with torch.autocast("cpu"), torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
        for step in torch.randn(10, 1, 3, 5):
            state = layer(step, state)[1]
    assert {tensor.data_ptr() for tensor in saved} == {w.data_ptr() for w in layer.parameters()}


def test_autocast_does_not_reach_higher_derivatives():
    layer, x = Case("gru").layer(dtype=torch.float32), Case().inputs(dtype=torch.float32)[0]
    found = []
    for enabled in False, True:
        (slope,) = torch.autograd.grad(layer(x)[0].sum(), x, create_graph=True)
        with torch.autocast("cpu", enabled=enabled):
            found.append(torch.autograd.grad(slope.square().sum(), x))
    assert_same(*found, 0)


def test_half_weights_do_not_narrow_the_other_half_dtypes_range():
    layer = Case("rnn_relu", input_size=1, hidden=1, layers=1, bias=False).layer(
        dtype=torch.float16
    )
    nn.init.constant_(layer.weight_ih_l0, 0.5)
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(torch.full((1, 1), 2.0**18))[0][0, 0] == 2**17
