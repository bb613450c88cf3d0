"""accelerate() and `python -m torch_cudnnrnn run`."""

import dataclasses
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cases import CELLS, Case, as_list, assert_near_exact, assert_same, cases, flat, make_cell
from hypothesis import given
from torch import nn
from torch.nn.utils.rnn import PackedSequence

import torch_cudnnrnn as cr
from torch_cudnnrnn.__main__ import main

X = torch.linspace(-1, 1, 60).view(4, 3, 5)


def engine_calls(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return sum(event.name.startswith("torch_cudnnrnn::") for event in profile.events())


def is_on():
    return "Forward" in type(nn.GRU(5, 2)(X)[0].grad_fn).__name__


@given(case=cases())
def test_values_gradients_strides_and_dropout_masks_stay_torchs(case):
    lengths = case.lengths if case.packed else None
    case = dataclasses.replace(case, skip=False, clip=None, reset_rate=0.0, lengths=lengths)

    def run(dtype):
        layer = case.layer(nn, dtype=dtype)
        found = case.run(layer)
        for mode in torch.no_grad, torch.inference_mode:
            with mode():
                found += case.call(layer, *case.inputs(dtype=dtype))
        return found, [found[0].is_contiguous(), torch.rand(1).item()]

    expected, expected32 = run(torch.float64), run(torch.float32)
    with cr.accelerate():
        assert_same(run(torch.float64), expected)
        found32 = run(torch.float32)
    assert_same((found32[0][0], found32[1]), (expected32[0][0], expected32[1]), 1e-4)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("scripted", [False, True])
def test_layers_and_cells_reach_the_engine(cell, mode, scripted):
    if scripted and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    layer, step, x = Case(cell).layer(nn), make_cell(cell, 5, 6, package=nn), X.double()
    if scripted:
        layer, step = torch.jit.trace(layer, x), torch.jit.script(step)
    packed, plain = PackedSequence(x[0], torch.tensor([2, 1])), Case(cell).layer(nn)
    calls = [lambda: flat(layer(x)), lambda: plain(packed)[0].data, lambda: as_list(step(x[0]))]
    for call, served in zip(calls, (1, 1, cell in ("lstm", "gru")), strict=True):
        with mode():
            expected = call()
            with cr.accelerate():
                assert engine_calls(call) == served
                assert_same(call(), expected)
            assert engine_calls(call) == 0


def test_the_switch_nests_and_holds_for_all_threads(capsys):
    with cr.accelerate():
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(is_on).result()
        with cr.accelerate(False):
            assert not is_on()
        assert is_on()
        cr.accelerate(enabled=False)
        cr.show_config()
        cr.accelerate()
        cr.accelerate()
        cr.show_config()
    assert not is_on()
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[1] for line in lines if line.startswith("accelerate")] == ["off", "on"]
    with pytest.raises(TypeError, match="enabled: expected a bool, got GRU"):
        cr.accelerate(nn.GRU(1, 1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("make", [nn.LSTM, nn.GRUCell])
def test_small_calls_in_half_precision_are_rounded_once(dtype, make):
    module, x = make(5, 6).to(dtype), (X if make is nn.LSTM else X[0]).to(dtype)
    with cr.accelerate():
        assert engine_calls(lambda: module(x)) == 1
        found = module(x)
    exact = module.double()(x.double())
    assert_near_exact(found, dtype, exact, torch.finfo(dtype).eps / 4)


def under_autocast(layer):
    with torch.autocast("cpu"):
        return layer(X)


def output_changed_in_place(layer):
    return torch.autograd.grad(layer(X)[0].relu_().sum(), layer.weight_hh_l0)


def input_changed_in_place(layer, frozen=False):
    layer.batch_first, leaf = not frozen, X.clone().requires_grad_()
    x = leaf * 2
    x += layer.requires_grad_(not frozen)(x)[0]
    return torch.autograd.grad(x.sum(), leaf)


def with_weight(layer, value):
    layer.weight_hh_l0.data = value
    return layer


UNUSUAL = {
    "large, in bfloat16": lambda layer: layer.bfloat16()(X.bfloat16().repeat(1, 4000, 1)),
    "complex": lambda layer: layer.to(torch.complex64)(X.to(torch.complex64)),
    "empty batch": lambda layer: layer(X[:, :0]),
    "no steps": lambda layer: layer(X[:0]),
    "hx of another dtype": lambda layer: layer(X, torch.zeros(1, 3, 5).double()),
    "weight of another shape": lambda layer: with_weight(layer, torch.ones(15, 4))(X),
    "packed, of another width": lambda layer: layer(
        PackedSequence(X[0, :, :2], torch.tensor([2, 1]))
    ),
    "vmap": lambda layer: torch.vmap(layer)(X),
    "jvp": lambda layer: torch.func.jvp(layer, (X,), (X,)),
    "hessian": lambda layer: torch.autograd.functional.hessian(
        lambda x: layer(x)[0].sum(), X[:2, :1]
    ),
    "frozen, input changed": lambda layer: input_changed_in_place(layer, frozen=True),
} | {f.__name__: f for f in (under_autocast, output_changed_in_place, input_changed_in_place)}


@pytest.mark.filterwarnings("ignore:Complex modules")
@pytest.mark.parametrize("use", UNUSUAL.values(), ids=UNUSUAL)
def test_unusual_calls_give_torchs_results_and_errors(use):
    def outcome():
        torch.manual_seed(0)
        try:
            return use(nn.GRU(5, 5)), None
        except (RuntimeError, ValueError, IndexError) as error:
            return None, (type(error), str(error))

    expected = outcome()
    with cr.accelerate():
        found = outcome()
    assert found[1] == expected[1]
    torch.testing.assert_close(found[0], expected[0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make", [*[pytest.param(m, marks=pytest.mark.slow) for m in (nn.LSTM, nn.RNN)], nn.GRUCell]
)
def test_what_is_recorded_stays_torchs(make, tmp_path):
    module = make(5, 2).eval()
    example = (X if isinstance(module, nn.RNNBase) else X[0],)

    def graphs():
        program = torch.export.export(module, example)
        found = [
            [str(n.target) for n in p.graph.nodes] for p in (program, program.run_decompositions())
        ]
        onnx = torch.onnx.export(module, example, verbose=False)
        found.append([node.op_type for node in onnx.model.graph])
        if hasattr(torch.jit, "trace"):
            found.append([node.kind() for node in torch.jit.trace(module, example).graph.nodes()])
        return found

    with cr.accelerate():
        found = graphs()
    assert found == graphs()


_PROGRAM = """
import atexit, pickle, sys, torch, neighbour
class Own: pass
atexit.register(lambda: print(len(pickle.dumps(Own())) > 0))
print(__name__, sys.argv[1:], type(torch.nn.GRU(1, 1)(torch.ones(1, 1, 1))[0].grad_fn).__name__)
sys.exit(3)
"""


def run(*words, cwd=None):
    command = [sys.executable, "-m", "torch_cudnnrnn", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd)


@pytest.mark.slow
def test_run_starts_a_script_or_a_module(tmp_path):
    (tmp_path / "train.py").write_text(_PROGRAM)
    (tmp_path / "neighbour.py").touch()
    for done in (
        run("run", tmp_path / "train.py", "-m", "--help"),
        run("run", "-m", "train", "-m", "--help", cwd=tmp_path),
    ):
        assert (done.returncode, done.stdout) == (
            3,
            "__main__ ['-m', '--help'] ShortForwardBackward\nTrue\n",
        )


@pytest.mark.parametrize(
    "words", [["run", "-m"], ["run", "absent.py"], ["run", "-m", "absent.one"], ["walk"]]
)
def test_run_says_what_it_expected(words, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    with cr.accelerate(False):
        assert main(words) == 2
    assert "expected" in capsys.readouterr().err
