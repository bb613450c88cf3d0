"""Finds the recurrent layers in a Keras model's config, and makes ours of them."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from .activations import KERAS_2_HARD_SIGMOID, KERAS_ACTIVATIONS
from .keras_weights import keras_layer
from .layers import InexpressibleError, Layer, Names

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
    path: Names
    cells: list[Cell]  # in torch's order
    is_bidirectional: bool
    is_time_major: bool


def _class_of(entry: Entry) -> str:
    """A user's own class may have the name of one of Keras's."""
    package = (entry.get("module") or "keras").partition(".")[0]
    is_stock = package in ("keras", "tf_keras", "tensorflow")
    return str(entry["class_name"]) if is_stock else f"{entry['module']}.{entry['class_name']}"


class Places:
    """Where a .keras file has each layer's variables. A shared one is where it first came."""

    def __init__(self, keras_major: int, stored: Collection[str]) -> None:
        self._numbers_repeats, self._stored = keras_major >= 3, stored
        self._earlier: list[tuple[Entry, str]] = []

    def of(self, entry: Entry, own: str) -> str:
        """`own` is its place unless it is a repeat."""
        alike = [p for e, p in self._earlier if "shared_object_id" in entry and _is_alike(e, entry)]
        if len(alike) == 1 and not (self._numbers_repeats and self._has_variables(own)):
            return alike[0]
        self._earlier.append((entry, own))
        return own

    def _has_variables(self, place: str) -> bool:
        return any(path.startswith(place) for path in self._stored)

    def in_list(self, entries: Sequence[Entry], folder: str) -> Iterator[str]:
        """These are named by their classes, and numbered."""
        seen = Counter[str]()
        for entry in entries:
            words = re.findall(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z\d]+", entry["class_name"])
            name = "_".join(words).lower()
            own = folder + name + f"_{seen[name]}" * bool(seen[name]) + "/"
            yield (place := self.of(entry, own))
            seen[name] += self._numbers_repeats or place == own


def _is_alike(earlier: Entry, later: Entry) -> bool:
    """The first mention of a shared object need not have its id."""
    if not isinstance(earlier.get("config"), dict):
        return False
    is_other = earlier.get("shared_object_id") not in (None, later["shared_object_id"])
    names = [(entry["class_name"], entry["config"].get("name")) for entry in (earlier, later)]
    return not is_other and names[0] == names[1]


def layers_of(model: Entry) -> list[Entry] | None:
    config = model.get("config")
    return config if isinstance(config, list) else (config or {}).get("layers")  # type: ignore[no-any-return]


def recurrent_in(entry: Entry, path: Names, place: str, places: Places) -> Iterator[Found]:
    """`path` and `place` are those of the entry, and are empty for the whole model."""
    kind, config = _class_of(entry), entry["config"]
    if isinstance(layers := layers_of(entry), list):
        for layer, own in zip(layers, places.in_list(layers, f"{place}layers/"), strict=True):
            if isinstance(layer.get("config"), dict):
                name = str(layer["config"].get("name", layer["class_name"]))
                yield from recurrent_in(layer, (*path, name), own, places)
        return
    path = path or (str(config.get("name", kind)),)
    if kind == "TimeDistributed":
        inner = config["layer"]
        yield from recurrent_in(inner, path, places.of(inner, f"{place}layer/"), places)
    elif kind == "Bidirectional":
        yield _bidirectional(config, path, place, places)
    elif kind in _KINDS or kind == "RNN" or kind.startswith("ConvLSTM"):
        cells = _cells(entry, path, place, places, is_reverse=False)
        yield Found(path, cells, False, bool(config.get("time_major")))


def _bidirectional(config: Any, path: Names, place: str, places: Places) -> Found:
    if (merge := config.get("merge_mode", "concat")) != "concat":
        raise InexpressibleError(path, f"merge_mode={merge!r}", f"{BY_HAND}, and merge the halves")
    ahead, behind = config["layer"], config.get("backward_layer")
    cells = _cells(ahead, path, f"{place}forward_layer/", places, is_reverse=False)
    cells += _cells(behind or ahead, path, f"{place}backward_layer/", places, bool(behind))
    if len(cells) > 2:
        raise InexpressibleError(path, "stacked cells inside Bidirectional")
    return Found(path, cells, True, bool(ahead["config"].get("time_major")))


def _cells(entry: Entry, path: Names, place: str, places: Places, is_reverse: bool) -> list[Cell]:
    config, kind = entry["config"], _class_of(entry)
    if bool(config.get("go_backwards")) != is_reverse:
        advice = f"{BY_HAND}, and flip the input"
        raise InexpressibleError(path, f"go_backwards={not is_reverse}", advice)
    entries, own = [entry], [place if kind.endswith("Cell") else f"{place}cell/"]
    if kind == "RNN":
        entries, own = [config["cell"]], [places.of(config["cell"], own[0])]
        if _class_of(entries[0]) == "StackedRNNCells":
            entries = entries[0]["config"]["cells"]
            own = [*places.in_list(entries, f"{own[0]}cells/")]
    for each in entries:
        if _class_of(each) not in _KINDS:
            raise InexpressibleError(path, f"the class {_class_of(each)}", "write it for Recurrent")
    return [
        Cell(each, where, all(c.get("trainable", True) for c in (config, each["config"])))
        for each, where in zip(entries, own, strict=True)
    ]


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
