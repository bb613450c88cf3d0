"""What only a GPU can show: streams, graph capture and several devices."""

import pytest
import torch
from cases import CELLS, SAMPLES, Case, assert_same, with_gradients

import torch_cudnnrnn as cr


def train_step(case, layer, inputs):
    return with_gradients(case.call(layer, *inputs), [*inputs, *layer.parameters()])


@pytest.mark.parametrize("cell", CELLS)
def test_work_follows_the_current_stream(gpu, cell):
    case = Case(cell)
    expected = train_step(case, case.layer(), case.inputs())
    with torch.cuda.stream(torch.cuda.Stream()):
        layer, inputs = case.layer(device=gpu), case.inputs(gpu)
        train_step(case, layer, inputs)  # loads the kernels, which would wait for the device
        x = inputs[0].detach().clone()
        inputs[0].detach().zero_()
        torch.cuda._sleep(10**8)  # work on any other stream would now read the zeros
        inputs[0].detach().copy_(x)
        found = [tensor.cpu() for tensor in train_step(case, layer, inputs)]
    assert_same(found, expected)


@pytest.mark.parametrize("cell", CELLS)
def test_a_full_batch_never_waits_for_the_device(gpu, cell):
    case = Case(cell)
    layer, inputs = case.layer(device=gpu), case.inputs(gpu)
    expected = train_step(case, layer, inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = train_step(case, layer, inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(found, expected)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("algorithm", ["auto", "autotune"])
def test_a_cuda_graph_replays_forward_and_backward(gpu, cell, algorithm):
    case, stream, graph = Case(cell), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        layer, inputs = case.layer(device=gpu, dtype=torch.float32), case.inputs(gpu, torch.float32)
        layer.algorithm = algorithm
        train_step(case, layer, inputs)
        with torch.cuda.graph(graph, stream=stream):
            captured = train_step(case, layer, inputs)
        for _ in range(2):
            for tensor in (*inputs, *layer.parameters()):
                tensor.detach().uniform_(-0.5, 0.5)
            graph.replay()
            assert_same(captured, train_step(case, layer, inputs), 1e-5)


@pytest.mark.parametrize("case", SAMPLES.values(), ids=SAMPLES)
def test_compiling_with_cuda_graphs(gpu, fresh_compiler, case):
    compiled = torch.compile(case.layer(device=gpu), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):  # warm-up, recording, replays
        torch.compiler.cudagraph_mark_step_begin()
        assert_same(case.run(compiled), case.expected())


def test_lengths_and_resets_may_be_on_either_device(gpu):
    case = SAMPLES["gru-lengths-resets"]
    expected = case.call(case.layer(), *case.inputs())
    for place, other in (("cpu", gpu), (gpu, "cpu")):
        keywords = {name: value.to(other) for name, value in case.keywords().items()}
        assert_same(list(case.layer(device=place)(*case.inputs(place), **keywords)), expected)


def test_a_device_that_is_not_current(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("there is only one GPU")
    assert_same(Case().run(Case().layer(device="cuda:1")), Case().expected())
    assert torch.cuda.current_device() == 0


def test_running_out_of_memory_raises_torchs_error(gpu):
    layer = Case("gru", input_size=1, hidden=1024, layers=64).layer(device=gpu)
    with pytest.raises(torch.OutOfMemoryError):
        layer(torch.zeros(1000, 1000, 1, dtype=torch.float64, device=gpu))
    assert_same(Case().run(Case().layer(device=gpu)), Case().expected())


def test_lengths_that_vary_from_call_to_call_without_a_wait(gpu):
    """The host runs ahead, so cuDNN must have taken its own copy of each call's lengths."""
    draws = torch.randint(1, 10, (40, 5)).tolist()
    batches = [
        Case(steps=9, batch=5, lengths=tuple(sorted(lengths)[::-1]), packed=i % 2 == 0)
        for i, lengths in enumerate(draws)
    ]
    layer, inputs = batches[0].layer(device=gpu), batches[0].inputs(gpu)
    train_step(batches[0], layer, inputs)
    torch.cuda._sleep(10**9)
    found = [train_step(case, layer, inputs) for case in batches]
    assert_same(found, [train_step(case, case.layer(), case.inputs()) for case in batches])


def test_one_step_with_resets_on_the_device_can_be_captured(gpu):
    case, stream, graph = Case(steps=1), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream), torch.no_grad():
        layer, (x, *states) = case.layer(device=gpu), case.inputs(gpu)
        resets = torch.zeros(1, 3, dtype=torch.bool, device=gpu)
        layer(x, states, resets=resets)
        with torch.cuda.graph(graph, stream=stream):
            captured = layer(x, states, resets=resets)
        resets[0, 1] = True
        graph.replay()
        assert_same(captured, layer(x, states, resets=resets.cpu()))


def test_a_converted_layer_is_already_flat(gpu):
    layer = cr.convert(Case().layer(torch.nn, gpu))
    addresses = [weight.data_ptr() for weight in layer.parameters()]
    layer.flatten_parameters()
    assert [weight.data_ptr() for weight in layer.parameters()] == addresses
    assert_same(Case().run(layer), Case().expected())
