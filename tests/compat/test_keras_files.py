"""interop.load on files that Keras writes, against Keras's own results."""

import io
import json
import os
import pickle
import shutil
import sys
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from cases import assert_same, flat

import torch_cudnnrnn as cr
from torch_cudnnrnn import interop

os.environ["KERAS_BACKEND"] = "torch"
keras = pytest.importorskip("keras")
L = keras.layers
KERAS_2 = Path(__file__).parents[1] / "data/keras2"
X = 2 * torch.randn(3, 6, 4, generator=torch.Generator().manual_seed(0))
both_formats = pytest.mark.parametrize("suffix", [".keras", ".h5"])


def saved(path, *layers):
    """Each of the layers takes the model's input."""
    x = keras.Input((None, 4))
    model = keras.Model(x, keras.tree.flatten([layer(x) for layer in layers]))
    generator = np.random.default_rng(0)
    model.set_weights([generator.uniform(-0.6, 0.6, w.shape) for w in model.get_weights()])
    model.save(path)
    return path


def assert_computes(ours, theirs):
    with torch.no_grad():
        assert_same(ours(X)[0], theirs(X), 1e-5)


@both_formats
def test_every_kind_of_layer_and_option(suffix, tmp_path):
    whole = {"return_sequences": True}
    layers = [
        L.LSTM(3, **whole),
        L.LSTM(3, activation="relu", recurrent_activation="hard_sigmoid", use_bias=False, **whole),
        L.LSTM(3, activation=None, dropout=0.5, recurrent_dropout=0.25, name="dropping", **whole),
        L.GRU(3, activation="leaky_relu", **whole),
        L.GRU(3, reset_after=False, **whole),
        L.GRU(3, reset_after=False, use_bias=False, **whole),
        L.SimpleRNN(3, activation="relu", **whole),
        L.Bidirectional(L.LSTM(3, **whole)),
        L.Bidirectional(L.SimpleRNN(3, **whole), name="größe"),
        L.RNN(L.GRUCell(3), **whole),
        L.RNN([L.LSTMCell(3), L.LSTMCell(3)], **whole),
    ]
    before = torch.get_rng_state()
    found = interop.load(str(saved(tmp_path / f"m{suffix}", *layers)))
    assert found.keys() == {layer.name for layer in layers}
    assert found["dropping"].recurrent_dropout == 0.25 and before.equal(torch.get_rng_state())
    for layer in layers:
        assert_computes(pickle.loads(pickle.dumps(found[layer.name])), layer)


@both_formats
def test_nested_shared_and_untrainable_layers(suffix, tmp_path):
    names = "first", "second", "twice", "twice", "shared"
    first, second, inner_twin, twin, shared = (
        L.GRU(4, return_sequences=True, name=name) for name in names
    )
    first.trainable = False
    deepest = keras.Sequential([keras.Input((None, 4)), second, inner_twin], name="deepest")
    inner = keras.Sequential(
        [keras.Input((None, 4)), first, L.Dense(4), deepest, shared], name="in"
    )
    spread = L.TimeDistributed(L.LSTM(2, return_sequences=True), name="spread")
    path = saved(tmp_path / f"m{suffix}", inner, twin, shared, lambda x: spread(x[:, None]))
    expected = {"first": first, "second": second, "in/deepest/twice": inner_twin, "twice": twin}
    expected |= {"shared": shared, "spread": spread.layer}
    found = interop.load(path)
    assert found.keys() == expected.keys()
    for name, layer in expected.items():
        assert_computes(found[name], layer)


@both_formats
def test_partly_trainable_layers_and_a_shared_cell(suffix, tmp_path):
    whole, cell = {"return_sequences": True}, L.GRUCell(2)
    stacked = L.RNN([L.LSTMCell(4, trainable=False), L.LSTMCell(4)], **whole)
    one_way = L.Bidirectional(L.GRU(2, **whole))
    one_way.forward_layer.trainable = False
    behind = L.GRU(2, go_backwards=True, **whole)
    given = L.Bidirectional(L.GRU(2, trainable=False, **whole), backward_layer=behind)
    tuned = [L.Bidirectional(L.LSTM(2, **whole)) for _ in range(2)]
    inner = keras.Sequential([keras.Input((None, 4)), *tuned])
    inner.trainable, tuned[1].trainable = False, True
    layers = [stacked, one_way, given, L.RNN(cell, **whole), L.RNN(cell, **whole)]
    found = interop.load(saved(tmp_path / f"m{suffix}", inner, *layers))
    for layer in *layers, *tuned:
        assert_computes(found[layer.name], layer)


@pytest.mark.parametrize("precision", [None, "float32"])
def test_a_model_that_pads_on_the_left(precision, tmp_path):
    embedding = L.Embedding(9, 4, mask_zero=True)
    theirs = L.Bidirectional(L.LSTM(3, return_sequences=True, return_state=True), name="rnn")
    tokens = keras.Input((None,), dtype="int32")
    model = keras.Model(tokens, theirs(embedding(tokens)))
    model.save(tmp_path / "m.keras")
    ids = torch.tensor(keras.utils.pad_sequences([[1, 2, 3, 4], [5], [6, 0, 7], []]))
    layer = interop.load(tmp_path / "m.keras")["rnn"]
    layer = cr.freeze(layer, precision=precision) if precision else layer
    output, h, c = flat(layer(embedding.embeddings.value[ids], mask=ids != 0))
    assert_same([output, h[0], c[0], h[1], c[1]], list(model(ids)), 1e-6)


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_files_of_keras_2(name, tmp_path):
    expected = {k: torch.tensor(v) for k, v in np.load(KERAS_2 / "expected.npz").items()}
    x = expected.pop("x")
    found = interop.load(shutil.copy(KERAS_2 / name, tmp_path / "any name.keras"))
    assert_same({key: layer(x)[0] for key, layer in found.items()}, expected, 1e-5)


def rewritten(path, change):
    """`change` takes the archive's members, by name."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(members)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def with_weights_changed(path, change):
    def change_members(members):
        with h5py.File(memory := io.BytesIO(members["model.weights.h5"]), "r+") as file:
            change(file)
        members["model.weights.h5"] = memory.getvalue()

    return rewritten(path, change_members)


@pytest.fixture
def one_gru(tmp_path):
    layer = L.GRU(3, return_sequences=True, name="rnn")
    return layer, saved(tmp_path / "m.keras", layer)


def test_a_folder_and_a_file_from_windows(one_gru, tmp_path):
    layer, path = one_gru
    shutil.unpack_archive(path, tmp_path / "folder", "zip")
    assert_computes(interop.load(tmp_path / "folder")["rnn"], layer)
    with_weights_changed(path, lambda file: file.move("layers/gru/cell", "layers\\gru\\cell"))
    assert_computes(interop.load(path)["rnn"], layer)


class Subclassed(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.encoder = L.LSTM(2)

    def call(self, x):
        return self.encoder(x)


class GRU(L.GRU):
    pass


@both_formats
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: L.GRU(2, go_backwards=True, name="it"), "'it' has go_backwards=True"),
        (
            lambda: L.Bidirectional(L.GRU(2), merge_mode="sum", name="it"),
            "'it' has merge_mode='sum'",
        ),
        (lambda: L.SimpleRNN(2, activation="gelu", name="it"), "'it' has activation='gelu'"),
        (lambda: L.LSTM(2, activation="softmax", name="it"), "'it' has activation='softmax'"),
        (
            lambda: L.RNN([L.GRUCell(2), L.GRUCell(3)], name="it"),
            "'it' has cells that differ in units",
        ),
        (
            lambda: L.Bidirectional(
                L.GRU(2), backward_layer=L.LSTM(2, go_backwards=True), name="it"
            ),
            "'it' has cells that differ",
        ),
        (lambda: lambda x: L.ConvLSTM1D(2, 1, name="it")(x[:, :, None]), "'it' has the class Conv"),
        (Subclassed, "recurrent weights at .*subclassed.* but no options"),
    ],
)
def test_what_our_layers_lack_is_named(make, message, suffix, tmp_path):
    with pytest.raises(ValueError, match=message):
        interop.load(saved(tmp_path / f"m{suffix}", make()))


def test_a_users_class_with_a_stock_name_is_not_taken_for_it(tmp_path):
    with pytest.raises(ValueError, match="no options for them"):
        interop.load(saved(tmp_path / "m.keras", GRU(2)))


def test_no_code_of_the_file_runs(one_gru, tmp_path):
    def change(members):
        config = json.loads(members["config.json"])
        code = {"module": "tabnanny", "class_name": "function", "config": "check"}
        config["config"]["layers"] += [{"class_name": "Lambda", "config": {"function": code}}]
        members["config.json"] = json.dumps(config)

    assert [*interop.load(rewritten(one_gru[1], change))] == ["rnn"]
    assert "tabnanny" not in sys.modules


KERNEL = "layers/gru/cell/vars/0"


@pytest.mark.parametrize(
    ("replace", "message"),
    [
        (lambda f, _: None, "got a file without it"),
        (lambda f, _: f.create_dataset(KERNEL, (2**30, 2**10), "f4", chunks=True), "cannot hold"),
        (lambda f, _: f.create_dataset(KERNEL, (4, 9), "f4"), "cannot hold"),
        (lambda f, p: f.create_dataset(KERNEL, (4, 9), "f4", external=p), "pointer to another"),
        (lambda f, p: f.update({KERNEL: h5py.ExternalLink(p, "x")}), "got a file without it"),
        (lambda f, _: f.update({KERNEL: np.ones((4, 9), "i1")}), "expected floating-point"),
        (lambda f, _: f.update({KERNEL: np.ones((4, 6), "f4")}), "layer 'rnn': weights.* expected"),
    ],
)
def test_a_weight_that_is_not_what_it_should_be(one_gru, replace, message):
    def change(file):
        del file[KERNEL]
        replace(file, str(one_gru[1]))

    with pytest.raises(ValueError, match=message):
        interop.load(with_weights_changed(one_gru[1], change))


def test_damaged_files_and_those_of_another_kind(one_gru, tmp_path):
    good, legacy = one_gru[1].read_bytes(), (KERAS_2 / "model.h5").read_bytes()
    torch.save({}, checkpoint := io.BytesIO())
    keras.Sequential([keras.Input((None, 4)), one_gru[0]]).save_weights(tmp_path / "m.weights.h5")
    size = good.rindex(b"PK\x01\x02") + 24
    for content, message in [
        (good[:-500], "zip archive is cut off"),
        (good[:-2000] + bytes(255 - byte for byte in good[-2000:-1990]) + good[-1990:], "Bad CRC"),
        (good[:size] + b"\xff\xff\xff\x7f" + good[size + 4 :], "declares 2147483647 bytes"),
        (legacy[: len(legacy) // 2], "HDF5 is cut off"),
        ((tmp_path / "m.weights.h5").read_bytes(), "save_weights"),
        (checkpoint.getvalue(), "zip archive without config.json"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"<!DOCTYPE html>", "starts with b'<!DOCTYP'"),
        (b"", "starts with b''"),
    ]:
        (tmp_path / "bad.keras").write_bytes(content)
        with pytest.raises(ValueError, match=rf"bad\.keras: .*{message}"):
            interop.load(tmp_path / "bad.keras")
    with pytest.raises(ValueError, match="JSON is damaged"):
        interop.load(rewritten(one_gru[1], lambda members: members.update({"config.json": "{"})))
    with pytest.raises(FileNotFoundError):
        interop.load(tmp_path / "absent.keras")
    with pytest.raises(TypeError, match="path: expected a str or a Path, got int"):
        interop.load(3)


def test_without_its_extra(one_gru, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match="pip install h5py"):
        interop.load(one_gru[1])
