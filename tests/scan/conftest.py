import emulator
import pytest
from scan_oracle import in_float64


@pytest.fixture(autouse=True)
def _in_float64():
    with in_float64():
        yield


@pytest.fixture(autouse=True)
def _emulated_if_asked(request):
    """With --emulated, steps run as CUDA kernels on the emulator, in place of the interpreter."""
    if not request.config.getoption("emulated"):
        yield
        return
    with emulator.installed():
        yield
