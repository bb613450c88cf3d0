"""The autograd.Functions. They run inside the `rnn` operator, so graphs record only that."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._core import private
from .._core.arguments import BackwardArguments, Call
from .._core.back_ends import back_end
from .._core.call import differentiable, replace, with_differentiable
from .._core.kept_inputs import safe_to_keep
from .._core.native import ops
from .._core.tangents import has_tangent
from .._reference.gradients import pull_back, reference_gradients
from . import vmap
from .autocast import without_autocast
from .call_template import STEP_COUNT, CallTemplate, Wants, tensors_of
from .second_derivatives import second_derivatives
from .watchers import watcher_of

_quick_backward = private.quick_call(ops.rnn_backward.default)


def _may_be_recorded(input: Tensor) -> bool:
    """Below the operator, a compiler shows only as a dispatch mode or a tensor subclass."""
    return private.dispatch_modes() > 0 or type(input) not in (Tensor, torch.nn.Parameter)


def _run_forward(call: Call) -> list[Tensor]:
    target = back_end(call.input)
    if target.forward and not watcher_of(tensors_of(call)):
        return target.forward(call, None)
    # A traced graph needs the reserve's size in advance; eager mode takes what the back end asks.
    size = target.reserve_bytes(call) if _may_be_recorded(call.input) else None
    results: list[Tensor] = ops.rnn_forward.default(*call, size)
    return results


def _backward_of(
    template: CallTemplate, wants: Wants, tensors: Sequence[Any], sole_user: bool
) -> Callable[..., list[Tensor]]:
    """Gives a function of the three results' gradients, for any like those in `tensors`."""
    output, reserve_space, host_reserved = tensors[:3]
    call = template.call(tensors[6:])
    if reserve_space is None:
        output, *_, reserve_space, host_reserved = _run_forward(call)
    is_watched, direct = watcher_of(tensors), back_end(call.input).backward
    if direct and not is_watched:
        return lambda *grads: direct(
            call,
            BackwardArguments(output, reserve_space, *grads, *wants),  # type: ignore[call-arg,arg-type]
            host_reserved,
            sole_user,
            True,
        )
    # A compiler may merge equal forward calls, whose backward calls then share a reserve.
    eager = not _may_be_recorded(call.input)
    operator = ops.rnn_backward.default if is_watched else _quick_backward
    return lambda *grads: operator(
        *call, output, reserve_space, *grads, *wants, host_reserved, sole_user and eager, eager
    )


def _run_backward(
    template: CallTemplate, wants: Wants, tensors: Sequence[Any], sole_user: bool
) -> list[Tensor]:
    return _backward_of(template, wants, tensors, sole_user)(*tensors[3:6])


def _snapshot(steps: Tensor | None) -> Tensor | None:
    """Lengths and resets often lie in a NumPy buffer, whose refilling autograd cannot see."""
    if steps is None:
        return None
    return (
        ops.snapshot.default(steps.detach()) if _may_be_recorded(steps) else steps.detach().clone()
    )


def _save(ctx: Any, template: CallTemplate, tensors: Sequence[Any], results: Sequence[Any]) -> None:
    output, *_, reserve_space, host_reserved = results
    ctx.template = template
    ctx.set_materialize_grads(False)
    if reserve_space is not None:
        ctx.mark_non_differentiable(reserve_space, host_reserved)
    ctx.save_for_backward(
        output if back_end(output).backward_reads_output else None,
        reserve_space,
        host_reserved,
        *tensors[:-STEP_COUNT],
        *map(_snapshot, tensors[-STEP_COUNT:]),
    )


def _backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    needs, grads = ctx.needs_input_grad[1:-STEP_COUNT], (*grads[:-2], None)[:3]
    found = general_gradients(ctx, ctx.template, ctx.saved_tensors, needs, grads, ctx.transformed)
    return None, *found, *[None] * STEP_COUNT


def general_gradients(
    ctx: Any,
    template: CallTemplate,
    saved: Sequence[Any],
    needs: Sequence[bool],
    grads: Sequence[Tensor | None],
    transformed: bool,
) -> list[Tensor | None]:
    """Gives one for each differentiable tensor, under any transform. `saved` is as from _save."""
    output, reserve_space, host_reserved, *tensors = saved
    reserve = (None if output is None else output.detach(), reserve_space, host_reserved)
    # A Function would attach its graph to these wrappers, which torch then throws away.
    batched = any(grad is not None and private.is_legacy_batched(grad) for grad in grads)
    # Here a gradient that nobody asked for would cost the most.
    if (batched or torch.is_grad_enabled()) and not transformed:
        edges = zip(needs, ctx.next_functions, strict=False)
        needs = [need and private.gradient_is_asked_for(node) for need, (node, _) in edges]
    wants = template.wants(needs)
    if not any(wants):
        return [None] * len(needs)

    wanted: Sequence[Tensor] | None
    if has_tangent([*grads, *tensors[:-STEP_COUNT]]):
        wanted = None
    elif batched:
        wanted = vmap.over_legacy_batch(
            lambda *sample: DifferentiableBackward.apply(
                template, wants, *reserve, *sample, *tensors
            ),
            grads,
        )
    # Under torch.func, several levels and several samples can share one reserve.
    elif transformed or private.transforms_active() or torch.is_grad_enabled():
        wanted = DifferentiableBackward.apply(template, wants, *reserve, *grads, *tensors)
    else:
        wanted = _run_backward(template, wants, (*reserve, *grads, *tensors), sole_user=True)
    if wanted is None:
        wanted = wanted_reference_gradients(template.call(tensors), grads, wants)

    remaining = iter(wanted)
    found = [next(remaining) if want else None for want in template.per_tensor(wants, len(needs))]
    return [grad if need else None for grad, need in zip(found, needs, strict=True)]


def wanted_reference_gradients(
    call: Call, grads: Sequence[Tensor | None], wants: Wants
) -> list[Tensor]:
    """What `rnn_backward` returns, from the reference."""
    return reference_gradients(
        call, grads, CallTemplate(call).per_tensor(wants, len(differentiable(call)))
    )


class Forward(Function):
    """Keeps the reserve space in `ctx`, so that each call owns its own."""

    @staticmethod
    def forward(ctx: Any, template: CallTemplate, *tensors: Any) -> tuple[Tensor, ...]:
        results = _run_forward(template.call(tensors))
        _save(ctx, template, tensors, results)
        ctx.transformed = False
        return tuple(results)

    backward = staticmethod(_backward)


class TransformableForward(Function):
    """Forward in the form that torch.func needs, which costs more per call."""

    @staticmethod
    def forward(template: CallTemplate, *tensors: Any) -> tuple[Tensor, ...]:
        return tuple(_run_forward(template.call(tensors)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
        _save(ctx, inputs[0], inputs[1:], output)
        ctx.transformed = True

    backward = staticmethod(_backward)

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[Any], template: CallTemplate, *tensors: Any) -> Any:
        call, dims, size = (
            template.call(tensors),
            template.call(in_dims[1:]),
            vmap.mapped_size(info),
        )
        # Backward takes gradients in the call's own dtype, so the results must keep that.
        if vmap.can_fold(call, dims):
            folded = without_autocast(vmap.fold_call(call, dims, size))
            axes = [vmap.row_axis(call), *[1] * (len(folded) - 1)]
            results, out_dims = vmap.unfold(folded, axes, size)
        else:
            results, out_dims = vmap.loop(
                lambda *sample: without_autocast(template.call(sample)), tensors, in_dims[1:], size
            )
        # A reserve is opaque and cannot be cut into samples, so backward makes its own.
        return (*results, None, None), (*out_dims, None, None)


class DifferentiableBackward(Function):
    """Keeps first derivatives on the native kernel even with create_graph=True.

    Takes the template, the wanted gradients, the output, both reserves, the gradients of the three
    results, and the call's tensors. Its own backward is a scan, or else the reference's.
    """

    @staticmethod
    def forward(template: CallTemplate, wants: Wants, *tensors: Any) -> tuple[Tensor, ...]:
        return tuple(_run_backward(template, wants, tensors, sole_user=False))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.template, ctx.wants = inputs[:2]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[5:])

    @staticmethod
    def backward(ctx: Any, *grad_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        grads, call = saved[:3], ctx.template.call(saved[3:])
        needs, remaining = ctx.needs_input_grad[8:-STEP_COUNT], iter(grad_grads)
        tangents = [
            next(remaining) if want else None
            for want in ctx.template.per_tensor(ctx.wants, len(needs))
        ]
        if by_scan := second_derivatives(call, grads, tangents, needs):
            return *[None] * 5, *by_scan[0], *by_scan[1], *[None] * STEP_COUNT
        given = {i: grad for i, grad in enumerate(grads) if grad is not None}

        def first_order(*tensors: Tensor) -> list[Tensor]:
            aliases = dict(zip(given, tensors, strict=False))
            return wanted_reference_gradients(
                with_differentiable(call, tensors[len(given) :]),
                [*map(aliases.get, range(3))],
                ctx.wants,
            )

        found = pull_back(first_order, [*given.values(), *differentiable(call)], grad_grads)
        of_grads, of_inputs = dict(zip(given, found, strict=False)), found[len(given) :]
        return *[None] * 5, *map(of_grads.get, range(3)), *of_inputs, *[None] * STEP_COUNT

    @staticmethod
    def vmap(
        info: Any, in_dims: Sequence[Any], template: CallTemplate, wants: Wants, *tensors: Any
    ) -> Any:
        size, tensor_dims = vmap.mapped_size(info), in_dims[2:]
        call, dims = template.call(tensors[6:]), template.call(tensor_dims[6:])
        if vmap.can_fold(call, dims) and not wants[2]:
            axis = vmap.row_axis(call)
            given = zip(tensors[3:6], tensor_dims[3:6], (axis, 1, 1), strict=True)
            grads = [vmap.fold(grad, dim, grad_axis, size) for grad, dim, grad_axis in given]
            folded = tensors_of(vmap.fold_call(call, dims, size))
            results = DifferentiableBackward.apply(
                template, wants, None, None, None, *grads, *folded
            )
            return vmap.unfold(results, [axis] * wants[0] + [1] * (len(results) - wants[0]), size)
        # Where nothing watches, Function.apply would only cost more than a small sample does.
        watched = torch.is_grad_enabled() or private.transforms_active()
        if not watched and all(dim is None for dim in (*tensor_dims[:3], *tensor_dims[6:])):
            # The rows of a Jacobian share all but their gradients.
            of_row = _backward_of(template, wants, tensors, sole_user=False)
            return vmap.loop(of_row, tensors[3:6], tensor_dims[3:6], size)
        run = DifferentiableBackward.apply if watched else DifferentiableBackward.forward
        return vmap.loop(functools.partial(run, template, wants), tensors, tensor_dims, size)


def run_with_gradients(call: Call) -> list[Tensor]:
    """Returns the output and the final states, without the two reserves."""
    if (
        back_end(call.input).copies_inputs
        and len(call.weights) > 1
        and not _may_be_recorded(call.input)
    ):
        recurrent = call.weights[0 if call.skip_input else 1]
        states = [safe_to_keep(state, recurrent) for state in call.states]
        call = replace(call, input=safe_to_keep(call.input, call.weights[0]), states=states)
    return list(Forward.apply(CallTemplate(call), *tensors_of(call))[:-2])
