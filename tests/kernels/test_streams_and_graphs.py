"""Streams, graphs and devices, on a real GPU. test_driver.py has their twins on the stand-in."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from bench.recurrences import dreamer_gru, layer_norm_lstm
from cases import assert_same
from scan_oracle import check, loop, outcome

import torch_cudnnrnn as cr


def test_cuda_work_follows_its_stream(cuda_kernels):
    with torch.device("cuda"):
        step, init, xs, learned = layer_norm_lstm(6, 4, 3, 64)
        busy = torch.randn(4096, 4096)
    check(step, init, xs, learned)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        late = xs + (busy @ busy).sum().sign()
        found = outcome(cr.scan(step, init, late, strict=True), learned)
    stream.synchronize()
    assert_same(found, outcome(loop(step, init, late), learned))


@pytest.mark.parametrize("width", [64, 1024])
def test_cuda_graphs_replay_on_new_inputs(cuda_kernels, width):
    with torch.device("cuda"):
        step, init, xs, learned = dreamer_gru(5, 4, 3, width)
        options = {"lengths": torch.tensor([5, 0, 3, 1]), "resets": torch.rand(5, 4) < 0.3}

    def run():
        return outcome(cr.scan(step, init, xs, strict=True, **options), learned)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph, stream=stream):
        found = run()
    xs.normal_()
    options["lengths"].copy_(torch.tensor([1, 5, 2, 4]))
    graph.replay()
    assert_same(found, outcome(loop(step, init, xs, **options), learned))


def test_cuda_devices_and_threads(cuda_kernels):
    cases = []
    for index in [*range(torch.cuda.device_count())] * 2:
        with torch.device("cuda", index):
            cases.append(layer_norm_lstm(4, 3, 3, 64))
    with ThreadPoolExecutor(2) as pool:
        [*pool.map(lambda case: check(*case), cases)]
