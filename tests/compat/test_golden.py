"""Outputs and gradients recorded from MXNet, Keras and TensorFlow; see data/golden/README.md."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from cases import flat

import torch_cudnnrnn as cr
from torch_cudnnrnn import functional as F
from torch_cudnnrnn import interop

FILES = sorted((Path(__file__).parents[1] / "data/golden").glob("*.npz"))
TOLERANCE = {"float32": 1e-5, "float64": 1e-12}


def each_file(pattern, unless="/"):
    paths = [path for path in FILES if path.match(pattern) and unless not in path.name]
    return pytest.mark.parametrize("path", paths, ids=[path.stem for path in paths])


class Golden:
    def __init__(self, path, device):
        with np.load(path, allow_pickle=False) as archive:
            self.arrays = dict(archive)
        self.meta = json.loads(str(self.arrays["meta"]))
        self.tensors = {
            key: torch.tensor(array, device=device, requires_grad=array.dtype.kind == "f")
            for key, array in self.arrays.items()
            if key != "meta"
        }
        self.weight_keys = [f"w{i}" for i in range(sum(key[0] == "w" for key in self.arrays))]
        self.states = [self.tensors[key] for key in ("h0", "c0") if key in self.arrays]
        self.lengths = self.tensors.get("lengths")

    def sizes(self):
        """As the flat functions take them."""
        meta = self.meta
        direction = "bidirectional" if meta["bidirectional"] else "unidirectional"
        options = {"rnn_mode": meta["mode"], "direction": direction, "num_proj": meta["proj_size"]}
        return (meta["num_layers"], meta["hidden_size"], meta["input_size"]), options

    def compare(self, found):
        for key, value in found.items():
            expected = self.arrays[key]
            assert value.shape == expected.shape, key
            error = np.abs(torch.as_tensor(value).detach().cpu().numpy() - expected).max()
            assert error <= TOLERANCE[self.meta["dtype"]] * max(1, np.abs(expected).max()), key

    def check(self, results, with_gradients=True, module_gradients=dict):
        found = {
            key: value
            for key, value in zip(("y", "hn", "cn"), results, strict=False)
            if key in self.arrays
        }
        assert found.keys() == self.arrays.keys() & {"y", "hn", "cn"}
        self.compare(found)
        if not (with_gradients and self.meta["has_gradients"]):
            return
        torch.autograd.backward(
            list(found.values()), [self.tensors["d" + key].detach() for key in found]
        )
        grads = {
            "d" + key: tensor.grad
            for key, tensor in self.tensors.items()
            if tensor.grad is not None
        }
        grads |= module_gradients()
        assert grads.keys() == {key for key in self.arrays if key[0] == "d"} - {"dy", "dhn", "dcn"}
        self.compare(grads)


def run_cudnn_rnn(golden, params):
    x, time_major = golden.tensors["x"], golden.meta["time_major"]
    states = [state if time_major else state.transpose(0, 1) for state in golden.states]
    output, *finals = F.cudnn_rnn(
        x,
        *[*states, None][:2],
        params,
        sequence_lengths=golden.lengths,
        time_major=time_major,
        **golden.sizes()[1],
    )
    return [output, *(f if time_major else f.transpose(0, 1) for f in finals if f is not None)]


def run_mxnet_rnn(golden, params, **options):
    meta = golden.meta
    results = F.mxnet_rnn(
        *(golden.tensors["x"], params, *[*golden.states, None][:2], golden.lengths),
        state_size=meta["hidden_size"],
        num_layers=meta["num_layers"],
        mode=meta["mode"],
        bidirectional=meta["bidirectional"],
        projection_size=meta["proj_size"] or None,
        state_outputs=meta.get("state_outputs", True),
        **options,
    )
    return results if meta.get("state_outputs", True) else [results]


def run_module(golden, module, x):
    hx = tuple(golden.states) if len(golden.states) == 2 else golden.states[0]
    return flat(module.to(x.device)(x, hx, lengths=golden.lengths))


def test_all_the_files_are_here():
    assert len(FILES) == 70


@each_file("mxnet_*", unless="_full_")
@pytest.mark.parametrize("run", [run_mxnet_rnn, run_cudnn_rnn])
def test_mxnet(device, path, run):
    golden = Golden(path, device)
    golden.check(run(golden, golden.tensors["params"]))


@pytest.mark.filterwarnings("ignore:.*no projection to the full width")
@each_file("mxnet_*_full_proj*")
def test_mxnet_keeps_a_projection_to_the_full_width(device, path):
    golden = Golden(path, device)
    params = golden.tensors["params"]
    golden.check(run_mxnet_rnn(golden, params))
    module = interop.from_flat(params, *golden.sizes()[0], **golden.sizes()[1])
    assert np.array_equal(interop.to_flat(module), golden.arrays["params"])
    with pytest.raises(ValueError, match="proj_size"):
        cr.revert(module)

    golden.tensors["x"], golden.states = (
        golden.tensors["x"].double(),
        [s.double() for s in golden.states],
    )
    function, vector = functools.partial(run_mxnet_rnn, golden), params.detach().double()
    assert torch.autograd.gradcheck(function, vector.requires_grad_(), fast_mode=True)


@each_file("mxnet_*")
def test_mxnet_vectors_as_modules(path):
    golden = Golden(path, "cpu")
    sizes, options = golden.sizes()
    module = interop.from_flat(golden.arrays["params"], *sizes, **options)
    golden.check(run_module(golden, module, golden.tensors["x"]), with_gradients=False)


@each_file("keras_*")
def test_keras(device, path):
    golden = Golden(path, device)
    meta, x = golden.meta, golden.tensors["x"]
    weights = [golden.arrays[key] for key in golden.weight_keys]
    module = interop.from_keras(weights, meta["mode"], bidirectional=meta["bidirectional"])

    # go_backwards and repeating the last output are rearrangements around the layer.
    step, rows = (
        torch.arange(x.shape[1], device=device),
        torch.arange(len(x), device=device)[:, None],
    )
    last = x.shape[1] - 1 if golden.lengths is None else golden.lengths.long()[:, None] - 1
    mirror = torch.where(step <= last, last - step, step)
    output, *finals = run_module(golden, module, x[rows, mirror] if meta["go_backwards"] else x)
    if meta["go_backwards"]:
        output = output[rows, mirror].flip(1)
    if not meta["zero_output_for_mask"]:
        output = output[rows, step.minimum(last)]

    def module_gradients():
        for name, weight in module.named_parameters():
            # Keras's one bias is the sum of ours, and has the gradient of either.
            two_biases = meta["mode"] == "gru" and module.reset_after
            weight.data = weight.grad * ("bias_hh" not in name or two_biases)
        return {
            "d" + key: grad
            for key, grad in zip(golden.weight_keys, interop.to_keras(module), strict=True)
        }

    golden.check([output, *finals], module_gradients=module_gradients)


@each_file("tf_cudnn*")
def test_legacy_cudnn_layers(device, path):
    golden = Golden(path, device)
    module = interop.from_keras(
        [golden.arrays[k] for k in golden.weight_keys], golden.meta["mode"], legacy_cudnn=True
    )
    golden.check(run_module(golden, module, golden.tensors["x"]))
    golden.check(run_cudnn_rnn(golden, golden.tensors["params"]))
    assert np.array_equal(interop.to_flat(module), golden.arrays["params"])


def fused_lstm_params(golden):
    """BlockLSTM and LSTMCell keep one kernel, with the input's rows first."""
    meta, weights, biases = golden.meta, [], []
    state, per_pass = meta["proj_size"] or meta["hidden_size"], 3 if meta["proj_size"] else 2

    def gates(tensor):
        return [
            dict(zip(meta["gate_order"], tensor.chunk(4), strict=True))[gate] for gate in "ifco"
        ]

    for start in range(0, len(golden.weight_keys), per_pass):
        kernel, bias, *projection = (
            golden.tensors[key] for key in golden.weight_keys[start : start + per_pass]
        )
        weights += [
            *gates(kernel[:-state].T),
            *gates(kernel[-state:].T),
            *(p.T for p in projection),
        ]
        biases += gates(bias)
        biases += [
            torch.full_like(biases[0], meta["forget_bias"] * (gate == "f")) for gate in "ifco"
        ]
    sizes, options = golden.sizes()
    return F.canonical_to_params(weights, biases, *sizes, **options)


@each_file("tf_*lstm*", unless="cudnn")
def test_tensorflow_lstm_cells(device, path):
    golden = Golden(path, device)
    params, bound = fused_lstm_params(golden), golden.meta["cell_clip"]
    if not bound:
        return golden.check(run_cudnn_rnn(golden, params))
    results = run_mxnet_rnn(golden, params, lstm_state_clip_min=-bound, lstm_state_clip_max=bound)
    # BlockLSTM lets the gradient through where it clipped, which is not the true gradient.
    true_gradient = golden.meta["clip_gradient"] == "zeroed"
    golden.check(results, true_gradient)
