"""Frozen options, cells and scans: their values, and that nothing kept for them goes stale."""

import copy
import gc
import io
import pickle
import threading
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import frozen_oracle
import pytest
import torch
from bench.recurrences import CASES, loop
from cases import assert_same, threaded
from frozen_oracle import PRECISIONS
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.utils._pytree import tree_leaves

import torch_cudnnrnn as cr
from torch_cudnnrnn._core import private
from torch_cudnnrnn._scan.capture.unguarded import Watched
from torch_cudnnrnn._scan.runtime import flat_scan

pytestmark = pytest.mark.filterwarnings("error:freeze", "error:scan runs")
GAIN = 1.0


class Cell(nn.Module):
    def __init__(self, features=5, units=19):
        super().__init__()
        self.input, self.norm = nn.Linear(features, units), nn.LayerNorm(units)
        self.recurrent, self.leak = nn.Parameter(torch.randn(units, units) / units), 0.5

    def forward(self, x, state):
        h, memory = state
        memory = self.leak * memory + torch.tanh(self.input(x) + h @ self.recurrent.abs())
        return torch.tanh(GAIN * self.norm(memory)), memory


def call_of(steps=4, batch=3, features=5, units=19):
    return torch.randn(steps, batch, features), tuple(torch.randn(2, batch, units).tanh())


def by_hand(cell, x, state):
    state, output = loop(lambda state, x: ((new := cell(x, state)), new[0]), state, x)
    return output, state


def is_repeated(module, *arguments):
    """Whether the call is served without a look for its plan."""
    with mock.patch.object(flat_scan, "prepare", wraps=flat_scan.prepare) as prepare:
        module(*arguments)
    return not prepare.called


def streaming(module, *arguments):
    for _ in range(4):
        module(*arguments)
    assert is_repeated(module, *arguments)
    return module


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("units", [19, 80])
def test_each_product_has_its_format(isa, precision, units):
    torch.manual_seed(0)
    cell, (x, state) = Cell(5, units).double(), call_of(1, 7, 5, units)
    frozen = cr.freeze(cr.Recurrent(copy.deepcopy(cell).float()), precision=precision)
    outer = frozen_oracle.stored(cell.input.weight, precision.replace("int8", "float32"))
    inner = frozen_oracle.stored(cell.recurrent.abs().t(), precision)
    h = torch.stack([frozen_oracle.rounded(row, precision) for row in state[0].double()])
    memory = state[1] / 2 + (F.linear(x[0].double(), outer, cell.input.bias) + h @ inner.t()).tanh()
    for division in (1,), (3, 3, 2), (3, 1, 2):
        with threaded(*division):
            assert_same(frozen(x, state)[1][1].double(), memory, 2e-6)


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: cr.LSTM(5, 33, 2, layer_norm=True, bidirectional=True, proj_size=17, cell_clip=0.8),
        lambda: cr.GRU(5, 9, 2, reset_after=False, batch_first=True),
        lambda: cr.GRU(5, 9, activation=F.softsign, recurrent_activation=F.hardsigmoid),
        lambda: cr.LSTM(5, 9, activation=lambda x: x.clamp(-1, 1), bias=False),
        lambda: cr.RNN(5, 9, zoneout=0.2, recurrent_dropout=0.3),
        lambda: parametrizations.weight_norm(cr.GRU(5, 9, layer_norm=True), "weight_hh_l0"),
        lambda: cr.Recurrent(nn.GRUCell(5, 9), cr.LSTMCell(5, 4), batch_first=True),
    ],
)
def test_every_option_and_form_of_call(make, precision):
    torch.manual_seed(0)
    model, x = make().eval(), torch.randn(4, 4, 5)
    frozen = cr.freeze(model, precision=precision)

    def compare(*arguments, **keywords):
        found, exact = (
            torch.cat([t.flatten() for t in tree_leaves(each(*arguments, **keywords))])
            for each in (frozen, model)
        )
        assert (found - exact).norm() <= {"int8": 0.03}.get(precision, 1e-5) * exact.norm()

    assert "It is frozen. Packed matrices: none" not in (report := cr.explain(frozen, x))
    assert "It is frozen" in report
    state = model(x)[1]
    for _ in range(4):
        compare(x)
        compare(x, state)
    for keywords in {"lengths": [4, 0, 2, 1]}, {"resets": x[..., 0] > 0, "mask": x[..., 1] > 0}:
        compare(x, **keywords)


def test_recurrent_dropout_alone_takes_the_layers_kernels():
    layer, x = cr.GRU(5, 9, recurrent_dropout=0.5).eval(), torch.randn(4, 3, 5)
    frozen = cr.freeze(layer)
    assert [*frozen.state_dict()] == ["packed_weights"]
    assert_same(frozen(x), layer(x), 1e-6)
    with pytest.raises(RuntimeError, match="no dropout"):
        frozen.train()(x)


class Scanning(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.step, self.weights = case.step, nn.ParameterList(case.learned)

    def forward(self, init, xs):
        return cr.scan(self.step, init, xs, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("make", CASES)
def test_the_sample_steps(make):
    torch.manual_seed(0)
    case = make(5, 3)
    frozen = cr.freeze(Scanning(case))
    with torch.no_grad():
        assert ("It is frozen" in cr.explain(frozen, case.init, case.xs)) == bool(case.learned)
        assert_same(frozen(case.init, case.xs), loop(case.step, case.init, case.xs), 1e-4)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.table = nn.GRUCell(6, 6), nn.Embedding(9, 6)

    def forward(self, tokens, keys):
        def step(h, token):
            h = self.cell(self.table(token), h)
            return h, h @ keys

        return cr.scan(step, torch.zeros(tokens.shape[1], 6), tokens, strict=True)


def test_a_models_own_scan_packs_its_weights_and_not_what_a_call_brings():
    model = Decoder()
    frozen = cr.freeze(model, precision="int8")
    for batch in 2, 3, 5, 1, 2:
        given = torch.randint(9, (4, batch)), torch.randn(6, 20)
        assert_same(frozen(*given), model(*given), 0.03)
    assert "1 in float32, 1 in int8." in cr.explain(frozen, *given)


def test_models_of_other_widths_share_a_step():
    models = [cr.Recurrent(Cell(5, units)) for units in (6, 9, 20, 9)]
    pairs = [(model, cr.freeze(model)) for model in models]
    for batch in 2, 3, 3, 3, 3, 9, 1:
        for model, frozen in pairs:
            call = call_of(3, batch, 5, len(model.cell.recurrent))
            assert_same(frozen(*call), by_hand(model.cell, *call), 1e-5)


def in_inference_mode(cell):
    with torch.inference_mode():
        cell.recurrent.mul_(3)


CHANGES = {
    "in place": lambda cell: cell.recurrent.mul_(3),
    "in inference mode": in_inference_mode,
    "through data": lambda cell: cell.input.weight.data.mul_(3),
    "through NumPy": lambda cell: cell.norm.bias.numpy().fill(0.5),
    "new data": lambda cell: setattr(cell.recurrent, "data", cell.recurrent * 2),
    "another view": lambda cell: setattr(cell.recurrent, "data", cell.recurrent.t()),
    "a new weight": lambda cell: setattr(cell.input, "bias", nn.Parameter(torch.ones(19), False)),
    "a checkpoint": lambda cell: cell.load_state_dict(Cell().state_dict()),
    "an assigned checkpoint": lambda cell: cell.load_state_dict(Cell().state_dict(), assign=True),
    "an attribute": lambda cell: setattr(cell, "leak", 0.9),
    "a hook": lambda cell: cell.input.register_forward_hook(lambda module, x, y: -y),
    "a global": lambda cell: globals().update(GAIN=2.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_frames_takes_effect(change, monkeypatch):
    monkeypatch.setitem(globals(), "GAIN", 1.0)
    call = call_of(1)
    frozen = streaming(cr.freeze(cr.Recurrent(Cell())), *call)
    before = frozen(*call)[0]
    CHANGES[change](frozen.cell)
    assert not torch.allclose(frozen(*call)[0], before)
    assert_same(frozen(*call), by_hand(frozen.cell, *call), 1e-5)


SETTINGS = types.ModuleType("settings")


def shifted(x, by=0.1):
    return x + by


def reading_in_every_way(reflects):
    """Returns a cell, and what changes each thing that it reads."""
    closed_over, SETTINGS.scale = 1.0, 1.0
    vars(SETTINGS).pop("late", None)

    class Reader(nn.Module):
        of_the_class = 1.0

        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleList([nn.Linear(5, 5), nn.Dropout(1.0)])
            self.config, self.plain = types.SimpleNamespace(gains={"a": [1.0]}), torch.ones(5)
            self.register_buffer("count", torch.tensor(1))
            self.act, self.named, self.flag = torch.tanh, 1.0, 1
            self.in_order = nn.ModuleDict({"a": nn.Softplus(), "b": nn.Tanhshrink()})

        @property
        def computed(self):
            return self.config.gains["a"][0] * hasattr(self, "extra") + 1

        def forward(self, x, h):
            x = self.parts[1](self.parts[0](x)) * self.plain * self.count * self.computed
            gain = closed_over * SETTINGS.scale * self.of_the_class * self.config.gains["a"][0]
            for part in self.in_order.values():
                x = part(x)
            x = x + (self.flag is True) + hasattr(SETTINGS, "late")
            return self.act(shifted(x + h) * gain * self.more())

        def more(self):
            return self.named

    def rebind(_):
        nonlocal closed_over
        closed_over = 0.5

    if reflects:
        Reader.more = lambda self: getattr(self, "na" + "med"[: len(self.plain)])
    return Reader(), [
        rebind,
        lambda cell: cell.in_order.update({"a": cell.in_order.pop("a")}),
        lambda cell: setattr(cell, "flag", True),
        lambda cell: setattr(SETTINGS, "late", None),
        lambda cell: setattr(SETTINGS, "scale", 0.9),
        lambda cell: setattr(Reader, "of_the_class", 0.8),
        lambda cell: setattr(cell, "of_the_class", 0.7),
        lambda cell: cell.config.gains["a"].insert(0, 0.6),
        lambda cell: setattr(cell, "extra", None),
        lambda cell: setattr(cell, "named", 0.5),
        lambda cell: cell.plain.mul_(2),
        lambda cell: setattr(cell, "plain", torch.rand(5)),
        lambda cell: cell.count.add_(1),
        lambda cell: setattr(cell, "act", torch.sin),
        lambda cell: cell.parts.__setitem__(0, cr.freeze(cr.Recurrent(nn.Linear(5, 5))).cell),
        lambda cell: setattr(shifted, "__defaults__", (shifted.__defaults__[0] + 0.1,)),
        lambda cell: setattr(Reader, "more", lambda self: 2.0),
        lambda cell: setattr(cell.parts[1], "forward", torch.cos),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("reflects", [False, True])
def test_whatever_the_cell_reads_may_change(reflects):
    cell, changes = reading_in_every_way(reflects)
    layer = cr.Recurrent(cell, strict=True).eval().requires_grad_(False)
    with mock.patch("torch_cudnnrnn._freeze.independent_copy", lambda model, _: model):
        frozen, (x, h) = cr.freeze(layer), (torch.randn(1, 2, 5), torch.randn(2, 5))
    for change in changes:
        before = streaming(frozen, x, h)(x, h)[1]
        with mock.patch.object(Watched, "have_changed", return_value=False) as asked:
            frozen(x, h)
        assert asked.called == (reflects and change not in changes[-1:])  # whether Dynamo was
        change(cell)
        assert not torch.allclose(cell(x[0], h), before)
        assert_same(frozen(x, h)[1], cell(x[0], h), 1e-5)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight_hh_l1.data.mul_(2),
        lambda layer: setattr(layer, "bias_ih_l0", nn.Parameter(torch.ones(27), False)),
        lambda layer: setattr(layer, "zoneout", 0.5),
        lambda layer: setattr(layer, "activation", torch.relu),
        lambda layer: setattr(layer, "reset_after", True),
        lambda layer: setattr(layer, "batch_first", True),
        lambda layer: parametrizations.spectral_norm(layer, "weight_hh_l0").eval(),
    ],
)
def test_a_change_to_a_layer_takes_effect(change):
    layer, x = cr.GRU(5, 9, 2, reset_after=False).eval(), torch.randn(3, 3, 5)
    frozen = streaming(cr.freeze(layer), x)
    for each in layer, frozen:
        torch.manual_seed(0)
        change(each)
    assert_same(frozen(x), layer(x), 1e-5)


@pytest.mark.parametrize("how", ["NumPy", "shared memory", "no lazy clone"])
def test_weights_that_cannot_be_cloned_lazily(how, monkeypatch):
    frozen, call = cr.freeze(cr.Recurrent(Cell())), call_of(1)
    if how == "no lazy clone":
        monkeypatch.setattr(private, "_lazy_clone", None)
    weight = frozen.cell.recurrent
    alias = {"NumPy": weight.numpy, "shared memory": weight.share_memory_}.get(how, weight.detach)()
    streaming(frozen, *call)
    for _ in range(2):
        alias[:] = alias[[*range(1, 19), 0]]
        assert torch.equal(weight, torch.as_tensor(alias))
        assert_same(frozen(*call), by_hand(frozen.cell, *call), 1e-5)


def test_frames_are_what_the_whole_sequence_gives():
    frozen, (x, state) = cr.freeze(cr.Recurrent(Cell()), precision="int8"), call_of(9)
    whole, outputs = frozen(x, state), []
    for frame in x.split(1):
        output, state = frozen(frame, state)
        outputs.append(output)
    assert is_repeated(frozen, frame, state)
    assert_same((torch.cat(outputs), state), whole, 1e-6)


def test_a_repeat_takes_only_calls_of_its_own_form():
    model, (x, (h, c)) = cr.Recurrent(Cell()), call_of(1)
    frozen = streaming(cr.freeze(model), x, (h, c))
    assert_same(frozen(x, [h, c]), model(x, [h, c]), 1e-6)
    for bad in [
        (x.double(), (h, c)),
        (x[..., :4], (h, c)),
        (x[:0], (h, c)),
        (x, (h, c, c)),
        (x, (h, None)),
        (x, (h[:2], c[:2])),
        (x, (h.to_sparse(), c)),
    ]:
        errors = []
        for each in model, frozen:
            with warnings.catch_warnings(), pytest.raises(Exception) as caught:
                warnings.simplefilter("ignore")
                each(*bad)
            errors.append(str(caught.value))
        assert errors[0] == errors[1]
    given = x.clone().requires_grad_()
    gradients = [
        torch.autograd.grad(each(given, (h, c))[0].sum(), given) for each in (model, frozen)
    ]
    assert_same(*gradients, 1e-5)


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "copied", [copy.deepcopy, reloaded, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_is_frozen_alike(copied):
    model, call = cr.Recurrent(Cell()), call_of()
    frozen = streaming(cr.freeze(model, precision="int8"), *call)
    assert not torch.equal(frozen(*call)[0], model(*call)[0])
    assert_same(streaming(copied(frozen), *call)(*call), frozen(*call), 0)
    assert frozen.state_dict().keys() == model.state_dict().keys()


def test_compiled_it_gives_the_same(fresh_compiler):
    frozen, call = cr.freeze(cr.Recurrent(Cell()), precision="int8"), call_of()
    compiled = torch.compile(frozen, fullgraph=True, backend="aot_eager")
    assert_same(compiled(*call), streaming(frozen, *call)(*call), 0)


def test_threads_share_it():
    frozen = cr.freeze(cr.Recurrent(Cell()), precision="int8")
    calls = [call_of(1 + i % 3, 2 + i % 4) for i in range(80)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda call: frozen(*call), calls))
    assert_same(found, [frozen(*call) for call in calls], 1e-6)


def test_each_thread_has_its_own_locals():
    request = threading.local()
    frozen = cr.freeze(cr.Recurrent(Cell()))
    frozen.cell.norm.register_forward_hook(lambda module, x, y: y * request.gain)
    call, request.gain = call_of(1), 1.0
    streaming(frozen, *call)

    def serve():
        request.gain = 3.0
        assert_same(frozen(*call), by_hand(frozen.cell, *call), 1e-5)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(serve).result()


@pytest.mark.filterwarnings("ignore:scan runs")
def test_a_scan_inside_a_step_that_loops_is_not_taken_for_the_frame():
    class Outer(nn.GRUCell):
        def inner(self, h, x):
            return (super().forward(x, h),) * 2

        def forward(self, x, h):
            return cr.scan(self.inner, h, x[None])[0] * len(str(x.tolist()))

    model, x, h = cr.Recurrent(Outer(5, 9)), torch.randn(1, 3, 5), torch.randn(3, 9)
    frozen = cr.freeze(model)
    for _ in range(5):
        assert_same(frozen(x, h), model(x, h), 1e-4)


def unrolled(cell, x):
    return cr.scan(lambda h, x: (cell(x, h),) * 2, x.new_zeros(x.shape[1], 9), x, strict=True)


def test_a_scan_in_a_helper_and_a_cell_outside_the_model():
    class Helped(nn.Sequential):
        def forward(self, x):
            return unrolled(self[0], x)

    model, x = Helped(nn.GRUCell(5, 9)), torch.randn(4, 3, 5)
    assert_same(cr.freeze(model)(x), model(x), 1e-5)
    with pytest.warns(UserWarning, match="parameters that are not the model's"):
        cr.freeze(cr.Recurrent(lambda x, h: model[0](x, h)))


def test_what_was_packed_goes_with_the_model():
    call = call_of()
    streaming(cr.freeze(cr.Recurrent(Cell())), *call)  # Dynamo may keep the first that it traces.
    frozen = streaming(cr.freeze(cr.Recurrent(Cell())), *call)
    storage = torch.multiprocessing.reductions.StorageWeakRef(
        frozen.cell.recurrent.untyped_storage()
    )
    reference = weakref.ref(frozen)
    del frozen
    gc.collect()
    assert reference() is None and storage.expired()
