"""A plan's forward pass for one set of frozen weights.

What depends on those alone is computed once, and their products are packed. The plan itself has
passed the first-use check in float32, and knows nothing of this.
"""

import contextlib
import copy
import functools
import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..._core import private
from ..._core.frozen_tensors import Witness, precisions_of
from ..._core.precisions import (
    PRECISIONS,
    Probe,
    can_hold,
    formats_under_int8,
    probes_for,
)
from ..errors import NotNativeError
from ..graph.nodes import Node, ancestors, flattened
from ..locks import planning
from ..sizes import Size, Sizes, resolved
from ..targets.cpu import packing
from ..targets.cpu.encode import Packed
from ..targets.cpu.interpreted_loop import FrozenLoop
from ..targets.in_torch import evaluate
from ..trees import Tensors
from .cache import Planned
from .forward import ForwardPass
from .runners import Runner, runner_for

Marks = dict[int, str]  # the precision of each frozen input, by its index
Matrices = Mapping[packing.Operands, packing.Matrix]
_MOST_FOR_A_PLAN = 16
# What is kept goes with the first of the weights, or with the plan.
_kept: Any = WeakIdKeyDictionary()


def frozen_marks(inputs: Tensors, fixed_count: int) -> Marks:
    """A call that needs gradients has none."""
    first = len(inputs) - fixed_count
    marks = {i: mark for i, mark in enumerate(precisions_of(inputs[first:]), first) if mark}
    if not marks or (torch.is_grad_enabled() and any(t.requires_grad for t in inputs)):
        return {}
    return {i: mark for i, mark in marks.items() if not inputs[i].requires_grad}


def frozen_for(planned: Planned, inputs: Tensors, marks: Marks) -> "Frozen | None":
    plan, sizes = planned
    if plan.forward.target is not FrozenLoop:
        return None
    weights = [inputs[i] for i in marks]
    if (by_plan := _kept.get(weights[0])) is None:
        by_plan = _kept.setdefault(weights[0], weakref.WeakKeyDictionary())
    known, key = by_plan.setdefault(plan, {}), (*marks.items(), *map(id, weights))
    if (found := known.get(key)) is None or not found.witness.holds_for(weights):
        with planning, torch.no_grad(), private.no_autocast():
            if len(known) >= _MOST_FOR_A_PLAN:
                known.clear()
            found = known[key] = Frozen(plan.forward, inputs, marks, sizes)
    return found  # type: ignore[no-any-return]


def _symbols_in(things: Any) -> set[int]:
    return {index for item in flattened(things) if isinstance(item, Size) for index in item.symbols}


class Frozen:
    def __init__(self, forward: ForwardPass, inputs: Tensors, marks: Marks, sizes: Sizes) -> None:
        self._original, self._sizes, self.indices = forward, sizes, [*marks]
        self.witness = Witness([inputs[i] for i in marks])
        self._marks = {forward.recording.inputs[i]: mark for i, mark in marks.items()}
        # The other sizes, such as the batch, may differ in later calls.
        self._settled = _symbols_in([node.shape for node in self._marks])
        values = {node: inputs[i].detach() for node, i in zip(self._marks, marks, strict=True)}
        for node in forward.staged.once:
            numbers = node.shape, node.args, tuple(node.kwargs.values()), node.strides
            if all(used in values for used in node.inputs) and self._is_settled(numbers):
                evaluate([node], values, sizes)
        self._values = values

        self._loops = [inner for inner in forward.staged.inners if isinstance(inner, FrozenLoop)]
        resolve = functools.partial(resolved, sizes=sizes)
        matrices = {
            operands: packing.matrix_of(operands, values, resolve)
            for inner in self._loops
            if inner.executable.dtype == torch.float32
            for operands in packing.products_of(inner.executable.final)
            if all(map(self._can_be_packed, operands))
        }
        formats = self._choose_formats(matrices, inputs)
        self.formats = [*formats.values()]
        self._forward = self._with({key: matrices[key].packed(f) for key, f in formats.items()})

    def run(self, inputs: Tensors, reverse: bool, sizes: Sizes) -> list[Tensor]:
        """Returns the final states, then the outputs. No input may need a gradient."""
        return self._forward.run(inputs, reverse, sizes, keep=False)[0]

    def runner(self, inputs: Tensors, reverse: bool, sizes: Sizes) -> Runner:
        return runner_for(self._forward, inputs, reverse, sizes)

    def _is_settled(self, numbers: Any) -> bool:
        return _symbols_in(numbers) <= self._settled

    def _can_be_packed(self, view: Any) -> bool:
        node = view.buffer.owner
        return (
            isinstance(node, Node)
            and node in self._values
            and node.dtype.is_floating_point
            and self._is_settled((view.offset, view.shape[1:], view.strides[1:]))
        )

    def _choose_formats(self, matrices: Matrices, inputs: Tensors) -> dict[packing.Operands, str]:
        """Under int8 the others stay in float32, since any part of a step may cancel an offset."""
        formats, under_int8 = {}, []
        for key, matrix in matrices.items():
            sources = self._marks.keys() & ancestors([key[0].buffer.owner])
            precision = min(
                map(self._marks.__getitem__, sources), key=PRECISIONS.index, default="float32"
            )
            is_taken = precision != "int8" and can_hold(precision, matrix.weight, True)
            formats[key] = precision if is_taken else "float32"
            under_int8 += [key] * (precision == "int8")
        unbounded = set().union(
            *[packing.meeting_any_input(inner.program, self._values) for inner in self._loops]
        )
        bounded = {key: matrices[key] for key in under_int8 if key[0].buffer.owner not in unbounded}
        # Noise in the step would hide the rounding, and a probe must not draw any.
        if bounded and not self._original.recording.random:
            # The step may refuse a probe, or int8 a matrix.
            with contextlib.suppress(NotNativeError, RuntimeError, IndexError):
                formats |= dict(zip(bounded, self._probed(bounded, inputs), strict=True))
        return formats

    def _probed(self, matrices: Matrices, inputs: Tensors) -> list[str]:
        nodes, count = self._original.recording.inputs, self._original.state_count
        packed = functools.cache(lambda key, format: matrices[key].packed(format))

        def run(formats: Sequence[str], probe: Probe) -> list[Tensor]:
            given = [*map(torch.zeros_like, inputs[:count])]
            for index, own in enumerate(inputs[count:], count):
                given.append(_probe_like(own, probe, index) if nodes[index].varying else own)
            forward = self._with({k: packed(k, f) for k, f in zip(matrices, formats, strict=True)})
            results = forward.run(given, False, self._sizes, keep=False)[0]
            return [result for result in results if result.is_floating_point()]

        weights = sum(value.numel() for node, value in self._values.items() if node in self._marks)
        # An element of a result takes memory, and so counts as this many multiplications.
        outputs = 512 * sum(
            resolved(n.numel, self._sizes) for n in self._original.recording.outputs
        )
        probes = probes_for(resolved(self._original.batch, self._sizes) * weights + outputs)
        return formats_under_int8(["float32"] * len(matrices), range(len(matrices)), probes, run)

    def _with(self, packed: Mapping[packing.Operands, Packed]) -> ForwardPass:
        forward = copy.copy(self._original)
        staged = forward.staged = copy.copy(forward.staged)
        staged.known = self._values
        staged.once = [node for node in staged.once if node not in self._values]
        staged.parts = [*map(copy.copy, staged.parts)]
        for part in staged.parts:
            if isinstance(inner := part.inner, FrozenLoop):
                final = packing.with_packed(inner.executable.final, packed)
                part.inner = inner.with_program(packing.with_constants_joined(final, self._values))
        return forward


def _probe_like(stream: Tensor, probe: Probe, seed: int) -> Tensor:
    """Masks hold for the first half, and integers are 0, which any table has."""
    shape = (probe.steps, *stream.shape[1:])
    if stream.dtype == torch.bool:
        return (torch.arange(math.prod(shape), device="cpu") < math.prod(shape) // 2).view(shape)
    if not stream.is_floating_point():
        return stream.new_zeros(shape)
    return probe.noise(shape[1:], seed).to(stream.dtype)
