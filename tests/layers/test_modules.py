"""The layers as drop-ins."""

import inspect
import subprocess
import sys

import pytest
import torch
from cases import CELLS, Case, assert_same, flat, make_layer, with_gradients
from torch import nn

import torch_cudnnrnn as cr

OPTIONS = [
    {},
    {"num_layers": 3, "bidirectional": True, "dropout": 0.25},
    {"bias": False, "batch_first": True},
]
CONFIGURATIONS = [(cell, options) for cell in CELLS for options in OPTIONS]
CONFIGURATIONS.append(("lstm", {"proj_size": 2, "num_layers": 2, "dtype": torch.float64}))


def twins(cell, **options):
    layers = []
    for package in (cr, nn):
        torch.manual_seed(1)
        layers.append(make_layer(cell, 3, 4, package=package, **options))
    return layers


@pytest.mark.parametrize(("cell", "options"), CONFIGURATIONS)
def test_looks_like_torchs_layer(cell, options):
    ours, theirs = twins(cell, **options)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert repr(ours) == repr(theirs)
    assert ours.mode == theirs.mode
    assert isinstance(ours, type(theirs))
    ours.flatten_parameters()
    assert_same(ours.all_weights, theirs.all_weights, 0)
    assert_same(ours._flat_weights, theirs._flat_weights, 0)
    theirs.reset_parameters()
    ours.load_state_dict(theirs.state_dict())
    assert_same(ours.state_dict(), theirs.state_dict(), 0)
    ours.reset_parameters()
    theirs.load_state_dict(ours.state_dict())
    assert_same(ours.state_dict(), theirs.state_dict(), 0)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("LSTM", (3, 4, 2, False, True, 0.5, True, 2)),
        ("GRU", (3, 4, 2, False, True, 0.5, True)),
        ("RNN", (3, 4, 2, "relu", False, True, 0.5, True)),
    ],
)
def test_positional_arguments_are_in_torchs_order(name, arguments):
    ours, theirs = getattr(cr, name)(*arguments), getattr(nn, name)(*arguments)
    assert (repr(ours), ours.mode) == (repr(theirs), theirs.mode)
    extras = list(inspect.signature(type(ours)).parameters.values())[len(arguments) + 2 :]
    assert {extra.kind.name for extra in extras} <= {"KEYWORD_ONLY", "VAR_KEYWORD"}


def test_repr_shows_our_options():
    layer = cr.LSTM(4, 4, input_mode="auto_select", cell_clip=2)
    assert repr(layer) == "LSTM(4, 4, input_mode='skip_input', cell_clip=(-2.0, 2.0))"


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(
    "shape", [(5, 3), (5, 0, 3), (5, 2, 3)], ids=["unbatched", "empty", "full"]
)
def test_input_shapes(device, cell, batch_first, shape):
    ours, theirs = twins(cell, num_layers=2, batch_first=batch_first, dtype=torch.float64)
    x = torch.randn(shape, dtype=torch.float64)
    x = (x.transpose(0, 1) if batch_first and x.dim() == 3 else x).requires_grad_()
    found = flat(ours.to(device)(x.to(device)))
    expected = flat(theirs(x))
    assert_same(
        with_gradients(found, [x, *ours.parameters()]),
        with_gradients(expected, [x, *theirs.parameters()]),
    )
    assert found[0].numel() == 0 or found[0].stride() == expected[0].stride()


def test_unbatched_input_takes_lengths_and_resets(device):
    layer, x = cr.GRU(3, 4, device=device), torch.randn(5, 3, device=device)
    expected = layer(x[:, None], lengths=[4], resets=[[0], [0], [1], [0], [0]])
    for lengths in (4, [4]):
        found = layer(x, lengths=lengths, resets=[0, 0, 1, 0, 0])
        assert_same(list(found), [result[:, 0] for result in expected], 0)


@pytest.mark.parametrize("cell", CELLS)
def test_dropout_masks_match_torchs_in_float32(cell):
    case = Case(cell, layers=3, dropout=0.5, batch_first=True)
    found, expected = (case.run(case.layer(package, dtype=torch.float32)) for package in (cr, nn))
    assert_same(found, expected, 1e-5)


def test_backward_works_in_eval_mode_without_dropout(device):
    case = Case(dropout=0.5)
    assert_same(case.run(case.layer(device=device).eval()), Case().expected())


def test_complex_dtypes_run_on_the_reference():
    ours, theirs = twins("gru", dtype=torch.complex128)
    x = torch.randn(4, 2, 3, dtype=torch.complex128)
    assert_same(ours(x), theirs(x))


@pytest.mark.slow
def test_main_reports_the_configuration_and_the_forced_instruction_set(monkeypatch):
    monkeypatch.setenv("TORCH_CUDNNRNN_ISA", "portable")
    report = subprocess.check_output([sys.executable, "-m", "torch_cudnnrnn"], text=True)
    assert torch.__version__ in report
    assert "CPU engine:     portable" in report
    assert report.count(" ok\n") >= 3


@pytest.mark.slow
def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("TORCH_CUDNNRNN_ISA", "mmx")
    done = subprocess.run(
        [sys.executable, "-c", "import torch_cudnnrnn"], capture_output=True, text=True
    )
    assert "TORCH_CUDNNRNN_ISA: expected an instruction set" in done.stderr
