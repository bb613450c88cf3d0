"""`scan` beside the Python loop, a built-in layer and JAX; its memory, growth and fixed costs."""

import functools
import importlib.util
import statistics
import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

import torch_cudnnrnn as cr

from . import library_recurrences
from .fresh import in_new_process, peak_growth
from .recurrences import CASES, Case, layer_norm_lstm, loop, stock_cell
from .timing import Contender, heading, row, summary, time_in_turn
from .workload import Run, check_values, grad_mode

MODES = ("infer", "train")
_BY_NAME = {make.__name__: make for make in CASES}
_OF_LIBRARIES = {
    make.__name__: make for make in (*library_recurrences.CASES, *library_recurrences.LARGE_STATES)
}
JAX_SHAPES = [(200, 1, 64, 128), (100, 16, 32, 64), (128, 8, 64, 256), (64, 64, 128, 256)]
_native = functools.partial(cr.scan, strict=True)


def make_case(name: str, *sizes: int, **named_sizes: int) -> Case:
    """A step with no weights is trained by its inputs."""
    torch.manual_seed(0)
    case = (_BY_NAME | _OF_LIBRARIES)[name](*sizes, **named_sizes)
    inputs = [x for x in tree_leaves(case.xs) if x.is_floating_point()]
    return case if case.learned else case._replace(learned=[x.requires_grad_() for x in inputs])


def runner(scan: Callable[..., Any], case: Case, mode: str) -> Run:
    grads: list[Tensor] = []

    def run() -> Any:
        ys = tree_leaves(scan(case.step, case.init, case.xs)[1])
        if mode == "infer":
            return ys
        if not grads:
            generator = torch.Generator().manual_seed(0)
            grads.extend(torch.randn(y.shape, generator=generator, dtype=y.dtype).to(y) for y in ys)
        return torch.autograd.grad(ys, case.learned, grads)

    return run


def _check_in_float64(name: str, mode: str) -> None:
    """In float32 a spike can flip on rounding, and some of the cells are chaotic."""
    torch.set_default_dtype(torch.float64)
    try:
        case = make_case(name)
        with grad_mode(mode):
            check_values(name, runner(_native, case, mode), runner(loop, case, mode), 1e-8)
    finally:
        torch.set_default_dtype(torch.float32)


def _times(mode: str, ours: Run, theirs: Run, threads: int, rounds: int) -> tuple[float, float]:
    """The peer gets the better of one thread and all."""
    contenders = {
        "ours": [Contender(ours, threads)],
        "theirs": [Contender(theirs, n) for n in {1, threads}],
    }
    with grad_mode(mode):
        seconds = time_in_turn(contenders, rounds)
    return seconds["ours"], seconds["theirs"]


def _against_the_loop(title: str, names: Iterable[str], threads: int, rounds: int) -> None:
    heading(title, "step", "infer, ms", "vs loop", "train, ms", "vs loop")
    ratios: dict[str, list[float]] = {mode: [] for mode in MODES}
    for name in names:
        cells, case = [], make_case(name)
        for mode in MODES if case.learned else MODES[:1]:
            _check_in_float64(name, mode)
            runs = runner(_native, case, mode), runner(loop, case, mode)
            ours, theirs = _times(mode, *runs, threads, rounds)
            ratios[mode].append(theirs / ours)
            cells += [f"{ours * 1e3:.3g}", f"{theirs / ours:.1f}x"]
        row(name, *[*cells, "", ""][:4])
    print(f"\nInference: {summary(ratios['infer'])}. Training: {summary(ratios['train'])}.")


def report_library_steps(threads: int, rounds: int) -> None:
    for title, makers in (
        ("Steps as libraries write them, against the Python loop", library_recurrences.CASES),
        ("Large states", library_recurrences.LARGE_STATES),
    ):
        _against_the_loop(title, [make.__name__ for make in makers], threads, rounds)
    _report_looping(threads, rounds)


def _report_looping(threads: int, rounds: int) -> None:
    def looping(step: Any) -> Any:
        return lambda state, x: (tree_leaves(x)[0].flatten()[:1].tolist(), step(state, x))[1]

    heading("Steps that take the loop, against the user's own", "step", *MODES)
    warnings.filterwarnings("ignore", "scan runs this step as")
    ratios = []
    for name in "stock_cell", "layer_norm_lstm", "spiking", "crf_partition", "advantage":
        case = make_case(name)
        case = case._replace(step=looping(case.step))
        for mode in MODES:
            runs = runner(cr.scan, case, mode), runner(loop, case, mode)
            contenders = {
                "ours": [Contender(runs[0], threads)],
                "own": [Contender(runs[1], threads)],
            }
            with grad_mode(mode):
                seconds = time_in_turn(contenders, 3 * rounds)
            ratios.append(seconds["own"] / seconds["ours"])
        row(name, *(f"{ratio:.2f}x" for ratio in ratios[-2:]))
    print(f"\nIn the loop: {summary(ratios)}.")


def report_scan(threads: int, rounds: int) -> None:
    _against_the_loop("scan against the Python loop", _BY_NAME, threads, rounds)
    _report_built_in(threads, rounds)
    if importlib.util.find_spec("jax"):
        _report_jax(threads, rounds)


def _report_built_in(threads: int, rounds: int) -> None:
    heading("Time of stock_cell over that of cr.LSTM", "T, B, I, H", *MODES)
    for sizes in [(128, 8, 64, 128), *JAX_SHAPES]:
        case = stock_cell(*sizes)
        layer = cr.LSTM(*sizes[2:])
        layer.load_state_dict(dict(zip(layer.state_dict(), case.learned, strict=True)))
        built_in = case._replace(step=layer, learned=list(layer.parameters()))
        ratios = []
        for mode in MODES:
            ours = runner(_native, case, mode)
            theirs = runner(lambda layer, _, xs: layer(xs)[::-1], built_in, mode)
            with grad_mode(mode):
                check_values("stock_cell", ours, theirs)
            seconds = _times(mode, ours, theirs, threads, rounds)
            ratios.append(f"{seconds[0] / seconds[1]:.2f}")
        row(", ".join(map(str, sizes)), *ratios)


def _report_jax(threads: int, rounds: int) -> None:
    from .jax_peer import layer_norm_lstm_runner

    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    heading("Layer-norm LSTM against jax.lax.scan under jit", "T, B, I, H", *MODES)
    ratios = []
    for sizes in JAX_SHAPES:
        for mode in MODES:
            short, case = layer_norm_lstm(8, *sizes[1:]), layer_norm_lstm(*sizes)
            with grad_mode(mode):
                check_values(
                    "JAX", layer_norm_lstm_runner(short, mode), runner(_native, short, mode)
                )
            contenders = {
                "ours": [Contender(runner(_native, case, mode), threads)],
                "jax": [Contender(layer_norm_lstm_runner(case, mode))],
            }
            with grad_mode(mode):
                seconds = time_in_turn(contenders, rounds)
            ratios.append(seconds["jax"] / seconds["ours"])
        row(", ".join(map(str, sizes)), *(f"{ratio:.2f}x" for ratio in ratios[-2:]))
    print(f"\nAgainst JAX: {summary(ratios)}.")


def _training_peak(name: str, native: bool, threads: int, sizes: dict[str, int]) -> int:
    torch.set_num_threads(threads)
    scan = _native if native else loop
    warm_up, run = (runner(scan, make_case(name, **s), "train") for s in (sizes | {"T": 2}, sizes))
    return peak_growth(warm_up, run)


def _first_calls(name: str, threads: int) -> tuple[float, float]:
    """Of the process, which imports Dynamo; and of a further step."""
    torch.set_num_threads(threads)
    seconds = []
    for case in make_case("advantage", T=2), make_case(name, B=3):
        start = time.perf_counter()
        runner(_native, case, "train")()
        seconds.append(time.perf_counter() - start)
    return seconds[0], seconds[1]


def _fixed_cost(name: str, mode: str, threads: int, rounds: int) -> tuple[float, float]:
    """The time of a call of one step, and that of each step of the loop."""
    case = make_case(name)
    runs = runner(_native, make_case(name, T=1), mode), runner(loop, case, mode)
    ours, theirs = _times(mode, *runs, threads, rounds)
    return ours, theirs / len(tree_leaves(case.xs)[0])


def report_scan_costs(threads: int, rounds: int) -> None:
    heading(
        "Other costs of scan",
        "step",
        "first call, s",
        *(f"one step, {mode}, in steps of the loop" for mode in MODES),
        "peak training memory over the loop's",
    )
    imports = []
    for name in _BY_NAME:
        with_import, first = in_new_process(_first_calls, name, threads)
        imports.append(with_import)
        fixed = [_fixed_cost(name, mode, threads, rounds) for mode in MODES]
        peaks = [in_new_process(_training_peak, name, n, threads, {}) for n in (True, False)]
        costs = (f"{ours / step:.1f} ({ours * 1e6:.0f} us)" for ours, step in fixed)
        row(name, f"{first:.1f}", *costs, f"{peaks[0] / peaks[1]:.2f}")
    print(f"\nThe first call in a process takes {statistics.median(imports):.1f} s.")

    heading("Training with scan at ten times the size", "case", "time", "memory")
    for name in "layer_norm_lstm", "attention_decoder", "crf_partition":
        base = {"T": 100, "B": 64}
        sizes = {"base": base, "steps": base | {"T": 1000}, "batch": base | {"B": 640}}
        runs = {
            label: [Contender(runner(_native, make_case(name, **size), "train"), threads)]
            for label, size in sizes.items()
        }
        seconds = time_in_turn(runs, rounds)
        memory = {
            k: in_new_process(_training_peak, name, True, threads, s) for k, s in sizes.items()
        }
        for label in "steps", "batch":
            row(f"{name}, {label}", *(f"{v[label] / v['base']:.1f}x" for v in (seconds, memory)))
