"""Compares a new plan with the Python loop on a few steps, values and gradients."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import NotNativeError
from ..graph.device_assertions import has_assertions
from ..graph.gradients import undisturbed
from ..graph.nodes import Node, flattened
from ..graph.operators import may_be_in_a_program
from ..graph.trial_noise import TrialNoise
from ..trees import FlatStep, Tensors
from ..value_checks import is_captured
from .cache import Planned
from .scan_plan import Given
from .setting import Setting
from .trial import Trial

_STEPS = 3
# A check that met NaN or nothing but zeros is repeated at the next calls, this often in all.
_MOST_CHECKS = 3
# The error allowed anyway, as a share of a tensor's largest element.
_TOLERANCES = {torch.bfloat16: 4e-2, torch.float16: 1e-2, torch.float32: 1e-4, torch.float64: 1e-6}
# A very large result, such as a timestamp or a mask of -1e9, must not excuse errors in the others.
_FLOAT64_FLOOR, _MOST_SCALE = 1e-12, 100
# Beyond that, the loop's own response to a nudge of its inputs is allowed this many times over.
_NUDGES, _RESPONSE_FACTOR = 2, 8
_CPU_PRODUCTS: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
_CUDA_PRODUCTS: Any = torch.backends.cuda.matmul


class _Verdict(NamedTuple):
    mismatch: str = ""
    is_conclusive: bool = False
    obstacle: NotNativeError | None = None  # what the step itself was seen to do, and no plan can


def check_before_use(
    planned: Planned,
    setting: Setting,
    inputs: Tensors,
    reverse: bool,
    given: Given,
    real_step: FlatStep | None = None,
) -> None:
    """Raises NotNativeError unless the plan agrees with the loop. `given` results have gradients.

    The loop runs the user's `real_step` where there is one, and otherwise the captured step.
    """
    plan = planned.plan
    if not plan.fault and (left := plan.checks_left.get(given, _MOST_CHECKS)):
        if inputs[0].is_meta:
            return
        if is_captured(inputs[0]):
            if left == _MOST_CHECKS:
                raise NotNativeError("it cannot be checked while a graph is captured", quiet=True)
            return
        trial = Trial(planned, setting, inputs, reverse, given, real_step)
        with (
            torch.inference_mode(False) if given else contextlib.nullcontext(),
            undisturbed(),
            TrialNoise()
            if plan.forward.random or has_assertions(inputs[0])
            else contextlib.nullcontext(),
        ):
            # Each of backward's passes must get its turn.
            steps = max(_STEPS, len(plan.passes(given, planned.sizes)) + 1)
            verdict = _verdict(trial, _samples(setting, inputs, reverse, steps), _coarsest(planned))
        if real_step and not verdict.obstacle and _knows_init(setting, inputs, real_step):
            reason = "it tells init from an equal state, as `state is init` does"
            verdict = _Verdict(obstacle=NotNativeError(reason))
        plan.checks_left[given] = 0 if verdict.is_conclusive else left - 1
        if verdict.obstacle:
            plan.retire(verdict.obstacle)
        elif verdict.mismatch:
            reason = f"its plan failed the first-use check, since {verdict.mismatch}"
            plan.retire(NotNativeError(reason, is_fault=True))
    if plan.fault:
        raise plan.fault.anew()
    if not plan.checks_left[given]:
        plan.passed.add(given)


def _knows_init(setting: Setting, inputs: Tensors, step: FlatStep) -> bool:
    """Whether the step tells the caller's own states from equal ones, as `state is init` does."""
    states, xs, _ = setting.parts(inputs)
    x, found = [x[0] for x in xs[: setting.masks.own(len(xs), len(states))]], []
    with contextlib.suppress(Exception), torch.no_grad():
        for given in states, [state.detach() for state in states]:
            with TrialNoise():
                found.append(flattened(step(given, x)))
        return not all(((a == b) | (a != a)).all() for a, b in zip(*found, strict=True))
    return False


def _samples(
    setting: Setting, inputs: Tensors, reverse: bool, steps: int
) -> Iterator[list[Tensor]]:
    """The first shows the most. The second is the call's own start, which the step must accept."""
    states, xs, fixed = setting.parts([_detached(tensor) for tensor in inputs])
    generator, length = torch.Generator().manual_seed(0), len(xs[0])

    def lively(tensor: Tensor) -> Tensor:
        """Zeros, as states start with, would hide a wrong factor."""
        if not tensor.is_floating_point() or tensor.any():
            return tensor
        numbers = torch.rand(tensor.shape, generator=generator, device="cpu") / 2 + 0.25
        return torch.empty_like(tensor).copy_(numbers)

    starts = [x[:steps] if length >= steps else torch.cat([x] * steps)[:steps] for x in xs]
    yield [*map(lively, (*states, *starts)), *fixed]
    yield [*states, *[x[-steps:] if reverse else x[:steps] for x in xs], *fixed]


def _detached(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.is_inference() else tensor.detach()


def _coarsest(planned: Planned) -> torch.dtype:
    """The dtype whose rounding bounds the agreement that can be expected."""
    nodes = planned.plan.forward.recording.nodes()
    dtypes = {node.dtype.to_real() for node in nodes if node.dtype and node.dtype.is_complex}
    dtypes |= {node.dtype for node in nodes}
    if torch.float32 in dtypes:
        dtypes.add(_of_float32_products(nodes))
    return next((dtype for dtype in _TOLERANCES if dtype in dtypes), torch.float64)


def _of_float32_products(nodes: Sequence[Node]) -> torch.dtype:
    """TF32, which torch may multiply in, has as many digits as float16."""
    if (device := nodes[0].device.type) == "cpu":
        return torch.bfloat16 if _CPU_PRODUCTS.fp32_precision in ("tf32", "bf16") else torch.float32
    # cuDNN, which any operator without a rule of ours may call, takes TF32 by default.
    has_others = any(
        not isinstance(node.op, str) and not may_be_in_a_program(node.op) for node in nodes
    )
    is_exact = device == "cuda" and not has_others and _CUDA_PRODUCTS.fp32_precision != "tf32"
    return torch.float32 if is_exact else torch.float16


def _verdict(trial: Trial, samples: Iterator[list[Tensor]], coarsest: torch.dtype) -> _Verdict:
    verdict, error = None, None
    for sample in samples:
        try:
            found: Any = trial.by_plan(sample)
        except NotNativeError as problem:  # these numbers are for torch alone
            error = problem
            continue
        except Exception as raised:
            found = raised
        try:
            expected = trial.by_loop(sample)
        except NotNativeError as problem:
            return _Verdict(obstacle=problem.anew())
        except Exception as raised:
            error = NotNativeError(f"a trial step raised {raised!r}", uncertain=True)
            continue
        if isinstance(found, Exception):
            return _Verdict(f"it raised {found!r}")
        verdict = _compared(trial, sample, found, expected, coarsest)
        if verdict.mismatch or not any(tensor.isnan().any() for tensor in expected.values()):
            break
    if verdict is None:
        assert error is not None
        raise error
    return verdict


def _compared(
    trial: Trial,
    sample: Tensors,
    found: dict[str, Tensor],
    expected: dict[str, Tensor],
    coarsest: torch.dtype,
) -> _Verdict:
    for name, tensor in expected.items():
        if found[name].shape != tensor.shape:
            return _Verdict(f"{name} has the shape {list(found[name].shape)}")
    largest = {
        name: _distance(torch.zeros_like(tensor), tensor) for name, tensor in expected.items()
    }
    reals = {name: size for name, size in largest.items() if _is_real(expected[name])}
    # What is zero in exact arithmetic is left with the rounding of the larger terms.
    floor = _FLOAT64_FLOOR if coarsest == torch.float64 else torch.finfo(torch.float32).eps
    floor *= min(max(reals.values(), default=0), _MOST_SCALE)
    excess = {
        name: _distance(found[name], tensor)
        - (_TOLERANCES[coarsest] * reals[name] + floor if name in reals else 0)
        for name, tensor in expected.items()
    }
    # A spike can flip on rounding, and a step can be ill-conditioned. The loop then shows it too.
    allowed = dict.fromkeys(expected, 0.0)
    nudged = _nudged(sample, coarsest)
    while wrong := [name for name in expected if excess[name] > allowed[name]]:
        if (other := next(nudged, None)) is None:
            error = _distance(found[wrong[0]], expected[wrong[0]])
            return _Verdict(
                f"{wrong[0]} is off by {error:.2g} in numbers of up to {largest[wrong[0]]:.2g}"
            )
        with contextlib.suppress(Exception):
            for name, tensor in trial.by_loop(other).items():
                response = _distance(tensor, expected[name], unless_finite=0)
                allowed[name] = max(allowed[name], _RESPONSE_FACTOR * response)
    has_nan = any(tensor.isnan().any() for tensor in expected.values())
    return _Verdict("", all(reals.values()) and not has_nan)


def _is_real(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _distance(found: Tensor, expected: Tensor, unless_finite: float = math.inf) -> float:
    """The largest difference where `expected` is finite."""
    if not expected.numel():
        return 0
    if not _is_real(expected):
        return max(
            float((found != expected).any()), (found.long() - expected.long()).abs().max().item()
        )
    wide = torch.promote_types(expected.dtype, torch.float32)
    differences = (found.to(wide) - expected.to(wide)).abs()
    differences = differences.nan_to_num(unless_finite, unless_finite)
    return differences.where(expected.isfinite(), 0).max().item()


def _nudged(sample: Tensors, coarsest: torch.dtype) -> Iterator[Sequence[Tensor]]:
    """They come in opposite pairs, so that one of each crosses any threshold that is very near."""
    generator = torch.Generator().manual_seed(1)
    size = torch.finfo(coarsest).eps * (32 if coarsest.itemsize >= 4 else 2)

    def moved(tensor: Tensor, direction: Any) -> Tensor:
        return tensor if direction is None else tensor + tensor * direction.to(tensor)

    for _ in range(_NUDGES):
        directions = [
            torch.randn(t.shape, generator=generator, device="cpu") * size if _is_real(t) else None
            for t in sample
        ]
        for sign in 1, -1:
            yield [
                moved(t, d if d is None else sign * d)
                for t, d in zip(sample, directions, strict=True)
            ]
