"""A scan inside a compiled graph.

Dynamo traces the step as the body of `whole_scan`, which refuses side effects and lifts what the
step closes over. The compiler then sees two opaque operators, which plan at their real sizes.
"""

from __future__ import annotations  # Dynamo cannot evaluate those of inner functions

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.compiler import is_dynamo_compiling

from ..._core import private
from ..._core.native import library, ops
from ..capture.step_graph import StepGraph, enter, leave
from ..errors import CHANGES_OUTSIDE, NotNativeError
from ..graph.record import undisturbed
from ..masks import Masks, masked, with_masks
from ..python_loop import Tensors, call_step, run_loop
from ..trees import leaves, rebuild
from .fallback import refusal, warn_once
from .run_plan import autocast_as, autocast_of, is_watched, prepare, run_plan


def traced_scan(
    step: Any,
    init: Any,
    xs: Any,
    lengths: Tensor | None,
    resets: Tensor | None,
    reverse: bool,
    strict: bool,
    eagerly: Callable[..., Any] | None = None,
) -> Any:
    """The leaves of the final state, and the outputs."""
    states, inputs = leaves("init", init), leaves("xs", xs)

    def body() -> Any:
        if eagerly is not None and not is_dynamo_compiling():  # the graph broke here
            return eagerly(step, init, xs, lengths, resets, reverse, strict)
        given = iter(enter(states, inputs, lengths, resets, reverse, strict))
        new, y = call_step(step, init, rebuild(init, given), rebuild(xs, given))
        results = leave(new, leaves("y", y), inputs[0])
        return list(results[: len(new)]), rebuild(y, iter(results[len(new) :]))

    return whole_scan(body)


class _WholeScan(private.for_scan("BaseHOP")):  # type: ignore[misc]
    @torch.compiler.disable
    def __call__(self, body: Any, *given: Any) -> Any:
        if not isinstance(body, fx.GraphModule):
            return body()
        if not hasattr(body, "step_graph"):
            body.step_graph = StepGraph(body)  # type: ignore[assignment]
        graph: Any = body.step_graph
        tensors = [operand for operand in given if isinstance(operand, Tensor)]
        if not any(map(private.for_scan("is_fake"), tensors)):
            return graph.in_returned_order(_run(graph, given))
        kinds = tuple(map(_kind, given))
        call = _Call(
            graph, kinds, autocast_of(graph.arguments(given)[1][0]), torch.is_grad_enabled()
        )
        if call not in _calls:
            _calls.append(call)
        sizes = [operand for operand in given if _kind(operand) is int]
        tensors += [
            torch.scalar_tensor(operand, dtype=torch.float64, device="cpu")
            for operand in given
            if _kind(operand) is float
        ]
        return graph.in_returned_order(_Opaque.apply(_calls.index(call), sizes, *tensors))


whole_scan = _WholeScan("torch_cudnnrnn_scan")
private.allow_aliased_operands(whole_scan.name())


def _run(graph: StepGraph, given: Sequence[Any]) -> list[Tensor]:
    states, xs, lengths, resets, reverse, strict = graph.arguments(given)
    operands, masks = graph.operands(given), Masks(lengths is not None, resets is not None)
    xs = with_masks(states, xs, lengths, resets, reverse)
    if graph.draws_in_python:
        raise RuntimeError("scan: under torch.compile, a step cannot draw from Python's random")
    try:
        if not is_watched([*states, *xs, *operands.tensors]):
            setting, plan, inputs = prepare(graph, operands, states, xs, masks)
            if plan:
                return run_plan(setting, plan, inputs, reverse)
    except NotNativeError as problem:
        if CHANGES_OUTSIDE in str(problem):
            raise RuntimeError(f"scan: under torch.compile this would be lost: {problem}") from None
        if strict:
            raise refusal(problem) from None
        warn_once(graph, problem)
    return run_loop(masked(graph.step(*operands), masks), states, xs, reverse)


class _Call(NamedTuple):
    graph: StepGraph
    kinds: tuple[type, ...]  # floats travel as tensors, after the others
    autocast: Any  # a compiled graph runs with it off
    training: bool

    def operands(self, tensors: Tensors, sizes: Sequence[Any], fake: bool = False) -> list[Any]:
        floats = (0.5 if fake else t.item() for t in tensors[self.kinds.count(Tensor) :])
        given: dict[type, Any] = {Tensor: iter(tensors), int: iter(sizes), float: floats}
        return [next(given[kind]) for kind in self.kinds]


def _kind(operand: Any) -> type:
    if isinstance(operand, Tensor):
        return Tensor
    return float if isinstance(operand, (float, torch.SymFloat)) else int


_calls: list[_Call] = []
# A graph needs the size of all that it saves, and a reserve's is known only with the plan. So the
# graph saves a ticket, and the reserve lives as long as that does.
_reserves: dict[int, tuple[list[Tensor], list[Tensor]]] = {}
_tickets = itertools.count()


class _Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: int, sizes: Sequence[Any], *tensors: Tensor) -> Any:
        needs = list(ctx.needs_input_grad[2:])
        *results, ticket = ops.scan_forward(
            tensors[0], call, tensors, sizes, needs if _calls[call].training else []
        )
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(ticket, *itertools.compress(tensors, needs))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        ticket, *wanted = ctx.saved_tensors
        found = iter(ops.scan_backward(ticket, grads, wanted))
        return None, None, *[next(found) if need else None for need in ctx.needs_input_grad[2:]]


def _forward(
    first: Tensor, number: int, tensors: Tensors, sizes: Sequence[int], needs: Sequence[bool]
) -> list[Tensor]:
    call, ticket = _calls[number], next(_tickets)
    with (
        private.as_outside_any_kernel(),
        torch.set_grad_enabled(any(needs)),
        autocast_as(call.autocast),
    ):
        if any(needs):
            # The compiler may reuse the memory of whatever is not a parameter.
            own = [
                t.detach() if isinstance(t, torch.nn.Parameter) else t.detach().clone()
                for t in tensors
            ]
            tensors = [t.requires_grad_(need) for t, need in zip(own, needs, strict=True)]
        with undisturbed():
            results = _run(call.graph, call.operands(tensors, sizes))
        stub = torch.tensor(ticket, device="cpu")
        if any(needs):
            _reserves[ticket] = (
                [_edge(result) for result in results],
                list(itertools.compress(tensors, needs)),
            )
            weakref.finalize(stub.untyped_storage(), _reserves.pop, ticket)
    count = len(call.graph.arguments(call.operands(tensors, sizes))[0])
    finals = [
        state.detach().clone(memory_format=torch.contiguous_format) for state in results[:count]
    ]
    return [*finals, *[y.detach().contiguous() for y in results[count:]], stub]


def _edge(result: Tensor) -> Any:
    return torch.autograd.graph.get_gradient_edge(result) if result.requires_grad else None


def _backward(ticket: Tensor, grads: Sequence[Tensor | None], like: Tensors) -> list[Tensor]:
    if (number := int(ticket)) not in _reserves:
        raise RuntimeError(
            "scan: its reserve is gone. Under torch.compile, hooks must not copy saved tensors."
        )
    edges, inputs = _reserves[number]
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
    first: Tensor, number: int, tensors: Tensors, sizes: Sequence[Any], needs: Any
) -> list[Tensor]:
    call = _calls[number]
    given = call.operands(tensors, sizes, fake=True)
    with torch.no_grad(), autocast_as(call.autocast):
        results = call.graph.stand_ins(given)
    return [*results, torch.empty((), dtype=torch.int64, device="cpu")]


library.impl("scan_forward", _forward, "CompositeExplicitAutograd")
library.impl("scan_backward", _backward, "CompositeExplicitAutograd")
_register_fake = functools.partial(torch.library.register_fake, lib=library)
_register_fake("torch_cudnnrnn::scan_forward", _forward_shapes)
_register_fake(
    "torch_cudnnrnn::scan_backward",
    lambda ticket, grads, like: [t.new_empty(t.shape) for t in like],
)
