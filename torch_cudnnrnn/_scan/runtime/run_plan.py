"""Runs a captured step: finds its plan, and ties that to autograd."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..._core import private
from ..._core.tangents import has_tangent
from ..._reference.gradients import pull_back
from ..capture.step_graph import Operands, StepGraph
from ..errors import NotNativeError
from ..graph.noise import Replay
from ..graph.record import record
from ..masks import Masks, masked
from ..plan.backward import run_backward
from ..plan.forward import Plan, planning
from ..python_loop import Tensors, run_loop

_MOST_PLANS = 64
_PLAIN = frozenset([Tensor, torch.nn.Parameter])
# Elsewhere the stages are all torch's.
INTERPRETED_DEVICES = {"cpu"}


class Setting(NamedTuple):
    """All that a call has beside its tensors."""

    graph: StepGraph
    numbers: tuple[Any, ...]
    masks: Masks
    autocast: tuple[str, torch.dtype] | None
    state_count: int
    x_count: int

    def loop(self, inputs: Tensors, reverse: bool) -> list[Tensor]:
        """The captured step in the Python loop. Unlike the user's, it cannot have changed since."""
        varying = self.state_count + self.x_count
        step = masked(self.graph.step(inputs[varying:], self.numbers), self.masks)
        with autocast_as(self.autocast):
            return run_loop(
                step, inputs[: self.state_count], inputs[self.state_count : varying], reverse
            )


def are_plain(tensors: Tensors) -> bool:
    return _PLAIN.issuperset(map(type, tensors))


def is_watched(tensors: Tensors) -> bool:
    """By anything but autocast and reverse-mode autograd, which must then see the real loop."""
    return bool(
        not are_plain(tensors)
        or private.dispatch_modes()
        or private.transforms_active()
        or private.is_tracing()
        or private.dual_level_is_open()
        or private.any_global_hook()  # for which Dynamo has no guard
    )


def autocast_of(tensor: Tensor) -> tuple[str, torch.dtype] | None:
    if not private.any_autocast() or not private.autocast_is_on(device := tensor.device.type):
        return None
    return device, torch.get_autocast_dtype(device)


def autocast_as(autocast: tuple[str, torch.dtype] | None) -> Any:
    # A cast in the cache would be missing from a recording.
    return torch.autocast(*autocast, cache_enabled=False) if autocast else contextlib.nullcontext()


def prepare(
    graph: StepGraph, operands: Operands, states: Tensors, xs: Tensors, masks: Masks
) -> tuple[Setting, Plan | None, list[Tensor]]:
    """With the inputs in the plan's order. No plan means that the plain loop is as good."""
    inputs = [*states, *xs, *operands.tensors]
    setting = Setting(graph, operands.numbers, masks, autocast_of(states[0]), len(states), len(xs))
    grad = torch.is_grad_enabled()
    needs = tuple([grad and tensor.requires_grad for tensor in inputs])
    shapes = [tensor.shape for tensor in inputs]
    shapes[len(states) : len(states) + len(xs)] = [x.shape[1:] for x in xs]
    native = states[0].device.type in INTERPRETED_DEVICES
    key = (setting[1:], needs, native, *shapes, *[tensor.dtype for tensor in inputs])
    found = graph.plans.get((key, _numbers_read(graph, inputs)), key)
    if found is key:
        with planning:
            if len(graph.plans) >= _MOST_PLANS:
                del graph.plans[next(iter(graph.plans))]
            found = _make_plan(setting, inputs, needs, native)
            graph.plans[key, _numbers_read(graph, inputs)] = found
    if isinstance(found, str):
        raise NotNativeError(found)
    return setting, found, inputs


def _numbers_read(graph: StepGraph, inputs: Tensors) -> Any:
    return tuple([(i, repr(inputs[i].item())) for i in graph.read]) if graph.read else ()


def _make_plan(setting: Setting, inputs: Tensors, needs: Sequence[bool], native: bool) -> Any:
    """A plan, None, or why there can be none."""
    count, varying = setting.state_count, setting.state_count + setting.x_count
    states = inputs[:count]

    def make_step(fixed: Tensors, report: Any) -> Any:
        return masked(setting.graph.step(fixed, setting.numbers, report), setting.masks)

    try:
        setting.graph.check()
        if native and (not states[0].dim() or len({state.shape[:1] for state in states}) > 1):
            shapes = [list(state.shape) for state in states]
            raise NotNativeError(f"the states, of shapes {shapes}, do not all begin with one batch")
        # Torch's fused attention is one opaque operation.
        with (
            sdpa_kernel(SDPBackend.MATH) if native else contextlib.nullcontext(),
            autocast_as(setting.autocast),
        ):
            xs = [x.detach()[0] for x in inputs[count:varying]]
            recording = record(make_step, states, xs, inputs[varying:], needs, native)
        setting.graph.read = sorted(
            {*setting.graph.read, *[i - len(inputs) for i in recording.read]}
        )
        plan = Plan(recording, needs, native)
    except NotNativeError as problem:
        return str(problem)
    except Exception as error:  # it may lie in this call's data, so it is not remembered
        raise NotNativeError(f"a trial step raised {error!r}", uncertain=True) from error
    return None if not native and plan.launches_more_than_the_loop() else plan


def run_plan(setting: Setting, plan: Plan, inputs: Tensors, reverse: bool) -> list[Tensor]:
    """The final states, then the outputs."""
    with private.no_autocast():
        if any(plan.differentiable):
            results = list(_Scan.apply(setting, plan, reverse, *inputs))
        elif torch.is_grad_enabled():
            with torch.no_grad():
                results = plan.run(inputs, reverse)[0]
        else:
            results = plan.run(inputs, reverse)[0]
    for i, dtype in enumerate(plan.recording.final_dtypes if setting.autocast else ()):
        results[i] = results[i].to(dtype)
    return results


class _Scan(torch.autograd.Function):
    """Keeps the reserve in `ctx`, so that each call owns its own."""

    @staticmethod
    def forward(ctx: Any, setting: Setting, plan: Plan, reverse: bool, *inputs: Tensor) -> Any:
        results, reserve = plan.run(inputs, reverse)
        ctx.call = setting, plan, reverse
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *[
                result
                for result, flows in zip(results, plan.differentiable, strict=True)
                if not flows
            ]
        )
        # Autograd refuses to save what inference mode made, which the loop may never have saved.
        ctx.save_for_backward(*[t.clone() if t.is_inference() else t for t in inputs], *reserve)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        (setting, plan, reverse), saved = ctx.call, ctx.saved_tensors
        needs = ctx.needs_input_grad[3:]
        inputs, reserve = saved[: len(needs)], saved[len(needs) :]
        found = None
        if not torch.is_grad_enabled() and _are_plain(grads):
            with contextlib.suppress(NotNativeError), private.no_autocast():
                given = {
                    i: g for i, g in enumerate(grads) if g is not None and plan.differentiable[i]
                }
                values, steps = (
                    plan.known_to_backward(inputs, reserve),
                    len(inputs[plan.state_count]),
                )
                found = run_backward(plan, values, given, steps, reverse)
        if found is None:
            found = _by_the_loop(
                setting, inputs, reserve[: len(plan.random)], needs, grads, reverse
            )
        return None, None, None, *[found.get(i) if need else None for i, need in enumerate(needs)]


def _are_plain(grads: Sequence[Tensor | None]) -> bool:
    given = [grad for grad in grads if grad is not None]
    return not (
        private.transforms_active()
        or has_tangent(given)
        or any(type(grad) is not Tensor or private.is_legacy_batched(grad) for grad in given)
    )


def _by_the_loop(
    setting: Setting,
    inputs: Tensors,
    random: Tensors,
    needs: Sequence[bool],
    grads: Sequence[Tensor | None],
    reverse: bool,
) -> dict[int, Tensor]:
    """Gradients that can be differentiated again, or mapped."""
    wanted = list(itertools.compress(range(len(inputs)), needs))
    used = [i for i, grad in enumerate(grads) if grad is not None]

    def rerun(*aliases: Tensor) -> list[Tensor]:
        given = dict(enumerate(inputs)) | dict(zip(wanted, aliases, strict=True))
        steps = range(len(inputs[setting.state_count]))[:: -1 if reverse else 1]
        numbers = (stream[t] for t in steps for stream in random)
        with Replay(numbers) if random else contextlib.nullcontext():
            results = setting.loop([*given.values()], reverse)
        return [results[i] for i in used]

    if not used:
        return {}
    found = pull_back(rerun, [inputs[i] for i in wanted], [grads[i] for i in used])
    return dict(zip(wanted, found, strict=True))
