"""Runs one step and its derivative on example tensors, and keeps them as one graph."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._core import private
from ..errors import NotNativeError
from ..trees import FlatStep, Tensors
from .gradients import gradients, graph_behind, undisturbed
from .nodes import Node, ancestors, launches
from .noise import Draw
from .simplify import Simplifier
from .tracer import RawTracer

# It makes the step from the fixed tensors and a listener. The step tells the listener the user's
# line before each operation, and the line and the result after it.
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
    checks: list[Node]  # truth values, without which the step raises
    guesses: list[int]  # those of the checks without which it takes another branch
    cotangents: dict[int, Node]  # by output
    gradients: dict[int, Node]  # by input
    reach: list[set[int]]  # the inputs that each output's gradient reaches
    read: list[int]  # the inputs whose number the graph holds
    loop_launches: int  # of one step of the plain loop, forward and backward

    def nodes(self) -> list[Node]:
        given = [*self.inputs, *self.cotangents.values(), *self.draws]
        return ancestors(
            [*given, *self.outputs, *self.random, *self.checks, *self.gradients.values()]
        )


def record(
    make_step: StepMaker,
    states: Tensors,
    xs: Tensors,
    fixed: Tensors,
    needs: Sequence[bool],
    for_program: bool,
) -> Recording:
    """`needs` says which inputs need a gradient. If any does, every state might."""
    differentiate = any(needs)
    with torch.inference_mode(False), undisturbed(), private.replayed_views():
        given = [*states, *xs, *fixed]
        # Copies keep apart inputs that alias each other.
        tensors = [t.detach().clone(memory_format=torch.contiguous_format) for t in given]
        for i, tensor in enumerate(tensors):
            is_inexact = tensor.is_floating_point() or tensor.is_complex()
            as_state = differentiate and i < len(states) and is_inexact
            tensor.requires_grad_(needs[i] or as_state)
        tracer, varying = RawTracer(), len(states) + len(xs)
        with (
            torch.set_grad_enabled(differentiate),
            contextlib.closing(_LineKeeper(tracer)) as lines,
        ):
            recording = _trace(tracer, lines, make_step, tensors, len(states), varying)
        with torch.no_grad(), private.no_autocast():
            return _simplified(tracer, recording, for_program)


def _trace(
    tracer: RawTracer, lines: Any, make_step: StepMaker, tensors: Tensors, states: int, varying: int
) -> Recording:
    inputs = [tracer.add_input("input", t, i < varying) for i, t in enumerate(tensors)]
    tracer.states.update(map(private.storage_identity, tensors[:states]))
    step = make_step(tensors[varying:], lines)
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
    random, checks = list(tracer.random), list(tracer.checks)
    found: Sequence[Tensor | None] = ()
    if cotangents:
        with tracer, private.no_autocast():
            found = gradients(
                [outputs[i] for i in cotangents], [*wanted.values()], [*cotangents.values()]
            )
    if tracer.random != random:
        raise NotNativeError("its gradient draws random numbers", tracer.line)
    if tracer.checks != checks:
        raise NotNativeError("its gradient checks a tensor's value", tracer.line)
    return Recording(
        inputs,
        [tracer.node_of(output) for output in outputs],
        states,
        [state.dtype for state in new],
        tracer.draws,
        random,
        checks,
        [*map(checks.index, tracer.guesses)],
        cotangent_nodes,
        {i: tracer.node_of(g) for i, g in zip(wanted, found, strict=False) if g is not None},
        reach,
        [inputs.index(node) for node in tracer.read],
        sum(map(launches, tracer.nodes)) - tracer.saved_launches,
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
        self._hooks: list[Any] = []

    def __call__(self, line: str, result: Any) -> None:
        self._tracer.line = line
        results = result if isinstance(result, (tuple, list)) else [result]
        for node in graph_behind([getattr(r, "grad_fn", None) for r in results], self._seen):
            self._hooks.append(node.register_prehook(functools.partial(self._enter_gradient, line)))

    def close(self) -> None:
        """A hook makes a cycle through C++, which would keep the weights' copies for ever."""
        for hook in self._hooks:
            hook.remove()

    def _enter_gradient(self, line: str, grads: Any) -> None:
        self._tracer.line = line


def _reached(output: Tensor, inputs: dict[int, Tensor]) -> set[int]:
    nodes = graph_behind([output.grad_fn], set())
    found = {id(output), *[id(node.variable) for node in nodes if hasattr(node, "variable")]}
    return {i for i, tensor in inputs.items() if id(tensor) in found}


def _simplified(raw: RawTracer, recording: Recording, for_program: bool) -> Recording:
    tracer = Simplifier(for_program)
    given = [node for node in raw.values if isinstance(node.op, str)]
    wanted = [*recording.outputs, *recording.checks, *recording.gradients.values()]

    def replay(*tensors: Tensor) -> list[Tensor]:
        values = dict(zip(given, tensors, strict=True))
        for node in raw.nodes:
            tracer.line, tracer.replayed = node.line, node
            values[node] = node.call(values.__getitem__)
            if node in recording.random:  # before the step can write to it
                drawn[node] = tracer.nodes[-1]
        return [values[node] for node in wanted]

    drawn = {node: node for node in recording.draws}
    tensors = [tracer.bind(node, raw.values[node].detach()) for node in given]
    with tracer:
        results = (torch.func.functionalize(replay) if raw.writes else replay)(*tensors)
    simpler = dict(zip(wanted, map(tracer.node_of, results), strict=True))
    recording.outputs = [simpler[node] for node in recording.outputs]
    recording.checks = [simpler[node] for node in recording.checks]
    recording.random = [drawn[node] for node in recording.random]
    recording.gradients = {i: simpler[node] for i, node in recording.gradients.items()}
    return recording
