"""Ragged calls as full batches, on cuDNN's persistent algorithms."""

import dataclasses
from unittest import mock

import pytest
import stand_in
import torch
from cases import Case, assert_near_exact, assert_same, cases, flat, on_reference, with_gradients
from hypothesis import given
from stand_in import ALL
from torch.utils.checkpoint import checkpoint

import torch_cudnnrnn as cr
from torch_cudnnrnn._cudnn import driver, heuristic, padded

LONG = {"steps": 40, "lengths": (40, 0, 17), "reset_rate": 0.1}
PADDED = "padded to one full batch"


@pytest.fixture
def at_any_size():
    with (
        mock.patch.object(padded, "LEAST_STEPS", 1),
        mock.patch.object(padded, "heuristic", mock.Mock(SMALL_H=heuristic.SMALL_H)),
        mock.patch.object(padded, "in_columns", wraps=padded.in_columns) as taken,
    ):
        yield taken


def test_any_lengths_and_resets(cudnn_device, at_any_size):
    @given(case=cases())
    def check(case):
        case = dataclasses.replace(case, proj=0, skip=False, clip=None, hidden=case.hidden % 9 + 1)
        case = dataclasses.replace(case, input_size=case.input_size % 17 + 1)
        assert_same(case.run(case.layer(device=cudnn_device)), case.expected(cudnn_device))

    check()
    assert at_any_size.call_count > 10


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 0.03), (torch.bfloat16, 0.25)]
)
@pytest.mark.parametrize("cell", ["lstm", "gru", "rnn_tanh"])
def test_small_layers_get_the_persistent_algorithm(cudnn_device, cell, dtype, tolerance):
    case = Case(cell, **LONG)
    case.run(layer := case.layer(device=cudnn_device, dtype=dtype))
    with mock.patch.object(driver, "forward", wraps=driver.forward) as forward:
        found = case.run(layer)
    used = [driver.NAMES[call.args[1].algorithm] for call in forward.call_args_list]
    assert used == [heuristic.SMALL_H] * 2
    assert_near_exact(found, dtype, case.expected(), tolerance)


@pytest.mark.parametrize(
    "case",
    [
        Case("rnn_relu", **LONG),
        Case(proj=2, **LONG),
        Case(hidden=129, layers=1, bidirectional=False, **LONG),
        Case(steps=31, lengths=(31, 1, 2)),
    ],
)
def test_other_calls_are_packed(on_stand_in, case):
    layer, inputs = case.layer(dtype=torch.float32), case.inputs(dtype=torch.float32)
    assert "packed sequences" in cr.explain(layer, inputs[0], **case.keywords())


def test_a_call_that_would_be_mostly_padding_is_packed(on_stand_in):
    layer, x, resets = cr.GRU(1, 1), torch.ones(400, 1, 1), torch.zeros(400, 1)
    resets[:10] = 1
    assert PADDED in cr.explain(layer, x, resets=resets)
    resets[:200] = 1
    assert PADDED not in cr.explain(layer, x, resets=resets)


def test_a_call_that_would_need_much_more_memory_is_packed(on_stand_in):
    x = torch.ones(40, 2, 1)
    with mock.patch.object(padded, "_MOST_EXTRA_BYTES", 1000):
        assert PADDED in cr.explain(cr.GRU(1, 1), x, lengths=[40, 2])
        assert PADDED not in cr.explain(cr.GRU(1, 1, bidirectional=True), x, lengths=[40, 2])


def test_gates_that_cannot_be_forced_rule_it_out_for_an_lstm(on_stand_in):
    stand_in.set(leaking_gates=ALL - 1)
    x = torch.ones(40, 2, 3)
    assert PADDED not in cr.explain(cr.LSTM(3, 4), x, lengths=[40, 2])
    assert PADDED in cr.explain(cr.GRU(3, 4), x, lengths=[40, 2])


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_nothing_leaks_from_padding_or_across_a_reset(cudnn_device, cell):
    case = Case(cell, steps=40, layers=1, bidirectional=False, has_hx=False)
    layer = case.layer(device=cudnn_device, dtype=torch.float32)
    (x,) = case.inputs(cudnn_device, torch.float32)
    options = {"lengths": [40, 5, 40], "resets": torch.arange(40)[:, None].expand(40, 3) == 20}
    x.detach()[5:, 1] = torch.nan
    found = with_gradients(flat(layer(x, **options)), [x, *layer.parameters()])
    with on_reference():
        assert_same(
            found, with_gradients(flat(layer(x, **options)), [x, *layer.parameters()]), 1e-4
        )
    x.detach()[19] = torch.nan
    assert_same(layer(x, **options)[0][20:], found[0][20:], 1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("extreme", ["bias", "weights"])
def test_nothing_outweighs_the_force_on_the_gates(cudnn_device, dtype, extreme):
    layer, x = cr.LSTM(3, 8).to(cudnn_device, dtype), torch.randn(33, 2, 3).to(cudnn_device, dtype)
    with torch.no_grad():
        if extreme == "bias":
            layer.bias_ih_l0[8:16] = -torch.inf
        else:
            layer.bias_ih_l0[:], layer.weight_hh_l0[8:16] = 3, -6e4
        assert_same(layer(x, lengths=[33, 5])[1][1][:, 1], layer(x[:5, 1])[1][1], 1e-2)


@pytest.mark.parametrize("changed", ["input", "output"])
@pytest.mark.parametrize("algorithm", ["auto", "standard"])
def test_padded_and_packed_calls_refuse_the_same_changes(cudnn_device, algorithm, changed):
    x = torch.ones(33, 2, 3, device=cudnn_device)
    output = cr.GRU(3, 4, device=cudnn_device, algorithm=algorithm)(x, lengths=[33, 7])[0]
    (x if changed == "input" else output).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        output.sum().backward()


def test_a_plan_from_inference_mode_serves_training(cudnn_device):
    case = Case(**LONG)
    layer = case.layer(device=cudnn_device, dtype=torch.float32)
    with torch.inference_mode():
        case.call(layer, *case.inputs(cudnn_device, torch.float32))
    assert_near_exact(case.run(layer), torch.float32, case.expected(), 1e-4)


def test_final_states_can_be_detached_in_place(cudnn_device):
    layer = cr.LSTM(3, 4, device=cudnn_device)
    for state in layer(torch.ones(40, 2, 3, device=cudnn_device), lengths=[40, 2])[1]:
        assert not state.detach_().requires_grad


@pytest.mark.parametrize("wrapper", ["compile", "checkpoint"])
def test_under_wrappers(cudnn_device, fresh_compiler, at_any_size, wrapper):
    case = Case(**LONG)
    layer = wrapped = case.layer(device=cudnn_device)
    if wrapper == "compile":
        wrapped = torch.compile(layer, fullgraph=True, backend="aot_eager")
    else:
        forward = layer.forward
        layer.forward = lambda *a, **k: checkpoint(forward, *a, use_reentrant=False, **k)
    assert_same(case.run(wrapped), case.expected())
    assert at_any_size.call_count == 2


def test_second_derivatives(cudnn_device, at_any_size):
    case = Case(steps=5, lengths=(5, 0, 2), reset_rate=0.3)
    layer, inputs = case.layer(device=cudnn_device), case.inputs(cudnn_device)

    def run():
        loss = sum(result.square().sum() for result in case.call(layer, *inputs))
        first = torch.autograd.grad(loss, inputs, create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), [*layer.parameters()])

    found = run()
    assert at_any_size.called
    with on_reference():
        assert_same(found, run())
