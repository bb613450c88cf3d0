"""The product's own calls of cuda-bindings, against a stand-in for the driver.

The stand-in cannot leave a process, so one test starts the others in a new one.
"""

import ctypes.util
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import emulator
import pytest
import torch
from bench.recurrences import layer_norm_lstm, stock_cell
from cases import assert_same
from emulator import driver as stand_in
from scan_oracle import check, learn, loop

import torch_cudnnrnn as cr
from torch_cudnnrnn._scan.errors import KernelError
from torch_cudnnrnn._scan.targets.cuda.gpu import Geometry

_VARIABLE = "TORCH_CUDNNRNN_STAND_IN_DRIVER"


@pytest.mark.slow
def test_all_of_these_in_a_process_of_their_own(nvrtc):
    if ctypes.util.find_library("cuda"):
        pytest.skip("there is a real driver")
    command = [sys.executable, "-m", "pytest", "-q", f"{__file__}::TestOnTheStandIn"]
    done = subprocess.run(
        command, env=os.environ | {_VARIABLE: "1"}, capture_output=True, text=True
    )
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout[-4000:]


@pytest.fixture(scope="module")
def driver():
    learn(1).backward()  # Torch looks for GPUs once, and must not find the stand-in.
    return stand_in.Driver()


def recurrence(width=70):
    """All its work is in kernels, so a graph of those alone is whole."""
    weight = torch.randn(width, width) / 8

    def step(h, x):
        h = torch.tanh(h @ weight + x)
        return h, h

    return step, torch.randn(3, width), torch.randn(4, 3, width)


class TestOnTheStandIn:
    __test__ = _VARIABLE in os.environ

    @pytest.mark.parametrize("device", [0, 1])
    def test_each_device_gets_its_limits_its_code_and_its_context(self, driver, device):
        other = driver._primary[1 - device]
        driver.thread.contexts[:], driver.launches[:] = [other], []
        with driver.serving(device) as gpu:
            check(*stock_cell(3, 3, 4, 96))
        assert gpu.limits == stand_in.DEVICES[device]
        assert {launch.device for launch in driver.launches} == {device}
        assert max(launch.shared_bytes for launch in driver.launches) > 48 << 10
        assert driver.thread.contexts == [other]
        driver.thread.contexts.clear()

    def test_a_thread_without_a_context(self, driver):
        case = layer_norm_lstm(3, 3, 4, 8)
        with driver.serving(0), ThreadPoolExecutor(1) as pool:
            check(*case)
            driver.loads.clear()
            pool.submit(check, *case).result()
            assert pool.submit(lambda: driver.thread.contexts).result() == []
        assert driver.launches[-1].thread is not threading.current_thread()
        assert not driver.loads

    def test_each_launch_takes_the_stream_that_is_current_then(self, driver):
        call = recurrence()
        with driver.serving(1):
            check(*call)
            with driver.on_new_stream(0), driver.on_new_stream(1) as stream:
                check(*call)
            check(*call)
        assert [launch.stream for launch in driver.launches[-6:]] == [0, 0, stream, stream, 0, 0]

    def test_a_graph_replays_on_new_inputs(self, driver):
        step, init, xs = recurrence()
        with driver.serving(0):
            cr.scan(step, init, xs)
            with driver.capture(0) as replay:
                found = cr.scan(step, init, xs)
        for _ in range(2):
            xs.normal_()
            replay()
            assert_same(found, loop(step, init, xs))

    def test_nothing_is_compiled_or_checked_in_a_capture(self, driver):
        driver.loads[:] = driver.launches[:] = []
        with driver.serving(0), driver.capture(0):
            check(*recurrence())
        assert not driver.loads and not driver.launches

    @pytest.mark.parametrize("call", ["cuModuleLoadData", "cuFuncSetAttribute", "cuLaunchKernel"])
    def test_a_refusal_gives_one_warning_and_torchs_operations(self, driver, call, monkeypatch):
        monkeypatch.setitem(driver.refuses, call, stand_in.OUT_OF_RESOURCES)
        problem = recurrence()
        with driver.serving(0, emulator.AS_ON_A_GPU), pytest.warns() as told:
            check(*problem)
            check(*problem)
        (warning,) = [str(w.message) for w in told]
        assert "as torch's operations" in warning and f"{call} gave CUDA_ERROR_LAUNCH" in warning
        assert driver.thread.contexts == []

    def test_the_stand_in_refuses_what_a_driver_would(self, driver):
        source = "struct Arguments { long long words[1]; }; // Int words[1]\n"
        source += 'extern "C" __global__ void __launch_bounds__(64, 1) run(Arguments given) {}'
        fits = Geometry(1, 32, 2, 100 << 10)
        with driver.serving(0) as gpu:
            function = gpu.function(source, "run")
            gpu.launch(function, fits, [0])
            for beyond in fits._replace(rows=3), fits._replace(shared_bytes=228 << 10):
                with pytest.raises(KernelError, match="INVALID_VALUE"):
                    gpu.launch(function, beyond, [0])
            with pytest.raises(KernelError, match="INVALID_CONTEXT"):
                gpu._call("cuModuleGetFunction", gpu._modules[source], b"run")
            with driver.capture(0):
                with pytest.raises(KernelError, match="CAPTURE_UNSUPPORTED"):
                    gpu.function(source + " ", "run")
                with driver.on_new_stream(0), pytest.raises(KernelError, match="CAPTURE_IMPLICIT"):
                    gpu.launch(function, fits, [0])
        with driver.serving(1) as other, pytest.raises(KernelError, match="INVALID_HANDLE"):
            other.launch(function, fits._replace(shared_bytes=0), [0])
