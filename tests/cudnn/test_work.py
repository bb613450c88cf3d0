"""How much a call asks of the device, and where its weights lie."""

import copy
import dataclasses
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import stand_in
import torch
from cases import Case, assert_same, cases, flat, on_reference, with_gradients
from checks import cudnn_costs
from checks.cudnn_costs import Cost
from hypothesis import given
from torch import nn

import torch_cudnnrnn as cr
from torch_cudnnrnn._cudnn import block

WEIGHTS, STATE = 17408, 1024  # bytes
EXPECTED = {
    "Inference": Cost(1, 0, 0, 0, 0),
    "Training": Cost(3, 2, 0, 0, 0),  # zeros for the weights' and the final states' gradients
    "Inference, not flattened": Cost(1, 1, WEIGHTS, 0, 0),
    "Training, not flattened": Cost(3, 4, 2 * WEIGHTS, 0, 0),
    "Training, autocast": Cost(3, 15, 43520, 0, 0),  # casts alone
    "Training, compiled": Cost(3, 5, 148544, 0, 0),  # the reserve's used part, and the gradients
    "Training, dropout": Cost(6, 12, 36868, 0, 0),
    "Training, `lengths`": Cost(3, 15, 57856, 0, 1),
    "Training, dropout, `lengths` on the device": Cost(6, 39, 157956, 1, 1),
    "Training, `resets`": Cost(3, 20, 105888, 0, 1),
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


def storages(tensors):
    return len({tensor.untyped_storage().data_ptr() for tensor in tensors})


@given(case=cases(small=True))
def test_flattening_changes_no_result(cudnn_device, case):
    layer = case.layer(device=cudnn_device)
    layer.flatten_parameters()
    assert_same(case.run(layer), case.expected(cudnn_device))


def test_flattening_keeps_the_parameters_and_moves_them_once(cudnn_device):
    layer = Case().layer(device=cudnn_device)
    before, values = list(layer.parameters()), copy.deepcopy(layer.state_dict())
    with torch.inference_mode():
        layer.flatten_parameters()
    addresses = [weight.data_ptr() for weight in before]
    layer.flatten_parameters()
    assert [id(weight) for weight in layer.parameters()] == [*map(id, before)]
    assert [weight.data_ptr() for weight in before] == addresses
    assert storages(before) == 1
    assert_same(layer.state_dict(), values, 0)
    assert_same(Case().run(layer), Case().expected())

    layer.weight_hh_l1 = nn.Parameter(layer.weight_hh_l1.detach().clone())
    layer.flatten_parameters()
    assert storages(layer.parameters()) == 1


@pytest.mark.parametrize("change", ["data", "swap", "transpose"])
def test_a_change_after_flattening_is_seen(cudnn_device, change):
    case = Case("rnn_tanh", input_size=6, bidirectional=False)
    ours, theirs = case.layer(device=cudnn_device), case.layer(nn)
    ours.flatten_parameters()
    case.run(ours)
    for layer in (ours, theirs):
        if change == "data":
            layer.bias_hh_l1.data.mul_(3)
        elif change == "swap":
            layer.weight_ih_l1, layer.weight_hh_l1 = layer.weight_hh_l1, layer.weight_ih_l1
        else:
            layer.weight_hh_l0.data = layer.weight_hh_l0.data.t()
    assert_same(case.run(ours), case.run(theirs))


def test_what_follows_matrices_without_biases_is_not_read_as_biases(cudnn_device):
    case = Case(bias=False)
    layer = case.layer(device=cudnn_device)
    vector = nn.utils.parameters_to_vector(layer.parameters()).detach()
    nn.utils.vector_to_parameters(torch.cat([vector, vector]), layer.parameters())
    assert_same(case.run(layer), case.expected())


@pytest.mark.parametrize("reason", ["tied", "sharded", "parametrized"])
def test_flattening_leaves_weights_that_others_rely_on(on_stand_in, reason):
    layer = Case(input_size=6, bidirectional=False).layer()
    if reason == "tied":
        layer.weight_hh_l1 = layer.weight_hh_l0
    elif reason == "sharded":
        vector = nn.utils.parameters_to_vector(layer.parameters()).detach()
        nn.utils.vector_to_parameters(torch.cat([vector, vector]), layer.parameters())
    elif reason == "parametrized":
        nn.utils.parametrizations.weight_norm(layer, "weight_hh_l0")
    addresses = [weight.data_ptr() for weight in layer.parameters()]
    layer.flatten_parameters()
    assert [weight.data_ptr() for weight in layer.parameters()] == addresses


def test_flattening_does_nothing_on_the_cpu_engine():
    layer = Case().layer()
    layer.flatten_parameters()
    assert storages(layer.parameters()) == 16


def test_flattening_inside_a_compiled_or_transformed_forward(cudnn_device, fresh_compiler):
    class Model(cr.GRU):
        def forward(self, x):
            self.flatten_parameters()
            return super().forward(x)[0].sum()

    model = Model(2, 4, device=cudnn_device, dtype=torch.float64)
    x, weights = torch.ones(3, 1, 2).to(model.bias_ih_l0), dict(model.named_parameters())
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")(x)
    grads = torch.func.grad(lambda w: torch.func.functional_call(model, w, x))(weights)
    assert_same(
        [compiled, *grads.values()], [model(x), *torch.autograd.grad(model(x), [*weights.values()])]
    )


def test_gradients_that_are_views_accumulate_apart(cudnn_device):
    case = Case()
    ours, theirs = case.layer(device=cudnn_device), case.layer(nn)
    for layer in (ours, theirs):
        for _ in range(2):
            layer(case.inputs(layer.bias_ih_l0.device)[0])[0].sum().backward()
            layer.bias_ih_l0.grad.mul_(2)
    assert storages(weight.grad for weight in ours.parameters()) == 1
    assert_same(*([weight.grad for weight in layer.parameters()] for layer in (ours, theirs)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "case", [Case(), Case(proj=2, dropout=0.5), Case(bias=False), Case(hidden=5)]
)
def test_autocast_rounds_the_weights_to_its_own_dtype(cudnn_device, dtype, case):
    layer = case.layer(device=cudnn_device, dtype=torch.float32)
    inputs = case.inputs(cudnn_device, torch.float32)
    torch.manual_seed(0)
    with torch.autocast(cudnn_device, dtype):
        results = case.call(layer, *inputs)
    found = with_gradients(results, list(layer.parameters()))
    assert [t.dtype for t in found] == [dtype] * 3 + [torch.float32] * (len(found) - 3)
    torch.manual_seed(0)
    results = case.call(layer.to(dtype), *(t.to(dtype) for t in inputs))
    expected = with_gradients(results, list(layer.parameters()))
    assert_same(found, [*expected[:3], *[grad.float() for grad in expected[3:]]], 1e-2)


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


def test_weights_that_are_only_neighbours_are_flattened(on_stand_in):
    layer = cr.LSTM(4, 4)
    pool, start = nn.utils.parameters_to_vector(layer.parameters()).detach().numpy(), 0
    for weight in layer.parameters():
        weight.data = torch.from_numpy(pool[start : (start := start + weight.numel())]).view_as(
            weight
        )
    with mock.patch.object(block, "_owns_its_memory", return_value=True):
        layer.flatten_parameters()
    assert storages(layer.parameters()) == 1
