"""Both ONNX exporters, checked in ONNX Runtime."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import onnx
import onnxruntime
import pytest
import torch
from cases import Case, Model, as_list, assert_same, dynamic_axes, model_arguments, resized

CASES = {
    "lstm": Case(),
    "lstm-lengths": Case(lengths=(4, 1, 2), batch_first=True, bidirectional=False),
    "gru-lengths": Case("gru", lengths=(4, 1, 2), has_hx=False, bias=False),
    "tanh-skip": Case("rnn_tanh", input_size=6, skip=True, has_hx=False, dropout=0.5),
    "relu-lengths": Case("rnn_relu", lengths=(4, 1, 2), layers=1),
}
# An export through Dynamo takes seconds, so the quick suite has one of them.
both_exporters = pytest.mark.parametrize(
    "dynamo", [pytest.param(True, marks=pytest.mark.slow), False], ids=["dynamo", "torchscript"]
)


class Positional(Model):
    def __init__(self, layer, names):
        super().__init__(layer)
        self.names = names

    def forward(self, *tensors):
        return super().forward(**dict(zip(self.names, tensors, strict=True)))


def tensors_of(case):
    return {name: t.detach() for name, t in model_arguments(case, dtype=torch.float32).items()}


def export(case, path, dynamo):
    arguments = tensors_of(case)
    model, axes = (
        Positional(case.layer(dtype=torch.float32), list(arguments)).eval(),
        dynamic_axes(case, arguments),
    )
    dynamic = (
        {"dynamic_shapes": (tuple(axes.values()),), "verbose": False}
        if dynamo
        else {"dynamic_axes": axes}
    )
    torch.onnx.export(
        model,
        tuple(arguments.values()),
        path,
        input_names=list(arguments),
        dynamo=dynamo,
        **dynamic,
    )
    return model


def assert_runs_like(model, path, arguments):
    feed = {name: tensor.numpy() for name, tensor in arguments.items()}
    found = [torch.from_numpy(r) for r in onnxruntime.InferenceSession(path).run(None, feed)]
    assert_same(found, list(model(*arguments.values())), 1e-5)


@pytest.mark.parametrize(
    ("name", "dynamo"),
    [
        pytest.param(name, dynamo, marks=[pytest.mark.slow] * (dynamo and name != "gru-lengths"))
        for name in CASES
        for dynamo in (True, False)
    ],
)
def test_native_nodes_that_run_at_other_sizes(name, dynamo, tmp_path):
    case, path = CASES[name], tmp_path / "model.onnx"
    model = export(case, path, dynamo)
    onnx.checker.check_model(path, full_check=True)
    nodes = [node.op_type for node in onnx.load(path).graph.node]
    assert nodes.count(case.cell.split("_")[0].upper()) == case.layers
    for steps, batch in (4, 3), (10, 7), (1, 1):
        assert_runs_like(model, path, tensors_of(resized(case, steps, batch)))


@both_exporters
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_second_export_and_without_gradients(dynamo, mode, tmp_path):
    for steps in 4, 6:
        case, path = Case("gru", steps, layers=1), tmp_path / f"{steps}.onnx"
        with mode():
            assert_runs_like(export(case, path, dynamo), path, tensors_of(resized(case, 9, 2)))


@both_exporters
@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize("bidirectional", [False, True])
def test_a_runtime_that_ignores_the_lengths(cell, bidirectional, dynamo, tmp_path):
    case = Case(cell, lengths=(4, 1, 2), bidirectional=bidirectional, layers=2 - bidirectional)
    path, arguments = tmp_path / "model.onnx", tensors_of(resized(case, 6, 5))
    expected = export(case, path, dynamo)(*arguments.values())
    graph = onnx.load(path)
    for node in graph.graph.node:
        if node.op_type == cell.upper():
            node.input[4] = ""
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    output, h, *_ = map(
        torch.from_numpy, session.run(None, {k: v.numpy() for k, v in arguments.items()})
    )
    assert not output[torch.arange(6)[:, None] >= arguments["lengths"]].any()
    assert_same(output[..., :6], expected[0][..., :6], 1e-5)
    assert_same(h[:: 1 + bidirectional], expected[1][:: 1 + bidirectional], 1e-5)


@both_exporters
def test_an_export_in_another_thread_changes_nothing(dynamo, tmp_path):
    layer, x, seen = Case().layer(), Case().inputs()[0], []

    class Exported(torch.nn.Module):
        def forward(self, y):
            with ThreadPoolExecutor(1) as pool:
                seen.append(pool.submit(layer, x).result())
            return y + 1

    torch.onnx.export(Exported().eval(), (torch.ones(1),), tmp_path / "model.onnx", dynamo=dynamo)
    assert_same(seen[0], Case().layer(torch.nn)(x))


@both_exporters
@pytest.mark.parametrize(
    "case",
    [
        Case(steps=1, batch=8, reset_rate=0.5, lengths=(1, 0, 1, 1, 0, 1, 0, 1)),
        Case("gru", steps=1, batch=8, reset_rate=0.5, bidirectional=False, batch_first=True),
    ],
)
def test_resets_for_a_single_step(case, dynamo, tmp_path):
    arguments, path = tensors_of(case), tmp_path / "model.onnx"
    model = Positional(case.layer(dtype=torch.float32), list(arguments)).eval()
    torch.onnx.export(
        model,
        tuple(arguments.values()),
        path,
        input_names=list(arguments),
        dynamo=dynamo,
        verbose=False,
    )
    for resets in arguments["resets"], ~arguments["resets"]:
        assert_runs_like(model, path, arguments | {"resets": resets})


def test_a_graph_for_one_step_with_resets_refuses_more(tmp_path):
    case, path = Case("gru", steps=1, reset_rate=0.5), tmp_path / "model.onnx"
    model = export(case, path, dynamo=False)
    assert_runs_like(model, path, tensors_of(resized(case, 1, 7)))
    with pytest.raises(Exception, match="Reshape"):
        assert_runs_like(model, path, tensors_of(resized(case, 2, 3)))


class Packing(Model):
    def forward(self, x, lengths):
        packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        output, state = self.layer(packed)
        return torch.nn.utils.rnn.pad_packed_sequence(output)[0], *as_list(state)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_pack_layer_unpack_under_the_torchscript_exporter(cell, tmp_path):
    case, path = Case(cell, has_hx=False, lengths=(2, 4, 1)), tmp_path / "model.onnx"
    model, arguments = Packing(case.layer(dtype=torch.float32)).eval(), tensors_of(case)
    torch.onnx.export(
        model,
        tuple(arguments.values()),
        path,
        input_names=list(arguments),
        dynamo=False,
        dynamic_axes=dynamic_axes(case, arguments),
    )
    assert_runs_like(model, path, tensors_of(dataclasses.replace(case, steps=6, lengths=(6, 3, 5))))


@pytest.mark.slow
def test_from_an_exported_program(tmp_path):
    arguments, path = tensors_of(Case(has_hx=False)), tmp_path / "model.onnx"
    model = Model(Case().layer(dtype=torch.float32)).eval()
    torch.onnx.export(torch.export.export(model, (arguments["x"],)), f=path, verbose=False)
    assert_runs_like(model, path, arguments)


@both_exporters
@pytest.mark.parametrize(
    ("change", "option"),
    [({"proj": 2}, "proj_size"), ({"clip": (-1, 1)}, "cell_clip"), ({"reset_rate": 0.5}, "resets")],
)
def test_options_that_onnx_lacks_are_named(change, option, dynamo, tmp_path):
    with pytest.raises(
        (ValueError, torch.onnx.OnnxExporterError), match=f"cannot express {option}"
    ):
        export(dataclasses.replace(Case(), **change), tmp_path / "model.onnx", dynamo)
