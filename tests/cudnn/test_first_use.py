"""Faults planted in the stand-in, which the checks before first use must catch."""

import threading
import warnings
from unittest import mock

import pytest
import stand_in
import torch
from cases import CELLS, Case, assert_near_exact, assert_same, flat, on_reference, with_gradients
from stand_in import ALL, bit
from torch.utils.checkpoint import checkpoint

import torch_cudnnrnn as cr
from torch_cudnnrnn._cudnn import driver, probe
from torch_cudnnrnn._reference import cells, stand_by
from torch_cudnnrnn._reference.rnn import reference

FAULTS = ["wrong_output", "wrong_state_gradient", "wrong_weight_gradient"]
# With the cudnnDataType_t, and how close a right result comes.
DTYPES = {
    torch.float32: (0, 1e-4),
    torch.float64: (1, 1e-10),
    torch.float16: (2, 0.02),
    torch.bfloat16: (9, 0.15),
}


def run_twice_with_one_warning(case, pattern, dtype=torch.float64, algorithm="auto"):
    layer = case.layer(dtype=dtype)
    layer.algorithm = algorithm
    with pytest.warns(UserWarning, match=pattern) as caught:
        found = [case.run(layer) for _ in range(2)]
    assert len(caught) == 1
    assert_near_exact(found, dtype, [case.expected()] * 2, DTYPES[dtype][1])


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("cell", CELLS)
def test_a_wrong_standard_algorithm_is_bypassed(on_stand_in, cell, dtype, fault):
    stand_in.set(faulty_type=DTYPES[dtype][0] + 1, **{fault: ALL})
    other = torch.float32 if dtype == torch.float64 else torch.float64
    Case(cell).run(Case(cell).layer(dtype=other))  # passing in one dtype clears no other
    aspect = "values" if fault == "wrong_output" else "gradients"
    run_twice_with_one_warning(Case(cell, steps=2, batch=2), f"{cell} differs.*{aspect}", dtype)


def test_a_fault_on_packed_input_alone(on_stand_in):
    stand_in.set(wrong_output=ALL, faulty_when_ragged=1)
    run_twice_with_one_warning(Case(lengths=(4, 1, 2)), "values on packed input")


def test_a_refusal_of_the_tiny_case(on_stand_in):
    stand_in.set(failing_backward=ALL)
    run_twice_with_one_warning(Case(), "cuDNN refuses float64 lstm")


@pytest.mark.parametrize("factor", [1, 2])
def test_torchs_kernels_take_over_only_if_they_pass_too(on_stand_in, factor):
    stand_in.set(wrong_output=ALL)
    stock = torch.gru
    with mock.patch.object(
        torch, "gru", side_effect=lambda *a: [r * factor for r in stock(*a)]
    ) as gru:
        run_twice_with_one_warning(Case("gru"), "differs")
    assert any(call.args[0].shape[-1] == 5 for call in gru.call_args_list) == (factor == 1)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("hidden", [8, 6], ids=["in the tiny case", "at the call's size"])
@pytest.mark.parametrize("algorithm", ["auto", "autotune", *list(driver.CODES)[1:]])
def test_a_wrong_persistent_algorithm_is_never_used(on_stand_in, algorithm, hidden, fault):
    wrong = algorithm if algorithm in driver.CODES else "persist_static_small_h"
    slow = (ALL - bit(wrong)) * (algorithm == "autotune")
    stand_in.set(faulty_hidden_size=hidden, slow_algorithms=slow, **{fault: bit(wrong)})
    case = Case("gru", layers=1, bidirectional=False)
    run_twice_with_one_warning(case, f"'{wrong}' gives wrong results", torch.float32, algorithm)
    assert stand_in.get("algorithm") != driver.CODES[wrong]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("lengths", [None, (40, 3, 17), (40, 40, 40)])
def test_a_size_that_is_wrong_in_float16_runs_in_float32(on_stand_in, lengths, autocast, training):
    """As on an H200, the kernel for small layers fails at some sizes, and only in float16."""
    small_h = "persist_static_small_h"
    stand_in.set(wrong_output=bit(small_h), faulty_type=DTYPES[torch.float16][0] + 1)
    stand_in.set(faulty_hidden_size=6)
    for hidden in 6, 10:
        case = Case("gru", steps=40, hidden=hidden, lengths=lengths)
        dtype = torch.float32 if autocast else torch.float16
        layer, inputs = case.layer(dtype=dtype), case.inputs(dtype=dtype)
        with torch.autocast("cpu", torch.float16, autocast), torch.set_grad_enabled(training):
            case.call(layer, *inputs)
            with mock.patch.object(driver, "forward", wraps=driver.forward) as forward:
                found = case.call(layer, *inputs)
        used = {(c.args[0].input.dtype, c.args[1].algorithm) for c in forward.call_args_list}
        assert used == {(torch.float32 if hidden == 6 else torch.float16, driver.CODES[small_h])}
        expected = case.expected()
        assert_near_exact(found, torch.float16, expected[:2], 0.02)
        if training:
            ours = with_gradients(found, inputs)[2:]
            exact = case.inputs()
            with on_reference():
                truth = with_gradients(case.call(case.layer(), *exact), exact)[2:]
            assert_near_exact(ours, dtype, truth, 0.02)


def test_a_size_that_is_wrong_in_float16_costs_no_other_its_algorithm(on_stand_in):
    small_h = "persist_static_small_h"
    stand_in.set(wrong_output=bit(small_h), faulty_hidden_size=8)
    told = cr.explain(cr.GRU(2, 5).half(), torch.ones(3, 2, 2).half())
    assert f"algorithm is '{small_h}'" in told and "float32" not in told


def test_similar_batches_share_a_trial(on_stand_in):
    layer = cr.GRU(2, 4)
    layer(torch.ones(8, 33, 2))
    for batches, trials in [(range(34, 40), 0), ([40], 1), ([48, 56, 63], 0), ([65], 1)]:
        stand_in.reset_counters()
        for batch in batches:
            layer(torch.ones(8, batch, 2))
        assert stand_in.get("training_forwards") == len(batches) + 2 * trials


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("skip_input", [False, True])
def test_tf32_is_no_fault_even_if_it_cuts_digits_off(cell, skip_input):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return cut(a) @ cut(b).t()

        @staticmethod
        def backward(ctx, grad):
            a, b = map(cut, ctx.saved_tensors)
            return cut(grad) @ b, cut(grad).flatten(0, -2).t() @ a.flatten(0, -2)

    def cut(tensor):
        return (tensor.view(torch.int32) & ~0x1FFF).view(torch.float32)

    def linear(x, weight, bias=None):
        found = Product.apply(x, weight) if x.dtype == torch.float32 else x @ weight.t()
        return found if bias is None else found + bias

    kind = (cell, False, True, skip_input, False, False)
    setting = probe.Setting(torch.device("cpu"), torch.float32, *kind, driver.STANDARD, 0, True)
    halved = probe._tolerance(setting) / 2
    with (
        mock.patch.multiple(probe, without_back_end=reference, _tolerance=lambda _: halved),
        mock.patch.object(cells, "linear", linear),
    ):
        assert probe._differing_aspect(setting, probe._on_torchs_kernels) is None


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(("bias", "skip_input"), [(True, False), (False, False), (True, True)])
def test_rounding_at_every_operation_is_no_fault(cell, dtype, bias, skip_input):
    """The stand-in rounds only its results. A GPU rounds more often, though less than this."""
    kind = (cell, False, bias, skip_input, False, False)
    setting = probe.Setting(torch.device("cpu"), dtype, *kind, driver.STANDARD, 0, True)
    with mock.patch.object(probe, "without_back_end", stand_by.checked_reference):
        assert probe._differing_aspect(setting, probe._on_torchs_kernels) is None


@pytest.mark.parametrize(
    ("switch", "case", "aspect"),
    [
        ("clip_passes_gradient", Case(clip=(-0.2, 0.2), lengths=(1, 4, 0)), "gradients"),
        ("skip_drops_bias", Case("gru", input_size=6, skip=True, has_hx=False), "values"),
    ],
)
def test_a_cudnn_that_disagrees_is_bypassed_with_one_warning(on_stand_in, switch, case, aspect):
    stand_in.set(**{switch: 1})
    with pytest.warns(UserWarning, match=f"differs.*{aspect}") as caught:
        found = [case.run(case.layer()) for _ in range(2)]
    assert len(caught) == 1
    assert_same(found, [case.expected()] * 2)


def test_a_wrong_clip_gradient_leaves_inference_on_cudnn(on_stand_in):
    stand_in.set(clip_passes_gradient=1)
    layer = cr.LSTM(2, 3, cell_clip=0.1)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("error")
        layer(torch.ones(4, 2))
        stand_in.reset_counters()
        layer(torch.ones(4, 2))
    assert stand_in.get("inference_forwards") == 1


def test_a_cudnn_that_clips_nan_upwards_is_bypassed(on_stand_in):
    stand_in.set(nan_clips_to_max=1)
    h = torch.zeros(1, 2)
    with pytest.warns(UserWarning, match="NaN"), torch.inference_mode():
        c = flat(cr.LSTM(2, 2, cell_clip=1, clip_nan=True)(h, (h, h + torch.nan)))[2]
    assert c.tolist() == [[-1, -1]]


def test_the_probe_leaves_the_generator_alone(cudnn_device):
    layer, x = (
        cr.LSTM(2, 3, cell_clip=1, device=cudnn_device),
        torch.ones(4, 2, device=cudnn_device),
    )
    state = torch.get_rng_state()
    layer(x)
    assert torch.equal(torch.get_rng_state(), state)


def test_the_probe_does_not_disturb_checkpointing(cudnn_device):
    case = Case(clip=(-0.3, 0.3))
    layer, x = case.layer(device=cudnn_device), case.inputs(cudnn_device)[0]
    found = torch.autograd.grad(checkpoint(layer, x, use_reentrant=False)[0].sum(), x)
    assert_same(found, torch.autograd.grad(layer(x)[0].sum(), x))


@pytest.mark.parametrize("threads_start", [True, False])
def test_the_probe_runs_after_the_main_thread_has_ended(on_stand_in, threads_start):
    failure = None if threads_start else RuntimeError("can't create new thread")
    stock = threading.Thread.start
    with (
        mock.patch("concurrent.futures.thread._shutdown", True),
        mock.patch.object(threading.Thread, "start", autospec=True, side_effect=failure or stock),
    ):
        assert_same(Case().run(Case().layer()), Case().expected())
