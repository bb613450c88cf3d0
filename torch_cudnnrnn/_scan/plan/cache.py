"""Finds the plan for a call, and makes one if it must.

Calls that differ only in the lengths of their dimensions form a family. Its first call gets a plan
for exactly its shapes. Once a dimension has changed, the family gets plans in which it is a symbol.
"""

import operator
import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..allowance import Allowance
from ..capture.explicit import ExplicitStep
from ..errors import NotNativeError
from ..graph.generalise import GeneralRecording
from ..graph.gradients import undisturbed
from ..graph.record import Recording, record
from ..graph.trial_noise import TrialNoise
from ..locks import planning
from ..sizes import LEAST_SIZE, MOST_SYMBOLS, Size, Sizes, resolved, symbol
from ..targets.target import InnerLoop
from ..trees import Tensors
from ..value_checks import is_captured
from .scan_plan import Plan
from .setting import Setting, autocast_as

_MOST_SHAPES, _MOST_FAMILIES, _MOST_GENERAL_PLANS, _MOST_FITS = 256, 64, 8, 4
_MOST_TRIES = 3
# A plan costs about as much as this many steps of the loop.
_PRICE, _FREE_PLANS = 300, 16
_DTYPE_AND_DEVICE = operator.attrgetter("dtype", "device")
Dims = tuple[int, ...]  # those of every input at one step, end to end


class Planned(NamedTuple):
    plan: Plan
    sizes: Sizes


class _Request(NamedTuple):
    setting: Setting
    inputs: Tensors
    needs: tuple[bool, ...]
    target: type[InnerLoop]

    def one_step(self) -> list[Tensor]:
        states, xs, fixed = self.setting.parts(self.inputs)
        return [*states, *[x.detach()[0] for x in xs], *fixed]

    def record(self, dims: Dims | None = None) -> Recording:
        """At other `dims`, the examples repeat or leave out some of the call's own elements."""
        examples, for_program = self.one_step(), self.target.runs_programs
        if dims is not None:
            lengths = iter(dims)
            examples = [_resized(t, [next(lengths) for _ in t.shape]) for t in examples]
        python = self.setting.step.operator_python
        with autocast_as(self.setting.autocast), python.watching() if python else nullcontext():
            return record(
                self.setting.bound, *self.setting.parts(examples), self.needs, for_program
            )

    def plan(self, recording: Recording, sizes: Sizes) -> Planned:
        plan = Plan(recording, self.needs, self.target, sizes)
        if plan.launches_more_than_the_loop():
            reason = "staging it would launch more kernels than the loop"
            raise plan.obstacle.anew() if plan.obstacle else NotNativeError(reason, quiet=True)
        return Planned(plan, sizes)

    def step_raises(self) -> bool:
        states, xs, fixed = self.setting.parts(self.inputs)
        try:
            with torch.no_grad(), undisturbed(), TrialNoise():
                self.setting.loop([*states, *[x[:1] for x in xs], *fixed], False)
        except Exception:
            return True
        return False


def _resized(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    tensor = tensor.detach()
    for dim, length in enumerate(shape):
        if length != tensor.shape[dim]:
            indices = torch.arange(length, device=tensor.device) % tensor.shape[dim]
            tensor = tensor.index_select(dim, indices)
    return tensor


class _Family:
    def __init__(self) -> None:
        self.problems: dict[Dims, NotNativeError] = {}
        self.has_a_plan = False
        self._seen: list[Dims] = []
        self._fits_left = _MOST_FITS
        self._pattern: tuple[Any, ...] = ()  # the dims, with a symbol for each that has changed
        self._general: GeneralRecording | None = None
        self._plans: list[Plan] = []

    def note_plan(self, dims: Dims) -> None:
        self.has_a_plan, self._seen = True, self._seen or [dims]

    def known_problem(self, dims: Dims, insist: bool) -> NotNativeError | None:
        """A few failures and no success are taken to show that no size will do."""
        is_hopeless = len(self.problems) >= _MOST_TRIES and not self.has_a_plan and not insist
        return self.problems.get(dims) or ([*self.problems.values()][-1] if is_hopeless else None)

    def general_plan(self, request: _Request, dims: Dims) -> Planned | None:
        try:
            if (sizes := self._sizes_of(dims)) is None and not self._fit(request, dims):
                return None
        except Exception:  # a plan for exactly these shapes may still be possible
            self._seen, self._pattern, self._fits_left = [dims], (), self._fits_left - 1
            return None
        sizes = sizes or self._sizes_of(dims)
        assert sizes and self._general
        if not self._general.holds_at(
            sizes, lambda at: request.record(resolved(self._pattern, at))
        ):
            return None
        for plan in self._plans:
            if plan.assumptions.hold_at(sizes):
                return Planned(plan, sizes)
        if not self._fits_left:
            return None
        try:
            planned = request.plan(self._general.recording, sizes)
        except Exception:
            self._fits_left -= 1
            return None
        self._plans = [planned.plan, *self._plans[: _MOST_GENERAL_PLANS - 1]]
        return planned

    def _sizes_of(self, dims: Dims) -> Sizes | None:
        count = len({size for size in self._pattern if isinstance(size, Size)})
        sizes = tuple(dims[self._pattern.index(symbol(i))] for i in range(count))
        return sizes if count and resolved(self._pattern, sizes) == dims else None

    def _fit(self, request: _Request, dims: Dims) -> bool:
        """Dimensions that have always been equal are taken for one size."""
        if not self._fits_left or dims in self._seen:
            return False
        self._seen.append(dims)
        histories = list(zip(*self._seen, strict=True))
        changing = [*dict.fromkeys(history for history in histories if len(set(history)) > 1)]
        if not changing:
            return False
        if len(changing) > MOST_SYMBOLS:
            raise OverflowError(f"more than {MOST_SYMBOLS} sizes vary")
        pattern = tuple(symbol(changing.index(h)) if h in changing else h[0] for h in histories)
        self._general = GeneralRecording(
            lambda sizes: request.record(resolved(pattern, sizes)),
            list(zip(*changing, strict=True)),
            {length for seen in self._seen for length in seen},
        )
        self._pattern, self._plans = pattern, []
        return True


class _Plans:
    """Holds all the plans of one step."""

    def __init__(self) -> None:
        self._by_shapes: dict[Any, Planned] = {}
        self._families: dict[Any, _Family] = {}
        # The fixed tensors, counted from the end, whose number a recording has read and so holds.
        self._read: list[int] = []
        self._allowance = Allowance(_PRICE, _FREE_PLANS)

    def forget(self) -> None:
        self._by_shapes, self._families = {}, {}

    def find(self, request: _Request, insist: bool) -> Planned:
        setting, inputs = request.setting, request.inputs
        first_x, shapes = setting.state_count, [tensor.shape for tensor in inputs]
        steps = shapes[first_x][0]
        for i in range(first_x, first_x + setting.x_count):
            shapes[i] = shapes[i][1:]
        kind = (setting[1:], request.needs, request.target, *map(_DTYPE_AND_DEVICE, inputs))
        if (planned := self._by_shapes.get((kind, self._numbers_read(inputs), *shapes))) is None:
            if is_captured(inputs[0]):  # Its trial steps would become a part of the graph.
                raise NotNativeError("it cannot be planned while a graph is captured", quiet=True)
            with planning:
                planned = self._make(request, kind, shapes, None if insist else steps)
                _remember(
                    self._by_shapes,
                    (kind, self._numbers_read(inputs), *shapes),
                    planned,
                    _MOST_SHAPES,
                )
        self._allowance.note_native(steps)
        return planned

    def _numbers_read(self, inputs: Tensors) -> Any:
        return tuple([(i, repr(inputs[i].item())) for i in self._read]) if self._read else ()

    def _family(self, kind: Any, inputs: Tensors, shapes: Sequence[Sequence[int]]) -> _Family:
        outline = [tuple(min(length, LEAST_SIZE) for length in shape) for shape in shapes]
        key = (kind, self._numbers_read(inputs), *outline)
        if key not in self._families:
            _remember(self._families, key, _Family(), _MOST_FAMILIES)
        return self._families[key]

    def _make(
        self, request: _Request, kind: Any, shapes: Sequence[Sequence[int]], steps: int | None
    ) -> Planned:
        """Given the call's `steps`, it may decline if plans have not been paying."""
        step, inputs = request.setting.step, request.inputs
        family, dims = self._family(kind, inputs, shapes), tuple(n for s in shapes for n in s)
        if known := family.known_problem(dims, insist=steps is None):
            raise known.anew()
        if (
            step.takes_any_size
            and family.has_a_plan
            and (planned := family.general_plan(request, dims))
        ):
            return planned
        if steps is not None and not self._allowance.spend(steps, step.draws_noise):
            raise NotNativeError("a shape or a number changes at most calls, and needs a new plan")
        try:
            recording = request.record()
            self._read = sorted({*self._read, *[i - len(inputs) for i in recording.read]})
            step.draws_noise |= bool(recording.random)
            planned = request.plan(recording, ())
        except NotNativeError as problem:
            _remember(family.problems, dims, problem.anew(), _MOST_SHAPES)
            raise
        except Exception as error:
            if request.step_raises():  # the fault may lie in this call's data
                raise NotNativeError(f"a trial step raised {error!r}", uncertain=True) from error
            fault = NotNativeError(f"planning it raised {error!r}", is_fault=True)
            _remember(family.problems, dims, fault, _MOST_SHAPES)
            raise fault.anew() from error
        family.note_plan(dims)
        return planned


def _remember(cache: dict[Any, Any], key: Any, value: Any, most: int) -> None:
    if len(cache) >= most:
        del cache[next(iter(cache))]
    cache[key] = value


_plans: "weakref.WeakKeyDictionary[ExplicitStep, _Plans]" = weakref.WeakKeyDictionary()


def plan_for(setting: Setting, inputs: Tensors, target: type[InnerLoop], insist: bool) -> Planned:
    """Raises NotNativeError if there is none. With `insist`, cost is never the reason."""
    if (plans := _plans.get(setting.step)) is None:
        plans = _plans.setdefault(setting.step, _Plans())
    if (python := setting.step.operator_python) and not python.holds():
        plans.forget()
        setting.step.operator_python = type(python)()
    needs = (False,) * len(inputs)
    if torch.is_grad_enabled():
        needs = tuple([tensor.requires_grad for tensor in inputs])
    return plans.find(_Request(setting, inputs, needs, target), insist)
