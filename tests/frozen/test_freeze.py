"""What freeze does to a model, and how the copy gets on with the rest of torch."""

import copy
import io
import pickle
import warnings

import pytest
import safetensors.torch
import torch
from cases import COMPILERS, assert_near_exact, assert_same, needs_torchscript
from frozen_oracle import PRECISIONS
from hypothesis import given
from hypothesis import strategies as st
from stored_subclass import Doubling
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, prune

import torch_cudnnrnn as cr
from torch_cudnnrnn._core.native import ops

X = torch.linspace(-1, 1, 60).view(5, 3, 4)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.cell = nn.Linear(4, 4), nn.GRUCell(6, 2)
        self.rnn = nn.LSTM(4, 3, 2, batch_first=True, dropout=0.5, bidirectional=True)

    def forward(self, x, **steps):
        self.rnn.flatten_parameters()
        return self.cell(self.rnn(self.before(x), **steps)[0][:, 0])


def test_the_copy_is_for_inference_and_the_original_is_untouched():
    model = Model()
    state = copy.deepcopy(model.state_dict())
    frozen = cr.freeze(model)
    assert type(model.rnn) is nn.LSTM and model.training and model.before.weight.requires_grad
    assert_same(model.state_dict(), state, 0)
    assert isinstance(frozen.rnn, nn.LSTM) and not frozen.training and not frozen(X).requires_grad
    assert [*frozen.state_dict()][2:] == ["cell.packed_weights", "rnn.packed_weights"]
    assert "frozen='float32'" in repr(frozen.cell)
    expected = model.eval()(X)
    model.rnn.weight_hh_l0.data.zero_()
    assert_same(frozen(X), expected, 1e-6)


@pytest.mark.parametrize(("precision", "size"), list(zip(PRECISIONS, (4, 2, 2, 1.5), strict=True)))
def test_it_holds_its_weights_once(precision, size):
    layer = nn.LSTM(256, 256)
    stored = len(pickle.dumps(cr.freeze(layer, precision=precision)))
    assert 1 < stored / (size * 2 * layer.weight_hh_l0.numel()) < 1.06


def test_shared_layers_hooks_subclasses_and_kept_states():
    model = nn.ModuleList([layer := Doubling(4, 3), layer, cr.convert(Doubling(4, 3))])
    layer.register_forward_pre_hook(lambda module, arguments: (arguments[0] + 1,))
    model.kept = {"state": layer(X)}
    frozen = cr.freeze(model)
    assert frozen[0] is frozen[1] and not list(frozen.parameters())
    assert all(isinstance(each, Doubling) for each in frozen)
    assert_same([each(X) for each in frozen], [each(X) for each in model], 1e-6)


@pytest.mark.parametrize(
    "parametrized", [parametrizations.weight_norm, parametrizations.spectral_norm]
)
@pytest.mark.parametrize("kind", [nn.GRU, cr.GRU, nn.GRUCell])
def test_a_parametrization_is_computed_once(kind, parametrized):
    layer = parametrized(kind(4, 3), "weight_hh" + "_l0" * (kind is not nn.GRUCell))
    layer(X[0], X[0, :, :3] if kind is nn.GRUCell else None)
    frozen = pickle.loads(pickle.dumps(cr.freeze(layer)))
    assert [*frozen.state_dict()] == ["packed_weights"]
    assert_same(frozen(X[0]), layer.eval()(X[0]), 1e-6)


class Scaled(nn.GRU):
    def forward(self, x):
        return super().forward(x * self.weight_hh_l0.norm())


class MakesItsState(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(4, 3)

    def zeros(self):
        return next(self.parameters()).new_zeros(1, 3, 3)

    def forward(self, x):
        return self.rnn(x, self.zeros())


class DropsWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.name, self.raw = nn.GRU(4, 3), "weight_hh_l0", nn.Parameter(torch.ones(9, 3))

    def forward(self, x):
        self.rnn._parameters[self.name] = self.raw
        return self.rnn(x)


def clipped_by_a_hook():
    def clip(module, arguments):
        for weight in module.parameters():
            weight.data.clamp_(-0.1, 0.1)

    layer = nn.GRU(4, 3)
    layer.register_forward_pre_hook(clip)
    return layer


def with_forward_replaced(model, wrap):
    model.forward = wrap(model.forward)
    return model


def with_tiny_weights():
    layer = nn.GRU(4, 3)
    layer.weight_ih_l0.data *= 1e-8
    return layer


def with_weight(value):
    layer = nn.GRU(4, 3)
    layer.weight_hh_l0.data[1, 1] = value
    return layer


@pytest.mark.parametrize(
    ("make", "precision", "reason"),
    [
        (lambda: prune.l1_unstructured(cr.GRU(4, 3), "weight_hh_l0", 2), "int8", "not a parameter"),
        (lambda: Scaled(4, 3), "float32", "Scaled uses weight_hh_l0"),
        (MakesItsState, "float32", "MakesItsState uses parameters"),
        (DropsWeights, "float32", "DropsWeights uses _parameters"),
        (clipped_by_a_hook, "float32", "GRU uses parameters"),
        (lambda: with_forward_replaced(nn.GRU(4, 3), lambda f: f), "int8", "was replaced"),
        (
            lambda: with_forward_replaced(nn.Sequential(nn.GRU(4, 3)), lambda f: lambda x: f(x)),
            "int8",
            "was replaced",
        ),
        (with_tiny_weights, "float16", "weight_ih_l0 is too large or too small for float16"),
        (lambda: with_weight(65520), "float16", "too large"),
        (lambda: with_weight(torch.inf), "int8", "not finite"),
        (lambda: cr.freeze(nn.GRU(4, 3)), "int8", "frozen already"),
        (lambda: nn.Linear(4, 3), "int8", "found no recurrent layer"),
    ],
)
def test_what_it_cannot_freeze_is_left_with_a_warning(make, precision, reason):
    model = make()
    with pytest.warns(UserWarning, match=reason) as caught:
        frozen = cr.freeze(model, precision=precision)
    assert len(caught) == 1 and type(frozen) is type(model)
    torch.testing.assert_close(frozen(X), model.eval()(X), equal_nan=True)


def test_int8_refuses_a_matrix_whose_sums_could_overflow():
    with pytest.raises(RuntimeError, match="expected at most 65536 features in int8, got 65537"):
        ops.pack_product(torch.ones(1, 65537), torch.ones(1), PRECISIONS.index("int8"))


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda f: cr.freeze(f, precision="int4"), "precision: expected one of.*got 'int4'"),
        (lambda f: cr.freeze(len), "model: expected a torch.nn.Module"),
        (lambda f: cr.freeze(nn.GRU(2, 2, device="meta")), "expected it on the CPU, got meta"),
        (lambda f: f.rnn(X.double()), "input: expected dtype float32.*got float64"),
        (lambda f: f.rnn(X.to("meta")), "meta device"),
        (lambda f: f.rnn(X.to_sparse()), "input: expected a dense tensor"),
        (lambda f: f.rnn(X[..., :3]), "Expected 4, got 3"),
        (lambda f: f.rnn(X.tolist()), "input: expected a Tensor"),
        (lambda f: f.rnn(X, X), "hx: expected a pair"),
        (lambda f: f.rnn(X, (X, None)), "hx: expected a pair"),
        (lambda f: f.rnn(X, (X, X)), r"hx\[0\]: expected shape \[4, 5, 3\]"),
        (lambda f: f.rnn(X, lengths=[9] * 5), r"lengths\[0\]: expected"),
        (lambda f: f.rnn(X, return_states=True), "return_states: expected False"),
        (lambda f: f.train()(X), "no dropout"),
        (lambda f: f.cell(X), "input: expected 1 or 2 dimensions"),
        (lambda f: f.cell(torch.ones(2, 6), torch.ones(1, 2)), r"hx: expected shape \[2, 2\]"),
        (lambda f: f.cell(torch.ones(2, 6), (X, X)), "hx: expected a tensor"),
        (lambda f: cr.revert(f), "it is frozen"),
        (lambda f: cr.interop.to_flat(f.rnn), "frozen"),
        (lambda f: f.rnn.reset_parameters(), "frozen"),
        (lambda f: setattr(f.rnn, "weight_hh_l0", nn.Parameter(X)), "weight_hh_l0.*frozen"),
        (lambda f: setattr(f.rnn, "cell_clip", (-1, 1)), "cell_clip.*frozen"),
        (lambda f: setattr(f.rnn, "bias", False), "bias.*frozen"),
        (lambda f: setattr(f.cell, "input_size", 1), "input_size.*frozen"),
        (lambda f: torch.func.vmap(f)(X[None]), "frozen layer cannot run under torch.func"),
    ],
)
def test_bad_input(call, pattern):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=pattern):
        call(cr.freeze(Model()))


@pytest.mark.parametrize("how", ["eager", "compiled", "exported", "cell", "state"])
def test_gradients_are_refused_by_name(fresh_compiler, how):
    frozen, x = cr.freeze(Model()), X.clone().requires_grad_()
    run = {
        "eager": lambda: frozen(x),
        "compiled": lambda: torch.compile(frozen, fullgraph=True, backend="aot_eager")(x),
        "exported": lambda: torch.export.export(frozen, (X,)).module()(x),
        "cell": lambda: frozen.cell(x.view(10, 6)),
        "state": lambda: frozen.cell(torch.ones(30, 6), x.view(30, 2)),
    }[how]
    loss = run().sum() + x.sum()
    with pytest.raises(RuntimeError, match="a frozen layer has no gradient"):
        loss.backward()


def test_forward_mode_is_refused():
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="frozen layer has no gradient"):
        cr.freeze(nn.GRU(4, 3))(forward_ad.make_dual(X, X))


@pytest.mark.parametrize("backend", COMPILERS)
def test_compile(fresh_compiler, backend):
    frozen = cr.freeze(Model(), precision="int8")
    compiled = torch.compile(frozen.rnn, fullgraph=True, backend=backend, dynamic=True)
    for x in X, X[:2, :2]:
        steps = {"lengths": torch.arange(len(x)) % 3, "resets": x[..., 0] > 0}
        assert_same(compiled(x, **steps), frozen.rnn(x, **steps), 0)
    assert_same(torch.compile(frozen, fullgraph=True, backend=backend)(X), frozen(X), 1e-2)


def test_the_operator_passes_opcheck():
    packed = cr.freeze(nn.GRU(4, 3)).packed_weights
    arguments = (packed, X, [], None, torch.tensor([1, 5, 0]), None, "gru", 3, 1, False, 0)
    assert set(torch.library.opcheck(ops.frozen_rnn.default, arguments).values()) == {"SUCCESS"}


def test_autocast_and_fx_and_casts_of_the_model():
    frozen = cr.freeze(Model())
    assert_same(torch.fx.symbolic_trace(nn.Sequential(frozen.rnn))(X), frozen.rnn(X), 0)
    with torch.autocast("cpu", torch.bfloat16):
        found = frozen(X)
    assert found.dtype == torch.float32
    assert_same(found, frozen(X), 0.02)
    assert_same(copy.deepcopy(frozen.rnn).half()(X), frozen.rnn(X), 0)


def test_a_frozen_cell_in_a_scan_runs_as_the_loop():
    cell, h = nn.GRUCell(4, 3), torch.zeros(3, 3)
    frozen = cr.freeze(cell)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert_same(cr.Recurrent(frozen)(X, h), cr.Recurrent(cell)(X, h), 1e-6)


def test_state_dicts_load_only_at_their_own_precision():
    first, second = (cr.freeze(Model(), precision="float16") for _ in range(2))
    second.load_state_dict(safetensors.torch.load(safetensors.torch.save(first.state_dict())))
    assert_same(second(X), first(X), 0)
    with pytest.raises(RuntimeError, match=r"cell\.packed_weights: expected.*same precision"):
        second.load_state_dict(cr.freeze(Model(), precision="bfloat16").state_dict())
    torch.save(first, file := io.BytesIO())
    assert_same(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(X), first(X), 0)


@given(data=st.data(), precision=st.sampled_from(PRECISIONS))
def test_malformed_packed_weights_never_crash(data, precision):
    frozen = cr.freeze(nn.LSTM(4, 9, 2, proj_size=3), precision=precision)
    expected, packed = frozen(X), frozen.packed_weights
    value = data.draw(st.sampled_from([-1, 0, 1, 2, 3, 8, 10, 2**31, 2**62]))
    packed[:192].view(torch.int64)[data.draw(st.sampled_from([*range(10), 12, 16]))] = value
    frozen.packed_weights = packed[: data.draw(st.sampled_from([None, None, 0, 100, -64]))]
    try:
        found = frozen(X)
    except RuntimeError as error:
        assert "xpected" in str(error)
    else:
        assert found[0].shape[:2] == expected[0].shape[:2]


def test_a_model_in_another_dtype_stays_callable():
    model = Model().double().eval()
    with pytest.warns(UserWarning, match=r"call model\.float\(\) first"):
        assert_same(cr.freeze(model)(X.double()), model(X.double()))
    assert_near_exact(cr.freeze(model.rnn)(X), torch.float32, model.rnn(X.double()), 1e-6)


@needs_torchscript
def test_a_scripted_model_is_left():
    with pytest.warns(UserWarning, match="it is TorchScript"):
        cr.freeze(torch.jit.script(nn.GRU(4, 3)))


def test_autocast_does_not_reach_a_parametrization():
    layer = parametrizations.orthogonal(nn.RNN(4, 6), "weight_hh_l0")
    with torch.autocast("cpu"):
        frozen = cr.freeze(layer)
    assert_same(frozen(X), layer(X), 1e-6)


def test_a_state_dict_loads_into_an_emptied_model():
    frozen = cr.freeze(Model())
    emptied = copy.deepcopy(frozen).to("meta").to_empty(device="cpu")
    emptied.rnn.packed_weights.fill_(255)
    assert "frozen)" in repr(emptied.rnn)
    emptied.load_state_dict(frozen.state_dict())
    assert_same(emptied(X), frozen(X), 0)
