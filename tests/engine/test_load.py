"""Threads, processes, long runs and large sizes."""

import ctypes
import ctypes.util
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from cases import SAMPLES, Case, assert_near_exact, assert_same, threaded, with_gradients
from torch import nn

import torch_cudnnrnn as cr

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
LARGE = Case(
    steps=20, batch=12, input_size=40, hidden=100, lengths=tuple(range(9, 21)), reset_rate=0.1
)


def test_eight_threads_share_one_module(device):
    case = (
        LARGE
        if device == "cuda"
        else Case(steps=12, batch=6, hidden=40, lengths=(12, 3, 7, 9, 0, 12))
    )
    layer = case.layer(device=device)

    def work(scale):
        x, *states = case.inputs(device)
        return with_gradients(case.call(layer, scale * x, *states), [x, *layer.parameters()])

    expected = [work(scale) for scale in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert_same(list(pool.map(work, [*range(8)] * 4)), expected * 4, 0)


def test_the_gil_is_released():
    layer, x = cr.LSTM(256, 256), torch.randn(1000, 16, 256)
    arguments = (
        x,
        [],
        layer._flat_weights,
        None,
        None,
        None,
        "lstm",
        256,
        1,
        False,
        True,
        0,
        False,
        None,
        None,
        False,
        "auto",
    )
    phase, seen = ["before"], set()

    def call():
        with torch.inference_mode():
            phase[0] = "inside"
            torch.ops.torch_cudnnrnn.rnn.default(*arguments)
            phase[0] = "after"

    # With no forced switches, this thread only sees "inside" if the operator lets go of the GIL.
    interval, thread = sys.getswitchinterval(), threading.Thread(target=call)
    sys.setswitchinterval(1000)
    try:
        thread.start()
        while thread.is_alive():
            seen.add(phase[0])
            time.sleep(0.001)
    finally:
        sys.setswitchinterval(interval)
    assert "inside" in seen


class Encoded(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        torch.set_num_threads(1 + index)  # workers start with 1, but some raise it
        with torch.no_grad():
            return self.layer(self.x)[0]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_data_loader_workers(method):
    dataset = Encoded()
    dataset.layer, dataset.x = cr.LSTM(64, 128), torch.randn(12, 8, 64)
    with threaded(2):
        expected = dataset[1]  # starts the parent's thread pool, which a fork leaves behind
        loader = torch.utils.data.DataLoader(
            dataset, None, num_workers=1, multiprocessing_context=method, timeout=120
        )
        assert_same(list(loader), [expected] * 2, 1e-6)


@pytest.mark.slow
def test_fewer_threads_than_torch_asked_for(monkeypatch):
    monkeypatch.setenv("OMP_THREAD_LIMIT", "2")
    script = "from cases import *; c = Case(hidden=70)\n"
    script += "with threaded(6, 3, 8): assert_same(c.run(c.layer()), c.expected())"
    subprocess.run([sys.executable, "-c", _with_paths(script)], check=True, timeout=120)


def _with_paths(script):
    return f"import sys; sys.path[:0] = {sys.path!r}\n{script}"


@pytest.mark.parametrize("plan", [(1,), (2,), (4, 1, 16), (4, 2, 16), (64, 4, 16)])
def test_repeated_runs_are_bit_identical(plan):
    layer = LARGE.layer(dtype=torch.float32)
    with threaded(*plan):
        runs = [LARGE.run(layer) for _ in range(5)]
    assert_same(runs[1:], runs[:1] * 4, 0)
    assert_near_exact(runs[0], torch.float32, LARGE.expected(), 1e-4)


def test_a_hundred_thousand_steps():
    case = Case(steps=100_000, batch=1, input_size=2, hidden=4, layers=1)
    found, expected = (case.run(case.layer(package, dtype=torch.float32)) for package in (cr, nn))
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).abs().max() <= 1e-4 * theirs.abs().max()


@pytest.mark.slow
def test_a_reserve_of_more_than_2_to_the_31_bytes():
    layer, row = cr.LSTM(1, 16, dtype=torch.float64), torch.randn(1000, 1, 1, dtype=torch.float64)
    outcomes = []
    for batch in (1, 3400):
        output = layer(row.expand(-1, batch, -1))[0]
        (reserve_bytes,) = [len(t) for t in output.grad_fn.saved_tensors if t.dtype == torch.uint8]
        grads = torch.autograd.grad(output, list(layer.parameters()), row.expand_as(output) / batch)
        outcomes.append([output[:, -1].clone(), *grads])
    assert reserve_bytes > 2**31
    assert_same(*outcomes, 1e-9)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


@pytest.mark.slow
@linux_only
def test_memory_is_flat_over_20000_steps():
    """It has a process of its own, since what other tests leave on the heap moves by megabytes."""
    script = _with_paths("import test_load; test_load.train_and_watch_the_memory()")
    subprocess.run([sys.executable, "-c", script], check=True, timeout=600)


def train_and_watch_the_memory():
    layers = [
        case.layer(dtype=torch.float32)
        for case in (*SAMPLES.values(), Case(clip=(-1, 1), hidden=32))
    ]
    generator, sizes = random.Random(0), []
    for step in range(36_000):
        layer, length = generator.choice(layers), generator.randint(1, 12)
        x = torch.ones(length, length, 5)
        output = layer(x, lengths=[length] * length, resets=x[..., 0] == 0)[0]
        if step % 3:
            output.sum().backward()
        if step in (15_999, 35_999):  # The store of freed blocks is still filling before that.
            sizes.append(resident_bytes())
    assert sizes[1] - sizes[0] < 2**20, sizes  # That would be 50 bytes a step.


_UNDER_A_CAP = """
import resource, pytest, torch, torch_cudnnrnn as cr
layer, x = cr.LSTM(8, 512, 3), torch.randn(20, 4, 8)
expected = layer(x)[0]
expected.sum().backward()
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29, resource.RLIM_INFINITY))
# Too much for the output; then for the reserve; then for the threads' scratch.
for rows, grad in (2**22, False), (2**16, True), (2**17, False):
    with torch.set_grad_enabled(grad), pytest.raises(RuntimeError, match="not enough memory"):
        layer(x[:1, :1].expand(rows // 64, 64, 8))
    assert torch.equal(layer(x)[0], expected)
"""


@linux_only
@pytest.mark.slow
def test_allocation_failures_under_a_memory_cap():
    subprocess.run([sys.executable, "-c", _UNDER_A_CAP], check=True, timeout=120)


def test_an_impossible_allocation_raises_at_once():
    layer = cr.GRU(1, 64)
    with pytest.raises(RuntimeError, match="not enough memory"):
        layer(torch.ones(1, 1, 1).expand(2**24, 2**20, 1))
    assert layer(torch.ones(2, 1))[0].isfinite().all()


@pytest.mark.parametrize("flush", [False, True])
def test_the_callers_floating_point_mode_is_left_alone(flush):
    def subnormals():
        return (torch.full((2**18,), 1e-30) * 1e-10).ne(0).sum()  # large enough to use every thread

    with threaded(2, 2, 8):
        try:
            torch.set_flush_denormal(flush)
            before = subnormals()
            LARGE.run(LARGE.layer())
            assert subnormals() == before
        finally:
            torch.set_flush_denormal(False)


def test_the_callers_rounding_mode_is_neither_used_nor_changed():
    libm = ctypes.CDLL(ctypes.util.find_library("m"))
    layer, x = cr.GRU(3, 4), torch.randn(5, 3)
    expected = layer(x)[0]
    toward_zero = next(mode for mode in (0xC00, 0xC00000) if libm.fesetround(mode) == 0)
    try:
        found, after = layer(x)[0], libm.fegetround()
    finally:
        libm.fesetround(0)
    assert after == toward_zero
    assert torch.equal(found, expected)


_AFTER_A_FORK = """
import os, signal, torch, torch_cudnnrnn as cr
torch.set_num_threads(2)
layer, x = cr.GRU(64, 64, 2, dropout=1.0), torch.randn(50, 40, 128)
def run():
    narrow = cr.GRU(64, 64).bfloat16()
    narrow.load_state_dict(layer.state_dict(), strict=False)
    with torch.autocast("cpu"):
        cast = layer(x[..., :64])[0]
    output = layer(x[..., ::2])[0]
    grads = torch.autograd.grad(output.sum(), layer.bias_ih_l1)
    return output, cast, narrow(x[..., :64].bfloat16())[0], grads
expected = run()
for generation in range(2):
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
        torch.testing.assert_close(run(), expected)
        break
    signal.alarm(60)
    torch.testing.assert_close(run(), expected)
os._exit(0)  # as multiprocessing does: torch's exit handlers hang in a child
"""


@pytest.mark.slow
def test_a_forked_child_runs_what_needs_torchs_threads():
    subprocess.run([sys.executable, "-c", _AFTER_A_FORK], check=True, timeout=180)
