"""Runs one step and its derivative on example tensors, and keeps them as one graph."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._core import private
from ..errors import NotNativeError
from ..python_loop import FlatStep, Tensors
from .nodes import Node
from .noise import Draw
from .simplify import TidyTracer
from .tracer import RawTracer

# Makes the step from the tensors that it closes over, and a function to call with the user's line
# and the result after each operation.
StepMaker = Callable[[Tensors, Callable[[str, Any], None]], FlatStep]


@dataclass
class Recording:
    """Its inputs are the states, xs and fixed tensors; its outputs the new states and ys."""

    inputs: list[Node]
    outputs: list[Node]
    state_count: int
    final_dtypes: list[torch.dtype]  # autocast may narrow a state
    draws: dict[Node, Draw]
    random: list[Node]
    cotangents: dict[int, Node]  # by output
    gradients: dict[int, Node]  # by input
    reach: list[set[int]]  # the inputs that each output's gradient reaches
    read: list[int]  # the inputs whose number the graph holds
    operations: list[Node]  # as the loop runs them, forward and backward


def undisturbed() -> Any:
    """Keeps a trial step from the caller's checkpoint, whose hooks count what autograd saves."""
    if not private.has_saved_tensor_hooks():
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), lambda t: t)


def record(
    make_step: StepMaker,
    states: Tensors,
    xs: Tensors,
    fixed: Tensors,
    needs: Sequence[bool],
    native: bool,
) -> Recording:
    """`needs` says which inputs need a gradient. If any does, every state might."""
    differentiate = any(needs)
    with torch.inference_mode(False), undisturbed(), private.replayed_views():
        given = [*states, *xs, *fixed]
        # Copies keep apart inputs that alias each other.
        tensors = [t.detach().clone(memory_format=torch.contiguous_format) for t in given]
        for i, tensor in enumerate(tensors):
            as_state = differentiate and i < len(states) and tensor.is_floating_point()
            tensor.requires_grad_(needs[i] or as_state)
        with torch.set_grad_enabled(differentiate):
            tracer, recording = _trace(make_step, tensors, len(states), len(states) + len(xs))
        with torch.no_grad(), private.no_autocast():
            return _tidy(tracer, recording, native)


def _trace(
    make_step: StepMaker, tensors: list[Tensor], states: int, varying: int
) -> tuple[RawTracer, Recording]:
    tracer = RawTracer()
    inputs = [tracer.add_input("input", t, i < varying) for i, t in enumerate(tensors)]
    step = make_step(tensors[varying:], _LineKeeper(tracer))
    with tracer:
        new, ys = step(tensors[:states], tensors[states:varying])
        outputs = [*map(_as_state, new, tensors), *ys]
    cotangents = {
        i: torch.ones_like(t, memory_format=torch.contiguous_format)
        for i, t in enumerate(outputs)
        if t.requires_grad
    }
    cotangent_nodes = {i: tracer.add_input("cotangent", t, True) for i, t in cotangents.items()}
    wanted = {i: tensor for i, tensor in enumerate(tensors) if tensor.requires_grad}
    reach = [_reached(output, wanted) for output in outputs]
    random = list(tracer.random)
    found: Sequence[Tensor | None] = ()
    if cotangents:
        with tracer, private.no_autocast():
            found = torch.autograd.grad(
                [outputs[i] for i in cotangents],
                [*wanted.values()],
                [*cotangents.values()],
                allow_unused=True,
            )
    if tracer.random != random:
        raise NotNativeError("its gradient draws random numbers", tracer.line)
    return tracer, Recording(
        inputs,
        [tracer.node_of(output) for output in outputs],
        states,
        [state.dtype for state in new],
        tracer.draws,
        random,
        cotangent_nodes,
        {i: tracer.node_of(g) for i, g in zip(wanted, found, strict=False) if g is not None},
        reach,
        [inputs.index(node) for node in tracer.read],
        tracer.nodes,
    )


def _as_state(new: Tensor, old: Tensor) -> Tensor:
    if torch.promote_types(new.dtype, old.dtype) != old.dtype:
        raise NotNativeError(f"autocast widens a state from {old.dtype}; start it in {new.dtype}")
    return new.to(old.dtype)


class _LineKeeper:
    """Tells the tracer the user's line, and again while that line's gradient is computed."""

    def __init__(self, tracer: RawTracer) -> None:
        self._tracer = tracer
        self._seen: set[Any] = set()

    def __call__(self, line: str, result: Any) -> None:
        self._tracer.line = line
        results = result if isinstance(result, (tuple, list)) else [result]
        for node in _graph_behind([getattr(r, "grad_fn", None) for r in results], self._seen):
            node.register_prehook(functools.partial(self._enter_gradient, line))

    def _enter_gradient(self, line: str, grads: Any) -> None:
        self._tracer.line = line


def _graph_behind(stack: list[Any], seen: set[Any]) -> Iterator[Any]:
    while stack:
        node = stack.pop()
        if node is not None and node not in seen:
            seen.add(node)
            stack += [earlier for earlier, _ in node.next_functions]
            yield node


def _reached(output: Tensor, inputs: dict[int, Tensor]) -> set[int]:
    nodes = _graph_behind([output.grad_fn], set())
    found = {id(output), *[id(node.variable) for node in nodes if hasattr(node, "variable")]}
    return {i for i, tensor in inputs.items() if id(tensor) in found}


def _tidy(raw: RawTracer, recording: Recording, native: bool) -> Recording:
    tracer = TidyTracer(native)
    given = [node for node in raw.values if isinstance(node.op, str)]
    wanted = [*recording.outputs, *recording.gradients.values()]

    def replay(*tensors: Tensor) -> list[Tensor]:
        values = dict(zip(given, tensors, strict=True))
        for node in raw.nodes:
            tracer.line = node.line
            values[node] = node.evaluate(values.__getitem__)
            if node in recording.random:  # before the step can write to it
                drawn[node] = tracer.nodes[-1]
        return [values[node] for node in wanted]

    drawn = {node: node for node in recording.draws}
    tensors = [tracer.bind(node, raw.values[node].detach()) for node in given]
    with tracer:
        results = (torch.func.functionalize(replay) if raw.writes else replay)(*tensors)
    tidied = dict(zip(wanted, map(tracer.node_of, results), strict=True))
    recording.outputs = [tidied[node] for node in recording.outputs]
    recording.random = [drawn[node] for node in recording.random]
    recording.gradients = {i: tidied[node] for i, node in recording.gradients.items()}
    return recording
