"""Finds the weights of each recurrent layer in Keras's two formats."""

import io
import itertools
import json
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py
from torch import Tensor

from .hdf5 import MOST_COMPRESSION, Arrays, as_text
from .keras_config import BY_HAND, Found, Places, as_layer, layers_of, recurrent_in
from .layers import Named

_MEMBERS = ("config.json", "metadata.json", "model.weights.h5")
_OF_A_CELL = re.compile(r"(^|/)(cell|(lstm|gru|simple_rnn)_cell(_\d+)?)/(.*/)?vars/\d+$")
_RECURRENT_KERNEL = re.compile(r"(^|/)recurrent_kernel[^/]*$")


def _major(version: Any) -> int:
    return int(as_text(version).partition(".")[0])


def _hidden(where: str) -> ValueError:
    return ValueError(
        f"it has recurrent weights at {where} but no options for them, as with a subclassed model "
        f"or a custom layer; {BY_HAND}"
    )


def _members(path: Path) -> list[bytes]:
    """Keras also saves the archive's members as a folder."""
    if path.is_dir():
        if lacking := [name for name in _MEMBERS if not (path / name).is_file()]:
            raise ValueError(f"expected a Keras model, got a folder without {lacking[0]}")
        return [(path / name).read_bytes() for name in _MEMBERS]
    try:
        with zipfile.ZipFile(path) as archive:
            if lacking := [name for name in _MEMBERS if name not in archive.namelist()]:
                raise ValueError(f"expected a Keras model, got a zip archive without {lacking[0]}")
            for info in map(archive.getinfo, _MEMBERS):
                if info.file_size > MOST_COMPRESSION * min(info.compress_size, path.stat().st_size):
                    raise ValueError(
                        f"{info.filename} declares {info.file_size} bytes, which it cannot hold"
                    )
            return [*map(archive.read, _MEMBERS)]
    except (zipfile.BadZipFile, EOFError) as error:
        raise ValueError(f"its zip archive is cut off or damaged ({error})") from None


def _opened(source: Path | io.BytesIO) -> h5py.File:
    try:
        return h5py.File(source, "r", locking=False)
    except OSError as error:
        raise ValueError(f"its HDF5 is cut off or damaged ({error})") from None


def _parsed(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ValueError(f"its JSON is damaged ({error})") from None


def in_archive(path: Path) -> list[Named]:
    config, metadata, weights = _members(path)
    major, found = _major(_parsed(metadata)["keras_version"]), list[Named]()
    with _opened(io.BytesIO(weights)) as file:
        arrays = Arrays(file, len(weights))
        # Keras 2.13 had another name for a model's layers.
        stored = {
            p.replace("_layer_checkpoint_dependencies/", "layers/"): p for p in arrays.paths()
        }
        unread = {*stored}
        for layer in recurrent_in(_parsed(config), (), "", Places(major, stored)):
            places = [[f"{c.place}vars/{i}" for i in range(c.weight_count)] for c in layer.cells]
            own = [[arrays.read(stored.get(p, p)) for p in cell] for cell in places]
            unread.difference_update(*places)
            found.append((layer.path, as_layer(layer, own, major)))
    for place in filter(_OF_A_CELL.search, sorted(unread)):
        raise _hidden(place.rpartition("/vars/")[0])
    return found


def _listed(group: Any, name: str) -> list[str]:
    """Keras cuts a long list into numbered attributes."""
    numbered = (f"{name}{i}" for i in itertools.count())
    keys = (
        [name] if name in group.attrs else itertools.takewhile(group.attrs.__contains__, numbered)
    )
    return [as_text(item) for key in keys for item in group.attrs[key]]


def in_h5(path: Path) -> list[Named]:
    with _opened(path) as file:
        if "model_config" not in file.attrs:
            raise ValueError(
                "expected a whole Keras model, got HDF5 without its config. save_weights leaves "
                "the layers' options out: use model.save, or give each layer's arrays to from_keras"
            )
        arrays, model = Arrays(file, path.stat().st_size), _parsed(file.attrs["model_config"])
        if (major := _major(file.attrs.get("keras_version", "1"))) < 2:
            raise ValueError("expected a model of Keras 2 or later, got one of Keras 1")
        groups: dict[str, list[Found]] = {}
        for layer in recurrent_in(model, (), "", Places(major, ())) if layers_of(model) else ():
            groups.setdefault(layer.path[0], []).append(layer)
        for name in _listed(arrays.objects["model_weights"], "layer_names"):
            groups.setdefault(name, [])
        return [
            (layer.path, as_layer(layer, weights, major))
            for name, layers in groups.items()
            for layer, weights in zip(layers, _weights_in(arrays, name, layers), strict=True)
        ]


def _weights_in(arrays: Arrays, group: str, layers: Sequence[Found]) -> list[list[list[Tensor]]]:
    """Takes the layers in one of the model's own, whose weights are a single list."""
    folder = f"model_weights/{group}"
    names = _listed(arrays.objects[folder], "weight_names")
    # Where each cell's weights start in the list, and the parts of their path.
    left = {
        i - 1: name.split("/")[:-1]
        for i, name in enumerate(names)
        if _RECURRENT_KERNEL.search(name)
    }
    count = sum(len(layer.cells) for layer in layers)
    if len(left) > count:
        raise _hidden(group)
    if len(left) < count:
        raise ValueError(f"expected the weights of {count} cells in {group}, got {len(left)}")
    found: list[list[list[Tensor]]] = []
    for layer in layers:
        found.append([])
        for index, cell in enumerate(layer.cells):
            del left[start := _start_of(layer, index, left, layers)]
            own = names[start : start + cell.weight_count]
            found[-1].append([arrays.read(f"{folder}/{name}") for name in own])
    return found


def _start_of(layer: Found, index: int, left: dict[int, list[str]], layers: Sequence[Found]) -> int:
    """The list has the trainable weights first, so its order decides only where names do not."""
    name, cell = layer.path[-1], layer.cells[index].entry["config"].get("name")
    others = {other.path[-1] for other in layers} - {name}
    starts = [start for start, parts in left.items() if name in parts]
    starts = starts or [start for start, parts in left.items() if others.isdisjoint(parts)]
    if layer.is_bidirectional:
        way, opposite = ("forward_", "backward_")[:: -1 if index else 1]
        starts = [s for s in starts if _latest_prefix(left[s], way, opposite) != opposite]
        starts = [s for s in starts if _latest_prefix(left[s], way, opposite) == way] or starts
    starts = [start for start in starts if left[start][-1:] == [cell]] or starts
    is_in_order = len({cell.is_trainable for other in layers for cell in other.cells}) == 1
    if not starts or (len(starts) > 1 and not is_in_order):
        raise ValueError(f"its weights' names do not show which are those of {name!r}; {BY_HAND}")
    return starts[0]


def _latest_prefix(parts: Sequence[str], *prefixes: str) -> str | None:
    return next((p for part in reversed(parts) for p in prefixes if part.startswith(p)), None)
