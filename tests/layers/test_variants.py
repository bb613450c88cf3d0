"""layer_norm, recurrent_dropout, zoneout, the activations, reset_after and return_states."""

import copy
import pickle

import pytest
import torch
from cases import as_list, assert_near_exact, assert_same, make_layer, with_gradients
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves

import torch_cudnnrnn as cr

pytestmark = pytest.mark.filterwarnings("error:scan runs this step")


def normalised(v):
    return (v - v.mean()) / (v.var(correction=0) + 1e-5).sqrt()


def one_step(layer, w, x, h, c):
    """The equations for one sequence, on vectors. `w` gives a weight by its role."""
    act, gate, size = layer.activation, layer.recurrent_activation, layer.hidden_size
    a, b = w("weight_ih") @ x, w("weight_hh") @ h
    if layer.layer_norm:
        a, b = normalised(a) * w("gain_ih"), normalised(b) * w("gain_hh")
    a, b = (a + w("bias_ih")).view(-1, size), (b + w("bias_hh")).view(-1, size)
    if layer.mode == "LSTM":
        c = gate(a[1] + b[1]) * c + gate(a[0] + b[0]) * act(a[2] + b[2])
        c = c.clamp(*layer.cell_clip) if layer.cell_clip else c
        seen = normalised(c) * w("gain_c") + w("bias_c") if layer.layer_norm else c
        new = gate(a[3] + b[3]) * act(seen)
        new = w("weight_hr") @ new if layer.proj_size else new
    elif layer.mode == "GRU":
        r, z = gate(a[0] + b[0]), gate(a[1] + b[1])
        before = (w("weight_hh") @ (r * h) + w("bias_hh"))[2 * size :]
        new = (1 - z) * act(a[2] + (r * b[2] if layer.reset_after else before)) + z * h
    else:
        new = getattr(torch, layer.nonlinearity)(a[0] + b[0])
    return layer.zoneout * h + (1 - layer.zoneout) * new, c


def by_the_equations(layer, x, hx, lengths, resets):
    """In evaluation. Returns what return_states=True does, flat."""
    count, (steps, batch) = 1 + layer.bidirectional, x.shape[:2]
    history = [s.new_zeros(steps, *s.shape) for s in hx]
    finals = [s.clone() for s in hx]
    for index in range(len(hx[0])):
        back, suffix = index % count, f"_l{index // count}" + "_reverse" * (index % count)
        if index and not back:
            x = torch.cat(history[0][:, index - count : index].unbind(1), -1)
        for b in range(batch):
            h, c = hx[0][index, b], hx[-1][index, b]
            for t in range(lengths[b])[:: -1 if back else 1]:
                if t + back < lengths[b] and resets[t + back, b]:
                    h, c = 0 * h, 0 * c
                h, c = one_step(
                    layer, lambda role, s=suffix: getattr(layer, role + s, 0), x[t, b], h, c
                )
                for i, state in enumerate((h, c)[: len(hx)]):
                    history[i][t, index, b] = finals[i][index, b] = state
    return [torch.cat(history[0][:, -count:].unbind(1), -1), *finals, *history]


ACTIVATIONS = {
    "activation": F.softsign,
    "recurrent_activation": lambda v: (0.2 * v + 0.5).clamp(0, 1),
}
VARIANTS = {
    "lstm": ("lstm", {}),
    "lstm with layer norm": ("lstm", {"layer_norm": True, "bias": False}),
    "lstm with all": (
        "lstm",
        {
            "layer_norm": True,
            "zoneout": 0.3,
            "recurrent_dropout": 0.3,
            "proj_size": 3,
            "cell_clip": (-0.4, 0.5),
        }
        | ACTIVATIONS,
    ),
    "gru with layer norm": ("gru", {"layer_norm": True, "zoneout": 0.2}),
    "gru reset before": ("gru", {"reset_after": False, "recurrent_dropout": 0.3} | ACTIVATIONS),
    "rnn": ("rnn_relu", {"layer_norm": True, "zoneout": 0.2, "recurrent_dropout": 0.2}),
}
every_variant = pytest.mark.parametrize("variant", VARIANTS)


def problem(variant, layers=2, device="cpu", **more):
    cell, options = VARIANTS[variant]
    layer = (
        make_layer(cell, 4, 5, layers, bidirectional=True, **options, **more).to(device).double()
    )
    for name, weight in layer.named_parameters():
        if name.startswith(("gain", "bias_c")):
            weight.data += 0.3 * torch.randn_like(weight)
    widths = [layer.proj_size or 5, 5][: 1 + (cell == "lstm")]
    x, *hx = (
        torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
        for shape in [(5, 4, 4), *[(2 * layers, 4, width) for width in widths]]
    )
    return layer, x, hx, {"lengths": [3, 5, 1, 4], "resets": torch.rand(5, 4) < 0.25}


def call(layer, x, hx, **options):
    return tree_leaves(
        layer(x, tuple(hx) if len(hx) == 2 else hx[0], return_states=True, **options)
    )


@every_variant
@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_against_the_equations(variant, where):
    if where == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    layer, x, hx, masks = problem(variant, device=where)
    learned = [x, *hx, *layer.eval().parameters()]
    for masks["lengths"][2] in 1, 0:
        assert_same(
            with_gradients(call(layer, x, hx, **masks), learned),
            with_gradients(by_the_equations(layer, x, hx, **masks), learned),
        )


@every_variant
def test_gradcheck_in_training(variant):
    layer, x, hx, masks = problem(variant, dropout=0.2)

    def run(*_):
        torch.manual_seed(0)
        return call(layer, x, hx, **masks)

    assert torch.autograd.gradcheck(
        run, [x, *hx, *layer.parameters()], fast_mode=True, check_undefined_grad=False
    )


def test_packed_batch_first_and_unbatched_input():
    layer, x, hx, masks = problem("lstm with all")
    expected = call(layer.eval(), x, hx, **masks)
    packed = [
        pack_padded_sequence(t, masks["lengths"], enforce_sorted=False)
        for t in (x, masks["resets"])
    ]
    output, *states = layer(packed[0], tuple(hx), resets=packed[1], return_states=True)
    assert_same([pad_packed_sequence(output)[0], *tree_leaves(states)], expected)

    alone = call(layer, x[:, 1], [s[:, 1] for s in hx], resets=masks["resets"][:, 1])
    assert_same(alone, [t.select(-2, 1) for t in expected])

    layer.batch_first = True
    found = call(layer, x.transpose(0, 1), hx, lengths=masks["lengths"], resets=masks["resets"].t())
    assert_same(found, [expected[0].transpose(0, 1), *expected[1:]])


@pytest.mark.parametrize("cell", ["lstm", "gru", "rnn_tanh"])
def test_return_states_adds_to_the_engines_results(cell):
    layer, x = make_layer(cell, 4, 4, 2, input_mode="skip_input"), torch.randn(5, 3, 4)
    *results, history = layer(x, return_states=True)
    assert_same(tuple(results), layer(x), 1e-5)
    assert_same([states[2] for states in as_list(history)], as_list(layer(x[:3])[1]), 1e-5)


def test_recurrent_dropout_has_one_mask_for_each_sequence_and_direction():
    layer = cr.RNN(
        1, 50, nonlinearity="relu", bias=False, bidirectional=True, recurrent_dropout=0.25
    )
    for name, weight in layer.named_parameters():
        weight.data = torch.eye(50) if "hh" in name else torch.zeros(50, 1)
    history = layer(torch.zeros(4, 60, 1), torch.ones(2, 60, 50), return_states=True)[2]
    forward, backward = history[:, 0], history[:, 1].flip(0)
    for states in forward, backward:
        assert_same(states, states[0] ** torch.arange(1, 5)[:, None, None], 1e-5)
        assert_same(states[0].unique(), torch.tensor([0, 4 / 3]), 1e-6)
        assert abs((states[0] == 0).float().mean() - 0.25) < 0.03
    assert not torch.equal(forward, backward)
    assert not torch.equal(forward[:, 0], forward[:, 1])


@pytest.mark.parametrize("reset_after", [True, False])
def test_recurrent_dropout_spares_the_h_that_a_gru_carries(reset_after):
    layer, x, h = (
        cr.GRU(3, 4, recurrent_dropout=1.0, reset_after=reset_after),
        torch.randn(5, 2, 3),
        torch.randn(1, 2, 4),
    )
    found = layer(x, h)
    layer.weight_hh_l0.data.zero_()
    assert_same(found, layer.eval()(x, h), 1e-6)


def test_zoneout_keeps_units_of_h_at_its_rate():
    layer, twin, x = (
        cr.LSTM(3, 40, zoneout=0.3).double(),
        nn.LSTM(3, 40).double(),
        torch.randn(20, 30, 3).double(),
    )
    twin.load_state_dict(layer.state_dict())
    h, c = layer(x, return_states=True)[2]
    new_h, new_c = twin(x[1:].flatten(0, 1)[None], [s[:-1].reshape(1, -1, 40) for s in (h, c)])[1]
    kept = h[1:] == h[:-1]
    assert_same(h[1:], torch.where(kept, h[:-1], new_h.view_as(h[1:])))
    assert_same(c[1:], new_c.view_as(c[1:]))
    assert abs(kept.double().mean() - 0.3) < 0.02
    assert abs((kept[1:] & kept[:-1]).double().mean() - 0.09) < 0.02
    layer.zoneout = 1.0
    assert not layer(x)[0].any()


def test_weights_and_their_start():
    layers = []
    for package, options in (cr, {"layer_norm": True}), (nn, {}):
        torch.manual_seed(0)
        layers.append(package.LSTM(3, 4, 2, bidirectional=True, **options))
    ours, theirs = layers
    for _ in range(2):
        extra = {n: w for n, w in ours.state_dict().items() if n not in theirs.state_dict()}
        assert_same({n: ours.state_dict()[n] for n in theirs.state_dict()}, theirs.state_dict())
        assert {n: w.tolist() for n, w in extra.items() if n.endswith("l1_reverse")} == {
            "gain_ih_l1_reverse": [1] * 16,
            "gain_hh_l1_reverse": [1] * 16,
            "gain_c_l1_reverse": [1] * 4,
            "bias_c_l1_reverse": [0] * 4,
        }
        assert len(extra) == 16
        for weight in ours.parameters():
            weight.data += 1
        torch.manual_seed(0)
        ours.reset_parameters()
    assert repr(ours) == "LSTM(3, 4, num_layers=2, bidirectional=True, layer_norm=True)"


def test_an_activation_that_is_a_module_and_copies():
    layer, x = cr.GRU(3, 4, activation=nn.PReLU(), zoneout=0.1).eval(), torch.randn(5, 2, 3)
    layer(x)[0].sum().backward()
    assert layer.activation.weight.grad.abs() > 0
    for twin in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert_same(twin(x), layer(x))


@pytest.mark.parametrize("base", [cr.LSTM, nn.LSTM])
def test_a_subclass_keeps_its_own_attributes_of_these_names(base):
    class Own(base):
        def __init__(self):
            super().__init__(3, 4)
            self.layer_norm, self.activation, self.zoneout = nn.LayerNorm(4), torch.relu, 0.5

    layer, twin, x = Own(), nn.LSTM(3, 4), torch.randn(5, 2, 3)
    layer = layer if base is cr.LSTM else cr.convert(layer)
    twin.load_state_dict(layer.state_dict(), strict=False)
    assert isinstance(layer, cr.LSTM)
    assert isinstance(layer.layer_norm, nn.LayerNorm)
    assert_same(layer(x), twin(x), 1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, None], ids=["bfloat16", "autocast"])
def test_half_precision(dtype):
    layer, x = cr.LSTM(3, 4, layer_norm=True).to(dtype), torch.randn(5, 2, 3, dtype=dtype)
    with torch.autocast("cpu", enabled=dtype is None):
        found = layer(x)[0]
    found.sum().backward()
    assert_near_exact(found, torch.bfloat16, layer.float()(x.float())[0], 0.01)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["lstm with all", "gru reset before"])
def test_compile_and_export(variant, fresh_compiler):
    layer, x, hx, masks = problem(variant, layers=1)
    masks["lengths"] = torch.tensor(masks["lengths"])
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    call(compiled, x, hx, **masks)[0].sum().backward()
    learned = [x, *layer.eval().parameters()]
    assert_same(*[with_gradients(call(run, x, hx, **masks), learned) for run in (compiled, layer)])
    program = torch.export.export(
        layer, (x.detach(),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
    )
    with torch.no_grad():
        assert_same(program.module()(longer := torch.cat([x, x])), layer(longer))


@pytest.mark.parametrize(
    ("cell", "options", "message"),
    [
        ("gru", {"layer_norm": True, "reset_after": False}, "layer_norm cannot be.*reset_after"),
        (
            "lstm",
            {"layer_norm": True, "input_mode": "auto_select"},
            "layer_norm cannot be.*skip_input",
        ),
        ("lstm", {"reset_after": False}, "reset_after=False is only supported for GRU"),
        ("rnn_tanh", {"activation": torch.relu}, "activation is only supported for LSTM and GRU"),
        (
            "gru",
            {"zoneout": 0.1, "algorithm": "autotune"},
            "algorithm='autotune' cannot be.*zoneout",
        ),
        ("gru", {"zoneout": 1.5}, "zoneout: expected a probability"),
        ("gru", {"recurrent_dropout": float("nan")}, "recurrent_dropout: expected a probability"),
        ("gru", {"recurrent_dropout": True}, "recurrent_dropout: expected a number"),
        ("gru", {"layer_norm": 1}, "layer_norm: expected a bool"),
        ("gru", {"activation": "relu"}, "activation: expected a function"),
        ("gru", {"recurrent_activation": nn.ReLU}, "recurrent_activation: expected a function"),
    ],
)
def test_refused_when_made(cell, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_layer(cell, 4, 4, **options)


def test_refused_later():
    layer, x = cr.GRU(3, 4, layer_norm=True), torch.randn(5, 2, 3)
    for action, message in [
        (lambda: cr.revert(layer), "has no layer_norm=True"),
        (lambda: cr.interop.to_flat(layer), "cannot express layer_norm"),
        (lambda: cr.interop.to_keras(layer), "cannot express layer_norm"),
        (lambda: torch.fx.symbolic_trace(layer), "only as a submodule"),
        (lambda: layer(x, torch.zeros(1, 1, 4)), "hx"),
        (lambda: torch.export.export(layer, (x, torch.zeros(2, 2, 4))), "hx: expected shape"),
        (lambda: layer(x[..., :2]), "input"),
        (lambda: layer(x, return_states=1), "return_states: expected a bool"),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            action()


def test_keras_activations_and_a_reset_before_gru_without_bias():
    layer = cr.GRU(3, 4, bias=False, batch_first=True, reset_after=False, activation=torch.relu)
    weights, x = cr.interop.to_keras(layer), torch.randn(2, 5, 3)
    assert_same(
        cr.interop.from_keras(weights, "gru", reset_after=False, activation="relu")(x), layer(x)
    )
    with pytest.raises(ValueError, match="'hard_sigmoid' differs between releases"):
        cr.interop.from_keras(weights, "gru", recurrent_activation="hard_sigmoid")


def test_an_activation_that_works_in_place():
    layers = [cr.LSTM(4, 4, activation=nn.ELU(inplace=flag)).double() for flag in (True, False)]
    layers[0].load_state_dict(layers[1].state_dict())
    x = torch.randn(5, 3, 4, dtype=torch.float64, requires_grad=True)
    assert_same(*[with_gradients(tree_leaves(layer(x)), [x]) for layer in layers])
    with torch.no_grad():
        assert_same(*[layer(x) for layer in layers])


def test_an_activation_with_half_precision_weights():
    layer, x = cr.GRU(4, 4, activation=nn.PReLU()).bfloat16(), torch.randn(5, 3, 4).bfloat16()
    assert_near_exact(layer(x), torch.bfloat16, layer.float()(x.float()), 0.03)
    with pytest.raises(ValueError, match="an activation with weights"):
        cr.interop.to_keras(layer)


@pytest.mark.parametrize("dynamic", [pytest.param(True, marks=pytest.mark.slow), None])
def test_a_rate_that_changes_under_compile(dynamic, fresh_compiler):
    layer, x = cr.GRU(4, 4, zoneout=0.2).eval(), torch.randn(5, 3, 4)
    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for layer.zoneout in 0.2, 0.6, 0.7:
        assert_same(compiled(x), layer(x), 1e-6)
    layer.train().zoneout = 1.0
    assert not compiled(x)[0].any()
