"""Makes our layers of the LSTM, GRU and RNN nodes in an ONNX model and its subgraphs."""

import contextlib
import functools
import warnings
from collections import ChainMap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from torch import Tensor

from .._core.call import Layout
from .activations import ONNX_ACTIVATIONS
from .layers import InexpressibleError, Layer, Named, Names, as_weight
from .onnx_constants import STANDARD, Constants, NotConstantError, Scope, scope_of

# Where each of torch's gates lies in the node's order, and the node's usual activations.
_NODES = {
    "LSTM": ((0, 2, 3, 1), ["sigmoid", "tanh", "tanh"]),
    "GRU": ((1, 0, 2), ["sigmoid", "tanh"]),
    "RNN": ((0,), ["tanh"]),
}
_INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")


def onnx_layers(path: Path) -> list[Named]:
    try:
        model = onnx.load_model(path, "protobuf", load_external_data=False)
    except DecodeError:
        model = onnx.ModelProto()
    if not (model.HasField("graph") and model.ir_version and model.opset_import):
        raise ValueError(
            "expected a .keras, Keras .h5 or .onnx model, got a file of another kind, "
            "or an ONNX file that is cut off or damaged"
        )
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    constants = Constants(model, path.parent)
    return [
        (name, _layer(node, name, constants, scope))
        for name, node, scope in _recurrent_nodes(model.graph, ChainMap(), ())
    ]


def _recurrent_nodes(
    graph: onnx.GraphProto, outer: Scope, path: Names
) -> Iterator[tuple[Names, onnx.NodeProto, Scope]]:
    scope = scope_of(graph, outer)
    for node in graph.node:
        name = node.name or next(filter(None, node.output), node.op_type)
        if node.domain in STANDARD and node.op_type in _NODES:
            yield (*path, name), node, scope
        elif node.op_type.endswith(tuple(_NODES)):
            option = f"the operator {node.domain}.{node.op_type}"
            raise InexpressibleError((*path, name), option, "load the model that it was made from")
        for attribute in node.attribute:
            for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from _recurrent_nodes(inner, scope, (*path, name, attribute.name))


def _layer(node: onnx.NodeProto, path: Names, constants: Constants, scope: Scope) -> Layer:
    given = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    inputs = {role: name for role, name in zip(_INPUTS, node.input, strict=False) if name}

    def weight(role: str) -> Tensor:
        try:
            return as_weight(role, constants.value(inputs[role], scope))
        except NotConstantError as error:
            raise InexpressibleError(path, f"a {role} that comes from {error}") from None
        except (TypeError, ValueError) as error:
            raise ValueError(f"layer {'/'.join(path)!r}: {error}") from None

    direction = given.get("direction", b"forward").decode()
    lacking = {
        f"direction={direction!r}": direction not in ("forward", "bidirectional"),
        f"clip={given.get('clip')}, a bound on its gates": "clip" in given,
        "input_forget=1": given.get("input_forget"),
        "peepholes (P)": "P" in inputs and weight("P").any(),
    }
    for option in filter(lacking.get, lacking):
        raise InexpressibleError(path, option)
    for role in inputs.keys() & {"initial_h", "initial_c"}:
        with contextlib.suppress(NotConstantError):
            if constants.unspread(inputs[role], scope).any():
                left_out = f"a stored {role} that is not zero, which load leaves out: pass it as hx"
                warnings.warn(f"layer {'/'.join(path)!r} has {left_out}", stacklevel=2)

    order, ways = _NODES[node.op_type][0], 1 + (direction == "bidirectional")
    found = {role: weight(role) for role in ("W", "R", "B")[: 2 + ("B" in inputs)]}
    hidden, features = _checked_sizes(path, found, given, ways, len(order))
    parts = [found["W"], found["R"], *(found["B"].chunk(2, 1) if "B" in found else ())]
    weights = [
        part[way].unflatten(0, (len(order), hidden))[[*order]].flatten(0, 1)
        for way in range(ways)
        for part in parts
    ]
    cell, options = _cell(node.op_type, path, given, ways)
    options |= {"bias": "B" in found, "batch_first": bool(given.get("layout"))}
    return Layer(Layout(cell, 1, hidden, features, ways == 2, 0, False), weights, options)


def _checked_sizes(
    path: Names, found: dict[str, Tensor], given: dict[str, Any], ways: int, gates: int
) -> tuple[int, int]:
    features, hidden = (max([1, *found[role].shape[-1:]]) for role in ("W", "R"))
    rows = gates * (hidden := given.get("hidden_size", hidden))
    expected = {"W": [ways, rows, features], "R": [ways, rows, hidden], "B": [ways, 2 * rows]}
    for role, tensor in found.items():
        if ([*tensor.shape], tensor.dtype) != (expected[role], found["W"].dtype):
            raise ValueError(
                f"layer {'/'.join(path)!r}: with hidden_size={hidden}, expected {role} of shape "
                f"{expected[role]} in {found['W'].dtype}, got {[*tensor.shape]} in {tensor.dtype}"
            )
    return hidden, features


def _activations(path: Names, names: list[str], given: dict[str, Any]) -> list[tuple[Any, Any]]:
    """Gives each function with its keywords. Those that have any take the next alpha and beta."""
    numbers = [iter(given.get(f"activation_{name}", ())) for name in ("alpha", "beta")]
    found = []
    for name in names:
        if name not in ONNX_ACTIVATIONS:
            raise InexpressibleError(path, f"the activation {name!r}")
        function, defaults = ONNX_ACTIVATIONS[name]
        keywords = {
            key: next(left, defaults[key]) for key, left in zip(defaults, numbers, strict=False)
        }
        if None in keywords.values():
            raise InexpressibleError(path, f"the activation {name!r} without its alpha and beta")
        found.append((function, keywords))
    return found


def _cell(kind: str, path: Names, given: dict[str, Any], ways: int) -> tuple[str, dict[str, Any]]:
    usual = _NODES[kind][1]
    names = [name.decode().lower() for name in given.get("activations", ())] or usual * ways
    if kind == "RNN" and len(names) == 2:
        names = names[:ways]  # The operator's own default lists two for any direction.
    found = _activations(path, names, given)
    own = found[: len(usual)]
    if len(found) != len(usual) * ways or found != own * ways or own[1:2] * len(own[2:]) != own[2:]:
        advice = "they take one for the gates and one for the rest, in both directions"
        raise InexpressibleError(path, f"activations={names}", advice)
    if kind == "RNN":
        if names[0] not in ("tanh", "relu"):
            raise InexpressibleError(path, f"activations={names}", "write it for Recurrent")
        return f"rnn_{names[0]}", {}
    gate, rest = (functools.partial(f, **keywords) if keywords else f for f, keywords in own[:2])
    reset_after = kind != "GRU" or bool(given.get("linear_before_reset"))
    return kind.lower(), {
        "recurrent_activation": gate,
        "activation": rest,
        "reset_after": reset_after,
    }
