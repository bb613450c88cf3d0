"""A scan inside a compiled graph.

Dynamo traces the step as the body of `whole_scan`. The compiler then sees two opaque operators,
which plan at their real sizes. They name the step by its content, so whatever a cache has kept
under that name is right for it.
"""

import functools
import itertools
import re
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ..._core import private
from ..._core.native import library, ops
from ..capture.content_name import content_name
from ..capture.step_graph import StepGraph
from ..errors import CHANGES_OUTSIDE, USES_TORCH_FUNC, NotNativeError
from ..graph.gradients import undisturbed
from ..graph.nodes import flattened
from ..masks import masked, masks_for, with_masks
from ..plan.setting import autocast_as, autocast_of
from ..python_loop import run_loop
from ..trees import FlatStep, Tensors
from .flat_scan import Source, flat_scan
from .reporting import refusal

# This only finds a step. The compiled code owns it, and takes it along when it is dropped.
_by_name: "weakref.WeakValueDictionary[str, StepGraph]" = weakref.WeakValueDictionary()


class _WholeScan(private.for_scan("BaseHOP")):  # type: ignore[misc]
    @torch.compiler.disable
    def __call__(self, body: Any, *given: Any) -> Any:
        if not isinstance(body, fx.GraphModule):
            return body()
        if not hasattr(body, "named_step"):
            name = content_name(body)
            body.named_step = name, _by_name.get(name) or _by_name.setdefault(name, StepGraph(body))  # type: ignore[assignment]
        name, graph = body.named_step  # type: ignore[misc]
        tensors = [operand for operand in given if isinstance(operand, Tensor)]
        if not any(map(private.for_scan("is_fake"), tensors)):
            return graph.in_returned_order(_run(graph, given))
        if graph.obstacle and graph.obstacle.reason == USES_TORCH_FUNC:
            return graph.in_returned_order(_unrolled(graph, given))
        private.keep_with_compiled_code(graph)
        autocast = autocast_of(graph.arguments(given)[1][0])
        call = _Call(name, "".join(map(_kind, given)), autocast and autocast[1])
        sizes = flattened([operand for operand in given if _kind(operand) not in ("t", "f")])
        tensors += [
            torch.scalar_tensor(operand, dtype=torch.float64, device="cpu")
            for operand in given
            if _kind(operand) == "f"
        ]
        results = _Opaque.apply(call, torch.is_grad_enabled(), sizes, *tensors)
        return graph.in_returned_order(results)


whole_scan = _WholeScan("torch_cudnnrnn_scan")
private.allow_aliased_operands(whole_scan.name())
private.share_floats_between_bodies(whole_scan.name())


class _Compiled(Source):
    def step_for_loop(self, problem: NotNativeError) -> FlatStep:
        if CHANGES_OUTSIDE in str(problem):
            advice = "Write `a = a + b` for `a += b`."
            raise RuntimeError(f"scan: under torch.compile this would be lost: {problem}. {advice}")
        return super().step_for_loop(problem)


def _run(graph: StepGraph, given: Sequence[Any]) -> list[Tensor]:
    if graph.draws_in_python:
        raise RuntimeError("scan: under torch.compile, a step cannot draw from Python's random")
    return flat_scan(_Compiled(graph, graph.operands(given)), *graph.arguments(given))


def _unrolled(graph: StepGraph, given: Sequence[Any]) -> list[Tensor]:
    """The compiler sees each step, since torch.func cannot work out shapes inside an operator."""
    states, xs, lengths, resets, reverse, strict, until = graph.arguments(given)
    if strict and graph.obstacle:
        raise refusal(graph.obstacle)
    masks = masks_for(states, lengths, resets, until)
    step = masked(graph.bind(*graph.operands(given)), masks)
    return run_loop(step, states, with_masks(states, xs, lengths, resets, reverse, masks), reverse)


def _kind(operand: Any) -> str:
    if isinstance(operand, Tensor):
        return "t"
    if isinstance(operand, torch.Size):
        return f"s{len(operand)}"
    return "f" if isinstance(operand, (float, torch.SymFloat)) else "i"


class _Call(NamedTuple):
    """The arguments of `scan_forward` that say what it computes."""

    step: str
    # For each operand: t for a tensor, i for an int, f for a float, or s and the length of a shape.
    # The floats travel as tensors, after the others.
    kinds: str
    autocast: torch.dtype | None  # a compiled graph runs with autocast off

    def graph(self) -> StepGraph:
        if (graph := _by_name.get(self.step)) is None:
            raise RuntimeError(
                "scan: this graph has outlived the torch.compile call that traced its step. "
                "To store a model with a scan, use torch.export."
            )
        return graph

    def operands(self, tensors: Tensors, sizes: Sequence[Any], fake: bool = False) -> list[Any]:
        floats = (0.5 if fake else t.item() for t in tensors[self.kinds.count("t") :])
        given: dict[str, Any] = {"t": iter(tensors), "i": iter(sizes), "f": floats}
        return [
            torch.Size(itertools.islice(given["i"], int(length))) if length else next(given[kind])
            for kind, length in re.findall(r"(\D)(\d*)", self.kinds)
        ]

    def under_autocast(self, given: Sequence[Any]) -> Any:
        device = self.graph().arguments(given)[1][0].device
        return autocast_as(self.autocast and (device.type, self.autocast))  # type: ignore[arg-type]


class _Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, training: bool, sizes: Any, *tensors: Tensor) -> Any:
        needs = list(ctx.needs_input_grad[3:])
        *results, ticket = ops.scan_forward(
            tensors[0], tensors, sizes, needs if training else [], *call
        )
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(ticket, *itertools.compress(tensors, needs))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        ticket, *wanted = ctx.saved_tensors
        found = iter(ops.scan_backward(ticket, grads, wanted))
        return None, None, None, *[next(found) if n else None for n in ctx.needs_input_grad[3:]]


def _forward(
    first: Tensor, tensors: Tensors, sizes: Sequence[int], needs: Sequence[bool], *named: Any
) -> list[Tensor]:
    call = _Call(*named)
    with private.as_outside_any_kernel(), torch.set_grad_enabled(any(needs)):
        if any(needs):
            # The compiler may reuse the memory of whatever is not a parameter.
            own = [
                t.detach() if isinstance(t, torch.nn.Parameter) else t.detach().clone()
                for t in tensors
            ]
            tensors = [t.requires_grad_(need) for t, need in zip(own, needs, strict=True)]
        given = call.operands(tensors, sizes)
        with undisturbed(), call.under_autocast(given):
            results = _run(call.graph(), given)
        # A graph needs the size of all that it saves, and a reserve's is known only with the plan.
        # So the graph saves a ticket, whose storage carries the reserve.
        ticket = torch.zeros((), dtype=torch.int64, device="cpu")
        if any(needs):
            reserve = [*map(_edge, results)], [*itertools.compress(tensors, needs)]
            ticket.untyped_storage().scan_reserve = reserve  # type: ignore[attr-defined]
    count = len(call.graph().arguments(given)[0])
    finals = [
        state.detach().clone(memory_format=torch.contiguous_format) for state in results[:count]
    ]
    return [*finals, *[y.detach().contiguous() for y in results[count:]], ticket]


def _edge(result: Tensor) -> Any:
    return torch.autograd.graph.get_gradient_edge(result) if result.requires_grad else None


def _backward(ticket: Tensor, grads: Sequence[Tensor | None], like: Tensors) -> list[Tensor]:
    if (reserve := getattr(ticket.untyped_storage(), "scan_reserve", None)) is None:
        raise RuntimeError(
            "scan: its reserve is gone. Under torch.compile, hooks must not copy saved tensors."
        )
    edges, inputs = reserve
    used = [(e, g) for e, g in zip(edges, grads, strict=True) if e is not None and g is not None]
    found: Any = [None] * len(inputs)
    if used:
        with private.as_outside_any_kernel(), torch.no_grad():
            outputs, cotangents = zip(*used, strict=True)
            found = torch.autograd.grad(
                outputs, inputs, cotangents, retain_graph=True, allow_unused=True
            )
    return [
        t.new_zeros(t.shape) if grad is None else grad.clone(memory_format=torch.contiguous_format)
        for t, grad in zip(like, found, strict=True)
    ]


def _forward_shapes(
    first: Tensor, tensors: Tensors, sizes: Sequence[Any], needs: Any, *named: Any
) -> list[Tensor]:
    call = _Call(*named)
    given = call.operands(tensors, sizes, fake=True)
    with torch.no_grad(), call.under_autocast(given), private.hiding_sizes_from_data(first):
        results = call.graph().stand_ins(given)
    return [*results, torch.empty((), dtype=torch.int64, device="cpu")]


library.impl("scan_forward", _forward, "CompositeExplicitAutograd")
library.impl("scan_backward", _backward, "CompositeExplicitAutograd")
_register_fake = functools.partial(torch.library.register_fake, lib=library)
_register_fake("torch_cudnnrnn::scan_forward", _forward_shapes)
_register_fake(
    "torch_cudnnrnn::scan_backward",
    lambda ticket, grads, like: [t.new_empty(t.shape) for t in like],
)
