"""Finds the recurrent layers in a Keras model's config, and makes ours of them."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from .activations import KERAS_2_HARD_SIGMOID, KERAS_ACTIVATIONS
from .keras_weights import keras_layer
from .layers import InexpressibleError, Layer

Entry = dict[str, Any]  # a class_name and a config
_KINDS = {"LSTM": "lstm", "GRU": "gru", "SimpleRNN": "rnn", "CuDNNLSTM": "lstm", "CuDNNGRU": "gru"}
_KINDS |= {"LSTMCell": "lstm", "GRUCell": "gru", "SimpleRNNCell": "rnn"}
# The options that decide what a cell computes, with the values that hold where a file has none.
_DEFAULTS = {
    "units": None,
    "activation": "tanh",
    "recurrent_activation": "sigmoid",
    "use_bias": True,
    "reset_after": False,
    "recurrent_dropout": 0.0,
}
BY_HAND = "pass its get_weights() to from_keras"


class Cell(NamedTuple):
    """One direction of one layer."""

    entry: Entry
    place: str  # the group of its variables in a .keras file
    is_trainable: bool

    @property
    def weight_count(self) -> int:
        return 2 + bool(self.entry["config"].get("use_bias", True))


class Found(NamedTuple):
    path: tuple[str, ...]
    cells: list[Cell]  # in torch's order
    is_bidirectional: bool
    is_time_major: bool


def _class_of(entry: Entry) -> str:
    """A user's own class may have the name of one of Keras's."""
    package = (entry.get("module") or "keras").partition(".")[0]
    is_stock = package in ("keras", "tf_keras", "tensorflow")
    return str(entry["class_name"]) if is_stock else f"{entry['module']}.{entry['class_name']}"


def _places(entries: Sequence[Entry]) -> Iterator[str]:
    """A .keras file names a model's layers by their classes, and numbers the repeats."""
    seen = Counter[str]()
    for entry in entries:
        words = re.findall(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z\d]+", entry["class_name"])
        name = "_".join(words).lower()
        yield name + f"_{seen[name]}" * bool(seen[name])
        seen[name] += 1


def layers_of(model: Entry) -> list[Entry] | None:
    config = model.get("config")
    return config if isinstance(config, list) else (config or {}).get("layers")  # type: ignore[no-any-return]


def recurrent_in(entry: Entry, path: tuple[str, ...], place: str) -> Iterator[Found]:
    """`path` and `place` are those of the entry, and are empty for the whole model."""
    kind, config = _class_of(entry), entry["config"]
    if isinstance(layers := layers_of(entry), list):
        for layer, name in zip(layers, _places(layers), strict=True):
            if isinstance(layer.get("config"), dict):
                inner = (*path, str(layer["config"].get("name", name)))
                yield from recurrent_in(layer, inner, f"{place}layers/{name}/")
        return
    path = path or (str(config.get("name", kind)),)
    if kind == "TimeDistributed":
        yield from recurrent_in(config["layer"], path, f"{place}layer/")
    elif kind == "Bidirectional":
        yield _bidirectional(config, path, place)
    elif kind in _KINDS or kind == "RNN" or kind.startswith("ConvLSTM"):
        cells = _cells(entry, path, place, is_reverse=False)
        yield Found(path, cells, False, bool(config.get("time_major")))


def _bidirectional(config: Any, path: tuple[str, ...], place: str) -> Found:
    if (merge := config.get("merge_mode", "concat")) != "concat":
        raise InexpressibleError(path, f"merge_mode={merge!r}", f"{BY_HAND}, and merge the halves")
    ahead, behind = config["layer"], config.get("backward_layer")
    cells = _cells(ahead, path, f"{place}forward_layer/", is_reverse=False)
    cells += _cells(behind or ahead, path, f"{place}backward_layer/", is_reverse=bool(behind))
    if len(cells) > 2:
        raise InexpressibleError(path, "stacked cells inside Bidirectional")
    return Found(path, cells, True, bool(ahead["config"].get("time_major")))


def _cells(entry: Entry, path: tuple[str, ...], place: str, is_reverse: bool) -> list[Cell]:
    config, kind = entry["config"], _class_of(entry)
    if bool(config.get("go_backwards")) != is_reverse:
        advice = f"{BY_HAND}, and flip the input"
        raise InexpressibleError(path, f"go_backwards={not is_reverse}", advice)
    entries, places = [entry], [place if kind.endswith("Cell") else f"{place}cell/"]
    if kind == "RNN":
        entries = [config["cell"]]
        if _class_of(entries[0]) == "StackedRNNCells":
            entries = entries[0]["config"]["cells"]
            places = [f"{place}cell/cells/{name}/" for name in _places(entries)]
    for each in entries:
        if _class_of(each) not in _KINDS:
            raise InexpressibleError(path, f"the class {_class_of(each)}", "write it for Recurrent")
    is_trainable = bool(config.get("trainable", True))
    return [Cell(*pair, is_trainable) for pair in zip(entries, places, strict=True)]


def _options(cell: Cell) -> dict[str, Any]:
    config = cell.entry["config"]
    options = {name: config.get(name, default) for name, default in _DEFAULTS.items()}
    return options | {"class": _class_of(cell.entry)}


def _activation(found: Found, name: str, value: Any, keras_major: int) -> Any:
    if value == "hard_sigmoid":
        return KERAS_2_HARD_SIGMOID if keras_major < 3 else nn.functional.hardsigmoid
    if value is None or (isinstance(value, str) and value in KERAS_ACTIVATIONS):
        return value
    if isinstance(value, dict):
        value = value.get("registered_name") or value.get("class_name")
    raise InexpressibleError(found.path, f"{name}={value!r}", f"{BY_HAND}, with that function")


def as_layer(found: Found, weights: Sequence[Sequence[Tensor]], keras_major: int) -> Layer:
    """Takes the weights of each of its cells."""
    options, *others = map(_options, found.cells)
    for name in options:
        if any(other[name] != options[name] for other in others):
            raise InexpressibleError(found.path, f"cells that differ in {name}")
    mode, is_cudnn = _KINDS[options["class"]], options["class"].startswith("CuDNN")
    names = ("activation", "recurrent_activation")[: 1 + (mode != "rnn")]
    given = {name: _activation(found, name, options[name], keras_major) for name in names}
    if mode == "rnn":
        if (name := given.pop("activation")) not in ("tanh", "relu"):
            option = f"activation={options['activation']!r}"
            raise InexpressibleError(found.path, option, "write it for Recurrent")
        mode = f"rnn_{name}"
    reset_after = mode != "gru" or is_cudnn or bool(options["reset_after"])
    stack = [[*weights[0], *weights[1]]] if found.is_bidirectional else weights
    try:
        layers = [
            keras_layer(each, mode, found.is_bidirectional, is_cudnn, reset_after, given)
            for each in stack
        ]
        for index, (layout, *_) in enumerate(layers):
            if {layout.hidden_size, *[layout.input_size] * bool(index)} != {options["units"]}:
                raise ValueError(f"expected weights for units={options['units']!r}, got others")
    except (TypeError, ValueError) as error:
        raise ValueError(f"layer {'/'.join(found.path)!r}: {error}") from None
    more = {
        "batch_first": not found.is_time_major,
        "recurrent_dropout": options["recurrent_dropout"],
    }
    return Layer(
        layers[0].layout._replace(num_layers=len(layers)),
        [weight for layer in layers for weight in layer.weights],
        layers[0].options | more,
    )
