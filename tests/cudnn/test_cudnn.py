"""The cuDNN back end's own behaviour. Values are covered by running the whole suite through it."""

import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import stand_in
import torch
from cases import (
    SAMPLES,
    Case,
    assert_near_exact,
    assert_same,
    cases,
    flat,
    on_reference,
    with_gradients,
)
from hypothesis import given
from operators import operator_call
from stand_in import ALL
from torch import nn

import torch_cudnnrnn as cr
from torch_cudnnrnn._cudnn import driver, oversized, runtime


@pytest.mark.skipif(bool(stand_in.why_unavailable()), reason="cuDNN's headers are not installed")
def test_the_shipped_library_loads_and_registers_its_cuda_kernels():
    assert runtime.load_failure() is None
    for name in ("rnn", "rnn_forward", "rnn_backward", "cudnn_forward", "cudnn_backward"):
        assert torch._C._dispatch_has_kernel_for_dispatch_key(f"torch_cudnnrnn::{name}", "CUDA")


def test_a_cpu_only_torch_never_loads_it():
    with (
        mock.patch.object(torch.version, "cuda", None),
        mock.patch.object(torch.ops, "load_library") as load,
    ):
        assert "not a CUDA build" in runtime.load_failure.__wrapped__()
    load.assert_not_called()


@pytest.mark.parametrize(
    "case", [*SAMPLES.values(), Case(input_size=6, skip=True, clip=(-0.3, 0.3), has_hx=False)]
)
def test_one_call_is_one_cudnn_call_and_no_warning(on_stand_in, case):
    layer = case.layer()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        case.run(layer)
    stand_in.reset_counters()
    case.run(layer)
    assert {name: stand_in.get(name) for name in stand_in.COUNTERS} == {
        "training_forwards": 1,
        "inference_forwards": 0,
        "backward_data_calls": 1,
        "backward_weights_calls": 1,
        "layouts_queried": 0,
        "compilations": 0,
    }


def test_frozen_weights_skip_backward_weights(on_stand_in):
    Case().run(Case().layer())
    stand_in.reset_counters()
    Case().layer().requires_grad_(False)(Case().inputs()[0])[0].sum().backward()
    assert (stand_in.get("backward_data_calls"), stand_in.get("backward_weights_calls")) == (1, 0)


def test_the_descriptor_cache_is_bounded(on_stand_in):
    layers = [cr.RNN(width, 2, algorithm="standard") for width in range(200, 300)]
    cr.RNN(2, 2)(torch.zeros(1, 2))
    stand_in.reset_counters()
    for layer in [*layers, layers[-1], layers[0]]:
        layer(torch.zeros(1, layer.input_size))
    assert stand_in.get("layouts_queried") == len(layers) + 1


def test_threads_never_share_a_handle(on_stand_in):
    case, handles = Case(), stand_in.get("handles")
    layer, inputs = case.layer(), case.inputs()
    stand_in.set(slow_algorithms=ALL)  # so that the calls overlap
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: case.call(layer, *inputs), range(12)))
    assert_same(results, [case.expected()[:3]] * 12)
    assert stand_in.get("handles") - handles <= 4


def test_all_lengths_zero(cudnn_device):
    case = Case(lengths=(0, 0, 0))
    assert_same(case.run(case.layer(device=cudnn_device)), case.expected())


@given(case=cases(small=True))
def test_long_sequences_are_cut_into_pieces(cudnn_device, case):
    stand_in.forget_algorithms()
    with mock.patch.object(oversized, "MOST_STEPS", 1 + case.seed % 2):
        found = case.run(case.layer(device=cudnn_device))
    assert_same(found, case.expected(cudnn_device))


@given(case=cases(small=True))
def test_too_many_gates_are_cut_into_pieces(cudnn_device, case):
    layer = case.layer(device=cudnn_device)
    stand_in.forget_algorithms()
    width = (1 + case.bidirectional) * layer.weight_hh_l0.shape[0]
    most = width * (1 + case.seed % 8)
    with (
        mock.patch.object(oversized, "MOST_ELEMENTS", most),
        mock.patch.object(driver, "forward", wraps=driver.forward) as forward,
    ):
        found = case.run(layer)
    calls = [c.args[0] for c in forward.call_args_list if c.args[0].hidden_size == case.hidden]
    gates = [c.input.shape[:-1].numel() * (1 + c.bidirectional) * len(c.weights[0]) for c in calls]
    assert gates or case.clip or not any(case.lengths)
    assert max(gates, default=0) <= most
    assert_same(found, case.expected(cudnn_device))


def test_the_driver_refuses_gates_past_32_bits(cudnn_device):
    call = operator_call(Case(hidden=1, layers=1, bidirectional=False), cudnn_device)
    call = call._replace(input=call.input[:1, :1].expand(2**14, 2**15, -1)[..., :1], states=[])
    call = call._replace(weights=[call.weights[0][:, :1], *call.weights[1:]])
    assert oversized.is_too_large(call)
    with pytest.raises(RuntimeError, match=r"a layer's gates: expected less than 2\^31"):
        driver.forward(call, driver.Choice(0, 0), None)


@pytest.mark.parametrize(
    ("again", "waiting", "expected"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried"), None, "CUDA out of memory. Tried"),
        (None, None, "CUDA out of memory. It failed to allocate"),
        (RuntimeError("CUDA error: illegal address"), None, "CUDA error: illegal address"),
        (None, RuntimeError("CUDA error: assert"), "CUDA error: assert"),
    ],
)
def test_a_failed_allocation_is_reported_by_its_cause(on_stand_in, again, waiting, expected):
    layer, x = Case().layer(), Case().inputs()[0]
    layer(x)
    stand_in.set(extra_reserve=2**55)
    with (
        mock.patch.object(torch, "empty", side_effect=again),
        mock.patch.object(runtime, "wait_for", side_effect=waiting),
        pytest.raises(RuntimeError, match=expected) as caught,
    ):
        layer(x)
    assert isinstance(caught.value, torch.OutOfMemoryError) == ("memory" in expected)


def test_more_steps_than_cudnn_takes(cudnn_device):
    case = Case("rnn_tanh", steps=65540, batch=1, input_size=1, hidden=2, layers=1)
    found = case.run(case.layer(device=cudnn_device))
    with torch.no_grad():  # torch.nn's backward takes half a minute at this length
        assert_same(found[:2], case.call(case.layer(nn), *case.inputs()))
    assert all(grad.isfinite().all() and grad.all() for grad in found[2:])


def test_more_steps_than_memory_holds_fail_at_once(cudnn_device):
    x = torch.zeros(1, 1, 1, device=cudnn_device).expand(2**50, 1, 1)
    with pytest.raises(RuntimeError, match="memory"):
        cr.GRU(1, 1, device=cudnn_device)(x)


def test_a_failure_names_the_call_the_status_and_the_sizes(on_stand_in):
    Case().run(Case().layer())
    stand_in.set(failing_backward=ALL)
    pattern = "cudnnRNNBackwardData_v8 failed with .*_NOT_SUPPORTED.*steps=4, batch=3.*size=6"
    with pytest.raises(RuntimeError, match=pattern):
        Case().run(Case().layer())


@pytest.mark.parametrize("case", SAMPLES.values(), ids=SAMPLES)
def test_a_reserve_above_the_traced_bound_reruns_forward(on_stand_in, fresh_compiler, case):
    layer = case.layer()
    case.run(layer)
    stand_in.set(extra_reserve=10**6, training_forwards=0)
    assert_same(case.run(layer), case.expected())
    assert stand_in.get("training_forwards") == 1
    assert_same(
        case.run(torch.compile(layer, fullgraph=True, backend="aot_eager")), case.expected()
    )
    assert stand_in.get("training_forwards") == 3


@pytest.mark.parametrize(
    "case", [Case(), Case("gru", lengths=(2, 4, 1), packed=True), SAMPLES["gru-lengths-resets"]]
)
def test_without_cudnn_it_warns_and_still_works(on_stand_in, case):
    with (
        torch.backends.cudnn.flags(enabled=False),
        pytest.warns(UserWarning, match="enabled is False"),
    ):
        found = case.run(case.layer())
    assert stand_in.get("training_forwards") == 0
    assert_same(found, case.expected())


@pytest.mark.parametrize("case", [Case(), Case("gru", lengths=(2, 4, 1), packed=True)])
def test_without_cudnn_training_runs_forward_once(on_stand_in, case):
    stock, expected = getattr(torch, case.cell), case.expected()
    with (
        torch.backends.cudnn.flags(enabled=False),
        mock.patch.object(torch, case.cell, wraps=stock) as kernel,
        pytest.warns(UserWarning, match="enabled is False"),
    ):
        assert_same(case.run(case.layer()), expected)
    assert kernel.call_count == 1


class _OnceOnly(torch.autograd.Function):
    """Torch's kernels on a GPU have only first derivatives."""

    forward = staticmethod(lambda ctx, tensor: tensor.clone())
    backward = staticmethod(torch.autograd.function.once_differentiable(lambda ctx, grad: grad))


@pytest.mark.filterwarnings("ignore:.*enabled is False")
def test_without_cudnn_there_are_still_higher_derivatives(on_stand_in):
    def derivatives(layer):
        x, h = Case("gru").inputs()
        (first,) = torch.autograd.grad(layer(x, h)[0].square().sum(), x, create_graph=True)
        jacobian = torch.autograd.functional.jacobian(lambda h: layer(x, h)[1], h, vectorize=True)
        return jacobian, torch.autograd.grad(first.square().sum(), [h, *layer.parameters()])

    stock, expected = torch.gru, derivatives(Case("gru").layer(nn))
    with (
        torch.backends.cudnn.flags(enabled=False),
        mock.patch.object(torch, "gru", lambda *a: [*map(_OnceOnly.apply, stock(*a))]),
    ):
        assert_same(derivatives(Case("gru").layer()), expected)


def test_bfloat16_runs_in_float32_on_older_gpus(on_stand_in):
    with mock.patch.object(runtime, "supports_bfloat16", lambda device: False):
        found = Case().run(Case().layer(dtype=torch.bfloat16))
    assert_near_exact(found, torch.bfloat16, Case().expected(), 0.05)


@pytest.mark.slow
def test_tf32_is_on_while_nobody_has_touched_the_switches():
    program = """
import torch
from torch_cudnnrnn._cudnn import runtime
assert torch.backends.cudnn.allow_tf32 and runtime.math_type(torch.float32) == runtime.DEFAULT_MATH
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_tf32_follows_both_of_torchs_switches(on_stand_in):
    cudnn = torch.backends.cudnn
    layer, x = cr.GRU(2, 3), torch.ones(4, 2)
    try:
        for owner, name, value, expected in [
            (cudnn, "allow_tf32", False, runtime.FMA_MATH),
            (cudnn, "allow_tf32", True, runtime.DEFAULT_MATH),
            (cudnn.rnn, "fp32_precision", "ieee", runtime.FMA_MATH),
            (cudnn.rnn, "fp32_precision", "tf32", runtime.DEFAULT_MATH),
        ]:
            setattr(owner, name, value)
            output = layer(x)[0]
            assert stand_in.get("math_type") == expected
            cudnn.allow_tf32 = expected == runtime.FMA_MATH
            output.sum().backward()  # the stand-in refuses any math type but forward's
    finally:
        cudnn.allow_tf32 = True


@pytest.mark.parametrize("compiled", [False, True])
def test_one_long_stretch_does_not_multiply_the_memory(on_stand_in, fresh_compiler, compiled):
    case = Case(steps=60, batch=4)
    resets = torch.arange(60)[:, None] % torch.tensor([60, 7, 2, 1]) == 0
    layer, (x, *states) = case.layer(), case.inputs()

    def run(layer, **keywords):
        results = flat(layer(x, tuple(states), **keywords))
        return with_gradients(results, [x, *states, *layer.parameters()])

    def reserve_bytes(**keywords):
        output = layer(x, **keywords)[0]
        return len(output.grad_fn.saved_tensors[1])

    layer(x)
    stand_in.reset_counters()
    found = run(
        torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer,
        resets=resets,
    )
    assert stand_in.get("training_forwards") == stand_in.get("backward_data_calls") > 1
    with on_reference():
        assert_same(found, run(layer, resets=resets))
    assert reserve_bytes(resets=resets) <= 2 * reserve_bytes()


def test_lengths_are_refused_during_graph_capture(on_stand_in):
    with (
        mock.patch.object(runtime, "capturing_graph", lambda device: True),
        pytest.raises(RuntimeError, match="CUDA graph"),
    ):
        cr.GRU(2, 2)(torch.ones(3, 1, 2), lengths=[2])
