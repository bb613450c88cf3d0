"""interop.load on ONNX files: torch's exports, ONNX's own node tests, and made-up graphs."""

import functools
import importlib
import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from cases import assert_same, flat
from onnx import helper, numpy_helper
from onnx.backend.test.case import node as node_tests
from onnxruntime.quantization import quantize_dynamic
from torch import nn

from torch_cudnnrnn import interop

X = torch.randn(5, 2, 3, generator=torch.Generator().manual_seed(0))
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


@pytest.mark.parametrize("dynamo", [pytest.param(True, marks=pytest.mark.slow), False])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 64, 2, bidirectional=True),  # too large for the exporter to fold
        lambda: nn.GRU(3, 4, bias=False),
        lambda: nn.RNN(3, 4, 2, nonlinearity="relu"),
    ],
)
def test_what_torch_exports(make, dynamo, tmp_path):
    model = make().eval()
    options = {} if dynamo else {"do_constant_folding": False}
    torch.onnx.export(model, (X,), tmp_path / "m.onnx", dynamo=dynamo, verbose=False, **options)
    if dynamo and isinstance(model, nn.RNN):
        with pytest.warns(UserWarning, match="no recurrent layer.*plain products"):
            assert interop.load(tmp_path / "m.onnx") == {}
        return
    layers = interop.load(tmp_path / "m.onnx").values()
    assert len(layers) == model.num_layers
    assert_same(functools.reduce(lambda x, layer: layer(x)[0], layers, X), model(X)[0], 1e-6)


def cases_of_onnx():
    for name in "lstm", "gru", "rnn":
        importlib.import_module(f"{node_tests.__name__}.{name}")
    return {c.name: c for c in node_tests._NodeTestCases if c.model.graph.node[0].op_type in GATES}


@pytest.mark.parametrize("name", cases_of_onnx())
def test_onnxs_own_cases(name, tmp_path):
    case = cases_of_onnx()[name]
    model, (inputs, outputs) = (
        onnx.load_from_string(case.model.SerializeToString()),
        case.data_sets[0],
    )
    given = {info.name: array for info, array in zip(model.graph.input, inputs, strict=True)}
    stored = [numpy_helper.from_array(given[k], k) for k in given.keys() & {"W", "R", "B", "P"}]
    model.graph.initializer.extend(stored)
    onnx.save(model, tmp_path / "m.onnx")
    if lacking := next((word for word in ("peepholes", "reverse") if word in name), None):
        with pytest.raises(ValueError, match=f"layer 'Y.*' has .*{lacking}"):
            interop.load(tmp_path / "m.onnx")
        return
    (layer,) = interop.load(tmp_path / "m.onnx").values()
    output, *finals = flat(layer(torch.tensor(given["X"])))
    output = output.unflatten(2, (1 + layer.bidirectional, -1))
    if layer.batch_first:
        found = [output, *[state.transpose(0, 1) for state in finals]]
    else:
        found = [output.transpose(1, 2), *finals]
    wanted = [t for t, label in zip(found, model.graph.node[0].output, strict=False) if label]
    assert_same(wanted, [*map(torch.tensor, outputs)], 1e-5)


def weights_of(kind, ways=1, suffix=""):
    rows, generator = 4 * GATES[kind], np.random.default_rng(len(suffix))
    shapes = {"W": (ways, rows, 3), "R": (ways, rows, 4), "B": (ways, 2 * rows)}
    return [
        numpy_helper.from_array(generator.uniform(-0.6, 0.6, shape).astype("f4"), name + suffix)
        for name, shape in shapes.items()
    ]


def node_of(kind, inputs=("X", "W", "R", "B"), **attributes):
    return helper.make_node(kind, inputs, ["Y"], **{"name": "it", "hidden_size": 4} | attributes)


def graph_of(nodes, stored=(), inputs=("X",)):
    described = [[helper.make_tensor_value_info(n, 1, None) for n in g] for g in (inputs, ["Y"])]
    return helper.make_graph(nodes, "graph", *described, stored)


def saved(folder, nodes, stored, inputs=("X",), **more):
    versions = [helper.make_opsetid("", 17), helper.make_opsetid("own", 1)]
    graph = graph_of(nodes, stored, inputs)
    onnx.save(
        helper.make_model(graph, opset_imports=versions, ir_version=9, **more), folder / "m.onnx"
    )
    return folder / "m.onnx"


def assert_like_onnx_runtime(layer, path, **feed):
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"X": X.numpy()} | feed)
    assert_same(layer(X)[0], torch.tensor(expected).transpose(1, 2).flatten(2), 1e-5)


@pytest.mark.parametrize("ways", [1, 2])
@pytest.mark.parametrize(
    ("kind", "names", "alpha", "beta"),
    [
        ("LSTM", ["Sigmoid", "Tanh", "Tanh"], [], []),
        ("LSTM", ["HardSigmoid", "Softsign", "Softsign"], [], []),
        ("LSTM", ["HardSigmoid", "LeakyRelu", "LeakyRelu"], [0.3, 0.25, 0.25], [0.4]),
        ("GRU", ["Sigmoid", "ScaledTanh"], [1.5], [0.5]),
        ("GRU", ["Affine", "Elu"], [0.125, 0.5], [0.5]),
        ("GRU", ["Sigmoid", "ThresholdedRelu"], [0.25], []),
        ("RNN", ["Relu"], [], []),
    ],
)
def test_activations(kind, names, alpha, beta, ways, tmp_path):
    given = {"activations": names, "activation_alpha": alpha, "activation_beta": beta}
    attributes = {key: value * ways for key, value in given.items() if value}
    node = node_of(kind, direction=["forward", "bidirectional"][ways - 1], **attributes)
    path = saved(tmp_path, [node], weights_of(kind, ways))
    assert_like_onnx_runtime(pickle.loads(pickle.dumps(interop.load(path)["it"])), path)


def test_subgraphs_with_their_own_and_outer_weights(tmp_path):
    def branch(suffix, stored):
        node = node_of("GRU", ["X", *[name + suffix for name in "WRB"]], linear_before_reset=1)
        return graph_of([node], stored, inputs=())

    branches = {
        "then_branch": branch("", []),
        "else_branch": branch("2", weights_of("GRU", 1, "2")),
    }
    nodes = [
        helper.make_node("Cast", ["which"], ["flag"], to=onnx.TensorProto.BOOL),
        helper.make_node("If", ["flag"], ["Y"], name="if", **branches),
    ]
    path = saved(tmp_path, nodes, weights_of("GRU"), ("X", "which"))
    found = interop.load(path)
    for which, name in enumerate(["if/else_branch/it", "if/then_branch/it"]):
        assert_like_onnx_runtime(found[name], path, which=np.array(which, "f4"))


def test_a_function_and_external_data(tmp_path):
    names, versions = ["X", "W", "R", "B"], [helper.make_opsetid("", 17)]
    function = helper.make_function("own", "F", names, ["Y"], [node_of("LSTM")], versions)
    call = helper.make_node("F", names, ["Y"], domain="own")
    path = saved(tmp_path, [call], weights_of("LSTM"), functions=[function])
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="data", size_threshold=0)
    assert_like_onnx_runtime(*interop.load(path).values(), path)
    (tmp_path / "data").write_bytes(bytes(100))
    with pytest.raises(ValueError, match=r"'W' declares the shape \[1, 16, 3\]"):
        interop.load(path)
    (tmp_path / "data").unlink()
    with pytest.raises(ValueError, match="its data is missing"):
        interop.load(path)


@pytest.mark.parametrize(
    ("kind", "attributes", "message"),
    [
        ("LSTM", {"clip": 3.0}, "has clip=3.0"),
        ("LSTM", {"input_forget": 1}, "has input_forget=1"),
        ("LSTM", {"activations": ["Sigmoid", "Relu", "Tanh"]}, "has activations="),
        ("GRU", {"activations": ["Sigmoid", "Swish"]}, "has the activation 'swish'"),
        ("RNN", {"activations": ["Sigmoid"]}, "has activations="),
        ("GRU", {"inputs": ["X", "X", "R"]}, "has a W that comes from the input 'X'"),
        ("GRU", {"hidden_size": 2**40}, "expected W of shape"),
        ("GRU", {"direction": "bidirectional"}, "expected W of shape"),
    ],
)
def test_what_our_layers_lack_is_named(kind, attributes, message, tmp_path):
    with pytest.raises(ValueError, match=f"layer 'it'.* {message}"):
        interop.load(saved(tmp_path, [node_of(kind, **attributes)], weights_of(kind)))


def test_a_quantized_node_is_not_passed_over(tmp_path):
    torch.onnx.export(nn.LSTM(3, 4), (X,), tmp_path / "m.onnx", dynamo=False)
    quantize_dynamic(tmp_path / "m.onnx", tmp_path / "int8.onnx")
    with pytest.raises(ValueError, match="DynamicQuantizeLSTM"):
        interop.load(tmp_path / "int8.onnx")


def test_a_learned_initial_state_is_not_passed_over(tmp_path):
    nodes = [
        helper.make_node("Shape", ["X"], ["size"]),
        helper.make_node("Expand", ["h", "size"], ["H"]),
    ]
    nodes.append(node_of("GRU", ["X", "W", "R", "B", "", "H"]))
    stored = [*weights_of("GRU"), numpy_helper.from_array(np.ones(1, "f4"), "h")]
    with pytest.warns(UserWarning, match="'it' has a stored initial_h"):
        interop.load(saved(tmp_path, nodes, stored))


def test_sizes_that_the_file_cannot_hold(tmp_path):
    stored = weights_of("GRU")
    stored[0].dims[2] = 2**40
    with pytest.raises(ValueError, match=r"'W' declares the shape \[1, 12, 1099511627776\]"):
        interop.load(saved(tmp_path, [node_of("GRU")], stored))
    stored[0] = numpy_helper.from_array(np.array([1, 12, 2**34]), "size")
    nodes = [helper.make_node("ConstantOfShape", ["size"], ["W"]), node_of("GRU")]
    with pytest.raises(ValueError, match="far more than the file holds"):
        interop.load(saved(tmp_path, nodes, stored))


def test_damaged_files_and_those_of_another_kind(tmp_path):
    path = saved(tmp_path, [node_of("GRU")], weights_of("GRU"))
    good = path.read_bytes()
    for content in [b"{}", pickle.dumps([1]), *[good[:end] for end in range(0, len(good) - 20, 7)]]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"m\.onnx: .*another kind.*cut off"):
            interop.load(path)
    circle = [helper.make_node("Identity", ["W"], ["W"]), node_of("GRU")]
    with pytest.raises(ValueError, match="it is damaged"):
        interop.load(saved(tmp_path, circle, weights_of("GRU")[1:]))
