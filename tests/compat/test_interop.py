"""Round trips of weights; test_golden.py holds them against the frameworks' own numbers."""

import dataclasses
import functools

import numpy as np
import pytest
import torch
from cases import Case, assert_same, cases, description
from hypothesis import given
from torch import nn

import torch_cudnnrnn as cr
from torch_cudnnrnn import interop


@given(case=cases(small=True, dropout=False))
def test_flat_round_trip(case):
    case = dataclasses.replace(case, clip=None, batch_first=False)
    (sizes, options), vector = description(case), interop.to_flat(case.layer())
    module = interop.from_flat(vector, *sizes, **options)
    assert np.array_equal(interop.to_flat(module), vector)
    assert_same(case.call(module, *case.inputs()), case.call(case.layer(), *case.inputs()))


@given(case=cases(small=True, dropout=False))
def test_keras_round_trip(case):
    case = dataclasses.replace(case, clip=None, batch_first=True, layers=1, proj=0, skip=False)
    weights = interop.to_keras(case.layer(nn))
    module = interop.from_keras(weights, case.cell, bidirectional=case.bidirectional)
    assert_same(interop.to_keras(module), weights, 0)
    assert_same(case.call(module, *case.inputs()), case.call(case.layer(), *case.inputs()))


def test_nothing_is_shared_and_no_random_numbers_are_drawn():
    layer = cr.RNN(1, 1)
    weights, vector, state = interop.to_keras(layer), interop.to_flat(layer), torch.get_rng_state()
    modules = [
        interop.from_keras(weights, "rnn_tanh"),
        interop.from_flat(vector, 1, 1, 1, rnn_mode="rnn_tanh"),
    ]
    for array in (*weights, vector):
        array[...] = np.nan
    assert all(
        w.isfinite().all() and w.requires_grad for m in (layer, *modules) for w in m.parameters()
    )
    assert torch.equal(torch.get_rng_state(), state)


def test_weights_of_the_wrong_count_shape_order_or_dtype():
    kernel, recurrent, bias = interop.to_keras(cr.LSTM(3, 5))
    for weights, mode, message in [
        ([kernel], "lstm", "expected 3 or 2 arrays"),
        ([kernel, recurrent, bias] * 2, "lstm", "bidirectional=False, got 6"),
        (
            [recurrent, kernel, bias],
            "lstm",
            r"weights\[1\]: expected the recurrent kernel of lstm, of shape \[5, 20\]",
        ),
        ([bias, kernel, recurrent], "lstm", "expected a kernel"),
        ([kernel, recurrent, bias], "gru", r"weights\[0\]: expected the kernel of gru"),
        (
            [kernel, recurrent, np.tile(bias, 2)],
            "lstm",
            r"expected the bias of lstm, of shape \[20\]",
        ),
        ([kernel, recurrent.astype(float), bias], "lstm", "expected dtype"),
        ([kernel.astype(int), recurrent, bias], "lstm", "expected floating-point"),
        ([kernel, recurrent, bias], "LSTM", "rnn_mode: expected one of"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            interop.from_keras(weights, mode)


@pytest.mark.parametrize(
    ("change", "option"),
    [
        ({"layers": 2}, "num_layers"),
        ({"proj": 2}, "proj_size"),
        ({"skip": True}, "skip_input"),
        ({"clip": (0, 1)}, "cell_clip"),
    ],
)
def test_what_keras_lacks_is_named(change, option):
    with pytest.raises(ValueError, match=option):
        interop.to_keras(dataclasses.replace(Case(layers=1, input_size=6), **change).layer())


def test_keras_activations_mean_what_they_mean_there():
    x, weights = torch.randn(2, 5, 4), [torch.randn(shape) for shape in ((4, 12), (3, 12), (12,))]
    load = functools.partial(cr.interop.from_keras, weights, "lstm")
    for name in "activation", "recurrent_activation":
        torch.testing.assert_close(load(**{name: None})(x), load(**{name: lambda v: v})(x))
    simple = functools.partial(cr.interop.from_keras, [w[..., :3] for w in weights], "rnn_relu")
    assert simple(activation="relu").nonlinearity == "relu"
    for options in (
        {"activation": "tanh"},
        {"activation": None},
        {"recurrent_activation": "sigmoid"},
    ):
        with pytest.raises(ValueError, match=f"{next(iter(options))}: expected"):
            simple(**options)
