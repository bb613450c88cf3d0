"""What a scan leaves behind, and what it holds at once, does not grow."""

import gc
import weakref

import pytest
import torch
from cases import assert_same
from scan_oracle import check, learn, loss_of, without_interpreter
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import torch_cudnnrnn as cr
from torch_cudnnrnn._scan.capture.step_graph import StepGraph
from torch_cudnnrnn._scan.plan.staged_loop import StagedLoop
from torch_cudnnrnn._scan.targets.cpu.interpreted_loop import InterpretedLoop
from torch_cudnnrnn._scan.targets.cuda.kernel_loop import KernelLoop
from torch_cudnnrnn._scan.targets.in_torch import TorchLoop


def alive(kind):
    gc.collect()
    return [thing for thing in gc.get_objects() if issubclass(type(thing), kind)]


def test_plans_keep_no_copy_of_a_weight_or_its_gradient():
    cell = nn.Linear(131, 131)
    for batch in 1, 2, 3, 4:
        init, xs = torch.zeros(batch, 131), torch.randn(3, batch, 131)
        ys = cr.scan(lambda h, x: (torch.tanh(cell(h) + x), h), init, xs, strict=True)[1]
        ys.sum().backward()
    real = [t for t in alive(torch.Tensor) if type(t) in (torch.Tensor, nn.Parameter)]
    found = {t.data_ptr() for t in real if t.shape == (131, 131)}
    assert found == {cell.weight.data_ptr(), cell.weight.grad.data_ptr()}


def test_a_model_is_freed_with_its_last_reference():
    layer = cr.Recurrent(nn.GRUCell(3, 4))
    layer(torch.randn(5, 2, 3))[0].sum().backward()
    references = [weakref.ref(parameter) for parameter in layer.parameters()]
    del layer
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.slow
def test_compiled_scans_keep_no_graph():
    before, xs = len(alive(StepGraph)), learn(5, 3, 4)
    for power in 2, 3, 4:
        run = torch.compile(
            lambda xs, power=power: cr.scan(lambda h, x: (h + x**power, h), xs[0], xs)[1],
            backend="aot_eager",
        )
        ys = run(xs)
        reserve = weakref.ref(ys.grad_fn.saved_tensors[-1].untyped_storage())
        ys.sum().backward()
        assert len(alive(StepGraph)) == before + 1
        del ys, run
        torch.compiler.reset()
    assert reserve() is None
    assert len(alive(StepGraph)) == before


@pytest.fixture(params=["interpreted", "in torch"])
def blocks(request, monkeypatch):
    """Makes the blocks small. It gives the list of their lengths."""
    lengths, run = [], StagedLoop._run_block
    for target in InterpretedLoop, TorchLoop, KernelLoop:
        monkeypatch.setattr(target, "block_bytes", 3000)
    monkeypatch.setattr(StagedLoop, "_run_block", lambda *a: lengths.append(a[3]) or run(*a))
    with without_interpreter() if request.param == "in torch" else torch.enable_grad():
        yield lengths


@pytest.mark.parametrize("reverse", [False, True])
def test_torchs_stages_run_in_blocks(blocks, reverse):
    kernel, table, weight = learn(2, 1, 3), learn(7, 4), learn(4, 4)

    def step(h, x):
        h = torch.tanh(h @ weight + F.conv1d(x[0], kernel).mean(1) + F.embedding(x[1], table))
        return h, torch.fft.rfft(h).real

    xs = learn(37, 3, 1, 6), torch.randint(7, (37, 3))
    options = {"lengths": [37, 5, 20], "resets": torch.rand(37, 3) < 0.1, "reverse": reverse}
    for mode in torch.no_grad, torch.enable_grad:
        with mode():
            check(step, learn(3, 4), xs, [kernel, table, weight], **options)
    assert 1 < max(blocks) <= 16


@pytest.mark.parametrize("reentrant", [False, True])
def test_noise_in_blocks_is_the_same_in_a_checkpoint(blocks, reentrant):
    weight, xs = learn(4), learn(150, 3, 4)

    def step(h, x):
        h = torch.tanh(F.dropout(h, 0.3) * weight + x.cumprod(1) * torch.randn_like(x))
        return h, h

    def run(xs):
        return cr.scan(step, xs[0], xs, strict=True)[1]

    found = []
    for wrapped in run, lambda xs: checkpoint(run, xs, use_reentrant=reentrant):
        torch.manual_seed(1)
        weight.grad = None
        loss_of([ys := wrapped(xs)]).backward()
        found.append((ys, weight.grad))
    assert_same(*found)
    assert max(blocks) < 150


def test_a_total_in_half_precision_keeps_growing_over_blocks(blocks):
    bias = torch.zeros(1, dtype=torch.bfloat16, requires_grad=True)
    kernel, xs = torch.ones(1, 1, 1).bfloat16(), torch.ones(2048, 1, 1, 400).bfloat16()

    def step(h, x):
        return h, F.avg_pool1d(F.conv1d(x, kernel, bias), 1)[..., 0]

    ys = cr.scan(step, torch.zeros(1, 1), xs, strict=True)[1]
    assert torch.autograd.grad(ys.sum(), bias)[0].item() == 2048
    assert max(blocks) < 8
