"""An input that changes between forward and backward does no harm where it does none in torch."""

import copy
import itertools

import pytest
import torch
from cases import assert_same
from torch import nn

import torch_cudnnrnn as cr


def gradients(layer, change, autocast=False):
    """Returns None where autograd refuses. `change` is given the input and the state."""
    torch.manual_seed(1)
    source = torch.randn(3, 3, 4, dtype=next(layer.parameters()).dtype, requires_grad=True)
    is_cell = isinstance(layer, nn.RNNCellBase)
    x, h = (source[0] * 1, source[1] * 1) if is_cell else (source * 1, source[:1] * 1)
    with torch.autocast("cpu", enabled=autocast):
        output = layer(x, (h, h * 1) if "LSTM" in type(layer).__name__ else h)
    loss = output[0].float().square().sum()
    change(x, h)
    try:
        return torch.autograd.grad(
            loss, [source, *[p for p in layer.parameters() if p.requires_grad]]
        )
    except RuntimeError as error:
        assert "inplace" in str(error)
        return None


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_a_write_in_place_works_wherever_torchs_layer_allows_it(kind):
    allowed = 0
    for dtype, batch_first, frozen, autocast, which in itertools.product(
        [torch.float32, torch.float64], *[[False, True]] * 3, [0, 1]
    ):
        options = {"batch_first": batch_first} if issubclass(kind, nn.RNNBase) else {}
        theirs = kind(4, 4, dtype=dtype, **options).requires_grad_(not frozen)
        ours = cr.convert(copy.deepcopy(theirs))

        def change(*tensors, which=which):
            tensors[which].add_(1)

        if autocast and kind is nn.LSTM and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
            continue
        if gradients(theirs, change, autocast) is not None:
            allowed += 1
            expected = gradients(ours, lambda *_: None, autocast)
            assert_same(gradients(ours, change, autocast), expected, 0)
    assert allowed


def scanning(x):
    return cr.scan(lambda h, x: (torch.tanh(h + (2 * x) @ WEIGHT), h), torch.zeros(3, 4), x)[::-1]


WEIGHT = torch.randn(4, 4, requires_grad=True)


@pytest.mark.parametrize("from_numpy", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: cr.LSTM(4, 4, batch_first=True),
        lambda: cr.GRU(4, 4, 2),
        lambda: cr.GRU(4, 4, reset_after=False),
        lambda: scanning,
    ],
)
def test_numpy_may_refill_a_batch(make, from_numpy):
    layer, x = make(), torch.randn(5, 3, 4)
    learned = [WEIGHT] if layer is scanning else list(layer.parameters())
    expected = torch.autograd.grad(layer(x)[0].sum(), learned)
    batch = x.numpy()
    loss = layer(torch.from_numpy(batch) if from_numpy else x)[0].sum()
    batch[:] = 0
    assert_same(torch.autograd.grad(loss, learned), expected, 0)
