"""Compares cuDNN with plain PyTorch on a tiny case, before its first use in each setting."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.arguments import BackwardArguments, Call
from .._core.call import (
    Layout,
    differentiable,
    map_differentiable,
    plain_call,
    replace,
    state_widths,
    weight_shapes,
)
from .._core.native import ops
from .._core.private import autograd_inside_kernel
from .._core.threads import on_new_thread
from .._reference.rnn import reference
from .._reference.stand_by import torch_can_express, without_back_end
from . import driver, holding, runtime
from .driver import STANDARD, Choice

_STEPS, _BATCH, _HIDDEN = 4, 4, 8
# In float16 a persistent kernel has been wrong at some sizes, none of them a multiple of 32.
_HIDDEN_IN_HALF = 32
_RUNNING = (4, 3, 3, 1)  # at each step of the packed case
# Relative, and several times what rounding gives. Float32 may multiply in TF32.
_TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-2, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_EXACT_FLOAT32_TOLERANCE = 1e-4
_RELU_TF32_TOLERANCE = 5e-2  # TF32 may cut digits off, and relu's errors then all add up.
_LOW, _HIGH = -0.3, 0.4


class Setting(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    cell: str
    projected: bool
    bias: bool
    skip_input: bool
    clips: bool
    clip_nan: bool
    algorithm: int
    math_type: int
    training: bool


Runner = Callable[[Call, Setting], list[Tensor]]
_faults: dict[tuple[Any, ...], str | None] = {}


def _setting(call: Call, algorithm: int, math_type: int, training: bool) -> tuple[Any, ...]:
    """Returns a Setting's values as a plain tuple, which costs less, since every call is here."""
    x, clips = call.input, call.clip_min is not None
    kind = (call.cell, call.proj_size > 0, call.bias, call.skip_input, clips, call.clip_nan)
    return x.device, x.dtype, *kind, algorithm, math_type, training


def fault(call: Call, algorithm: int, math_type: int, training: bool) -> str | None:
    """Says how the algorithm fails this kind of call, if it does."""
    key = _setting(call, algorithm, math_type, training)
    try:
        return _faults[key]
    except KeyError:
        setting = Setting(*key)
    ops.check.default(*call)
    if setting.dtype not in driver.DTYPES:
        return None  # The driver will refuse it.
    if runtime.capturing_graph(setting.device):
        doubtful = setting.clips or setting.skip_input
        advice = "cell_clip and skip_input cannot be checked during graph capture; warm up first"
        return advice if doubtful else None
    _faults[key] = _find_fault(setting)
    return _faults[key]


def torch_is_right(call: Call, training: bool) -> bool:
    setting = _setting(call, STANDARD, runtime.math_type(call.input.dtype), training)
    return torch_can_express(call) and _torch_is_right(Setting(*setting))


@functools.cache
def _torch_is_right(setting: Setting) -> bool:
    try:
        return _differing_aspect(setting, _on_torchs_kernels) is None
    except RuntimeError as error:
        if not driver.is_refusal(error):
            raise
        return False


def _find_fault(setting: Setting) -> str | None:
    options = ["cell_clip"] * setting.clips + ["skip_input"] * setting.skip_input
    dtype = str(setting.dtype).removeprefix("torch.")
    name = " with ".join([f"{dtype} {setting.cell}", *options])
    # Rounding moves values across a clipping bound, so that is tried in float32, and apart.
    exact = setting._replace(dtype=torch.float32, math_type=runtime.FMA_MATH)
    unclipped = setting._replace(clips=False, clip_nan=False)
    try:
        for each in (exact, unclipped) if setting.clips else (setting,):
            if aspect := _differing_aspect(each, _on_cudnn):
                return f"cuDNN's {name} differs from plain PyTorch in its {aspect}"
    except RuntimeError as error:
        if not driver.is_refusal(error):
            raise  # out of memory, say, which tells nothing about the setting
        # A persistent algorithm may still take the real size, at which it is tried as well.
        return f"cuDNN refuses {name} ({error})" if setting.algorithm == STANDARD else None
    return None


def _differing_aspect(setting: Setting, run: Runner) -> str | None:
    call = tiny_call(setting)
    cases = {"": call}
    if setting.algorithm == STANDARD:
        running = torch.tensor(_RUNNING, device="cpu")
        rows = call.input.flatten(0, 1)[: sum(_RUNNING)]
        cases[" on packed input"] = replace(call, input=rows, batch_sizes=running)
    tolerance = _tolerance(setting)
    for form, case in cases.items():
        found, expected = run(case, setting), _on_reference(case, setting)
        count = 1 + len(call.states)
        for aspect, part in (("values", slice(count)), ("gradients", slice(count, None))):
            if not agree([t.cpu() for t in found[part]], expected[part], tolerance):
                return aspect + form
    if setting.clips:
        weights, inference = [w.clone() for w in call.weights], setting._replace(training=False)
        weights[0 if setting.skip_input else 1][2 * call.hidden_size] = (
            math.nan
        )  # It makes one unit's c NaN.
        case = replace(call, weights=weights)
        for ours, truth in zip(run(case, inference), _on_reference(case, inference), strict=True):
            if not ours.cpu().double().allclose(truth, tolerance, tolerance, equal_nan=True):
                return "NaN"
    return None


def _tolerance(setting: Setting) -> float:
    if setting.dtype == torch.float32 and setting.math_type == runtime.FMA_MATH:
        return _EXACT_FLOAT32_TOLERANCE
    if setting.dtype == torch.float32 and setting.cell == "rnn_relu":
        return _RELU_TF32_TOLERANCE
    return _TOLERANCES[setting.dtype]


@functools.cache
def holds_memory(
    device: torch.device, dtype: torch.dtype, algorithm: int, math_type: int, training: bool
) -> bool:
    """Whether forced gates leave an LSTM's c exactly as it is, and pass on only its gradient."""
    if training and not holds_memory(device, dtype, algorithm, math_type, False):
        return False
    kind = ("lstm", False, True, False, False, False)
    setting = Setting(device, dtype, *kind, algorithm, math_type, training)
    call = moved(tiny_call(setting), device)
    call.input[..., :1].fill_(holding.force(setting.dtype))
    for matrix in call.weights[:8:4]:  # Only the first layer sees that feature.
        matrix[:, :1] = holding.extra_weights(matrix, 1)
    choice, memory = Choice(setting.algorithm, setting.math_type), call.states[1]
    try:
        output, _, last, *reserve = driver.forward(call, choice, 0 if setting.training else None)
        pairs = [(last[:2], memory[:2])]
        if setting.training:
            grad = torch.cat([memory[:2], torch.zeros_like(memory[2:])])
            given = BackwardArguments(output, reserve[0], None, None, grad, True, True, True)
            grads = driver.backward(call, given, choice)
            pairs += [(grads.pop(2), grad), *[(g, torch.zeros_like(g)) for g in grads]]
    except RuntimeError as error:
        if not driver.is_refusal(error):
            raise
        return setting.algorithm != STANDARD  # What refuses to run does no harm.
    return all(torch.equal(*pair) for pair in pairs)


def agree(found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> bool:
    """Compares by each tensor's norm, waiting only once for the device. NaN never agrees."""
    verdicts = []
    for ours, truth in zip(found, expected, strict=True):
        truth = truth.to(torch.promote_types(truth.dtype, torch.float32))
        least_norm = 0.01 * truth.numel() ** 0.5  # a few values can all be near 0 by chance
        verdicts.append((ours - truth).norm() <= tolerance * truth.norm().clamp(min=least_norm))
    return not verdicts or bool(torch.stack(verdicts).all())


def tiny_call(setting: Setting) -> Call:
    """Draws a tiny call of this setting's kind, on the host."""
    generator = torch.Generator().manual_seed(0)  # the user's generator must not move

    def draw(shape: Sequence[int]) -> Tensor:
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        if setting.cell == "rnn_relu":
            values = values.abs() / 2  # rounding then flips no unit; see the signs below
        return values

    hidden = _HIDDEN_IN_HALF if setting.dtype.itemsize == 2 else _HIDDEN
    proj_size = hidden // 2 if setting.projected else 0
    layout = Layout(setting.cell, 2, hidden, hidden, True, proj_size, setting.skip_input)
    scale = 2 / hidden if setting.cell == "rnn_relu" else (2 * hidden) ** -0.5
    weights = [
        draw(shape) * scale for _, shape in weight_shapes(layout) if setting.bias or len(shape) == 2
    ]
    if setting.cell == "rnn_relu":
        for weight in weights:
            weight[::3] *= -1  # these units are always off
    widths = state_widths(setting.cell, hidden, proj_size)
    states = [draw((4, _BATCH, width)) for width in widths]
    input = draw((_STEPS, _BATCH, hidden))
    if setting.cell == "rnn_relu" and setting.skip_input:
        input[..., ::3] *= -1
    call = replace(plain_call(layout, input, states, weights), bias=setting.bias)
    if setting.clips:
        call = replace(call, clip_min=_LOW, clip_max=_HIGH, clip_nan=setting.clip_nan)
        states[1].tanh_().mul_(_LOW)  # cuDNN is never given an initial c that it would clip.
    return map_differentiable(call, lambda tensor: tensor.to(setting.dtype))


def moved(call: Call, device: torch.device) -> Call:
    return map_differentiable(call, lambda tensor: tensor.to(device))


def _on_cudnn(call: Call, setting: Setting) -> list[Tensor]:
    call = moved(call, setting.device)
    choice = Choice(setting.algorithm, setting.math_type)
    return driver.results_and_gradients(call, choice, setting.training)


def _on_reference(call: Call, setting: Setting) -> list[Tensor]:
    return _by_autograd(reference, call, "cpu", torch.float64, setting.training)


def _on_torchs_kernels(call: Call, setting: Setting) -> list[Tensor]:
    return _by_autograd(without_back_end, call, setting.device, setting.dtype, setting.training)


def _by_autograd(
    function: Callable[[Call], list[Tensor]],
    call: Call,
    device: torch.device | str,
    dtype: torch.dtype,
    training: bool,
) -> list[Tensor]:
    """Computes what `driver.results_and_gradients` returns, and brings it to the host."""

    def run() -> list[Tensor]:
        leaves = map_differentiable(
            call, lambda tensor: tensor.to(device, dtype, copy=True).requires_grad_(training)
        )
        results = function(leaves)
        if training:
            # The caller may be autograd's only thread for the device, and is waiting for this.
            with torch.autograd.set_multithreading_enabled(False):
                results += torch.autograd.grad(results, differentiable(leaves), results)
        return [result.detach().cpu() for result in results]

    def run_here() -> list[Tensor]:
        with autograd_inside_kernel(), torch.autocast(torch.device(device).type, enabled=False):
            return run()

    return on_new_thread(run, run_here)
