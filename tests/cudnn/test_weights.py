"""Where a layer's weights lie on a GPU, and all that must keep working when they lie there."""

import copy
import io
import pickle
from unittest import mock

import pytest
import torch
from cases import Case, assert_same, cases, with_gradients
from hypothesis import given
from torch import nn

import torch_cudnnrnn as cr
from torch_cudnnrnn._cudnn import flattening, race, runtime


def storages(tensors):
    return len({tensor.untyped_storage().data_ptr() for tensor in tensors})


def copies_weights(layer, case):
    """The driver gathers them with copies, and makes no other for a plain full batch."""
    weight = next(layer.parameters())
    x = case.inputs(weight.device, weight.dtype)[0]
    layer(x)
    with torch.profiler.profile(record_shapes=True) as found:
        torch.autograd.grad(output := layer(x)[0], weight, torch.ones_like(output))
    elements = {weight.numel() for weight in layer.parameters() if weight.dim() == 2}
    return any(
        event.name == "aten::_foreach_copy_"
        or (event.name == "aten::copy_" and torch.Size(event.input_shapes[0]).numel() in elements)
        for event in found.events()
    )


PLACINGS = {
    "to": lambda case, device: case.layer(device=device),
    "half": lambda case, device: case.layer(device=device).half(),
    "converted": lambda case, device: cr.convert(case.layer(nn, device)),
    "to_empty": lambda case, device: case.layer(device="meta").to_empty(device=device),
    "by its parent": lambda case, device: nn.Sequential(case.layer()).to(device, torch.float32)[0],
}


@pytest.mark.parametrize("placing", PLACINGS)
@pytest.mark.parametrize("options", [{}, {"dropout": 0.5}, {"bias": False}])
def test_a_layer_on_the_device_copies_no_weights(cudnn_device, placing, options):
    case = Case("gru", hidden=32, steps=5, batch=7, **options)
    layer = PLACINGS[placing](case, cudnn_device)
    for training in True, False:
        assert not copies_weights(layer.train(training), case)
    assert copies_weights(copy.deepcopy(layer), case)


def test_a_layer_made_on_the_device_copies_no_weights(cudnn_device):
    assert not copies_weights(cr.LSTM(5, 6, 2, device=cudnn_device), Case(steps=5, batch=7))


def _through_safetensors(layer, other, folder):
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_model(layer, folder / "weights")
    safetensors.load_model(other, folder / "weights")
    return other


def _through_torch_save(layer, other, folder):
    torch.save(layer.state_dict(), folder / "weights")
    other.load_state_dict(torch.load(folder / "weights"), assign=True)
    return other


def _through_export(layer, other, folder):
    x, file = Case().inputs(layer.weight_hh_l0.device, torch.float32)[0].detach(), io.BytesIO()
    torch.export.save(torch.export.export(layer, (x,)), file)
    other.load_state_dict(torch.export.load(file).state_dict)
    return other


@pytest.mark.filterwarnings("ignore:No complete tensor")  # Export says so of torch.nn's too.
@pytest.mark.parametrize("hidden", [6, 8, 2], ids=["misaligned", "aligned", "tiny"])
@pytest.mark.parametrize(
    "store",
    [
        _through_safetensors,
        _through_torch_save,
        _through_export,
        lambda layer, *_: pickle.loads(pickle.dumps(layer)),
        lambda layer, *_: copy.deepcopy(layer),
    ],
)
def test_flat_weights_are_stored_whole(cudnn_device, tmp_path, store, hidden):
    case = Case("gru" if hidden > 2 else "rnn_tanh", hidden=hidden)
    layer, other = (
        case.layer(device=cudnn_device, dtype=torch.float32).requires_grad_() for _ in range(2)
    )
    other.reset_parameters()
    assert_same(case.run(store(layer, other, tmp_path)), case.run(layer), 1e-6)
    assert hidden == 2 or not copies_weights(layer, Case("gru", steps=5, batch=7))


@pytest.mark.parametrize("history", ["parametrized", "saved whole"])
def test_safetensors_takes_misaligned_weights(cudnn_device, tmp_path, history):
    def made():
        layer = Case("gru").layer(device=cudnn_device, dtype=torch.float32)
        if history == "parametrized":
            return nn.utils.parametrizations.spectral_norm(layer, "weight_hh_l0")
        torch.save(layer, tmp_path / "whole")
        return torch.load(tmp_path / "whole", weights_only=False)

    first, second = nn.Sequential(made()), nn.Sequential(made())
    second[0].bias_hh_l1.data.zero_()
    _through_safetensors(first, second, tmp_path)
    assert_same(first.state_dict(), second.state_dict(), 0)


def test_assigned_weights_are_flat_and_aligned_as_inductor_assumes(cudnn_device):
    case = Case("gru", steps=5, batch=7)
    source, layer = (case.layer(device=d, dtype=torch.float32) for d in (cudnn_device, "meta"))
    layer.load_state_dict(source.state_dict(), assign=True)
    assert all(weight.untyped_storage().data_ptr() % 16 == 0 for weight in layer.parameters())
    assert not copies_weights(layer, case)
    assert_same(case.run(layer), case.run(source), 1e-6)


def test_a_state_dict_still_aliases_the_weights(cudnn_device):
    layer = Case("gru", hidden=6).layer(device=cudnn_device, dtype=torch.float32)
    for weight in layer.state_dict().values():
        weight.fill_(3)
    assert all((weight == 3).all() for weight in layer.parameters())


def _doubled_in_place(layer):
    with torch.no_grad():
        for weight in layer.parameters():
            weight.mul_(2)
    torch.cuda.synchronize()


def test_cuda_weights_are_shared_with_another_process(gpu):
    layer = Case("gru", hidden=6).layer(device=gpu, dtype=torch.float32)
    expected = [2 * weight.detach() for weight in layer.parameters()]
    torch.cuda.synchronize()
    context = torch.multiprocessing.get_context("spawn")
    process = context.Process(target=_doubled_in_place, args=(layer,))
    process.start()
    process.join()
    assert_same([weight.detach() for weight in layer.parameters()], expected, 0)


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_without_our_library_the_weights_lie_as_torch_lays_them(on_stand_in, dropout):
    def as_on_a_gpu(layer):
        weights = [*layer.parameters()][::-1]
        if not weights[0].is_meta:
            nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(weights), weights)

    def gru(x, h, weights, *options):
        ends = [weight.storage_offset() + weight.numel() for weight in weights]
        assert storages(weights) == 1
        assert ends[1:] == [weight.storage_offset() for weight in weights[:-1]]
        return stock(x, h, weights, *options)

    case, stock = Case("gru", dropout=dropout), torch.gru
    expected = case.expected()
    with (
        mock.patch.object(runtime, "load_failure", lambda: "it is absent"),
        mock.patch.object(nn.RNNBase, "flatten_parameters", as_on_a_gpu),
        mock.patch.object(torch, "gru", gru),
        pytest.warns(UserWarning, match="it is absent"),
    ):
        assert_same(case.run(case.layer()), expected)
        layer = case.layer(dtype=torch.float32)
        with mock.patch.object(race, "CALLS_BEFORE_ROUND", (1, 2)):
            layer.eval()(case.inputs(dtype=torch.float32)[0])
        with torch.autocast("cpu", torch.bfloat16):
            assert layer(case.inputs(dtype=torch.float32)[0])[0].dtype == torch.bfloat16


@given(case=cases(small=True))
def test_flattening_changes_no_result(cudnn_device, case):
    layer = case.layer(device=cudnn_device)
    layer.flatten_parameters()
    assert_same(case.run(layer), case.expected(cudnn_device))


def test_flattening_keeps_the_parameters_and_moves_them_once(cudnn_device):
    layer = copy.deepcopy(Case().layer(device=cudnn_device))
    before, values = list(layer.parameters()), copy.deepcopy(layer.state_dict())
    with torch.inference_mode():
        layer.flatten_parameters()
    addresses = [weight.data_ptr() for weight in before]
    layer.flatten_parameters()
    assert [id(weight) for weight in layer.parameters()] == [*map(id, before)]
    assert [weight.data_ptr() for weight in before] == addresses
    assert not copies_weights(layer, Case(steps=5, batch=7))
    assert_same(layer.state_dict(), values, 0)
    assert_same(Case().run(layer), Case().expected())

    layer.weight_hh_l1 = nn.Parameter(layer.weight_hh_l1.detach().clone())
    layer.flatten_parameters()
    assert not copies_weights(layer, Case(steps=5, batch=7))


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


def test_weights_that_are_only_neighbours_are_flattened(on_stand_in):
    layer = cr.LSTM(4, 4)
    pool, start = nn.utils.parameters_to_vector(layer.parameters()).detach().numpy(), 0
    for weight in layer.parameters():
        weight.data = torch.from_numpy(pool[start : (start := start + weight.numel())]).view_as(
            weight
        )
    with mock.patch.object(flattening, "_owns_its_memory", return_value=True):
        layer.flatten_parameters()
    assert layer.weight_ih_l0.data_ptr() != pool.ctypes.data
