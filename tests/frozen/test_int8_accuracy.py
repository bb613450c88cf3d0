"""int8 on features and weights as models really have them, in layers and in scans."""

import copy

import pytest
import torch
from cases import assert_same
from frozen_oracle import exceptions_in
from torch import nn

import torch_cudnnrnn as cr


def in_a_layer(layer):
    return layer, ()


def in_recurrent(layer):
    cell = nn.GRUCell(layer.input_size, layer.hidden_size)
    cell.load_state_dict({k.removesuffix("_l0"): v for k, v in layer.state_dict().items()})
    return cr.Recurrent(cell), ()


def with_an_option(layer):
    varied = cr.convert(copy.deepcopy(layer))
    varied.reset_after = False
    return varied, ()


class Joined(nn.Module):
    """Its one matrix multiplies a sum of the input and the state."""

    def __init__(self, layer):
        super().__init__()
        self.linear, self.down = nn.Linear(16, 64), nn.Linear(64, 16)
        self.linear.weight.data = layer.weight_ih_l0.data[:64]
        self.linear.bias.data = layer.bias_ih_l0.data[:64]

    def forward(self, x, h):
        return self.linear(x + self.down(h)).tanh()


def in_a_sum(layer):
    return cr.Recurrent(Joined(layer)), (torch.zeros(8, 64),)


def one_large_feature(layer, x):
    x[..., 0] *= 100


def an_ignored_year(layer, x):
    x[..., 0], layer.weight_ih_l0.data[:, 0] = 2024, 0


def a_timestamp(layer, x):
    x[..., 0] = 1.7e9 + 1e8 * x[..., 0]
    layer.weight_ih_l0.data[:, 0] *= 1e-9


def temperatures_in_kelvin(layer, x):
    x += 290
    layer.bias_ih_l0.data -= 290 * layer.weight_ih_l0.data.sum(1)


def prices_whose_difference_counts(layer, x):
    x += 1000
    layer.weight_ih_l0.data -= layer.weight_ih_l0.data.mean(1, keepdim=True)


def a_chaotic_state(layer, x):
    layer.weight_hh_l0.data *= 8


def error_of(model, frozen, *arguments):
    with torch.no_grad():
        exact = model(*arguments)[0]
        return (frozen(*arguments)[0] - exact).norm() / exact.norm()


@pytest.mark.parametrize("wrap", [in_a_layer, in_recurrent, with_an_option, in_a_sum])
@pytest.mark.parametrize(
    "change",
    [
        one_large_feature,
        an_ignored_year,
        a_timestamp,
        temperatures_in_kelvin,
        prices_whose_difference_counts,
        a_chaotic_state,
    ],
)
def test_the_error_is_at_most_three_percent(change, wrap):
    torch.manual_seed(0)
    layer, x = nn.GRU(16, 64), torch.randn(50, 8, 16)
    change(layer, x)
    model, state = wrap(layer)
    assert error_of(model, cr.freeze(model, precision="int8"), x, *state) <= 0.03


@pytest.mark.parametrize("change", [a_timestamp, temperatures_in_kelvin, one_large_feature])
def test_the_same_among_many_features(change):
    torch.manual_seed(0)
    layer, x = nn.LSTM(100, 64), torch.randn(50, 8, 100)
    change(layer, x)
    assert error_of(layer, cr.freeze(layer, precision="int8"), x) <= 0.03


def test_a_feature_stays_small_when_it_is_squashed():
    class Squashing(nn.GRUCell):
        def forward(self, x, h):
            return super().forward(x.tanh(), h)

    torch.manual_seed(0)
    model, x = cr.Recurrent(Squashing(6, 32)), torch.randn(30, 8, 6)
    x[..., :2] /= 300
    model.cell.weight_ih.data[:, :2] *= 300
    assert error_of(model, cr.freeze(model, precision="int8"), x, torch.zeros(8, 32)) <= 0.03


def test_a_long_memory_does_not_drift():
    torch.manual_seed(0)
    layer, x = nn.RNN(4, 32, bias=False), torch.randn(2000, 4, 4) / 100
    layer.weight_hh_l0.data = torch.linalg.qr(torch.randn(32, 32)).Q.contiguous()
    assert error_of(layer, cr.freeze(layer, precision="int8"), x) <= 0.03


def test_only_what_needs_more_bits_gets_them():
    torch.manual_seed(0)
    layer = nn.GRU(80, 64, 3)
    assert exceptions_in(cr.freeze(layer, precision="int8")) == {"weight_ih_l0": "float16"}
    layer.weight_hh_l2.data *= 12
    found = exceptions_in(cr.freeze(layer, precision="int8"))
    assert "weight_hh_l2" in found
    unbounded = cr.freeze(nn.RNN(4, 8, nonlinearity="relu"), precision="int8")
    assert len(exceptions_in(unbounded)) == 2


def test_the_probe_leaves_the_generator_alone():
    model = nn.ModuleList([nn.GRU(4, 8), cr.GRU(4, 8, reset_after=False)])
    x, before = torch.randn(3, 2, 4), torch.get_rng_state()
    assert all(layer(x) for layer in cr.freeze(model, precision="int8"))
    assert torch.equal(before, torch.get_rng_state())


def test_a_state_dict_brings_its_own_formats():
    calm, wild = nn.GRU(16, 64), nn.GRU(16, 64)
    a_chaotic_state(wild, None)
    calm, wild = (cr.freeze(layer, precision="int8") for layer in (calm, wild))
    assert calm.packed_weights.shape != wild.packed_weights.shape
    with pytest.raises(RuntimeError, match="expected as many bytes as their header says"):
        calm.load_state_dict({"packed_weights": wild.packed_weights[:-64]})
    calm.load_state_dict(wild.state_dict())
    assert_same(calm(x := torch.randn(3, 2, 16)), wild(x), 0)
