"""Hands a file to the reader of its kind, and names the layers that this finds."""

import importlib
import os
from collections import Counter
from pathlib import Path

import torch

from .layers import Layer, Named

_ZIP, _HDF5 = b"PK\x03\x04", b"\x89HDF\r\n\x1a\n"
_GIT_LFS = b"version https://git-lfs"


def layers_in(path: str | os.PathLike[str]) -> dict[str, Layer]:
    try:
        return _by_name(_read(Path(path)))
    except (ImportError, FileNotFoundError, PermissionError, MemoryError):
        raise
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None
    except Exception as error:  # A damaged file can make the parsers raise anything.
        raise ValueError(f"{os.fspath(path)}: it is damaged ({error!r})") from error


def _read(path: Path) -> list[Named]:
    """Goes by the content, since TensorFlow long wrote HDF5 under the name .keras."""
    if is_folder := path.is_dir():
        start = b""
    else:
        with path.open("rb") as file:
            start = file.read(len(_GIT_LFS))
    if start == _GIT_LFS:
        raise ValueError("expected a model, got a pointer of Git LFS; run git lfs pull")
    is_keras = is_folder or start.startswith((_ZIP, _HDF5))
    if not is_keras and path.suffix.lower() in (".keras", ".h5", ".hdf5"):
        raise ValueError(
            f"expected a zip archive or HDF5, got a file that starts with {start[:8]!r}"
        )
    _require(*(("h5py", "keras") if is_keras else ("onnx", "onnx")))
    if not is_keras:
        from .onnx_files import onnx_layers

        return onnx_layers(path)
    from . import keras_files

    return keras_files.in_h5(path) if start.startswith(_HDF5) else keras_files.in_archive(path)


def _require(package: str, extra: str) -> None:
    try:
        importlib.import_module(package)
    except ImportError as error:
        advice = f"pip install {package}, or our extra {extra!r}"
        raise ImportError(f"load needs {package} for this file: {advice}") from error


def _is_same(first: Layer, second: Layer) -> bool:
    return (first.layout, repr(first.options)) == (second.layout, repr(second.options)) and all(
        map(torch.equal, first.weights, second.weights)
    )


def _by_name(found: list[Named]) -> dict[str, Layer]:
    """A layer that several models share appears once. Others with one name get their whole path."""
    distinct: list[Named] = []
    for path, layer in found:
        if not any(path[-1] == known[-1] and _is_same(layer, other) for known, other in distinct):
            distinct.append((path, layer))
    counts, named = Counter(path[-1] for path, _ in distinct), {}
    for path, layer in distinct:
        name = path[-1] if counts[path[-1]] == 1 else "/".join(path)
        while name in named:
            name += "_"
        named[name] = layer
    return named
