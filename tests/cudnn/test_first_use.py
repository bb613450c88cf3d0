"""Faults planted in the stand-in, which the checks before first use must catch."""

import threading
import warnings
from unittest import mock

import pytest
import stand_in
import torch
from cases import CELLS, Case, assert_near_exact, assert_same, flat
from stand_in import ALL, bit
from torch.utils.checkpoint import checkpoint

import torch_cudnnrnn as cr
from torch_cudnnrnn._cudnn import driver, probe
from torch_cudnnrnn._reference import stand_by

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
