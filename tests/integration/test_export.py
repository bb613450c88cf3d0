"""torch.export and TorchScript."""

import dataclasses
import io
import subprocess
import sys

import pytest
import torch
from cases import (
    CELLS,
    SAMPLES,
    Case,
    Model,
    assert_same,
    dynamic_axes,
    expected_of_model,
    model_arguments,
    needs_torchscript,
    resized,
    run_model,
)
from torch import nn

import torch_cudnnrnn as cr

_LOAD_AND_DIFFERENTIATE = """
import sys, torch, torch_cudnnrnn
for path in sys.argv[1:]:
    arguments, expected = torch.load(path + ".io")
    model = torch.export.load(path).module()
    loss = sum(result.square().sum() for result in model(**arguments))
    grads = torch.autograd.grad(loss, [arguments["x"], *model.parameters()])
    torch.testing.assert_close([loss, *grads], expected, rtol=1e-10, atol=1e-10)
    print("matches")
"""


def export(case, model, arguments, **options):
    dims = {name: torch.export.Dim(name) for name in ("steps", "batch")}
    shapes = {
        name: {a: dims[d] for a, d in axes.items()}
        for name, axes in dynamic_axes(case, arguments).items()
    }
    return torch.export.export(model, (), arguments, dynamic_shapes=shapes, **options)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("case", SAMPLES.values(), ids=SAMPLES)
def test_exported_with_dynamic_length_and_batch(device, case, strict):
    model = Model(case.layer(device=device))
    program = export(case, model, model_arguments(case, device), strict=strict)
    arguments = model_arguments(resized(case, 9, 5), device)
    for form in (program, program.run_decompositions()):
        assert [str(node.target) for node in form.graph.nodes].count(
            "torch_cudnnrnn.rnn.default"
        ) == 1
        assert_same(run_model(form.module(), arguments), expected_of_model(model, arguments))


@pytest.mark.slow
def test_loaded_in_a_new_process_and_still_differentiable(tmp_path):
    cases = {**SAMPLES, "clipped": Case(input_size=6, skip=True, clip=(-0.3, float("inf")))}
    for name, case in cases.items():
        model, arguments = Model(case.layer()), model_arguments(resized(case, 7, 2))
        with torch.no_grad():
            torch.export.save(export(case, model, model_arguments(case)), tmp_path / f"{name}.pt2")
        loss = sum(result.square().sum() for result in model(**arguments))
        expected = [
            loss.detach(),
            *torch.autograd.grad(loss, [arguments["x"], *model.parameters()]),
        ]
        torch.save((arguments, expected), tmp_path / f"{name}.pt2.io")
    command = [sys.executable, "-c", _LOAD_AND_DIFFERENTIATE, *tmp_path.glob("*.pt2")]
    assert subprocess.check_output(command, text=True).count("matches") == len(cases)


def test_an_exported_program_follows_autocast_and_forward_mode():
    case = Case("gru", has_hx=False)
    model, arguments = (
        Model(case.layer(dtype=torch.float32)),
        model_arguments(case, dtype=torch.float32),
    )
    exported, x = export(case, model, arguments).module(), arguments["x"].detach()
    with torch.autocast("cpu"):
        assert_same(exported(x=x), model(x), 0)
    assert_same(
        torch.func.jvp(lambda x: exported(x=x), (x,), (x,)), torch.func.jvp(model, (x,), (x,))
    )


def through_a_file(module):
    file = io.BytesIO()
    torch.jit.save(module, file)
    file.seek(0)
    return torch.jit.load(file)


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning:torch_cudnnrnn")
@pytest.mark.parametrize("case", SAMPLES.values(), ids=SAMPLES)
@needs_torchscript
def test_trace(case):
    model = Model(case.layer())
    traced = through_a_file(torch.jit.trace(model, example_kwarg_inputs=model_arguments(case)))
    arguments = model_arguments(resized(case, 9, 5))
    assert_same(run_model(traced, arguments), expected_of_model(model, arguments))


class Scriptable(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return (self.layer(x)[0],)


@pytest.mark.parametrize(
    "case", [*(Case(cell, has_hx=False) for cell in CELLS), Case(proj=2, has_hx=False)]
)
@needs_torchscript
def test_script(case):
    model, arguments = Scriptable(case.layer()), model_arguments(dataclasses.replace(case, steps=6))
    layer = model.layer
    scripted = through_a_file(torch.jit.script(model))
    assert model.layer is layer
    assert_same(run_model(scripted, arguments), expected_of_model(model, arguments))


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(Scriptable(cr.GRU(3, 4)))
        self.cell = cr.LSTMCell(4, 2)

    def forward(self, x):
        return self.cell(self.inner(x)[0][-1])[0]


@needs_torchscript
def test_script_leaves_the_model_as_it_was_and_shares_its_parameters():
    model, x = Nested().double(), torch.randn(5, 2, 3).double()
    before = [(module, type(module)) for module in model.modules()]
    scripted = torch.jit.script(model)
    assert [(module, type(module)) for module in model.modules()] == before
    model.inner[0].layer.weight_hh_l0.data.mul_(2)
    assert_same(scripted(x), model(x))


class Flat(nn.Module):
    def __init__(self):
        super().__init__()
        self.params = nn.Parameter(torch.randn(cr.functional.params_size(2, 4, 3)).double())

    def forward(self, x):
        h = x.new_zeros(2, x.shape[1], 4)
        return cr.functional.cudnn_rnn(x, h, h, self.params)[0]


class Packing(Scriptable):
    def forward(self, x):
        lengths = (torch.arange(x.shape[1]) + 1).clamp(max=x.shape[0])
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(self.layer(packed)[0])[0]


_WITH_TORCH_ALONE = """
import sys, torch
for path in sys.argv[1:]:
    x, expected = torch.load(path + ".io")
    torch.testing.assert_close(torch.jit.load(path)(x), expected)
    print("matches")
assert "torch_cudnnrnn" not in sys.modules
"""


@needs_torchscript
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.slow
def test_a_trace_opens_with_torch_alone(tmp_path):
    models = [Nested(), Flat(), Packing(cr.LSTM(3, 4, 2, proj_size=2, bidirectional=True))]
    models += [cr.RNN(3, 4, 2, "relu", dropout=0.5, batch_first=True), nn.GRU(3, 4)]
    for i, model in enumerate(models):
        model.double().eval()
        with cr.accelerate():
            torch.jit.trace(model, torch.randn(5, 3, 3).double()).save(tmp_path / f"{i}.pt")
        x = torch.randn(7, 4, 3).double()
        torch.save((x, model(x)), tmp_path / f"{i}.pt.io")
    command = [sys.executable, "-c", _WITH_TORCH_ALONE, *tmp_path.glob("*.pt")]
    assert subprocess.check_output(command, text=True).count("matches") == len(models)


@needs_torchscript
def test_script_refuses_by_name_before_any_swap():
    model = Scriptable(cr.LSTM(3, 3, cell_clip=1))
    with pytest.raises(ValueError, match="cell_clip"):
        torch.jit.script(model)
    assert type(model.layer) is cr.LSTM


@needs_torchscript
def test_trace_keeps_the_batch_of_packed_input_open():
    layer = cr.GRU(3, 4).double().requires_grad_(False)

    def run(x, lengths):
        return layer(nn.utils.rnn.pack_padded_sequence(x, lengths))[1]

    traced = torch.jit.trace(run, (torch.randn(5, 3, 3).double(), torch.tensor([5, 3, 1])))
    other = torch.randn(4, 2, 3).double(), torch.tensor([4, 2])
    assert_same(traced(*other), run(*other))


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        Case("gru", has_hx=False, lengths=(3, 0, 4), reset_rate=0.3),
        Case(has_hx=False, clip=(-0.2, 0.3)),
    ],
)
def test_an_aot_inductor_package(case, tmp_path):
    model = Model(case.layer())
    with torch.inference_mode(case.cell == "gru"):
        program = export(case, model, model_arguments(case))
        path = torch._inductor.aoti_compile_and_package(
            program, package_path=str(tmp_path / "model.pt2")
        )
        arguments = model_arguments(resized(case, 9, 5))
        assert_same(torch._inductor.aoti_load_package(path)(**arguments), model(**arguments))
