"""scan under torch.compile, torch.export and ONNX."""

import io
import os
import subprocess
import sys
import warnings

import pytest
import torch
from bench.recurrences import Spike, attention_decoder
from cases import assert_same
from scan_oracle import learn, loop, outcome, tensors_in
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import torch_cudnnrnn as cr

pytestmark = pytest.mark.usefixtures("fresh_compiler")


class Model(nn.Module):
    def __init__(self, scan, reverse=False):
        super().__init__()
        torch.manual_seed(0)
        self.cell, self.head, self.rate = nn.GRUCell(4, 6), nn.Linear(6, 2), 0.9
        self.scan, self.reverse = scan, reverse

    def step(self, h, x):
        h = self.rate * self.cell(x, h) + 0.1 * Spike.apply(h)
        return h, {"y": self.head(h).log_softmax(1), "none": None}

    def forward(self, xs, lengths=None, resets=None):
        init = xs.new_zeros(xs.shape[1], 6)
        h, ys = self.scan(
            self.step, init, xs.sin(), lengths=lengths, resets=resets, reverse=self.reverse
        )
        return h * 2, ys["y"] + 1


def native(*arguments, **options):
    return cr.scan(*arguments, strict=True, **options)


def inputs(steps, batch, masked):
    masks = (torch.randint(steps + 1, (batch,)), torch.rand(steps, batch) < 0.3) if masked else ()
    return learn(steps, batch, 4), *masks


@pytest.mark.parametrize(
    ("backend", "masked"),
    [
        pytest.param("inductor", True, marks=pytest.mark.slow),
        ("aot_eager", False),
        ("eager", False),
    ],
)
def test_one_graph_for_all_lengths_and_batches(backend, masked):
    ours, theirs = Model(native, masked), Model(loop, masked)
    run = torch.compile(ours, fullgraph=True, dynamic=True, backend=backend)
    for i, sizes in enumerate([(5, 3), (9, 2), (2, 7), (4, 4)]):
        given = inputs(*sizes, masked)
        with torch._dynamo.config.patch(error_on_recompile=i > 0):
            found = outcome(run(*given), [given[0], *ours.parameters()])
        assert_same(found, outcome(theirs(*given), [given[0], *theirs.parameters()]))
    ours.rate = theirs.rate = 0.5
    with torch.no_grad():
        assert_same(run(*given), theirs(*given))


def test_closures_per_sequence():
    case = attention_decoder(4, 3, 5, 6)
    run = torch.compile(lambda: native(*case[:3]), fullgraph=True, backend="aot_eager")
    assert_same(outcome(run(), case.learned), outcome(loop(*case[:3]), case.learned))


def test_two_equal_calls_draw_their_own_noise():
    def twice(xs):
        return [native(lambda h, x: (F.dropout(h + x, 0.5), h), xs[0], xs)[1] for _ in range(2)]

    assert not torch.equal(
        *torch.compile(twice, fullgraph=True, backend="aot_eager")(learn(5, 3, 9))
    )


@pytest.mark.interpreter
def test_a_step_that_is_not_native_still_compiles_whole():
    def run(xs, scan=cr.scan):
        return scan(lambda h, x: (torch.tanh(h + x[x > 0].sum()), h), xs[0], xs)

    xs = learn(5, 3, 4)
    with pytest.warns(UserWarning, match="from data"):
        found = torch.compile(run, fullgraph=True, backend="aot_eager")(xs)
    assert_same(outcome(found, [xs]), outcome(run(xs, loop), [xs]))


def test_a_side_effect_breaks_the_graph():
    seen, xs = [], learn(5, 3, 4)

    def step(h, x):
        seen.append(h)
        return h * x, h

    with pytest.warns(UserWarning, match="changes something outside"):
        found = torch.compile(lambda xs: cr.scan(step, xs[0], xs), backend="aot_eager")(xs)
    assert len(seen) == 5
    assert_same(outcome(found, [xs]), outcome(loop(step, xs[0], xs), [xs]))


def test_autocast():
    torch.set_default_dtype(torch.float32)
    cell, xs = nn.RNNCell(4, 6), torch.randn(5, 3, 4)

    def run(xs):
        with torch.autocast("cpu"):
            return native(lambda h, x: (cell(x, h), cell(x, h)), torch.zeros(3, 6), xs)

    found = torch.compile(run, fullgraph=True, backend="aot_eager")(xs)
    torch.testing.assert_close(*[outcome(r, list(cell.parameters())) for r in (found, run(xs))])


@pytest.mark.slow
def test_a_first_use_that_is_compiled():
    program = """
import torch, torch_cudnnrnn as cr
def total(xs):
    return cr.scan(lambda h, x: (h + x, None), xs[0], xs, strict=True)[0]
run = torch.compile(total, fullgraph=True, backend="aot_eager")
assert run(torch.ones(5, 2)).tolist() == [6, 6]
"""
    subprocess.run([sys.executable, "-c", program], check=True)


_WITH_A_WARM_CACHE = """
import sys, torch, torch_cudnnrnn as cr
from torch._dynamo.utils import counters
width = int(sys.argv[1])
def run(xs):
    return cr.scan(lambda h, x: (h + x, h[:, :width] * width), xs[0], xs, strict=True)[1].flatten()
xs = torch.randn(5, 3, 8)
with torch.no_grad():
    torch.testing.assert_close(torch.compile(run, fullgraph=True)(xs), run(xs))
print(counters["inductor"]["fxgraph_cache_hit"])
"""


@pytest.mark.slow
def test_a_warm_cache_serves_the_same_step_and_no_other(tmp_path):
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    hits = [
        subprocess.check_output([sys.executable, "-c", _WITH_A_WARM_CACHE, width], env=environment)
        for width in "262"
    ]
    assert [*map(int, hits)] == [0, 0, 1]


def test_a_shape_from_outside_the_step():
    def run(xs, other, scan=native):
        own, foreign = xs.shape[1:], other.shape

        def step(h, x):
            return torch.tanh(h + x.flatten().view(own)) / h.new_ones(foreign).sum(), h

        return scan(step, xs[0], xs)

    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    for batch in 2, 3, 5:
        given = learn(4, batch, 6), torch.ones(batch + 7, 3)
        expected = outcome(run(*given, loop), given[:1])
        assert_same([outcome(f(*given), given[:1]) for f in (compiled, run)], [expected] * 2)


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.slow
def test_floats_that_change_and_one_cell_scanned_twice(dynamic):
    cell = Model(None)

    def run(xs, leak, scan=native):
        init, step = xs.new_zeros(3, 6), lambda h, x: cell.step(leak * h, x)
        return [scan(step, init, xs, reverse=flag)[0] * cell.rate for flag in (False, True)]

    compiled, xs = (
        torch.compile(run, fullgraph=True, dynamic=dynamic, backend="aot_eager"),
        learn(5, 3, 4),
    )
    for cell.rate, leak in (0.9, 0.5), (0.8, 0.6), (0.7, 0.7):
        assert_same(outcome(compiled(xs, leak), [xs]), outcome(run(xs, leak, loop), [xs]))


def test_torch_func_in_a_compiled_step():
    stiffness, start = learn(3), torch.ones(2, 3)

    def step(x, _):
        x = x - 0.1 * torch.func.grad(lambda v: (v * v * stiffness).sum())(x)
        return x, x + 1

    def run(scan):
        return scan(step, start, torch.zeros(4), lengths=torch.tensor([4, 2]))

    compiled = torch.compile(lambda: run(cr.scan), fullgraph=True, backend="aot_eager")
    assert_same(outcome(compiled(), [stiffness]), outcome(run(loop), [stiffness]))


class Counting(nn.Module):
    def __init__(self, scan):
        super().__init__()
        torch.manual_seed(0)
        self.mix, self.scan = nn.Linear(4, 4), scan

    def forward(self, xs, start):
        def step(state, x):
            h, count, small, fired = state
            h = torch.tanh(self.mix(h) + x)
            return (h, count * 3 - 1, small + 100, fired | (h > 0)), (h, h > 0, h.argmax(1), count)

        return self.scan(step, (xs[0], start, start.to(torch.int8), xs[0] > 9), xs)


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_integers_and_booleans(strict):
    given = torch.randn(6, 3, 4), torch.tensor([2**62 + 1, -(2**63), -7])
    program = torch.export.export(Counting(cr.scan), given, strict=strict).module()
    assert_same(program(*given), Counting(loop)(*given))


def dynamic_shapes(masked):
    free = torch.export.Dim.DYNAMIC
    return ({0: free, 1: free}, {0: free}, {0: free, 1: free})[: 3 if masked else 1]


class Smooth(Model):
    def step(self, h, x):
        h = self.rate * self.cell(x, h)
        return h, {"y": self.head(h).log_softmax(1), "none": None}


@pytest.mark.parametrize(("strict", "masked"), [(False, True), (True, False)])
@pytest.mark.slow
def test_export_keeps_the_length_free_and_holds_nothing_of_ours(strict, masked):
    example = tuple(t.detach() for t in inputs(5, 3, masked))
    program = torch.export.export(
        Smooth(cr.scan, masked), example, dynamic_shapes=dynamic_shapes(masked), strict=strict
    )
    assert "torch_cudnnrnn" not in str([node.target for node in program.graph.nodes])
    torch.export.save(program, file := io.BytesIO())
    given = inputs(8, 2, masked)
    with torch.no_grad():
        assert_same(torch.export.load(file).module()(*given), Smooth(loop, masked)(*given))


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.slow
def test_onnx(masked):
    onnxruntime = pytest.importorskip("onnxruntime")
    torch.set_default_dtype(torch.float32)
    example = tuple(t.detach() for t in inputs(5, 3, masked))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = Smooth(cr.scan, masked).eval()
        proto = torch.onnx.export(
            model, example, dynamic_shapes=dynamic_shapes(masked), verbose=False
        ).model_proto
    assert "Scan" in [node.op_type for node in proto.graph.node]
    session, given = onnxruntime.InferenceSession(proto.SerializeToString()), inputs(8, 2, masked)
    feed = {
        name.name: t.detach().numpy() for name, t in zip(session.get_inputs(), given, strict=True)
    }
    found = [torch.from_numpy(array) for array in session.run(None, feed)]
    assert_same(found, tensors_in(Smooth(loop, masked)(*given)), 1e-5)


def test_a_checkpoint_inside_the_graph():
    layer, xs = cr.Recurrent(nn.GRUCell(4, 3)), learn(5, 2, 4)

    def run(xs):
        return checkpoint(layer, xs, use_reentrant=False)[0].sin()

    found = torch.compile(run, fullgraph=True, backend="aot_eager")(xs)
    assert_same(outcome(found, [xs]), outcome(run(xs), [xs]))


def test_a_hidden_write_is_refused():
    mean, variance = torch.zeros(4), torch.ones(4)

    def run(xs):
        return cr.scan(
            lambda h, x: (F.batch_norm(h + x, mean, variance, training=True), h), xs[0], xs
        )

    with pytest.raises(RuntimeError, match="would be lost"):
        torch.compile(run, backend="aot_eager")(learn(5, 3, 4))
