"""Who owns the reserve space, and which gradients are computed."""

import itertools

import numpy as np
import pytest
import torch
from cases import CELLS, COMPILERS, SAMPLES, Case, Model, assert_same, flat
from operators import Recorder
from oracle import stretch_by_stretch
from torch import nn
from torch.nn.utils.rnn import PackedSequence


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, "frozen"])
def test_no_reserve_is_made_without_gradients(device, mode):
    layer, x = Case().layer(device=device), Case().inputs(device)[0].detach()
    layer.requires_grad_(mode != "frozen")
    with torch.enable_grad() if mode == "frozen" else mode(), Recorder() as recorder:
        layer(x)
    assert recorder.names() == ["rnn"]


def test_the_reserve_is_saved_in_ctx_and_freed_by_backward(device):
    with Recorder() as recorder:
        output = Case().layer(device=device)(Case().inputs(device)[0])[0]
    reserve = recorder.calls[0][1][-2]
    assert reserve.data_ptr() in [
        t.data_ptr() for t in output.grad_fn.saved_tensors if t is not None
    ]
    output.sum().backward()
    with pytest.raises(RuntimeError, match="second time"):
        output.sum().backward()


@pytest.mark.parametrize("wanted", list(itertools.product([False, True], repeat=3))[1:])
@pytest.mark.parametrize("name", SAMPLES)
def test_only_wanted_gradients_are_computed(device, name, wanted):
    case = SAMPLES[name]
    layer, (x, *states) = case.layer(device=device), case.inputs(device)
    groups = [[x], states, list(layer.parameters())]
    everything = [tensor for group in groups for tensor in group]
    expected = torch.autograd.grad(case.call(layer, x, *states)[0].sum(), everything)
    for group, want in zip(groups, wanted, strict=True):
        for tensor in group:
            tensor.requires_grad_(want)
    leaves = [tensor for tensor in everything if tensor.requires_grad]
    if not leaves:
        pytest.skip("this sample has no initial states")
    with Recorder() as recorder:
        found = torch.autograd.grad(case.call(layer, x, *states)[0].sum(), leaves)
    assert len(recorder.calls[-1][1]) == len(leaves)
    assert_same(found, [g for g, t in zip(expected, everything, strict=True) if t.requires_grad])


@pytest.mark.parametrize("cell", CELLS)
def test_many_calls_before_one_backward_accumulate(device, cell):
    case = Case(cell, steps=9, bidirectional=False)
    ours, theirs = case.layer(device=device), case.layer(nn)
    for layer, x in ((ours, case.inputs(device)[0]), (theirs, case.inputs()[0])):
        state, loss = None, 0
        for chunk in x.split([3, 3, 1, 2]):
            output, state = layer(chunk, state)
            loss = loss + output.square().sum() + layer(2 * chunk)[0].sum()
        loss.backward()
    assert_same([w.grad for w in ours.parameters()], [w.grad for w in theirs.parameters()])


@pytest.mark.parametrize("name", SAMPLES)
def test_a_retained_graph_repeats_exactly(device, name):
    case = SAMPLES[name]
    layer, inputs = case.layer(device=device), case.inputs(device)
    loss = sum(result.square().sum() for result in case.call(layer, *inputs))
    leaves = [*inputs, *layer.parameters()]
    first = torch.autograd.grad(loss, leaves, retain_graph=True)
    assert_same(torch.autograd.grad(loss, leaves, retain_graph=True), first, 0)
    assert_same(torch.autograd.grad(loss, leaves), first, 0)


def test_create_graph_keeps_the_native_backward(device):
    x = Case().inputs(device)[0]
    with Recorder() as recorder:
        torch.autograd.grad(Case().layer(device=device)(x)[0].sum(), x, create_graph=True)
    assert recorder.names() == ["rnn_forward", "rnn_backward"]


@pytest.mark.parametrize("case", [*SAMPLES.values(), Case("rnn_relu", batch_first=True)])
def test_the_engine_lets_the_output_be_changed_in_place(case):
    layer, inputs = case.layer(), case.inputs()
    in_place, copied = (
        torch.autograd.grad(
            change(case.call(layer, *inputs)[0]).sum(), [*inputs, *layer.parameters()]
        )
        for change in (lambda y: y.add_(0.1).relu_(), lambda y: (y + 0.1).relu())
    )
    assert_same(in_place, copied, 0)


def test_cudnn_reads_the_output_so_a_change_is_caught(cudnn_device):
    layer, x = Case().layer(device=cudnn_device), Case().inputs(cudnn_device)[0]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        layer(x)[0].relu_().sum().backward()


@pytest.mark.parametrize("route", ["eager", *COMPILERS, "exported", "func", "second order"])
@pytest.mark.parametrize("name", ["lengths", "resets"])
def test_buffers_refilled_before_backward(device, fresh_compiler, name, route):
    case = SAMPLES["gru-lengths-resets"]
    model, (x,), keywords = Model(case.layer(device=device)), case.inputs(device), case.keywords()
    buffer = keywords[name].numpy()
    if route in ("aot_eager", "inductor"):
        model = torch.compile(model, fullgraph=True, backend=route)
    if route == "exported":
        model = torch.export.export(model, (x,), keywords).module()

    def gradient(output, refill):
        if route == "func":
            pull_back = torch.func.vjp(lambda x: output(x).sum(), x)[1]
            refill()
            return pull_back(x.new_ones(()))
        loss = output(x).sum()
        if route == "second order":
            loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        refill()
        return torch.autograd.grad(loss, x)

    theirs, zeros = case.layer(nn), [torch.zeros(4, 3, 6, dtype=torch.float64)]
    assert_same(
        gradient(lambda x: model(x, **keywords)[0], lambda: buffer.fill(1)),
        gradient(lambda x: stretch_by_stretch(case, theirs, x.cpu(), zeros)[0], lambda: None),
    )


def test_batch_sizes_refilled_before_backward(device):
    rows, grads = torch.randn(6, 5, dtype=torch.float64, requires_grad=True), []
    for layer in Case().layer(device=device), Case().layer(nn):
        sizes = np.array([3, 2, 1])
        output = layer(PackedSequence(rows.to(layer.weight_hh_l0), torch.from_numpy(sizes)))[0]
        sizes[:] = 2
        grads.append(torch.autograd.grad(output.data.sum(), rows))
    assert_same(*grads)


def test_final_states_may_be_changed_in_place(device):
    layer, x = Case().layer(device=device), Case().inputs(device)[0]
    in_place, copied = (
        sum(f(s).sum() for s in flat(layer(x))[1:]) for f in (torch.relu_, torch.relu)
    )
    assert_same(torch.autograd.grad(in_place, x), torch.autograd.grad(copied, x))
