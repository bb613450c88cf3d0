"""Writes a call as ONNX's own LSTM, GRU and RNN nodes, for both exporters."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, softplus

from .._core.arguments import Call
from .._core.call import (
    differentiable,
    directions,
    initial_states,
    layer_by_layer,
    named_weights,
    replace,
    through_stack,
    with_differentiable,
)
from .._core.cells import CELLS
from .._core.native import ops
from .._core.private import is_tracing
from .._core.sequences import mirrored
from .._reference.cells import Variation, input_product, plain
from .._reference.rnn import reference
from .onnx_scan import as_onnx_scans

# The node, and where each of its gates lies in torch's order.
_NODES = {
    "lstm": ("LSTM", (0, 3, 1, 2)),
    "gru": ("GRU", (1, 0, 2)),
    "rnn_tanh": ("RNN", (0,)),
    "rnn_relu": ("RNN", (0,)),
}
_Settings = Callable[[], tuple[Call, Variation]]


def as_onnx_nodes(call: Call, reset_after: bool = True) -> list[Tensor]:
    if call.batch_sizes is not None:
        raise ValueError(
            "ONNX's recurrent operators cannot express PackedSequence input (pass lengths=, or "
            "export with dynamo=False)"
        )
    kind = plain(call)._replace(reset_after=reset_after)
    has_later_resets = call.resets is not None and not _is_one_step(call)
    if call.cell not in _NODES or call.proj_size or call.clip_min is not None or has_later_resets:
        return as_onnx_scans(call, kind)
    if call.resets is not None:
        call = replace(call, states=_states_after_resets(call, call.resets), resets=None)
    return layer_by_layer(call, lambda layer: _layer(layer, kind))


def _is_one_step(call: Call) -> bool:
    if not is_tracing():
        return call.input.shape[0] == 1
    with warnings.catch_warnings():  # the tracer's, of a constant that the graph itself checks
        warnings.simplefilter("ignore")
        return bool(call.input.shape[0] == 1)


def _states_after_resets(call: Call, resets: Tensor) -> list[Tensor]:
    # This reshape fails if the graph is later given more steps.
    anew = resets.to(call.input.device).reshape(1, call.input.shape[1], 1) != 0
    if call.lengths is not None:
        anew = anew & (call.lengths.to(call.input.device) > 0)[:, None]
    if call.bidirectional:  # the reverse direction starts from hx whatever the step holds
        anew = (
            anew & torch.tensor([True, False] * call.num_layers, device=anew.device)[:, None, None]
        )
    states = initial_states(call)
    return [torch.where(anew, state.new_zeros(()), state) for state in states]


def _node_weights(call: Call) -> list[Tensor | None]:
    """The node's W, R and B."""
    order, hidden, passes = _NODES[call.cell][1], call.hidden_size, named_weights(call)

    def stacked(role: str) -> Tensor:
        return torch.stack(
            [torch.cat([p[role][g * hidden : (g + 1) * hidden] for g in order]) for p in passes]
        )

    if call.skip_input:
        identity = torch.eye(hidden, dtype=call.input.dtype, device=call.input.device)
        input_matrix = identity.repeat(directions(call), len(order), 1)
    else:
        input_matrix = stacked("weight_ih")
    bias = torch.cat([stacked("bias_ih"), stacked("bias_hh")], 1) if call.bias else None
    return [input_matrix, stacked("weight_hh"), bias]


def _attributes(call: Call, kind: Variation) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        "hidden_size": int(call.hidden_size),
        "direction": "bidirectional" if call.bidirectional else "forward",
    }
    if call.cell == "gru":
        attributes["linear_before_reset"] = int(kind.reset_after)
    elif call.cell != "lstm":
        attributes["activations"] = [call.cell.removeprefix("rnn_").title()] * directions(call)
    return attributes


class _TracedNode(torch.autograd.Function):
    """One node for the TorchScript exporter, which runs the model as it traces.

    Takes the node's inputs, which are what is exported, and then the call's, which are what runs.
    """

    @staticmethod
    def forward(ctx: Any, settings: _Settings, count: int, *tensors: Any) -> Any:
        call, kind = settings()
        call = with_differentiable(call, tensors[count:])
        output, *finals = ops.rnn.default(*call) if kind.reset_after else reference(call, kind)
        return output.unflatten(2, (directions(call), -1)).transpose(1, 2).contiguous(), *finals

    @staticmethod
    def symbolic(graph: Any, settings: _Settings, count: int, *values: Any) -> Any:
        def absent() -> Any:
            value = graph.op("prim::Constant")
            value.setType(torch.OptionalType.ofTensor())
            return value

        cell, attributes = settings()[0].cell, _attributes(*settings())
        typed = {f"{k}_{'i' if isinstance(v, int) else 's'}": v for k, v in attributes.items()}
        inputs = [absent() if value is None else value for value in values[:count]]
        return graph.op(_NODES[cell][0], *inputs, outputs=1 + CELLS[cell].states, **typed)


def _node(call: Call, kind: Variation) -> Sequence[Tensor]:
    """The node's Y, which is [steps, directions, batch, hidden], and its final states."""
    inputs = [call.input, *_node_weights(call), None, *call.states]
    if is_tracing():
        # The tracer would take a bare Call for a tuple of tensors.
        found = _TracedNode.apply(lambda: (call, kind), len(inputs), *inputs, *differentiable(call))
        return tuple(found)
    steps, batch = call.input.shape[:2]
    state = (directions(call), batch, call.hidden_size)
    shapes = [(steps, *state), *[state] * CELLS[call.cell].states]
    return torch.onnx.ops.symbolic_multi_out(
        _NODES[call.cell][0],
        inputs,
        _attributes(call, kind),
        dtypes=[call.input.dtype] * len(shapes),
        shapes=shapes,
    )


def _layer(call: Call, kind: Variation) -> list[Tensor]:
    if call.lengths is not None:
        return _ragged_layer(call, kind, call.lengths.to(call.input.device, torch.int64))
    output, *finals = _node(call, kind)
    return [output.transpose(1, 2).flatten(2) if call.bidirectional else output.squeeze(1), *finals]


def _ragged_layer(call: Call, kind: Variation, lengths: Tensor) -> list[Tensor]:
    """Some runtimes ignore a node's sequence_lens. So each direction is a forward node over all the
    steps, whose results are cut off where each sequence ends."""
    starts, passes = initial_states(call), named_weights(call)

    def run(index: int, reverse: bool, inputs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        one_way = replace(
            call,
            input=mirrored(inputs[0], lengths) if reverse else inputs[0],
            states=[state[index : index + 1] for state in starts],
            weights=[*passes[index].values()],
            lengths=None,
            bidirectional=False,
        )
        output, *finals = _within_lengths(one_way, lengths, _node(one_way, kind)[0].squeeze(1))
        return [mirrored(output, lengths) if reverse else output], finals

    outputs, finals = through_stack(call, [call.input], run)
    return [*outputs, *finals]


def _within_lengths(call: Call, lengths: Tensor, output: Tensor) -> list[Tensor]:
    inside = (torch.arange(output.shape[0], device=output.device)[:, None] < lengths)[..., None]
    history = torch.cat([call.states[0], output])
    h = history.gather(0, lengths[None, :, None].expand_as(call.states[0]))[0]
    finals = [h, _last_memory(call, history[:-1], inside)] if call.cell == "lstm" else [h]
    return [torch.where(inside, output, output.new_zeros(())), *finals]


def _last_memory(call: Call, previous: Tensor, inside: Tensor) -> Tensor:
    """An LSTM node shows only its last c. With every h known, any other is a sum over the steps.

    A model that does not use it loses these nodes. Holding the gates shut by one more feature would
    be quicker, but its large value would ruin a later quantization.
    """
    weights, zero = named_weights(call)[0], previous.new_zeros(())
    gates = input_product("lstm", call.input, weights)
    i, f, g, _ = (gates + linear(previous, weights["weight_hh"], weights.get("bias_hh"))).chunk(
        4, 2
    )
    forgotten = torch.where(inside, softplus(-f), zero).flip(0).cumsum(0).flip(0)
    remains = torch.cat([forgotten, torch.zeros_like(call.states[1])]).neg().exp()
    written = torch.where(inside, i.sigmoid() * g.tanh(), zero)
    return (torch.cat([call.states[1], written]) * remains).sum(0)
