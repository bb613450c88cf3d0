"""Options that are set after construction, and subclasses' own attributes by the same names."""

import copy
import pickle

import pytest
import torch
from cases import assert_same
from torch import nn

import torch_cudnnrnn as cr

X = torch.linspace(-2, 2, 24).view(4, 2, 3)
OPTIONS = {
    "reset_after": False,
    "zoneout": 0.3,
    "recurrent_dropout": 0.5,
    "activation": torch.relu,
    "recurrent_activation": nn.Hardsigmoid(),
}


class Plain(cr.GRU):
    pass


class Torchs(nn.GRU):
    pass


def computes_like(layer, **options):
    twin = cr.GRU(3, 4, **options)
    twin.load_state_dict(layer.state_dict(), strict=False)
    found = []
    for module in layer, twin:
        torch.manual_seed(0)
        found.append(module(X))
    assert_same(*found, 1e-6)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("base", [cr.GRU, Plain, nn.GRU, Torchs])
def test_an_option_that_is_set_later_takes_effect(base, name):
    layer = base(3, 4) if issubclass(base, cr.GRU) else cr.convert(base(3, 4))
    layer(X)
    setattr(layer, name, OPTIONS[name])
    for twin in layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        computes_like(twin, **{name: OPTIONS[name]})


def test_options_add_up_and_can_be_taken_back():
    layer = cr.GRU(3, 4, activation=nn.ReLU())
    layer.reset_after = False
    computes_like(layer, activation=torch.relu, reset_after=False)
    layer.activation, layer.reset_after = torch.tanh, True
    computes_like(layer)


@pytest.mark.parametrize(
    ("make", "name", "value", "message"),
    [
        (cr.GRU, "layer_norm", True, "needs weights"),
        (cr.LSTM, "reset_after", False, "only supported for GRU"),
        (cr.RNN, "activation", torch.relu, "RNN has nonlinearity"),
        (cr.GRU, "activation", "relu", "expected a function"),
        (cr.GRU, "zoneout", 2, "from 0 to 1"),
        (lambda *sizes: cr.freeze(cr.GRU(*sizes)), "reset_after", False, "frozen"),
    ],
)
def test_what_cannot_take_effect_raises(make, name, value, message):
    layer = make(3, 4)
    before = layer(X)
    with pytest.raises((TypeError, ValueError), match=message):
        setattr(layer, name, value)
    assert_same(layer(X), before)


class Own(cr.GRU):
    def __init__(self, **options):
        super().__init__(3, 4, **options)
        self.build()

    def build(self):
        self.activation, self.layer_norm = nn.ReLU(), nn.LayerNorm(4)

    def schedule(self, rate):
        self.zoneout = rate


def test_a_subclass_with_an_option_keeps_its_own_attributes():
    layer = Own(zoneout=0.1)
    assert isinstance(layer.activation, nn.ReLU)
    layer.activation = nn.ELU()
    layer.schedule(0.4)
    computes_like(layer, zoneout=0.4)


def test_one_name_for_both_is_refused():
    class WithAMethod(cr.GRU):
        def activation(self, x):
            return x.relu()

    with pytest.raises(ValueError, match="give your own attribute another name"):
        Own(activation=torch.sin)
    with pytest.raises(TypeError, match="WithAMethod has an attribute of its own"):
        WithAMethod(3, 4, activation=torch.sin)
    computes_like(WithAMethod(3, 4, reset_after=False), reset_after=False)
