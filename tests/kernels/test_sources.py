"""What is generated: its schedule, its costs, and what its text depends on."""

import re

import emulator
import pytest
import torch
from bench.recurrences import CASES, dreamer_gru, layer_norm_lstm, scalar_lstm, stock_cell
from checks import kernels as check_kernels
from scan_oracle import counting_work, learn
from torch import nn
from torch.profiler import profile

import torch_cudnnrnn as cr
from torch_cudnnrnn._scan.call import ScanCall
from torch_cudnnrnn._scan.errors import KernelError
from torch_cudnnrnn._scan.explain import prepared
from torch_cudnnrnn._scan.program.dtypes import DTYPES
from torch_cudnnrnn._scan.runtime import flat_scan


@pytest.fixture
def unchecked(monkeypatch):
    """Nothing runs, so steps may be of their real size."""
    monkeypatch.setattr(flat_scan, "check_before_use", lambda *given: None)
    torch.set_default_dtype(torch.float32)


def loops_of(case, architecture=90):
    with emulator.installed(emulator.LIMITS[architecture]):
        return prepared(ScanCall(*case[:3]))[0].planned.plan.inners


@pytest.mark.parametrize(
    ("architecture", "batch", "width", "dtype", "schedule"),
    [
        (90, 8, 144, torch.float32, "one launch, with the weights on the chip"),
        (90, 8, 192, torch.bfloat16, "one launch, with the weights on the chip"),
        (75, 8, 144, torch.float32, r"one launch, reading \d+ KiB of the weights from L2"),
        (90, 8, 256, torch.float32, r"one launch, reading \d+ KiB of the weights from L2"),
        (90, 2000, 256, torch.float32, "step by step in 2 launches.*for so many sequences"),
        (90, 8, 1024, torch.float32, "step by step in 2 launches.*its weights are large$"),
    ],
)
def test_the_schedule_follows_the_limits(unchecked, architecture, batch, width, dtype, schedule):
    torch.set_default_dtype(dtype)
    with emulator.installed(emulator.LIMITS[architecture]):
        text = cr.explain(*stock_cell(2, batch, 4, width)[:3])
    for name in "Forward", "Backward":
        assert re.search(f"^{name}: {schedule}", text, re.MULTILINE), text


def test_a_layer_norm_lstm_has_at_most_eight_barriers(unchecked):
    for width in 64, 128, 256:
        forward, _ = loops_of(layer_norm_lstm(2, 16, 32, width))
        step = re.search(r"\+\+n\) \{(.*?)\n    \}", forward.sources[0], re.DOTALL)[1]
        assert step.count("__syncthreads") == forward.kernels[0].layout.barriers <= 8


@pytest.mark.parametrize("make", [scalar_lstm, dreamer_gru])
def test_the_source_depends_on_neither_the_length_nor_the_batch(unchecked, make):
    found = [[loop.sources for loop in loops_of(make(*sizes))] for sizes in [(2, 3), (9, 100)]]
    assert found[0] == found[1]


def test_a_plan_for_all_batches_has_the_source_of_the_first(unchecked, emulated):
    step = scalar_lstm(2, 3, 4, 8).step
    texts = [cr.explain(step, *scalar_lstm(2, n, 4, 8)[1:3], source=True) for n in (3, 5, 7)]
    assert len({text[text.index("// Forward") :] for text in texts}) == 1


def test_the_source_holds_no_text_of_the_users(emulated):
    class Secretive(nn.Module):
        def forward(self, secret_state, secret_input):
            secret = secret_state["secret */"] * self.secret_weight + secret_input
            return {"secret */": secret}, secret

    module = Secretive()
    module.secret_weight = nn.Parameter(torch.randn(4))
    text = cr.explain(module, {"secret */": learn(2, 4)}, learn(3, 2, 4), source=True)
    assert text.count("__global__") == 2 and "secret" not in text.lower()
    assert "__global__" not in cr.explain(module, {"secret */": learn(2, 4)}, learn(3, 2, 4))


def test_source_must_be_a_bool():
    with pytest.raises(TypeError, match="source: expected a bool, got 'yes'"):
        cr.explain(lambda h, x: (h, h), torch.ones(1), torch.ones(1, 1), source="yes")


def test_the_launches_do_not_grow_with_the_length(emulated):
    case = check_kernels.Case(lambda: layer_norm_lstm(2, 3, 4, 64))
    assert re.fullmatch(r"\d+ at any length", case.launches(emulated))


def test_a_captured_call_never_reads_the_device(emulated):
    """Its lengths, its division of integers and its distribution are all checked."""

    def step(state, x):
        count, h = state
        return (
            count + 7 // x[0],
            h + torch.distributions.Laplace(h, x[1].exp(), True).cdf(x[1]),
        ), h

    call = step, (torch.ones(2, dtype=torch.int64), learn(2))
    call += ((torch.ones(3, 2, dtype=torch.int64), learn(3, 2)),)
    lengths = torch.tensor([3, 1])

    def reads():
        """Gives the outermost operator of each. On a GPU, _assert_async does not wait."""
        with profile() as profiled:
            cr.scan(*call, lengths=lengths, strict=True)[1].sum().backward()
        events = [e for e in profiled.events() if e.name == "aten::_local_scalar_dense"]
        return [_outermost(event).name for event in events]

    for _ in range(4):
        assert "aten::is_nonzero" in reads()
    with emulator.as_if_captured():
        found = reads()
    assert set(found) == {"aten::_assert_async"} and len(found) >= 3


def test_a_new_step_in_a_capture_is_neither_planned_nor_waited_for(emulated):
    call = (lambda h, x: (h * x, h)), learn(2, 3), learn(3, 2, 3)
    with emulator.as_if_captured(), counting_work() as counts, profile() as profiled:
        cr.scan(*call, lengths=torch.tensor([3, 1]), strict=True)
    events = [e for e in profiled.events() if e.name == "aten::_local_scalar_dense"]
    assert {_outermost(event).name for event in events} == {"aten::_assert_async"}
    assert not counts["recordings"]


def _outermost(event):
    parent = event.cpu_parent
    return _outermost(parent) if parent and parent.name.startswith("aten::") else event


def test_a_view_beyond_its_buffer_is_never_launched(emulated):
    init, xs = torch.ones(2, 4), torch.ones(3, 2, 4)
    job = prepared(ScanCall(lambda h, x: (h + x, h), init, xs))[0]
    (kernel,) = job.planned.plan.inners[0].kernels
    emulated.launches.clear()
    with pytest.raises(KernelError, match=r"was given \[3, 1, 4\]"):
        kernel.launch([init, xs[:, :1]], (), 3)
    step = kernel.layout.sections.step
    step[0] = step[0].with_views(lambda view: view._replace(offset=1))
    kernel._by_sizes.clear()
    with pytest.raises(KernelError, match="reaches 1 to 4 of a buffer of 4"):
        kernel.launch([init, xs], (), 3)
    assert not emulated.launches


@pytest.mark.slow
@pytest.mark.parametrize("make", CASES, ids=lambda make: make.__name__)
def test_nvrtc_compiles_the_samples_without_spills(unchecked, nvrtc, make):
    case = make(2)
    for architecture in emulator.LIMITS:
        for source in [source for loop in loops_of(case, architecture) for source in loop.sources]:
            assert check_kernels.usage_of(source, architecture).spilled_bytes == 0


@pytest.mark.slow
@pytest.mark.parametrize("dtype", sorted(DTYPES, key=str), ids=str)
def test_nvrtc_takes_every_operation_in_every_dtype(unchecked, nvrtc, dtype):
    """The host's compiler, which all other tests use, may accept what NVRTC does not."""
    unary, binary = "", "maximum minimum lt le eq ne add mul logical_xor"
    if dtype != torch.bool:
        unary, binary = "abs neg argmax", f"{binary} sub fmod"
    if dtype.is_floating_point:
        unary += " sqrt floor round exp expm1 log log1p log2 log10 sigmoid erf erfc sin cos tan"
        unary += " asin acos atan sinh cosh tanh asinh acosh"
    binary += " pow atan2 copysign" if dtype.is_floating_point else " bitwise_and bitwise_or"

    def step(h, x):
        found = [getattr(h, name)(*[1] * (name == "argmax")) for name in unary.split()]
        found += [getattr(h, name)(x) for name in binary.split()]
        found += [h.amax(1), h.amin(1), h.prod(1).detach(), (h * x).sum(1), h.any(1)]
        return h.flip(1).where(x > 0, x), (found, [h.to(other) for other in DTYPES])

    init = torch.ones(2, 70, dtype=dtype, requires_grad=dtype.is_floating_point)
    loops = loops_of((step, init, torch.ones(2, 2, 70, dtype=dtype)))
    assert all(loop.schedule.startswith("one launch") for loop in loops)
    for loop in loops:
        assert check_kernels.usage_of(*loop.sources, 75).registers > 0


@pytest.mark.slow
def test_check_kernels_fails_on_a_mismatch(nvrtc, tmp_path, monkeypatch, capsys):
    """Only the fourth step goes wrong, which the first-use check cannot see."""
    steps = tmp_path / "steps.py"
    steps.write_text(
        "import torch\n"
        "def noisy():\n"
        "    step = lambda h, x: (torch.dropout(h, 0.5, True) + x, h)\n"
        "    return step, torch.ones(2, 3), torch.randn(9, 2, 3), []\n"
        "CASES = [noisy]\n"
    )
    monkeypatch.setattr("sys.argv", ["kernels", str(steps), "--sm", "75"])
    assert check_kernels.main() == 0
    assert re.search(r"sm_75 +float32 +backward.*one launch", capsys.readouterr().out)
    entries = emulator.entries
    stale = "ahead = n + 1 < steps", "ahead = n < 2 && n + 1 < steps"
    monkeypatch.setattr(emulator, "entries", lambda source: entries(source.replace(*stale)))
    assert check_kernels.main() == 1
    assert "MismatchError" in capsys.readouterr().out
