"""explain(module, ...): what it reports, what it leaves alone, and how it tells a step apart."""

import collections
import copy
import random
import re
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import stand_in
import torch
from building.native import ROOT
from cases import assert_same, needs_torchscript
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import torch_cudnnrnn as cr
from torch_cudnnrnn._core.listening import is_listening, listening, note
from torch_cudnnrnn._cudnn import oversized

X, H = torch.randn(5, 2, 4), torch.randn(1, 2, 4)


class Holder(nn.Module):
    """Its forward is `run(self, ...)`."""

    def __init__(self, run, **members):
        super().__init__()
        self.run = run
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.run(self, *args, **kwargs)


def sections(report):
    found = re.findall(r"^(\S.*) \(\w+\)\n((?:  .*\n?)+)", report, re.MULTILINE)
    return {name: " ".join(body.split()) for name, body in found}


@pytest.mark.parametrize(
    ("make", "input", "keywords", "expected"),
    [
        (lambda: cr.LSTM(4, 4), X, {}, "the CPU engine, through its short operators"),
        (lambda: cr.LSTM(4, 4), X, {"lengths": [1, 2]}, "the CPU engine, since .* on the CPU"),
        (lambda: cr.GRU(4, 4, layer_norm=True), X[:1], {}, "scan, since .* lack layer_norm"),
        (lambda: cr.GRU(4, 4), X[:1], {"return_states": True}, "scan, since .* return_states"),
        (lambda: cr.GRU(4, 4, dtype=torch.cfloat), X.cfloat(), {}, "plain PyTorch, .* complex"),
        (lambda: cr.GRU(4, 4, device="meta"), X.to("meta"), {}, "the operator .* meta device"),
        (lambda: cr.freeze(cr.GRU(4, 4)), X, {}, "frozen kernels, through their short operator"),
        (lambda: cr.freeze(cr.GRU(4, 4)), X, {"lengths": [1, 2]}, "kernels, since it is frozen"),
        (lambda: cr.freeze(cr.GRUCell(4, 4)), X[0], {}, "frozen kernels"),
        (lambda: cr.LSTMCell(4, 4), X[0], {}, "the CPU engine, since"),
        (lambda: cr.RNNCell(4, 4), X[0, 0], {}, "the CPU engine, as a batch of one"),
        (lambda: nn.LSTM(4, 4), X, {}, "torch's own kernels, since .* accelerate is off"),
        (lambda: nn.GRUCell(4, 4, device="meta"), X[0].to("meta"), {}, "not on the CPU"),
    ],
)
def test_the_route_and_its_reason(make, input, keywords, expected):
    assert re.search(expected, sections(cr.explain(make(), input, **keywords))["the model"])


@pytest.mark.parametrize(
    ("setting", "module", "input", "expected"),
    [
        (torch.no_grad, cr.GRU, X[0], "without autograd"),
        (lambda: torch.autocast("cpu"), cr.GRUCell, X[0], "torch.nn's own forward, since autocast"),
        (lambda: FlopCounterMode(display=False), cr.GRUCell, X[0], "since a dispatch mode"),
        (cr.accelerate, nn.GRU, X, "the CPU engine, since accelerate is on.\n?$"),
        (cr.accelerate, nn.GRUCell, X[0], "the CPU engine, since accelerate is on.\n?$"),
        (cr.accelerate, nn.GRU, X.cfloat(), "torch's own kernels, since .* lacks this dtype"),
        (cr.accelerate, nn.RNNCell, X[0], "torch's own kernels, since .* quicker"),
    ],
)
def test_the_answer_follows_the_setting(setting, module, input, expected):
    with setting():
        assert re.search(expected, cr.explain(module(4, 4, dtype=input.dtype), input))


def test_forward_mode_is_seen_through_the_copy_of_the_input():
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(X, X.cos())
        assert "no forward-mode derivatives" in cr.explain(cr.GRU(4, 4), dual)


def test_each_module_is_reported_under_its_qualified_name():
    class Custom(nn.GRUCell):
        def forward(self, x):
            return x

    def run(self, x):
        x = self.stack[1](self.stack[0](x)[0])[0]
        self.scanned(x[:1])
        cr.functional.cudnn_rnn(x, H, None, torch.zeros(40), rnn_mode="rnn_tanh")
        return [self.custom(self.cell(step)) for step in x]

    inner = Holder(
        run,
        stack=nn.ModuleList([cr.LSTM(4, 4), nn.GRU(4, 4)]),
        cell=cr.GRUCell(4, 4),
        custom=Custom(4, 4),
        scanned=cr.Recurrent(nn.GRUCell(4, 4)),
        unused=cr.RNN(4, 4),
    )
    found = sections(cr.explain(nn.Sequential(nn.Linear(4, 4), inner), X))
    expected = {
        "1": "Runs on the CPU engine",
        "1.stack.0": "Runs on the CPU engine",
        "1.stack.1": "Runs on torch's own kernels",
        "1.cell": r"Runs on the CPU engine.* \(5 times\)",
        "1.custom": "Runs on its class's own forward",
        "1.scanned": "Runs its cell with scan",
        "1.scanned.cell": "Is part of the step that 1.scanned scans",
        "1.unused": "Was not called",
    }
    assert list(found) == list(expected)
    assert [name for name in found if not re.match(expected[name], found[name])] == []


def test_a_model_with_nothing_recurrent():
    report = cr.explain(nn.Bilinear(4, 4, 1), X, X)
    assert report == "Bilinear has no recurrent layer or cell, and ran no scan."


def test_the_reference_page_shows_a_real_report(capsys):
    page = (ROOT / "docs/api.md").read_text().partition("## Explaining a model")[2]
    program, printed = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)[:2]
    exec(program, {"torch": torch, "cr": cr})
    assert capsys.readouterr().out == printed


def test_notes_of_several_lines_from_any_depth_but_only_this_thread():
    def run(self, x):
        for _ in range(2):
            (lambda: note("First.\n  Second."))()
        with listening(None):
            note("Muted.")
        other = threading.Thread(target=note, args=["Elsewhere."])
        other.start()
        other.join()

    report = cr.explain(nn.Sequential(Holder(run)), X)
    assert report == "0 (Holder)\n  First. (2 times)\n    Second."
    assert not is_listening()


def test_a_compiled_layer_is_not_compiled_again(fresh_compiler):
    graphs, layer = [], cr.GRU(4, 4)
    compiled = torch.compile(layer, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    compiled(X)
    assert "compiled code" in cr.explain(compiled, X)
    compiled(X)
    assert len(graphs) == 1


def test_the_hooks_on_torchs_cell_leave_a_step_native():
    def run(self, x):
        return cr.scan(lambda h, x: (self.cell(x, h),) * 2, H[0], x, strict=True)

    assert "cell" in sections(cr.explain(Holder(run, cell=nn.GRUCell(4, 4)), X))


def test_a_compiled_model_that_breaks_its_graph_at_torchs_layer(fresh_compiler):
    model = Holder(lambda self, x: self.layer(x.sin())[0].cos(), layer=nn.GRU(4, 4))
    compiled = torch.compile(model, backend="eager")
    assert "_orig_mod.layer" in sections(cr.explain(compiled, X))
    assert_same(compiled(X), model(X), 0)


class TestOnCudnn:
    def explain(self, device, dtype=torch.float32, keywords=None, **options):
        layer = cr.LSTM(4, 4, device=device, dtype=dtype, **options)
        first, again = (cr.explain(layer, X.to(device, dtype), **keywords or {}) for _ in range(2))
        assert first == again  # The second call takes the remembered choice.
        assert "Runs on the cuDNN back end" in first
        return first

    def test_the_algorithm(self, on_stand_in):
        assert "'persist_static_small_h', since it is likely the fastest" in self.explain("cpu")
        assert "'standard', since that was asked for" in self.explain("cpu", algorithm="standard")
        assert "the fastest when timed" in self.explain("cpu", algorithm="autotune")

    def test_lengths(self, cudnn_device):
        report = self.explain(cudnn_device, keywords={"lengths": [2, 5]})
        assert "gathered into packed sequences" in report
        assert "'standard', since no other serves sequences of different lengths" in report

    def test_an_algorithm_that_fails_its_trial(self, on_stand_in):
        stand_in.set(wrong_output=stand_in.bit("persist_static_small_h"))
        with pytest.warns(UserWarning, match="wrong results"):
            report = self.explain("cpu")
        assert "'standard', since 'persist_static_small_h' failed its trial" in report

    def test_detours(self, cudnn_device, monkeypatch):
        with torch.backends.cudnn.flags(enabled=False), pytest.warns(UserWarning, match="slower"):
            assert "torch's own kernels, since torch.backends" in self.explain(cudnn_device)
            assert "plain PyTorch, since torch.backends" in self.explain(cudnn_device, cell_clip=1)
        monkeypatch.setattr(oversized, "MOST_STEPS", 2)
        assert "a detour in pieces" in self.explain(cudnn_device)


def meddle(self, x, extras, fail):
    """Changes all that it can reach."""
    output, state = self.layer(self.norm(self.lazy(x.relu_()).flatten(0, 1)).view_as(x), self.state)
    (output.sum() + self.table(torch.tensor([0])).sum()).backward()
    self.state[0].mul_(2)
    self.state, self.new, self.calls = state, 1, self.calls + 1
    self.history.append(output)
    self.record.seen.add(1)
    self.record.array += 1
    self.total += output.sum()
    self.layer.bias_ih_l0.data = torch.zeros(16)
    self.layer.weight_hh_l0.requires_grad_(False)
    self.layer.register_forward_hook(lambda *_: None)
    self.eval()
    extras["tensor"].zero_()
    extras["new"] = random.random(), np.random.rand(), torch.rand(1)
    torch.rand(1, generator=self.generator), self.numpy_generator.random()
    if fail:
        raise KeyError("planted")


@pytest.mark.parametrize("fail", [False, True])
def test_everything_is_left_as_it_was(fail):
    source = torch.ones(1, 2, 4, requires_grad=True)
    model = Holder(
        meddle,
        layer=nn.LSTM(4, 4, 1),
        norm=nn.BatchNorm1d(4),
        lazy=nn.LazyLinear(4),
        table=nn.Embedding(2, 4, max_norm=0.01),
        state=(source * 2, source * 3),
        calls=0,
        history=collections.deque([1], maxlen=1),
        record=SimpleNamespace(seen=set(), array=np.zeros(1)),
        generator=torch.Generator(),
        numpy_generator=np.random.default_rng(0),
    )
    model.register_buffer("total", torch.zeros(()))
    model.layer.weight_ih_l0.grad = torch.ones(16, 4)
    x, extras = X.clone(), {"tensor": torch.ones(2)}

    def identities():
        members = [item for module in model.modules() for item in vars(module).values()]
        inner = [v for member in members if isinstance(member, dict) for v in member.values()]
        return [*members, *inner, *map(type, model.modules()), model.layer.weight_ih_l0.grad]

    def values():
        weights = [w for w in model.parameters() if not nn.parameter.is_lazy(w)]
        tensors = [x, *extras.values(), *weights, *model.buffers(), *model.state]
        tensors += [torch.get_rng_state(), model.generator.get_state()]
        tensors += [w.grad for w in (*weights, source) if w.grad is not None]
        described = [(t.tolist(), t.requires_grad, t.grad_fn, t.is_leaf) for t in tensors]
        others = [random.getstate(), np.random.get_state(), model.history, model.record]
        others += [model.numpy_generator.bit_generator.state, [w.data_ptr() for w in weights]]
        return described, repr(others), np.random.get_state()[1].tolist()

    before = identities(), values()
    if fail:
        with pytest.raises(KeyError, match="planted"):
            cr.explain(model, x, extras, fail=True)
    else:
        assert "torch's own kernels" in cr.explain(model, x, extras, fail=False)
    assert list(map(id, identities())) == list(map(id, before[0]))
    assert values() == before[1]
    assert not is_listening()
    assert model.lazy(x).shape == x.shape


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@needs_torchscript
def test_torchscript_is_named_and_keeps_its_buffers():
    model = torch.jit.trace(nn.Sequential(nn.BatchNorm1d(4), nn.GRUCell(4, 4)), X[0])
    before = copy.deepcopy(model.state_dict())
    assert "Is TorchScript" in sections(cr.explain(model, X[1]))["1"]
    assert_same(model.state_dict(), before, 0)


def test_a_pending_backward_survives():
    model = Holder(lambda self, x: self.layer(self.norm(x))[0], layer=cr.GRU(4, 4))
    model.norm = nn.BatchNorm1d(2)
    twin = copy.deepcopy(model)
    losses = [each(X).square().sum() for each in (model, twin)]
    cr.explain(model, X)
    pairs = zip(losses, (model, twin), strict=True)
    assert_same(*[torch.autograd.grad(loss, list(each.parameters())) for loss, each in pairs], 0)


def test_under_inference_mode_the_module_stays_trainable():
    layer = nn.utils.spectral_norm(nn.GRU(4, 4), "weight_hh_l0")
    with torch.inference_mode():
        cr.explain(layer, X)
    layer(X)[0].sum().backward()
    assert layer.weight_hh_l0_orig.grad.any()


class TestModelOrStep:
    @pytest.mark.parametrize(
        ("run", "second"),
        [
            (lambda self, x, h: self.layer(x, h), H),
            (lambda self, x, lengths: self.layer(x, lengths=lengths), torch.tensor([5, 2])),
            # With the first row of its mask, this would be a valid step too.
            (lambda self, x, mask: self.layer(x * mask[..., None]), torch.ones(5, 2)),
            (lambda self, x, h: self.cell(x[0], h), H[0]),
        ],
    )
    def test_a_model_of_two_arguments_is_called_once(self, run, second):
        model, calls = Holder(run, layer=cr.GRU(4, 4), cell=cr.GRUCell(4, 4)), []
        model.register_forward_hook(lambda *_: calls.append(1))
        assert "Runs on the CPU engine" in cr.explain(model, X, second)
        assert calls == [1]

    def test_layers_cells_and_a_loop_over_a_cell(self):
        def loop(self, x, h):
            return torch.stack([h := self.cell(step, h) for step in x]), h

        for module, *arguments in [
            (cr.LSTM(4, 4), X, (H, H)),
            (cr.LSTMCell(4, 4), X[0], (H[0], H[0])),
            (Holder(loop, cell=cr.GRUCell(4, 4)), X, H[0]),
        ]:
            assert "Runs on the CPU engine" in cr.explain(module, *arguments)

    @pytest.mark.parametrize(
        "run",
        [
            lambda self, h, x: (self.cell(x, h),) * 2,  # This fails on all of xs at once.
            lambda self, h, x: (self.cell(h, h) + x,) * 2,  # This broadcasts over them.
            lambda self, h, x: (self.cell(h, h),) * 2,  # This ignores them.
        ],
    )
    def test_a_module_that_is_a_step(self, run):
        step = Holder(run, cell=nn.GRUCell(4, 4))
        expected = cr.explain(step.forward, H[0], X)
        assert expected.startswith("Native")
        assert cr.explain(step, H[0], X) == expected
        assert cr.explain(step, H[0], xs=X) == expected
        assert cr.explain(step=step, init=H[0], xs=X) == expected

    def test_what_is_neither_raises_the_calls_own_error(self):
        model = Holder(lambda self, x, h: self.layer(x, h), layer=cr.GRU(4, 4))
        with pytest.raises(RuntimeError, match=r"hx: expected shape \[1, 2, 4\]"):
            cr.explain(model, X, torch.ones(1, 3, 4))


def test_a_step_is_explained_without_the_other_keywords_of_scan():
    with pytest.raises(
        TypeError, match=r"explain: expected only length= and source=.* got lengths="
    ):
        cr.explain(lambda h, x: (h, x), X[0], X, lengths=[1, 2])
