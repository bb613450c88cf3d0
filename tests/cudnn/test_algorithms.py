"""Which of cuDNN's algorithms a call gets."""

import copy
import dataclasses
from unittest import mock

import pytest
import stand_in
import torch
from cases import Case, assert_near_exact, assert_same
from stand_in import ALL, bit
from torch import nn

import torch_cudnnrnn as cr
from torch_cudnnrnn._cudnn import driver, probe, runtime

PERSISTENT = ["persist_static", "persist_static_small_h", "persist_dynamic"]
STATIC, SMALL_H, _ = PERSISTENT
V100, T4, A100, A40, A30 = (7, 0, 80), (7, 5, 40), (8, 0, 108), (8, 6, 84), (8, 0, 56)


def layer_with(case, algorithm, device="cpu", dtype=torch.float32):
    layer = case.layer(device=device, dtype=dtype)
    layer.algorithm = algorithm
    return layer


def last_used():
    return driver.NAMES[stand_in.get("algorithm")]


def wide(cell="lstm", **changes):
    sizes = {"hidden": 512, "input_size": 128, "batch": 16, "steps": 10, "layers": 1}
    return Case(cell, bidirectional=False, **sizes | changes)


@pytest.mark.parametrize(
    ("case", "dtype", "gpu", "inference", "training"),
    [
        (Case(hidden=128), torch.float32, A40, SMALL_H, SMALL_H),
        (Case("gru", hidden=192), torch.bfloat16, A100, SMALL_H, "standard"),
        (Case(hidden=193), torch.float32, A100, "standard", "standard"),
        (Case("rnn_tanh", hidden=256), torch.float32, T4, SMALL_H, SMALL_H),
        (Case("rnn_relu", hidden=384), torch.float32, T4, SMALL_H, "standard"),
        (Case(), torch.float32, (5, 2, 24), "standard", "standard"),
        (Case(), torch.float64, A100, "standard", "standard"),
        (Case(proj=2), torch.float32, A100, "standard", "standard"),
        (Case(lengths=(4, 2, 1), packed=True), torch.float32, A100, "standard", "standard"),
        (Case(lengths=(4, 4, 4), packed=True), torch.float32, A100, SMALL_H, SMALL_H),
        (Case(lengths=(4, 4, 4)), torch.float32, A100, SMALL_H, SMALL_H),
        (Case(hidden=64), torch.float16, A100, SMALL_H, SMALL_H),
        (Case(hidden=40), torch.float16, A100, SMALL_H, SMALL_H),
        (Case(clip=(-9, 9), skip=True, input_size=6), torch.float32, A100, SMALL_H, SMALL_H),
        (wide(), torch.float16, A100, STATIC, STATIC),
        (wide(), torch.float16, V100, STATIC, STATIC),
        (wide("gru"), torch.float16, V100, STATIC, STATIC),
        (wide("rnn_tanh", batch=96), torch.float16, A100, STATIC, STATIC),
        *[
            (case, dtype, gpu, "standard", "standard")
            for case, dtype, gpu in [
                (wide(), torch.bfloat16, A100),
                *[(wide(), torch.float16, gpu) for gpu in (T4, A40, A30)],
                (wide("gru"), torch.float16, A100),
                (wide("rnn_tanh", batch=96, hidden=896), torch.float16, A100),
                (wide(layers=2), torch.float16, A100),
                (wide(input_size=100), torch.float16, A100),
                (wide(batch=12), torch.float16, A100),
                (wide(steps=9), torch.float16, V100),
                (wide(batch=80, steps=40), torch.float16, V100),
            ]
        ],
    ],
)
def test_auto_follows_torchs_conditions(on_stand_in, case, dtype, gpu, inference, training):
    stand_in.set(no_arithmetic=1)
    layer, inputs = case.layer(dtype=dtype), case.inputs(dtype=dtype)
    with (
        mock.patch.object(runtime, "gpu", lambda device: runtime.Gpu(*gpu)),
        mock.patch.multiple(probe, fault=lambda *_: None, agree=lambda *_: True),
    ):
        for expected, with_gradients in ((inference, False), (training, True)) * 2:
            with torch.set_grad_enabled(with_gradients):
                case.call(layer, *inputs)
            assert last_used() == expected


@pytest.mark.parametrize("algorithm", ["auto", "autotune"])
@pytest.mark.parametrize(
    "refusal",
    [
        {"failing_forward": ALL - bit("standard")},
        {"failing_backward": ALL - bit("standard")},
        {"most_persistent_steps": 8},  # so that the trial passes
        {"most_persistent_backward_steps": 8},
    ],
    ids=lambda refusal: next(iter(refusal)),
)
def test_a_refusal_falls_back_on_standard_and_is_remembered(on_stand_in, algorithm, refusal):
    stand_in.set(slow_algorithms=bit("standard"), **refusal)
    for case in (Case(steps=8), Case(steps=12)):
        assert_near_exact(
            case.run(layer_with(case, algorithm)), torch.float32, case.expected(), 1e-4
        )
    case.run(layer_with(case, algorithm))
    stand_in.reset_counters()
    assert_near_exact(case.run(layer_with(case, algorithm)), torch.float32, case.expected(), 1e-4)
    assert (last_used(), stand_in.get("training_forwards")) == ("standard", 1)


def test_auto_uses_nothing_untried_during_graph_capture(on_stand_in):
    layer, x = cr.GRU(2, 4), torch.ones(3, 1, 2)
    for capturing, expected in [(True, "standard"), (False, SMALL_H), (True, SMALL_H)]:
        with mock.patch.object(runtime, "capturing_graph", return_value=capturing):
            layer(x)
        assert last_used() == expected


def test_autotune_times_similar_lengths_once(on_stand_in):
    stand_in.set(slow_algorithms=ALL & ~bit(STATIC))
    layer = cr.GRU(2, 4, algorithm="autotune")
    layer(torch.ones(16, 1, 2))
    stand_in.reset_counters()
    for steps in range(17, 32):
        layer(torch.ones(steps, 1, 2))
    assert (last_used(), stand_in.get("training_forwards")) == (STATIC, 15)
    layer(torch.ones(32, 1, 2))
    assert stand_in.get("training_forwards") > 16


@pytest.mark.parametrize("algorithm", [*PERSISTENT, "standard", "autotune"])
@pytest.mark.parametrize("lengths", [None, (4, 4, 4)])
def test_every_algorithm_computes_the_same_function(device, algorithm, lengths):
    case = Case(input_size=32, hidden=32, bidirectional=False, lengths=lengths)
    for sized in (case, dataclasses.replace(case, batch=2, lengths=None)):
        found = sized.run(layer_with(case, algorithm, device))
        assert_near_exact(found, torch.float32, sized.expected(), 1e-4)


@pytest.mark.parametrize(
    ("algorithm", "case", "dtype", "obstacle"),
    [
        ("persist_static", Case(lengths=(1, 2, 3)), torch.float32, "different lengths"),
        ("persist_dynamic", Case(proj=2), torch.float32, "proj_size"),
        ("persist_static", Case(), torch.float64, "float64"),
        ("persist_static_small_h", Case(hidden=129), torch.float32, "hidden_size=129"),
    ],
)
def test_a_named_algorithm_says_why_it_cannot_serve(cudnn_device, algorithm, case, dtype, obstacle):
    with pytest.raises(RuntimeError, match=f"algorithm='{algorithm}' cannot serve.*{obstacle}"):
        case.run(layer_with(case, algorithm, cudnn_device, dtype))


def test_autotune_picks_the_fastest_that_works_and_remembers_it(on_stand_in):
    slow = bit("standard") | bit("persist_dynamic")
    stand_in.set(slow_algorithms=slow, failing_backward=bit("persist_static"))
    layer = layer_with(Case(), "autotune")
    Case().run(layer)
    assert stand_in.get("algorithm") == driver.CODES["persist_static_small_h"]
    stand_in.set(training_forwards=0)
    Case().run(copy.deepcopy(layer))
    assert stand_in.get("training_forwards") == 1

    # Inference is a problem of its own, in which a failing backward does not matter.
    stand_in.set(failing_forward=bit("persist_static_small_h"))
    with torch.no_grad():
        Case().call(layer, *Case().inputs(dtype=torch.float32))
    assert stand_in.get("algorithm") == driver.CODES["persist_static"]


@pytest.mark.parametrize(
    "condition",
    [
        lambda: torch.backends.cudnn.flags(enabled=True, deterministic=True),
        lambda: mock.patch.object(torch, "are_deterministic_algorithms_enabled", lambda: True),
        lambda: mock.patch.object(runtime, "capturing_graph", lambda device: True),
    ],
    ids=["cudnn-deterministic", "torch-deterministic", "capture"],
)
def test_autotune_stands_down(on_stand_in, condition):
    Case().run(layer_with(Case(), "standard"))
    stand_in.reset_counters()
    with condition():
        Case().run(layer_with(Case(), "autotune"))
    assert (stand_in.get("training_forwards"), stand_in.get("algorithm")) == (
        1,
        driver.STANDARD,
    )


def test_backward_keeps_forwards_algorithm(on_stand_in):
    stand_in.set(slow_algorithms=ALL & ~bit("persist_static"))
    layer, x = layer_with(Case(), "autotune"), Case().inputs(dtype=torch.float32)[0]
    output = layer(x)[0]
    stand_in.forget_algorithms()
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        found = torch.autograd.grad(output.sum(), x)
    assert last_used() == STATIC
    assert_same(
        found, torch.autograd.grad(Case().layer(nn, dtype=torch.float32)(x)[0].sum(), x), 1e-5
    )
