"""How much a call asks of the device."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
import stand_in
import torch
from cases import Case, assert_near_exact, assert_same, cases, flat, on_reference, with_gradients
from checks import cudnn_costs
from checks.cudnn_costs import Cost
from hypothesis import given
from torch import nn

import torch_cudnnrnn as cr

WEIGHTS, STATE = 17408, 1024  # bytes
EXPECTED = {
    "Inference": Cost(1, 0, 0, 0, 0),
    "Training": Cost(3, 2, 0, 0, 0),  # zeros for the weights' and the final states' gradients
    "Training, `bias=False`": Cost(3, 2, 0, 0, 0),
    "Training, a deep copy": Cost(3, 4, 2 * WEIGHTS, 0, 0),
    "Training, autocast": Cost(3, 15, 43520, 0, 0),  # casts alone
    "Training, compiled": Cost(3, 5, 148544, 0, 0),  # the reserve's used part, and the gradients
    "Training, dropout": Cost(6, 8, 2 * STATE + 4, 0, 0),  # the joined final states, and a number
    "Inference, dropout": Cost(2, 2, 2 * STATE, 0, 0),
    "Training, `cell_clip`": Cost(3, 7, 0, 1, 0),
    "Training, `lengths`, packed": Cost(3, 15, 57856, 0, 1),
    "Training, `lengths`, padded": Cost(6, 39, 150184, 0, 1),
    "Training, dropout, `lengths` on the device": Cost(6, 52, 199852, 1, 1),
    "Training, `resets`, padded": Cost(6, 49, 176120, 0, 1),
    "One step, `resets` on the device": Cost(1, 3, 2 * STATE, 0, 0),
}


@pytest.mark.parametrize("kind", cudnn_costs.kinds())
def test_the_counts(on_stand_in, fresh_compiler, kind):
    assert cudnn_costs.measure(cudnn_costs.kinds()[kind])[0] == EXPECTED[kind]


def test_an_eager_call_passes_through_no_python_kernel(on_stand_in):
    with torch.profiler.profile() as found:
        Case().run(layer := Case().layer())
        layer.requires_grad_(False)(Case().inputs()[0].detach())
    names = {event.name for event in found.events() if "torch_cudnnrnn::" in event.name}
    names.discard("torch_cudnnrnn::check")
    assert names == {"torch_cudnnrnn::cudnn_forward", "torch_cudnnrnn::cudnn_backward"}


def test_persist_dynamic_compiles_once_for_all_threads(on_stand_in):
    case = Case(batch=7, hidden=14)
    layer, x = case.layer(), case.inputs()[0]
    layer.algorithm = "persist_dynamic"
    output = layer(x)[0]
    assert stand_in.get("compilations") > 0
    stand_in.reset_counters()
    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(torch.autograd.grad, output.sum(), x).result()
    assert stand_in.get("compilations") == 0
    assert_same(found, torch.autograd.grad(case.layer(nn)(x)[0].sum(), x))


@given(case=cases(small=True, dropout=False))
def test_one_step_with_resets(cudnn_device, case):
    case = dataclasses.replace(case, steps=1, lengths=None, packed=False, reset_rate=0.5)
    with stand_in.as_if_on_device(torch.bool):
        found = case.run(case.layer(device=cudnn_device))
    assert_same(found, case.expected(cudnn_device))


def test_one_step_with_resets_in_half_precision(cudnn_device):
    case = Case(steps=1, reset_rate=0.5)
    found = case.run(case.layer(device=cudnn_device, dtype=torch.float16))
    assert_near_exact(found, torch.float16, case.expected(), 0.02)


def test_a_reset_of_one_step_discards_nan(cudnn_device):
    layer, x = cr.GRU(2, 2, device=cudnn_device), torch.ones(1, 2, 2, device=cudnn_device)
    resets = torch.ones(1, 2, dtype=torch.bool, device=cudnn_device)
    assert_same(layer(x, x * torch.nan, resets=resets), layer(x), 1e-6)


def test_lengths_and_resets_that_change_from_call_to_call(cudnn_device):
    """All forwards come first, so that some backwards find their plan and some do not."""
    case = Case(steps=6, batch=4)
    layer, (x, *states) = case.layer(device=cudnn_device), case.inputs(cudnn_device)
    lengths, resets = torch.randint(7, (12, 4)), torch.rand(12, 6, 4) < 0.2

    def run():
        buffer, results = torch.empty(4, dtype=torch.int64), []
        for i in range(24):
            buffer.copy_(lengths[i // 2])
            results += flat(
                layer(x, states, lengths=buffer, resets=resets[i // 2] if i % 2 else None)
            )
        return with_gradients(results, [x, *states, *layer.parameters()])

    found = run()
    with on_reference():
        assert_same(found, run())


def test_results_with_lengths_can_be_changed_in_place(cudnn_device):
    case = Case(lengths=(1, 4, 0))
    for result in case.call(case.layer(device=cudnn_device), *case.inputs(cudnn_device)):
        assert result.zero_().requires_grad and not result.any()
