"""Whatever goes wrong with a kernel, the results are right and there is one warning."""

import re
import sys
import warnings

import emulator
import pytest
import torch
from bench.recurrences import reset_before_gru
from scan_oracle import check

import torch_cudnnrnn as cr
from torch_cudnnrnn._scan import gpu_switch
from torch_cudnnrnn._scan.errors import KernelError
from torch_cudnnrnn._scan.targets import choice
from torch_cudnnrnn._scan.targets.cuda import gpu
from torch_cudnnrnn._scan.targets.in_torch import TorchLoop


class Faulty(emulator.EmulatedGpu):
    def __init__(self, miscompiles=("", ""), fails_at=None):
        super().__init__(emulator.ROOMY)
        self._miscompiles, self._fails_at = miscompiles, fails_at

    def function(self, source, name):
        if self._miscompiles is None:
            raise KernelError("NVRTC gave up")
        return super().function(source.replace(*self._miscompiles), name)

    def launch(self, *given):
        if len(self.launches) == self._fails_at:
            raise KernelError("the launch failed")
        super().launch(*given)


def warnings_of(case):
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        for _ in range(3):
            check(*case)
    return [str(warning.message) for warning in told if "scan" in str(warning.message)]


FAULTS = {
    "a compile": (lambda: Faulty(None), "NVRTC gave up"),
    "values": (lambda: Faulty(("op::tanh(", "op::sin(")), "state 0 is off by"),
    "gradients": (lambda: Faulty(("op::tanh_backward(", "op::mul(")), "the gradient of .* is off"),
    "a launch in the check": (lambda: Faulty(fails_at=0), "the launch failed"),
    "a launch in forward": (lambda: Faulty(fails_at=2), "the launch failed"),
    "a launch in backward": (lambda: Faulty(fails_at=3), "the launch failed"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in(fault):
    make, reason = FAULTS[fault]
    case = reset_before_gru(4, 3, 4, 8)
    with emulator.as_gpu(make(), emulator.AS_ON_A_GPU):
        (warning,) = warnings_of(case)
        text = cr.explain(*case[:3])
    assert warning.startswith("scan runs this step as torch's operations")
    assert text.startswith("Staged as torch operations")
    for told in warning, text:
        assert re.search(reason, told)


def test_without_the_bindings(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with emulator.as_gpu(None, emulator.AS_ON_A_GPU), pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu, "gpu_of", gpu.Gpu)
        (warning,) = warnings_of(reset_before_gru(4, 3, 4, 8))
    assert "install cuda-bindings" in warning


def test_a_step_that_no_kernel_can_hold_takes_torchs_operations_quietly():
    def step(states, x):
        return [state * x for state in (*states[1:], states[0])], x

    case = step, [*torch.randn(260, 2, 1)], torch.randn(2, 2, 1)
    with emulator.as_gpu(Faulty(), emulator.AS_ON_A_GPU):
        assert not warnings_of(case)
        assert "Not in generated kernels: it has more tensors" in cr.explain(*case)


def test_kernels_are_off_unless_asked_for(monkeypatch):
    on_a_gpu = type(
        "OnAGpu", (), {"is_cuda": True, "is_cpu": False, "device": torch.device("cuda")}
    )
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.delenv(gpu_switch.VARIABLE, raising=False)
    assert choice.targets_for(on_a_gpu) == (TorchLoop,)
    monkeypatch.setenv(gpu_switch.VARIABLE, "1")
    assert choice.targets_for(on_a_gpu) == emulator.AS_ON_A_GPU
    monkeypatch.setattr(torch.version, "cuda", None)
    assert choice.targets_for(on_a_gpu) == (TorchLoop,)
