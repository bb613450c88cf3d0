"""mask=, against each sequence run alone on the steps that it keeps."""

import dataclasses

import pytest
import torch
from cases import COMPILERS, assert_same, cases, flat, with_gradients
from hypothesis import given
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import torch_cudnnrnn as cr


def one_by_one(run, x, mask, states, resets=None):
    """Time-major. `run(x, states, resets)` gives the output and the final states."""
    outputs, finals = [], []
    for b, kept in enumerate(mask.t()):
        own, rows = [state[..., b : b + 1, :] for state in states], x[kept, b : b + 1]
        # An empty sequence gets a step of zeros, for the shapes alone.
        steps = rows if kept.any() else x.new_zeros(1, 1, x.shape[2])
        anew = None if resets is None or not kept.any() else resets[kept, b : b + 1]
        output, *last = run(steps, own, anew)
        whole = output.new_zeros(len(x), *output.shape[1:])
        outputs.append(whole.index_put((kept,), output) if kept.any() else whole)
        finals.append(last if kept.any() else own or [*map(torch.zeros_like, last)])
    return [torch.cat(outputs, 1), *[torch.cat(each, -2) for each in zip(*finals, strict=True)]]


def as_hx(states):
    return None if not states else states[0] if len(states) == 1 else tuple(states)


@given(case=cases(dropout=False))
def test_values_and_gradients(device, case):
    case = dataclasses.replace(case, lengths=None, packed=False, batch=max(case.batch, 1))
    layer, (x, *states) = case.layer(device=device), case.inputs(device)
    swap = (lambda t: t.transpose(0, 1)) if case.batch_first else (lambda t: t)
    mask = torch.rand(x.shape[:2], generator=torch.Generator().manual_seed(case.seed)) < 0.6
    swap(mask)[0, 0], resets = True, case.keywords(device).get("resets")
    poisoned = x.masked_fill(~mask[..., None].to(device), torch.nan)
    found = flat(layer(poisoned, as_hx(states), mask=mask, resets=resets))

    def run(x, states, resets):
        output, *finals = flat(
            layer(swap(x), as_hx(states), resets=resets if resets is None else swap(resets))
        )
        return swap(output), *finals

    anew = None if resets is None else swap(resets)
    output, *finals = one_by_one(run, swap(x), swap(mask).to(device), states, anew)
    learned = [x, *states, *layer.parameters()]
    assert_same(
        with_gradients(found, learned), with_gradients([swap(output), *finals], learned), 1e-9
    )


X = torch.randn(6, 4, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
MASK = torch.tensor([[0, 0, 1, 1, 1, 1], [1, 0, 0, 1, 1, 0], [0] * 6, [1] * 6]).t().bool()


@pytest.mark.parametrize("has_hx", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
def test_recurrent(has_hx, batch_first):
    cells = nn.ModuleList([nn.GRUCell(3, 5), nn.GRUCell(3, 5)]).double()
    ours, theirs = cr.Recurrent(*cells, batch_first=batch_first), cr.GRU(3, 5, bidirectional=True)
    for weight, source in zip(theirs.double().parameters(), cells.parameters(), strict=True):
        weight.data = source.data
    hx, resets = torch.randn(2, 4, 5).double() if has_hx else None, X[..., 0] > 0.5
    swap = (lambda t: t.transpose(0, 1)) if batch_first else (lambda t: t)
    x = X.masked_fill(~MASK[..., None], torch.nan)
    output, state = ours(
        swap(x), tuple(hx) if has_hx else None, mask=swap(MASK), resets=swap(resets)
    )
    assert_same((swap(output), torch.stack(state)), theirs(X, hx, mask=MASK, resets=resets))


def test_options_and_the_state_after_each_step():
    layer = cr.LSTM(3, 5, 2, layer_norm=True).double()
    output, final, (_, c) = layer(X, mask=MASK, return_states=True)
    assert_same([output, *final], one_by_one(lambda x, *_: flat(layer(x)), X, MASK, []))
    assert_same(c[MASK[:, 1], :, 1], layer(X[MASK[:, 1], 1], return_states=True)[2][1])
    assert not c.transpose(1, 2)[~MASK].any()


def test_other_forms_of_it():
    layer = cr.GRU(3, 5).double()
    output, h = layer(X, mask=MASK)
    for mask in MASK.tolist(), MASK.numpy(), MASK.long() * 7:
        assert_same(layer(X, mask=mask), (output, h), 0)
    assert_same(layer(X[:, 1], mask=MASK[:, 1]), (output[:, 1], h[:, 1]))
    assert layer(X[:, :0], mask=MASK[:, :0])[0].shape == (6, 0, 5)
    assert_same(torch.fx.symbolic_trace(layer)(X, mask=MASK), (output, h), 0)
    masks = torch.stack([MASK, ~MASK])
    assert_same(torch.vmap(lambda mask: layer(X, mask=mask)[0])(masks)[0], output)


@pytest.mark.parametrize("backend", COMPILERS)
@pytest.mark.parametrize("make", [lambda: cr.LSTM(3, 5), lambda: cr.Recurrent(nn.GRUCell(3, 5))])
def test_compiled_whole(fresh_compiler, make, backend):
    layer = make().double()
    compiled = torch.compile(layer, fullgraph=True, backend=backend, dynamic=True)
    for x, mask in (X, MASK), (X[1:, :2], ~MASK[1:, :2]):
        assert_same(compiled(x, mask=mask), layer(x, mask=mask))


@pytest.mark.parametrize("make", [lambda: cr.GRU(3, 5), lambda: cr.Recurrent(nn.GRUCell(3, 5))])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: f(X, mask=MASK, lengths=[1] * 4), "mask: expected None with lengths"),
        (lambda f: f(pack_sequence([X[:, 0]]), mask=MASK), "mask: expected None with a Packed"),
        (lambda f: f(X, mask=MASK.t()), r"mask: expected shape \[6, 4\].*got \[4, 6\]"),
        (lambda f: f(X, mask=MASK[..., None]), r"mask: expected shape \[6, 4\]"),
        (lambda f: f(X, mask=MASK.float().log()), "mask: expected booleans.*got torch.float32"),
        (lambda f: f(X, mask="all"), "mask: expected a tensor"),
    ],
)
def test_bad_input(make, call, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        call(make().double())


def test_an_input_that_the_sequences_share_is_refused():
    layer = cr.Recurrent(lambda x, h, dt: h + dt * x)
    with pytest.raises(ValueError, match=r"with mask, expected steps and 4 sequences.*\[6\]"):
        layer((X, torch.ones(6)), X[0], mask=MASK)
