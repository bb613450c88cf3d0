"""Sequences long enough for second derivatives to run as a scan."""

from unittest import mock

import pytest
import torch
from cases import as_list, assert_near_exact, assert_same, make_layer, on_reference, with_gradients
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import torch_cudnnrnn as cr
from torch_cudnnrnn._ops import autograd


def penalty_gradients(layer, x, hx, first_of, packed=False, used=slice(None), **masks):
    given = pack_padded_sequence(x, [9, 4, 6], enforce_sorted=False) if packed else x
    output, state = layer(given, (tuple(hx) if len(hx) == 2 else hx[0]) if hx else None, **masks)
    results = [output.data if packed else output, *as_list(state)][used]
    learned = [x, *hx, *layer.parameters()]
    first = torch.autograd.grad(
        sum(r.sin().sum() for r in results), learned[first_of], create_graph=True
    )
    return with_gradients(first, learned)


def only_by_scan():
    return mock.patch.object(autograd, "wanted_reference_gradients", side_effect=AssertionError)


def inputs(layer, dtype=torch.float64):
    passes, widths = layer.num_layers * (1 + layer.bidirectional), [layer.proj_size or 4, 4]
    shapes = [(9, 3, 4), *[(passes, 3, width) for width in widths[: 1 + (layer.mode == "LSTM")]]]
    x, *hx = (torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes)
    return x, hx


@pytest.mark.parametrize("cell", ["lstm", "gru", "rnn_tanh", "rnn_relu"])
@pytest.mark.parametrize(
    ("first_of", "options"),
    [
        (slice(1), {"used": slice(1)}),
        (slice(None), {"packed": True}),
        (slice(-2, None), {"used": slice(1, 2)}),
    ],
    ids=["input", "all and packed", "biases"],
)
def test_against_torch(cell, first_of, options):
    ours, theirs = (
        make_layer(cell, 4, 4, 2, bidirectional=True, package=p).double() for p in (cr, nn)
    )
    ours.load_state_dict(theirs.state_dict())
    x, hx = inputs(ours)
    with only_by_scan():
        found = penalty_gradients(ours, x, hx, first_of, **options)
    assert_same(found, penalty_gradients(theirs, x, hx, first_of, **options))


@pytest.mark.parametrize("with_hx", [False, True])
def test_our_own_options(with_hx):
    layer = cr.LSTM(
        4, 4, 2, bidirectional=True, proj_size=3, input_mode="skip_input", cell_clip=0.4
    ).double()
    x, hx = inputs(layer)
    masks = {"lengths": [9, 0, 5], "resets": torch.rand(9, 3) < 0.2}
    x.data[5:, 2] = float("nan")
    with only_by_scan():
        found = penalty_gradients(layer, x, hx * with_hx, slice(None), **masks)
    with on_reference():
        assert_same(found, penalty_gradients(layer, x, hx * with_hx, slice(None), **masks))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
def test_other_dtypes(dtype, tolerance):
    layer = cr.GRU(4, 4).to(dtype)
    x, _ = inputs(layer, dtype)
    with only_by_scan():
        found = penalty_gradients(layer, x, [], slice(1))
    exact = penalty_gradients(layer.double(), x.double(), [], slice(1))
    assert_near_exact(found, dtype, exact, tolerance)
