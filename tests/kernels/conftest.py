import os
import warnings

import emulator
import pytest
import torch
from scan_oracle import in_float64

from torch_cudnnrnn._scan import gpu_switch


@pytest.fixture(autouse=True)
def _surroundings(monkeypatch, tmp_path_factory):
    if reason := emulator.why_unavailable():
        (pytest.fail if os.environ.get("TORCH_CUDNNRNN_CUDNN") == "1" else pytest.skip)(reason)
    monkeypatch.setenv("TORCH_CUDNNRNN_CACHE", str(tmp_path_factory.getbasetemp() / "kernels"))
    with in_float64():
        yield


@pytest.fixture
def nvrtc():
    if torch.version.cuda is None:
        pytest.skip("this torch comes without NVRTC")


@pytest.fixture
def emulated():
    with emulator.installed() as device:
        yield device


@pytest.fixture
def cuda_kernels(monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    monkeypatch.setenv(gpu_switch.VARIABLE, "1")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "scan runs this step as")  # That would hide a fault.
        yield "cuda"


def _kernels_fixture(name, machines):
    @pytest.fixture(name=name, params=[*machines, "cuda"])
    def fixture(request):
        """Yields the device whose tensors reach generated kernels."""
        if request.param == "cuda":
            yield request.getfixturevalue("cuda_kernels")
            return
        with emulator.installed(getattr(emulator, request.param)):
            yield "cpu"

    return fixture


_SMALLER = [pytest.param(name, marks=pytest.mark.slow) for name in ("CRAMPED", "WITHOUT_CACHE")]
kernels = _kernels_fixture("kernels", ["ROOMY"])
every_schedule = _kernels_fixture("every_schedule", ["ROOMY", *_SMALLER])
