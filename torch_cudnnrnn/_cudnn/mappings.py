"""Each mapping turns a call into full or packed batches, and their results back into its own."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.arguments import BackwardArguments, Call
from .._core.call import replace, result_shapes, state_shapes
from .._core.listening import note
from .._core.native import ops
from . import runtime
from .stretches import Gather, Plan, plan_for


def is_regular(call: Call) -> bool:
    return call.lengths is None and call.resets is None and call.input.numel() > 0


def _is_one_step(call: Call) -> bool:
    shape = call.input.shape
    return call.lengths is None and len(shape) == 3 and shape[0] == 1 and shape[1] > 0


def with_steps_on_host(call: Call) -> Call:
    """Downloads lengths and resets, if anything is going to read them."""
    if call.lengths is None and call.resets is None:
        return call
    resets = call.resets
    stays = resets is not None and resets.dtype == torch.bool and resets.device == call.input.device
    if stays and _is_one_step(call) and not resets.is_cpu:  # type: ignore[union-attr]
        return call
    if runtime.capturing_graph(call.input.device):
        raise RuntimeError(
            "lengths, resets: expected None in a CUDA graph, as the host reads them; "
            "only one step may have resets, as booleans on the device"
        )
    lengths, resets = (
        t if t is None or t.is_cpu else runtime.download(t) for t in (call.lengths, resets)
    )
    same = lengths is call.lengths and resets is call.resets
    return call if same else replace(call, lengths=lengths, resets=resets)


def mapping_for(call: Call) -> "Unchanged | Stretches":
    """The call must be valid, and its lengths and resets on the host."""
    if call.resets is not None and _is_one_step(call):
        return OneStep(call, call.resets)
    plan = plan_for(call)
    return Stretches(call, plan) if plan else Unchanged(replace(call, lengths=None, resets=None))


def checked_mapping_for(call: Call) -> "Unchanged | Stretches":
    if is_regular(call):
        return Unchanged(call)  # The driver validates it.
    ops.check.default(*call)
    mapping = mapping_for(call)
    if isinstance(mapping, Stretches):
        note("The stretches between lengths and resets are gathered into packed sequences.")
    return mapping


class Unchanged:
    """Passes on a call that cuDNN takes as it is."""

    def __init__(self, call: Call) -> None:
        self.calls = [call]

    def unpack_results(self, results: Sequence[list[Tensor]]) -> list[Tensor]:
        return results[0]

    def pack_backward(self, backward: BackwardArguments) -> list[BackwardArguments]:
        return [backward]

    def unpack_gradients(
        self, backward: BackwardArguments, grads: Sequence[list[Tensor]]
    ) -> list[Tensor]:
        return grads[0]


class OneStep(Unchanged):
    """The resets of a single step only zero some initial states, so the host need not see them."""

    def __init__(self, call: Call, resets: Tensor) -> None:
        if resets.is_cpu:
            resets = runtime.upload(resets.detach() != 0, call.input.device)
        if call.bidirectional:  # the reverse direction has ended before it meets this reset
            resets = torch.cat([resets, torch.zeros_like(resets)]).repeat(call.num_layers, 1)
        self._mask, self._zero = resets.unsqueeze(-1), call.input.new_zeros(())
        super().__init__(replace(call, states=[*map(self._masked, call.states)], resets=None))

    def _masked(self, state: Tensor) -> Tensor:
        return torch.where(self._mask, self._zero, state, out=state.new_empty(state.shape))

    def unpack_gradients(
        self, backward: BackwardArguments, grads: Sequence[list[Tensor]]
    ) -> list[Tensor]:
        found, first = grads[0], int(backward.wants_input)
        states = slice(first, first + len(state_shapes(self.calls[0], 0)) * backward.wants_states)
        found[states] = map(self._masked, found[states])
        return found


def _gathered(
    gather: Gather, source: Tensor, shape: Sequence[int], kept: Tensor | None = None
) -> Tensor:
    """Returns a new tensor whose holes hold zeros, or the rows of `kept` if that is given."""
    if source.numel() == 0:
        return source.new_zeros(shape) if kept is None else source.new_empty(shape).copy_(kept)
    result = source.new_empty(shape)
    rows = result.flatten(0, -2)
    torch.index_select(source.flatten(0, -2), 0, gather.rows, out=rows)
    if gather.holes is not None and kept is None:
        rows.index_fill_(0, gather.holes, 0)
    elif gather.holes is not None and kept is not None:
        _copy_rows(rows, kept, gather.holes)
    return result


def _copy_rows(into: Tensor, source: Tensor, rows: Tensor) -> None:
    into.flatten(0, -2).index_copy_(0, rows, source.flatten(0, -2).index_select(0, rows))


def _joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


class Stretches:
    """Turns the stretches of a call with lengths or resets into packed sequences."""

    def __init__(self, call: Call, plan: Plan) -> None:
        self._original, self._plan = call, plan
        self._state_shapes = state_shapes(call, plan.count)
        input = self._packed(call.input)
        states = [*map(_gathered, [plan.enter] * 2, call.states, self._state_shapes)]
        states = states or [input.new_zeros(shape) for shape in self._state_shapes]
        self.calls = [
            replace(
                call,
                input=input[rows],
                states=[state[:, slots] for state in states],
                batch_sizes=sizes,
                lengths=None,
                resets=None,
            )
            for rows, slots, sizes in plan.batches
        ]

    def unpack_results(self, results: Sequence[list[Tensor]]) -> list[Tensor]:
        outputs, *packed_finals = zip(*results, strict=True)
        call, plan = self._original, self._plan
        output_shape, *shapes = result_shapes(call)
        # An empty sequence keeps its initial state.
        initial: Sequence[Tensor | None] = call.states or [None] * len(shapes)
        finals = [
            _gathered(plan.leave, _joined(parts, 1), shape, kept)
            for parts, shape, kept in zip(packed_finals, shapes, initial, strict=True)
        ]
        return [_gathered(plan.unpack, _joined(outputs, 0), output_shape), *finals]

    def pack_backward(self, backward: BackwardArguments) -> list[BackwardArguments]:
        output, grad = (
            None if t is None else self._packed(t) for t in (backward.output, backward.grad_output)
        )
        grad_h, grad_c = (
            None if t is None else _gathered(self._plan.leave_back, t, self._state_shapes[i])
            for i, t in enumerate((backward.grad_h, backward.grad_c))
        )
        return [
            backward._replace(
                output=None if output is None else output[rows],
                grad_output=None if grad is None else grad[rows],
                grad_h=None if grad_h is None else grad_h[:, slots],
                grad_c=None if grad_c is None else grad_c[:, slots],
            )
            for rows, slots, _ in self._plan.batches
        ]

    def unpack_gradients(
        self, backward: BackwardArguments, grads: Sequence[list[Tensor]]
    ) -> list[Tensor]:
        call, plan = self._original, self._plan
        packed, found = zip(*grads, strict=True), []
        if backward.wants_input:
            found.append(_gathered(plan.unpack, _joined(next(packed), 0), call.input.shape))
        shapes = result_shapes(call)[1:] if backward.wants_states else []
        for shape, final_grad in zip(shapes, (backward.grad_h, backward.grad_c), strict=False):
            found.append(_gathered(plan.enter_back, _joined(next(packed), 1), shape))
            if final_grad is not None and plan.leave.holes is not None:
                _copy_rows(found[-1], final_grad, plan.leave.holes)
        return found + [sum(parts[1:], parts[0]) for parts in packed]

    def _packed(self, tensor: Tensor) -> Tensor:
        return tensor.flatten(0, -2).index_select(0, self._plan.pack)
