"""What the frozen kernels compute, on every instruction set."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import frozen_oracle
import pytest
import torch
from cases import CELLS, Case, assert_near_exact, assert_same, cases, flat, threaded
from frozen_oracle import PRECISIONS
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torch_cudnnrnn as cr
from torch_cudnnrnn._frontend import prepacking


def frozen_and_inputs(case, precision):
    frozen = cr.freeze(case.layer(dtype=torch.float32), precision=precision)
    return frozen, [tensor.detach() for tensor in case.inputs(dtype=torch.float32)]


@given(case=cases(dropout=False), precision=st.sampled_from(PRECISIONS), team=st.integers(1, 3))
def test_against_the_oracle(isa, case, precision, team):
    frozen, (x, *states) = frozen_and_inputs(case, precision)
    with threaded(3, team, 1 + case.seed % 40):
        found = case.call(frozen, x, *states)
    time_major = (lambda t: t.transpose(0, 1)) if case.batch_first else (lambda t: t)
    steps = case.keywords()
    resets = time_major(steps["resets"]) if "resets" in steps else None
    expected = frozen_oracle.run(
        *(case.layer(dtype=torch.float32), time_major(x), precision, states, case.lengths, resets),
        frozen_oracle.exceptions_in(frozen),
    )
    pairs = zip([time_major(found[0]), *found[1:]], expected, strict=False)
    errors = torch.stack([((a - b).abs() / (1 + b.abs())).amax((0, 2)) for a, b in pairs]).amax(0)
    if precision == "int8":  # an input at the edge between two levels can go either way
        assert (errors > 2e-5).sum() <= 1 + case.batch // 3 and (errors < 0.02).all()
    else:
        assert (errors < 2e-5).all()


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("cell", CELLS)
def test_no_bit_depends_on_the_threads_the_batch_or_the_frames(isa, cell, precision):
    case = Case(cell, 9, 14, 601, 70, bidirectional=False, has_hx=False)
    frozen, (x,) = frozen_and_inputs(case, precision)
    with threaded(1):
        whole = frozen(x)[0]
    for team, batch in [(1, 14), (2, 8), (3, 5), (2, 4), (1, 3), (3, 2), (1, 1)]:
        hx = None
        with threaded(3, team, 7):
            for frame, expected in zip(x[:, :batch].split(1), whole[:, :batch], strict=True):
                output, hx = frozen(frame, hx)
                assert torch.equal(output[0], expected)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_no_bit_depends_on_the_batch_in_the_smallest_tiles(isa, precision):
    frozen = cr.freeze(nn.RNN(100, 5), precision=precision)
    x = torch.randn(1, 14, 100)
    whole = frozen(x)[0]
    for batch in range(1, 14):
        assert torch.equal(frozen(x[:, :batch])[0], whole[:, :batch])


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("width", "hidden"), [(1, 1), (40, 3), (512, 4), (513, 2), (601, 70)])
def test_no_bit_changes_where_many_sequences_take_other_kernels(
    isa, cell, precision, width, hidden
):
    for steps, lengths in (1, None), (3, (3, 1, 2, 0, 3) * 12):
        case = Case(cell, steps, 60, width, hidden)
        frozen, (x, *states) = frozen_and_inputs(case, precision)
        whole = dataclasses.replace(case, lengths=lengths).call(frozen, x, *states)
        few = dataclasses.replace(case, lengths=lengths and lengths[-5:])
        alone = few.call(frozen, *(tensor[:, -5:] for tensor in (x, *states)))
        assert_same([result[:, -5:] for result in whole], alone, 0)


def linear_by_int8(weight, x):
    """Through a relu layer of each sign."""
    layer = cr.RNN(weight.shape[1], 2 * len(weight), nonlinearity="relu", bias=False)
    layer.weight_ih_l0.data = torch.cat([weight, -weight])
    with mock.patch.object(prepacking, "_int8_formats", return_value=["int8"] * 2):
        above, below = cr.freeze(layer, precision="int8")(x[None])[0][0].chunk(2, 1)
    return above - below


@pytest.mark.parametrize("depth", [1, 2, 7, 64, 65536])
def test_int8_does_not_saturate(isa, depth):
    ones, k = torch.ones(depth), torch.arange(depth)
    signs = [ones, 1.0 - 2 * (k % 2), 1.0 - 2 * (k // 2 % 2), 1.0 * (k % 2 == 0)]
    weight = torch.stack([*signs, 1 - signs[3] / 127, torch.rand(depth)])
    x = torch.cat([torch.stack(signs), -torch.stack(signs)]) + 0.001
    exact = torch.stack([frozen_oracle.rounded(row.double(), "int8") for row in x])
    expected = exact @ frozen_oracle.stored(weight, "int8").t()
    assert_near_exact(linear_by_int8(weight, x), torch.float32, expected, 1e-5)
    assert (expected - x @ weight.t()).abs().max() <= 0.02 * depth


@pytest.mark.parametrize("size", [1e-20, 1e-6, 1e6, 1e37])
def test_int8_scales_each_row_of_the_weights_and_of_the_input(isa, size):
    weight, x = torch.randn(2, 19) / 20, torch.randn(2, 19)
    scales = torch.tensor([[1], [size]])
    assert_same(linear_by_int8(weight * scales, x) / scales.t(), x @ weight.t(), 0.01)
    assert_same(linear_by_int8(weight, x * scales) / scales, x @ weight.t(), 0.01)


def test_int8_keeps_zeros_exact(isa):
    weight, x = torch.randn(3, 40), torch.zeros(2, 40)
    weight[0], weight[1, :2], x[1, :2] = 0, 0, torch.tensor([-0.3, 1.7])
    found = linear_by_int8(weight, x)
    assert not found[0].any() and found[1].bool().tolist() == [False, False, True]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_what_is_not_finite_shows_in_its_own_sequence_alone(isa, precision, poison):
    frozen, x = cr.freeze(nn.GRU(11, 9), precision=precision), torch.randn(3, 3, 11)
    clean = frozen(x, lengths=[3, 3, 1])[0]
    x[1, 1, 9:], x[1:, 2] = poison, poison
    found = frozen(x, lengths=[3, 3, 1])[0]
    assert found[2, 1].isnan().any() and torch.equal(found[:, ::2], clean[:, ::2])


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_weights_round_as_torch_rounds_them(isa, precision):
    dtype = getattr(torch, precision)
    levels = torch.arange(0x7BFF, dtype=torch.int16).view(dtype).float()
    middles = (levels[1:] + levels[:-1]) / 2
    values = torch.cat(
        [levels, middles, middles.nextafter(levels[1:]), middles.nextafter(levels[:-1])]
    )
    values = values[values > 1e-37]  # the engine flushes what is subnormal in float32
    layer = cr.RNN(len(values) // 64, 64, nonlinearity="relu", bias=False)
    weight = layer.weight_ih_l0.data = -values[-64 * layer.input_size :].view(64, -1)
    found = cr.freeze(layer, precision=precision)(-torch.eye(layer.input_size)[None])[0][0]
    assert torch.equal(found.t(), -weight.to(dtype).float())


@pytest.mark.parametrize("precision", PRECISIONS)
def test_python_threads_share_a_layer(precision):
    frozen = cr.freeze(nn.LSTM(64, 128, 2), precision=precision)
    inputs = [torch.randn(1 + i % 20, 1 + i % 7, 64) for i in range(60)]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(frozen, inputs)), [frozen(x) for x in inputs], 0)


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell, cr.LSTMCell, cr.GRUCell])
@pytest.mark.parametrize("shape", [(3,), (), (0,)])
@pytest.mark.parametrize("bias", [True, False])
def test_cells(kind, shape, bias):
    cell = kind(5, 9, bias, *["relu"] * (kind is nn.RNNCell))
    frozen, ours, theirs = cr.freeze(cell), None, None
    for x in torch.randn(3, *shape, 5):
        ours, theirs = frozen(x, ours), cell(x, theirs)
        assert_same(ours, theirs, 1e-5)


def test_unbatched_and_empty_input():
    layer = nn.LSTM(3, 4, 2, batch_first=True)
    for x in torch.randn(5, 3), torch.randn(0, 5, 3):
        assert_same(flat(cr.freeze(layer)(x)), flat(layer(x)), 1e-5)
