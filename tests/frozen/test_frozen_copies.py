"""A frozen model is independent of the original, and computes what that would."""

import functools
import types
import weakref

import pytest
import torch
from cases import assert_same
from torch import nn
from torch.nn.utils import parametrizations

import torch_cudnnrnn as cr

X = torch.linspace(-1, 1, 60).view(5, 3, 4)


class Net(nn.Module):
    def __init__(self, link):
        super().__init__()
        self.rnn, self.drop, self.head = nn.GRU(4, 4), nn.Dropout(0.5), nn.Linear(4, 4)
        self.encode = link(self)

    def plain(self, x):
        return self.drop(self.rnn(x)[0])

    def forward(self, x):
        encode = self.encode().plain if isinstance(self.encode, weakref.ref) else self.encode
        return self.head(encode(x))


def through_a_global(net):
    namespace = {"net": net}
    return eval("lambda x: net.plain(x)", namespace)


def wrapped(function):
    return lambda x: function(x)


LINKS = {
    "closure": lambda net: lambda x: net.plain(x),
    "default": lambda net: lambda x, net=net: net.plain(x),
    "keyword default": lambda net: lambda x, *, net=net: net.plain(x),
    "wrapped method": lambda net: wrapped(wrapped(net.plain)),
    "list": lambda net: (lambda parts: lambda x: parts[1](parts[0](x)[0]))([net.rnn, net.drop]),
    "namespace": lambda net: (lambda n: lambda x: n.f(x))(types.SimpleNamespace(f=net.plain)),
    "partial": lambda net: functools.partial(lambda scale, x: net.plain(x * scale), 1),
    "bound lambda": lambda net: types.MethodType(lambda _, x: net.plain(x), net),
    "global": through_a_global,
    "weak reference": weakref.ref,
}


@pytest.mark.parametrize("link", LINKS)
def test_no_function_leads_back_to_the_original(link):
    net = Net(LINKS[link])
    with torch.no_grad():
        expected, frozen = net.head(net.rnn(X)[0]), cr.freeze(net)
        net.rnn.weight_hh_l0.zero_()
    assert frozen.rnn._is_prepacked
    assert_same(frozen(X), expected, 1e-5)
    assert net.training and not torch.equal(net(X), net(X))


def test_what_cannot_be_copied_or_rebound_is_not_passed_over():
    def through_a_class(net):
        class Caller:
            def __call__(self, x):
                return net.plain(x)

        return Caller()

    with pytest.raises(ValueError, match="a method of Caller closes over"):
        cr.freeze(Net(through_a_class))
    net = Net(lambda net: wrapped(net.rnn.forward))
    with pytest.warns(UserWarning, match="has kept its method forward"):
        assert_same(cr.freeze(net).encode(X), net.rnn(X), 0)


def test_a_hook_still_fills_the_callers_list():
    net, seen = Net(LINKS["closure"]), []
    net.head.register_forward_hook(lambda module, given, output: seen.append(net.training))
    cr.freeze(net)(X)
    assert seen == [False]


class Listing(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.head(self.rnn(x)[0]), self.extra()


class Penalised(Listing):
    def extra(self):
        return sum(p.square().sum() for p in self.parameters())


class Counting(Listing):
    def extra(self):
        return torch.tensor(len(list(self.buffers())))


class Placed(Listing):
    def extra(self):
        return torch.ones(1, dtype=next(self.head.parameters()).dtype).to(next(self.parameters()))


def test_a_forward_that_goes_through_all_tensors():
    for net in Penalised(), Counting():
        with pytest.warns(UserWarning, match="uses (parameters|buffers)"):
            assert_same(cr.freeze(net)(X), net(X))
    assert cr.freeze(Placed()).rnn._is_prepacked


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 5, 2, bidirectional=True, proj_size=3),
        lambda: cr.LSTM(4, 5, cell_clip=0.1),
        lambda: nn.GRUCell(4, 5),
        lambda: nn.RNNCell(4, 5, bias=False, nonlinearity="relu"),
    ],
)
def test_a_float_checkpoint_is_packed(make, precision, strict):
    old, new = (nn.ModuleDict({"layer": make()}) for _ in range(2))
    frozen, checkpoint = cr.freeze(old, precision=precision), new.state_dict()
    names = list(checkpoint)
    assert frozen.load_state_dict(checkpoint, strict=strict) == ([], [])
    assert_same(frozen.state_dict(), cr.freeze(new, precision=precision).state_dict(), 0)
    assert list(checkpoint) == names


def test_a_checkpoint_that_cannot_be_taken_is_not_passed_over():
    frozen, plain = cr.freeze(nn.GRU(4, 4), precision="float16"), nn.GRU(4, 4).state_dict()
    normed = parametrizations.weight_norm(nn.GRU(4, 4), "weight_hh_l0").state_dict()
    for layer, checkpoint, message in [
        (frozen, {"bias_hh_l0": plain["bias_hh_l0"]}, "expected all its plain weights"),
        (frozen, normed, "weight_hh_l0: a frozen layer expected"),
        (frozen, nn.GRU(4, 5).state_dict(), "cannot pack.*expected"),
        (frozen, {name: 1e6 * weight for name, weight in plain.items()}, "too large"),
        (cr.GRU(4, 4), frozen.state_dict(), "expected float weights"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(checkpoint, strict=False)


@pytest.mark.parametrize("kind", [nn.GRU, nn.GRUCell])
def test_float16_keeps_a_column_of_small_weights(kind):
    layer, x = kind(4, 32), X[0].clone()
    next(layer.parameters()).data[:, 0] /= 1e8
    x[:, 0] *= 1e8
    with pytest.warns(UserWarning, match="too large or too small for float16"):
        assert_same(cr.freeze(layer, precision="float16")(x), layer(x), 1e-2)
