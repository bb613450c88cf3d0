"""torch.compile."""

import dataclasses
import math
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from cases import (
    SAMPLES,
    Case,
    Model,
    assert_same,
    expected_of_model,
    model_arguments,
    resized,
    run_model,
)
from operators import operator_call
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.nn.utils.rnn import pack_padded_sequence

import torch_cudnnrnn as cr
from torch_cudnnrnn._core.arguments import Call
from torch_cudnnrnn._core.native import ops
from torch_cudnnrnn._cudnn.reserve_bound import reserve_bound
from torch_cudnnrnn._ops.cache_tag import TAG, checksum

pytestmark = pytest.mark.usefixtures("fresh_compiler")
each_sample = pytest.mark.parametrize("case", SAMPLES.values(), ids=SAMPLES)


@each_sample
@pytest.mark.slow
def test_one_dynamic_graph_serves_all_sizes_and_lengths(device, case):
    model, counter = Model(case.layer(device=device)), CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for steps, batch in (7, 9), (3, 2), (12, 5), (5, 5):
        arguments = model_arguments(resized(case, steps, batch), device)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_same(run_model(compiled, arguments), expected_of_model(model, arguments))
    assert [str(node.target) for node in counter.graphs[-1].graph.nodes].count(
        "torch_cudnnrnn.rnn.default"
    ) == 1
    with torch.no_grad():
        assert_same(compiled(**arguments), model(**arguments))


@pytest.mark.slow
def test_dropout_in_a_full_graph(device):
    case = Case("gru", steps=20, dropout=0.5)
    model, arguments = Model(case.layer(device=device)), model_arguments(case, device)
    compiled = torch.compile(model, fullgraph=True)
    assert not torch.equal(compiled(**arguments)[0], compiled(**arguments)[0])
    torch.compiler.reset()
    with torch._inductor.config.patch(fallback_random=True):  # so that the masks are eager mode's
        torch.manual_seed(3)
        found = run_model(compiled, arguments)
    torch.manual_seed(3)
    assert_same(found, expected_of_model(model, arguments))


@pytest.mark.parametrize(
    ("lengths", "has_hx", "backend"),
    [
        pytest.param((2, 4, 3), False, "aot_eager", id="unsorted-False-aot_eager"),
        *[
            pytest.param(
                lengths, has_hx, "inductor", id=f"{order}-{has_hx}-inductor", marks=pytest.mark.slow
            )
            for order, lengths in [("sorted", (4, 3, 1)), ("unsorted", (2, 4, 3))]
            for has_hx in (False, True)
        ],
    ],
)
def test_packed_sequences(device, lengths, has_hx, backend):
    case = Case(lengths=lengths, packed=True, has_hx=has_hx)
    compiled = torch.compile(case.layer(device=device), backend=backend)
    for given in (case, dataclasses.replace(case, batch=4, lengths=(*lengths, 1))):
        assert_same(given.run(compiled), given.expected())


def test_packing_inside_the_compiled_function():
    layer, x = cr.GRU(3, 4), torch.randn(5, 2, 3)

    def run(x):
        return layer(pack_padded_sequence(x, [5, 2]))[1]

    assert_same(torch.compile(run, backend="aot_eager")(x), run(x))


def test_lengths_as_a_list():
    layer, x = cr.GRU(3, 4), torch.randn(5, 2, 3)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for lengths in [5, 2], [3, 4], [2, 0]:
        assert_same(compiled(x, lengths=lengths), layer(x, lengths=lengths))


@pytest.mark.parametrize(
    "case", [*SAMPLES.values(), Case(lengths=(4, 2, 1), packed=True, clip=(-0.3, math.inf))]
)
def test_opcheck(device, case):
    report = torch.library.opcheck(ops.rnn.default, tuple(operator_call(case, device)))
    assert set(report.values()) == {"SUCCESS"}


@each_sample
def test_fake_kernels_on_fake_cuda_tensors(case):
    real = operator_call(case, "cpu")
    shapes = [result.shape for result in ops.rnn.default(*real)]
    with FakeTensorMode():

        def fake(value):
            if isinstance(value, list):
                return [fake(item) for item in value]
            return (
                torch.empty(value.shape, dtype=value.dtype, device="cuda")
                if torch.is_tensor(value)
                else value
            )

        call = Call(*map(fake, real))
        assert [result.shape for result in ops.rnn.default(*call)] == shapes
        *results, reserve, host = ops.rnn_forward.default(*call, None)
        grads = ops.rnn_backward.default(
            *call, results[0], reserve, results[0], None, None, True, False, True, host, False
        )
    assert [result.shape for result in results] == shapes
    assert [grad.shape for grad in grads] == [t.shape for t in (real.input, *real.weights)]
    assert {t.device.type for t in (*results, reserve, *grads)} == {"cuda"}
    assert (host.device.type, len(reserve)) == ("cpu", reserve_bound(call))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_compile_caches_are_keyed_to_this_build_on_any_thread(mode):
    def compile_here():
        tags = []

        def backend(graph, inputs):
            tags.append(torch.compiler.config.cache_key_tag)
            return graph

        with mode(), torch.compiler.config.patch(cache_key_tag="mine"):
            torch.compile(cr.GRU(2, 3), backend=backend, fullgraph=True)(torch.ones(4, 2))
        return tags

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(compile_here).result() == [f"mine{TAG}"]


def test_the_cache_key_follows_every_source_file_and_library(tmp_path):
    copy = shutil.copytree(Path(cr.__file__).parent, tmp_path / "package")
    seen = {checksum(copy)}
    assert TAG.endswith(f"{checksum(copy):08x}")
    for name in ("modules.py", "_cudnn/kernels.py", "_C.abi3.so"):
        (copy / name).write_bytes((copy / name).read_bytes() + b"\n")
        seen.add(checksum(copy))
    assert len(seen) == 4


def test_torchs_own_layers_are_still_refused_by_dynamo():
    ours, theirs, x = cr.GRU(2, 2), torch.nn.GRU(2, 2), torch.ones(3, 2)
    with pytest.raises(Exception, match="RNN, GRU, or LSTM"):
        torch.compile(lambda x: theirs(ours(x)[0]), fullgraph=True, backend="eager")(x)


@pytest.mark.slow
@pytest.mark.parametrize("first", ["", "import torch._dynamo"])
def test_it_compiles_whenever_dynamo_is_imported_and_never_imports_it(first):
    script = f"""{first}
import sys, torch
before = "torch._dynamo" in sys.modules
import torch_cudnnrnn as cr
cr.accelerate()
cr.convert(torch.nn.LSTM(2, 2))(torch.ones(3, 2))
assert ("torch._dynamo" in sys.modules) == before
torch.compile(cr.LSTM(2, 2), fullgraph=True, backend="eager")(torch.ones(3, 2))
assert cr._core.private.missing == []
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_equal_calls_that_the_compiler_merges(device):
    layer, x = Case().layer(device=device), Case().inputs(device)[0]

    def loss(x):
        return (layer(x)[0] * layer(x)[0].sin()).sum()

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager_decomp_partition")
    assert_same(torch.autograd.grad(compiled(x), x), torch.autograd.grad(loss(x), x))
