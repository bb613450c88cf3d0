"""The layers on generated kernels: ragged calls, the options, and both directions at once."""

import dataclasses
from unittest import mock

import emulator
import pytest
import stand_in
import torch
from cases import CELLS, Case, assert_same, flat, on_reference, with_gradients

import torch_cudnnrnn as cr
from torch_cudnnrnn._cudnn import race, runtime
from torch_cudnnrnn._frontend import gpu_ways, scanned
from torch_cudnnrnn._scan import overlap
from torch_cudnnrnn._scan.errors import KernelError

RAGGED = {"steps": 33, "lengths": (33, 0, 7), "reset_rate": 0.1, "layers": 1}


@pytest.fixture(params=["emulated", "cuda"])
def both(request):
    """Yields the device whose tensors reach cuDNN and generated kernels."""
    if request.param == "cuda":
        request.getfixturevalue("gpu_alone")
        return request.getfixturevalue("cuda_kernels")
    request.getfixturevalue("stand_in_alone")
    request.getfixturevalue("emulated")
    return "cpu"


@pytest.fixture
def taken():
    results = []

    def in_kernels(call):
        results.append(scanned.in_kernels(call))
        return results[-1]

    with mock.patch.object(gpu_ways, "in_kernels", in_kernels):
        yield results


@pytest.mark.parametrize(
    "case",
    [
        *[Case(cell, **RAGGED) for cell in CELLS],
        Case(**RAGGED | {"layers": 2, "dropout": 0.4, "proj": 3, "clip": (-0.4, 0.3)}),
        Case("gru", steps=33, lengths=(5, 33, 7), packed=True, bidirectional=False, has_hx=False),
    ],
)
def test_ragged_calls_that_cannot_be_padded(both, taken, case):
    expected = case.expected(both)
    for _ in range(2):  # Backward is checked in the first, and overlaps in the second.
        assert_same(case.run(case.layer(device=both)), expected)
    with torch.no_grad():
        torch.manual_seed(case.seed)
        layer, inputs = case.layer(device=both), case.inputs(both)
        torch.manual_seed(case.seed)
        found = case.call(layer, *inputs)
    assert_same(found, expected[: len(found)])
    assert taken and all(taken)


@pytest.mark.parametrize("options", [{"layer_norm": True}, {"recurrent_dropout": 0.3}, {}])
def test_both_directions_run_at_once(stand_in_alone, emulated, options):
    layer, x = cr.LSTM(3, 4, 2, bidirectional=True, **options), torch.randn(32, 2, 3)

    def run():
        torch.manual_seed(0)
        return with_gradients(flat(layer(x, lengths=[32, 3])), [*layer.parameters()])

    run()
    emulated.overlaps = 0
    found = run()
    assert emulated.overlaps == 4
    with mock.patch.object(scanned, "in_single_launches", return_value=None):
        assert_same(found, run())


@pytest.mark.parametrize("change", ["zoneout", "one frozen", "one unused", "twice"])
def test_pairs_that_are_not_routine(both, change):
    layer = cr.GRU(3, 4, bidirectional=True, layer_norm=True, zoneout=0.3 * (change == "zoneout"))
    layer, x = layer.to(both), torch.randn(5, 2, 3, device=both)
    for name, weight in layer.named_parameters():
        weight.requires_grad_(change != "one frozen" or "reverse" in name)
    weights = [weight for weight in layer.parameters() if weight.requires_grad]

    def run():
        torch.manual_seed(0)
        output, h = layer(x)
        loss = (h[1] if change == "one unused" else output).square().sum()
        if change == "twice":
            loss = torch.autograd.grad(loss, weights[0], create_graph=True)[0].square().sum()
        return output, torch.autograd.grad(loss, weights, materialize_grads=True)

    found = [run(), run()]
    with mock.patch.object(scanned, "in_single_launches", return_value=None):
        assert_same(found, [run()] * 2)


def test_an_error_of_the_second_does_not_pass_through_the_first():
    def first():
        overlap.take_partner()()
        ended.append(True)

    ended = []
    with pytest.raises(ZeroDivisionError):
        overlap.together(first, lambda: 1 / 0)
    assert ended and overlap.take_partner() is None


@pytest.mark.filterwarnings("ignore:scan runs this step as")
@pytest.mark.parametrize("obstacle", ["too large", "no launch"])
def test_without_a_single_launch_cudnn_takes_the_call(stand_in_alone, taken, obstacle):
    case = Case(**RAGGED, hidden=64)
    limits = emulator.WITHOUT_CACHE if obstacle == "too large" else emulator.ROOMY
    with emulator.as_gpu(gpu := emulator.EmulatedGpu(limits), emulator.AS_ON_A_GPU):
        if obstacle == "no launch":
            gpu.launch = mock.Mock(side_effect=KernelError("it failed"))
        assert_same(case.run(case.layer()), case.expected())
    assert taken == [None] and stand_in.get("backward_data_calls")


def test_lengths_on_the_device_are_not_downloaded(stand_in_alone, emulated, taken):
    case = Case(steps=5, lengths=(5, 0, 2), reset_rate=0.3)
    with (
        stand_in.as_if_on_device(torch.bool, torch.int64),
        mock.patch.object(runtime, "download", side_effect=AssertionError),
        mock.patch.object(scanned, "ops") as ops,
    ):
        found = case.run(case.layer())
        with pytest.raises(ValueError, match=r"lengths\[1\]: expected an integer from 0 to 5"):
            dataclasses.replace(case, lengths=(5, 6, 2)).run(case.layer())
    assert_same(found, case.expected())
    assert taken[0] and not ops.check.default.call_args.args[4].any()


def test_cuda_graphs_take_lengths_on_the_device(gpu_alone, cuda_kernels):
    with torch.device("cuda"):
        layer, x, lengths = cr.LSTM(3, 8, bidirectional=True), torch.randn(5, 2, 3), torch.ones(2)

    def run():
        return with_gradients(flat(layer(x, lengths=lengths)), [*layer.parameters()])

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph, stream=stream):
        found = run()
    lengths[0] = 4
    graph.replay()
    with on_reference():
        assert_same(found, run())


def test_the_kernels_enter_the_last_round_of_a_race(stand_in_alone, emulated, taken):
    stand_in.set(slow_algorithms=stand_in.ALL)
    case = Case("gru", layers=1)
    layer = case.layer()
    with mock.patch.multiple(race, CALLS_BEFORE_ROUND=(2, 5), _QUIET_FOR=0):
        for call in range(1, 7):
            stand_in.reset_counters()
            assert_same(case.run(layer), case.expected())
            assert bool(taken) == (call >= 5)
    assert not stand_in.get("training_forwards")
