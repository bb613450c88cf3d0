import contextlib
import gc
import os
import shutil
import tempfile
import warnings
from unittest import mock

import pytest
import stand_in
import torch
from hypothesis import HealthCheck, is_hypothesis_test, settings

from torch_cudnnrnn._core.native import ops

# Seeded and quick by default; TORCH_CUDNNRNN_EXAMPLES asks for a longer run on new examples.
_EXAMPLES = os.environ.get("TORCH_CUDNNRNN_EXAMPLES")
settings.register_profile(
    "project",
    max_examples=int(_EXAMPLES or 60),
    derandomize=not _EXAMPLES,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("project")

BACK_ENDS = ["cpu", "stand_in", "cuda"]
INSTRUCTION_SETS = ops.cpu_targets(None)[1:]


def pytest_addoption(parser):
    parser.addoption("--emulated", action="store_true", help="run scan's tests on CUDA kernels")


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        return  # The workers of xdist inherit the cache below, and so share their cold compiles.
    # A compile cache from before a change to backward would hide that change.
    cache = os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(prefix="inductor-")
    config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A property test takes seconds, so its repeats on other back ends than the best are slow."""
    for item in items:
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        named = [parameters.get(fixture) for fixture in ("isa", "device_per_isa", "device")]
        is_repeat = any(name in (*INSTRUCTION_SETS[1:], "stand_in") for name in named)
        if is_repeat and is_hypothesis_test(item.obj):
            item.add_marker(pytest.mark.slow)
    gc.freeze()  # Each full collection would go through all of torch again.


@contextlib.contextmanager
def _without_falling_back():
    """That would hide a fault in the driver, or a probe that rejects a sound cuDNN."""
    with warnings.catch_warnings():
        reasons = "cuDNN refuses|differs from plain|wrong results|was not built|did not load"
        warnings.filterwarnings("error", f".*({reasons})")
        yield


@contextlib.contextmanager
def _back_end(name):
    """Yields the device whose tensors reach the named back end."""
    if name == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("there is no GPU")
        stand_in.forget()
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), _without_falling_back():
            yield "cuda"
    elif name == "stand_in":
        reason = stand_in.why_unavailable()
        if reason and os.environ.get("TORCH_CUDNNRNN_CUDNN") == "1":
            pytest.fail(reason)
        if reason:
            pytest.skip(reason)
        with stand_in.installed(), _without_falling_back():
            yield "cpu"
    else:
        before = ops.cpu_targets(None)[0]
        ops.cpu_targets(None if name == "cpu" else name)
        yield "cpu"
        ops.cpu_targets(before)


def _device_fixture(name, back_ends):
    @pytest.fixture(name=name, params=back_ends)
    def fixture(request):
        with _back_end(request.param) as device:
            yield device

    return fixture


device = _device_fixture("device", BACK_ENDS)
cudnn_device = _device_fixture("cudnn_device", BACK_ENDS[1:])
device_per_isa = _device_fixture("device_per_isa", INSTRUCTION_SETS + BACK_ENDS[1:])
isa = _device_fixture("isa", INSTRUCTION_SETS)
on_stand_in = _device_fixture("on_stand_in", ["stand_in"])
gpu = _device_fixture("gpu", ["cuda"])


@pytest.fixture
def stand_in_alone():
    """Other fixtures can ask for these two, which have no parameter."""
    with _back_end("stand_in") as device:
        yield device


@pytest.fixture
def gpu_alone():
    with _back_end("cuda") as device:
        yield device


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _without_leaked_hooks():
    """An export that raises on torch 2.11 leaves one behind, which Dynamo then refuses to trace."""
    with mock.patch.dict(torch.nn.modules.module._global_buffer_registration_hooks):
        yield


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()
