"""The layers' speed against torch.nn's on the same device. Each ratio is the peer's time over ours.

"At first" is before any race, and "raced" after the last.
"""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import stand_in
import torch
from bench.workload import Run, Workload, check_values, load_workloads
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence

import torch_cudnnrnn as cr
from torch_cudnnrnn._cudnn import race

from . import Entries, attempt
from .kernels import with_kernels
from .timing import microseconds, with_summaries

_STACK = Workload("stack", "LSTM", 70, 40, 650, 650, layers=3, modes=["train"])
_SMALL = 128  # units
_CYCLE = 10  # of different inputs, which is more than there are plans kept
_RESET_RATE = 0.02
_TARGETS = {"torch.nn": (0.95, 0.95), "torch.nn, small": (3.0, 3.0), "plain, small": (0.5, 0.5)}
Measure = Callable[[Workload, str], dict[str, Any]]


def _entries(measure: Measure, device: str, cases: Sequence[tuple[Workload, str]]) -> Entries:
    def run(workload: Workload, mode: str, autocast: bool) -> dict[str, Any]:
        if device != "cuda":
            sizes = {"steps": min(workload.steps, 32), "batch": 2, "input": 4, "hidden": 4}
            workload = dataclasses.replace(workload, **sizes)  # type: ignore[arg-type]
        # Torch.nn would cast its weights only once, where a model casts them at every step.
        casting = torch.autocast(device, torch.float16, autocast, cache_enabled=False)
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]  # It may lack float16.
        with torch.set_grad_enabled(mode != "infer"), casting, _racing(False):
            return measure(dataclasses.replace(workload, device=device), mode)

    found = (
        (
            f"{workload.name}, {mode}{', autocast' * autocast}",
            attempt(run, workload, mode, autocast),
        )
        for autocast in (False, True)
        for workload, mode in cases
    )
    return with_summaries(found, _TARGETS)


@contextlib.contextmanager
def _racing(at_once: bool) -> Iterator[None]:
    stand_in.forget_algorithms()
    calls = (1, 2) if at_once else (math.inf,) * 2
    with mock.patch.multiple(race, CALLS_BEFORE_ROUND=calls, _QUIET_FOR=0):
        yield


def _ratios(times: dict[str, float], peer: str, target: str | None = None) -> dict[str, Any]:
    ratios = {
        (target or peer) + name.removeprefix("ours"): round(times[peer] / time, 2)
        for name, time in times.items()
        if name.startswith("ours")
    }
    return {"microseconds": times, "ratios": ratios}


def _cases(*modes: str) -> list[tuple[Workload, str]]:
    return [(w, mode) for w in load_workloads() for mode in w.modes if mode in modes]


def _plain(workload: Workload, mode: str) -> dict[str, Any]:
    runs = {"ours": workload.runner(workload.layer(cr), mode)}
    if not workload.dropout:  # On a GPU the two draw different masks.
        # Torch.nn's own float16 is wrong at some sizes.
        exact = dataclasses.replace(workload, dtype="float64")
        check_values(workload.name, runs["ours"], exact.runner(exact.layer(nn), mode), 0.02)
    runs["torch.nn"] = workload.runner(workload.layer(nn), mode)
    return _ratios(microseconds(runs, workload.device), "torch.nn")


def at_first(device: str) -> Entries:
    stacks = [_STACK, *load_workloads(["deepar"])]
    dropping = [dataclasses.replace(w, name=f"{w.name}, dropout", dropout=0.3) for w in stacks]
    cases = [(w, mode) for w in dropping for mode in ("infer", "train")]
    return _entries(
        _plain, device, [*_cases("infer", "train", "ragged"), (_STACK, "train"), *cases]
    )


def raced(device: str) -> Entries:
    def measure(workload: Workload, mode: str) -> dict[str, Any]:
        with _racing(True):
            return _plain(workload, mode)

    # The others have the fastest algorithm from the start.
    large = [case for case in _cases("infer", "train", "ragged") if case[0].hidden > _SMALL]
    return _entries(measure, device, large)


def _training(layer: nn.Module, outputs: Sequence[Callable[[], torch.Tensor]]) -> Run:
    """Each call takes the next of the forward passes."""
    weights, turns = list(layer.parameters()), itertools.cycle(outputs)
    return lambda: torch.autograd.grad(output := next(turns)(), weights, output.detach())


def _with_and_without_kernels(runs: dict[str, Run], device: str, cycle: int) -> dict[str, float]:
    times = microseconds(runs, device, cycle)
    with with_kernels(device):
        return times | microseconds({"ours, kernels on": runs["ours"]}, device, cycle)


def _stretches(x: torch.Tensor, resets: torch.Tensor) -> Any:
    """Torch.nn has no resets, so it gets the stretches ready packed, and pays nothing for that."""
    cuts = [(resets[1:, i].nonzero()[:, 0] + 1).tolist() for i in range(x.shape[1])]
    pieces = [piece for i, at in enumerate(cuts) for piece in x[:, i].tensor_split(at)]
    return pack_sequence(pieces, enforce_sorted=False)


def _ragged(workload: Workload, form: str) -> dict[str, Any]:
    ours, theirs, x = workload.layer(cr), workload.layer(nn), workload.sequence(workload.input)
    steps, batch = x.shape[:2]

    def pair() -> tuple[Callable[[], torch.Tensor], Callable[[], torch.Tensor]]:
        if form == "resets":
            resets = torch.rand(steps, batch) < _RESET_RATE
            packed = _stretches(x, resets)
            return lambda: ours(x, resets=resets)[0], lambda: theirs(packed)[0].data
        lengths = torch.randint(max(1, steps // 4), steps + 1, (batch,))
        return (
            lambda: ours(x, lengths=lengths)[0],
            lambda: pad_packed_sequence(theirs(pack_padded_sequence(x, lengths, False, False))[0])[
                0
            ],
        )

    mine, peers = zip(*[pair() for _ in range(_CYCLE)], strict=True)
    runs = {"ours": _training(ours, mine), "torch.nn": _training(theirs, peers)}
    times = _with_and_without_kernels(runs, workload.device, _CYCLE)
    return _ratios(times, "torch.nn", "torch.nn" + ", small" * (workload.hidden <= _SMALL))


def ragged(device: str) -> Entries:
    """It trains, with other lengths or resets at every call."""
    cases = [(w, form) for w, _ in _cases("ragged") for form in ("lengths", "resets")]
    return _entries(_ragged, device, cases)


def _varying(workload: Workload, mode: str) -> dict[str, Any]:
    x, runs = workload.sequence(workload.input), {}
    sizes = [torch.randint(n // 2 + 1, n + 1, (_CYCLE,)).tolist() for n in x.shape[:2]]
    inputs = [x[:steps, :batch].contiguous() for steps, batch in zip(*sizes, strict=True)]
    for name, layer in ("ours", workload.layer(cr)), ("torch.nn", workload.layer(nn)):
        runs[name] = _training(layer, [lambda x=x, m=layer: m(x)[0] for x in inputs])  # type: ignore[misc]
    return _ratios(microseconds(runs, workload.device, _CYCLE), "torch.nn")


def varying_batches(device: str) -> Entries:
    return _entries(_varying, device, [(w, "train") for w, _ in _cases("ragged")])


def _option(workload: Workload, option: str) -> dict[str, Any]:
    value = {"layer_norm": True, "recurrent_dropout": 0.2, "cell_clip": 3.0}[option]
    layers = {"ours": workload.layer(cr, **{option: value}), "plain": workload.layer(cr)}
    x = workload.sequence(workload.input)
    runs = {name: _training(m, [lambda m=m: m(x)[0]]) for name, m in layers.items()}  # type: ignore[misc]
    return _ratios(_with_and_without_kernels(runs, workload.device, 1), "plain", "plain, small")


def options(device: str) -> Entries:
    """It trains, against our own layer without the option."""
    small = load_workloads(["deepar", "dprnn", "small-sensor-gru"])
    cases = [(workload, "layer_norm") for workload in small]
    return _entries(
        _option, device, [*cases, (small[0], "recurrent_dropout"), (small[0], "cell_clip")]
    )
