"""Both ONNX exporters, checked in ONNX Runtime, OpenVINO and onnx.reference."""

import dataclasses
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import onnx
import onnx.reference
import onnxruntime
import pytest
import torch
from bench.peers import openvino_core
from cases import (
    Case,
    Model,
    as_list,
    assert_same,
    dynamic_axes,
    model_arguments,
    needs_torchscript,
    resized,
)
from onnxruntime.quantization import quantize_dynamic

import torch_cudnnrnn as cr

CASES = {
    "lstm": Case(),
    "lstm-lengths": Case(lengths=(4, 1, 2), batch_first=True, bidirectional=False),
    "gru-lengths": Case("gru", lengths=(4, 1, 2), has_hx=False, bias=False),
    "tanh-skip": Case("rnn_tanh", input_size=6, skip=True, has_hx=False, dropout=0.5),
    "lstm-both-ways-lengths": Case(lengths=(4, 0, 2), input_size=6, skip=True),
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


def export(case, path, dynamo, layer=None):
    arguments = tensors_of(case)
    model, axes = (
        Positional(layer or case.layer(dtype=torch.float32), list(arguments)).eval(),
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


def on_onnx_runtime(path, feed):
    return onnxruntime.InferenceSession(path).run(None, feed)


def on_the_reference(path, feed):
    return onnx.reference.ReferenceEvaluator(str(path)).run(None, feed)


def on_openvino(path, feed):
    model = openvino_core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return model(feed).to_tuple()


def assert_runs_like(model, path, arguments):
    feed = {name: tensor.numpy() for name, tensor in arguments.items()}
    has_relu = getattr(model.layer, "mode", None) == "RNN_RELU"  # which the reference lacks
    for run in [on_onnx_runtime, on_openvino] + [on_the_reference] * (not has_relu):
        found = [torch.tensor(result) for result in run(path, feed)]
        assert_same(found, list(model(*arguments.values())), 1e-5)


def nodes_of(path, kind):
    return [node for node in onnx.load(path).graph.node if node.op_type == kind]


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
    nodes = nodes_of(path, case.cell.split("_")[0].upper())
    assert len(nodes) == case.layers * (1 + bool(case.bidirectional and case.lengths))
    assert not any(node.input[4:5] and node.input[4] for node in nodes)  # sequence_lens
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
@pytest.mark.parametrize("forget_bias", [0, 9, -200])
def test_the_last_memory_after_long_sequences_and_padding(forget_bias, dynamo, tmp_path):
    case, path = Case(lengths=(4, 1, 2), layers=1), tmp_path / "model.onnx"
    layer = case.layer(dtype=torch.float32)
    layer.bias_ih_l0.data[6:12] = forget_bias
    model = export(case, path, dynamo, layer)
    arguments = tensors_of(dataclasses.replace(case, steps=300, lengths=(300, 3, 150)))
    arguments["x"][3:, 1] = torch.nan
    feed = {name: tensor.numpy() for name, tensor in arguments.items()}
    found = [torch.tensor(result) for result in on_onnx_runtime(path, feed)]
    assert_same(found, list(model(*arguments.values())), 1e-4)


def test_a_ragged_graph_can_be_quantized(tmp_path):
    case, path = Case(lengths=(4, 1, 2), layers=1), tmp_path / "model.onnx"
    model, arguments = export(case, path, dynamo=False), tensors_of(case)
    # With all 8 bits, ONNX Runtime's own products saturate on an x86 processor without VNNI.
    quantize_dynamic(path, tmp_path / "int8.onnx", reduce_range=True)
    found = on_onnx_runtime(tmp_path / "int8.onnx", {k: v.numpy() for k, v in arguments.items()})
    assert nodes_of(tmp_path / "int8.onnx", "DynamicQuantizeLSTM")
    assert_same([*map(torch.tensor, found)], list(model(*arguments.values())), 0.05)


@both_exporters
@pytest.mark.parametrize("lengths", [None, (4, 1, 2)])
def test_a_gru_that_resets_before_is_a_node(lengths, dynamo, tmp_path):
    case, path = Case("gru", lengths=lengths), tmp_path / "model.onnx"
    model = export(case, path, dynamo, cr.GRU(5, 6, 2, bidirectional=True, reset_after=False))
    flags = [a.i for n in nodes_of(path, "GRU") for a in n.attribute if "before_reset" in a.name]
    assert flags == [0] * (4 if lengths else 2)
    assert_runs_like(model, path, tensors_of(resized(case, 7, 5)))


class Masked(Model):
    def forward(self, x, mask):
        output, state = self.layer(x, mask=mask)
        return output, *state


@both_exporters
def test_a_mask(dynamo, tmp_path):
    model, path = Masked(cr.LSTM(3, 4, bidirectional=True)).eval(), tmp_path / "model.onnx"
    axes = {name: {0: "steps", 1: "batch"} for name in ("x", "mask")}
    dynamic = {"dynamic_shapes": axes, "verbose": False} if dynamo else {"dynamic_axes": axes}
    example = torch.randn(4, 2, 3), torch.rand(4, 2) < 0.5
    torch.onnx.export(model, example, path, input_names=[*axes], dynamo=dynamo, **dynamic)
    assert_runs_like(model, path, {"x": torch.randn(7, 5, 3), "mask": torch.rand(7, 5) < 0.5})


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
        packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, self.layer.batch_first, False)
        output, state = self.layer(packed)
        return torch.nn.utils.rnn.pad_packed_sequence(output, self.layer.batch_first)[0], *as_list(
            state
        )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize("batch_first", [False, True])
def test_pack_layer_unpack_under_the_torchscript_exporter(cell, batch_first, tmp_path):
    case = Case(cell, has_hx=False, lengths=(2, 4, 1), batch_first=batch_first)
    path = tmp_path / "model.onnx"
    model, arguments = Packing(case.layer(dtype=torch.float32)).eval(), tensors_of(case)
    torch.onnx.export(
        model,
        tuple(arguments.values()),
        path,
        input_names=list(arguments),
        dynamo=False,
        dynamic_axes=dynamic_axes(case, arguments),
    )
    assert_runs_like(
        model, path, tensors_of(dataclasses.replace(case, steps=6, batch=4, lengths=(3, 6, 5, 1)))
    )


LACKED_BY_THE_NODES = {
    "proj_size": Case(proj=2, layers=1, has_hx=False),
    "cell_clip": Case(clip=(-0.2, 0.3), lengths=(4, 0, 2), bidirectional=False, batch_first=True),
    "resets": Case("gru", reset_rate=0.4, lengths=(4, 1, 2), layers=1),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", [Case(has_hx=False), *LACKED_BY_THE_NODES.values()])
def test_from_an_exported_program(case, tmp_path):
    arguments, path = tensors_of(case), tmp_path / "model.onnx"
    model = Positional(case.layer(dtype=torch.float32), list(arguments)).eval()
    program = torch.export.export(model, tuple(arguments.values()))
    torch.onnx.export(program, f=path, input_names=list(arguments), verbose=False)
    assert_runs_like(model, path, arguments)


@pytest.mark.slow
@pytest.mark.parametrize("option", LACKED_BY_THE_NODES)
def test_what_the_nodes_lack_goes_through_scan(option, tmp_path):
    case, path = LACKED_BY_THE_NODES[option], tmp_path / "model.onnx"
    model = export(case, path, dynamo=True)
    assert len(nodes_of(path, "Scan")) == 2
    for steps, batch in (4, 3), (10, 7), (1, 1):
        assert_runs_like(model, path, tensors_of(resized(case, steps, batch)))


@pytest.mark.parametrize("option", LACKED_BY_THE_NODES)
def test_the_torchscript_exporter_unrolls_that_and_refuses_other_lengths(option, tmp_path):
    case, path = LACKED_BY_THE_NODES[option], tmp_path / "model.onnx"
    model = export(case, path, dynamo=False)
    assert_runs_like(model, path, tensors_of(resized(case, case.steps, 7)))
    for steps in 3, 5:
        feed = {name: t.numpy() for name, t in tensors_of(resized(case, steps, 3)).items()}
        for run in on_onnx_runtime, on_the_reference:
            with pytest.raises(Exception, match=r"(?i)reshape|split|gather"):
                run(path, feed)


def test_layer_norm_under_the_torchscript_exporter(tmp_path):
    case, path = Case(layers=1, bidirectional=False), tmp_path / "model.onnx"
    model = export(case, path, False, cr.LSTM(5, 6, layer_norm=True))
    assert_runs_like(model, path, tensors_of(resized(case, case.steps, 7)))


def test_a_bare_layer_under_the_torchscript_exporter(tmp_path):
    layer, x, path = cr.GRU(3, 4).eval(), torch.randn(5, 2, 3), tmp_path / "model.onnx"
    torch.onnx.export(layer, (x,), path, input_names=["x"], dynamo=False)
    assert_same([*map(torch.tensor, on_onnx_runtime(path, {"x": x.numpy()}))], [*layer(x)], 1e-5)


@pytest.mark.slow
@needs_torchscript
def test_a_trace_may_hold_the_first_scan_of_a_process():
    program = """
import torch, torch_cudnnrnn as cr
layer, x = cr.Recurrent(torch.nn.GRUCell(3, 4)), torch.randn(5, 2, 3)
torch.testing.assert_close(torch.jit.trace(layer, (x,))(-x), layer(-x))
"""
    subprocess.run([sys.executable, "-c", program], check=True)
