"""cuDNN clips c where it reads it, and we where we make it. The results must be ours."""

import dataclasses
from unittest import mock

import pytest
import stand_in
import torch
from cases import Case, assert_same, cases, flat, on_reference, with_gradients
from hypothesis import given
from hypothesis import strategies as st

import torch_cudnnrnn as cr
from torch_cudnnrnn._cudnn import runtime

BOUNDS = [(-0.4, 0.3), (0.0, 0.2), (0.1, 0.5), (-9.0, 9.0)]


@pytest.mark.filterwarnings("ignore:.*zeros that a reset leaves")
@given(case=cases(small=True), clip=st.sampled_from(BOUNDS), clamped=st.booleans())
def test_any_bounds_and_initial_state(cudnn_device, case, clip, clamped):
    case = dataclasses.replace(case, cell="lstm", clip=clip)
    layer, inputs = case.layer(device=cudnn_device), case.inputs(cudnn_device)
    for memory in inputs[2:] if clamped else ():
        memory.detach().clamp_(*clip)

    def run():
        torch.manual_seed(0)
        return with_gradients(case.call(layer, *inputs), [*inputs, *layer.parameters()])

    found = run()
    with on_reference():
        assert_same(found, run())


def test_a_carried_state_needs_one_cudnn_call(on_stand_in):
    layer, x = cr.LSTM(3, 4, 2, cell_clip=0.05), torch.randn(5, 2, 3)
    state = [tensor.detach() for tensor in layer(x)[1]]
    assert state[1].abs().max() == 0.05
    stand_in.reset_counters()
    found = with_gradients(flat(layer(x, state)), [*layer.parameters()])
    assert (stand_in.get("training_forwards"), stand_in.get("backward_data_calls")) == (1, 1)
    with on_reference():
        assert_same(found, with_gradients(flat(layer(x, state)), [*layer.parameters()]), 1e-5)


@pytest.mark.parametrize("scale", [0.1, 1])
def test_compiled(cudnn_device, fresh_compiler, scale):
    case = Case(clip=(-0.4, 0.3))
    layer, inputs = case.layer(device=cudnn_device), case.inputs(cudnn_device)
    inputs[2].detach().tanh_().mul_(scale)

    def run(layer):
        return with_gradients(case.call(layer, *inputs), [*inputs, *layer.parameters()])

    found = run(torch.compile(layer, fullgraph=True, backend="aot_eager"))
    with on_reference():
        assert_same(found, run(layer))


def test_a_graph_holds_for_any_initial_state(on_stand_in):
    case = Case(clip=(-9, 9))
    case.run(layer := case.layer())
    with (
        mock.patch.object(runtime, "capturing_graph", return_value=True),
        mock.patch.object(runtime, "download", side_effect=AssertionError),
    ):
        assert "first step apart" in cr.explain(layer, case.inputs()[0], case.inputs()[1:])
        assert_same(case.run(layer), case.expected())
