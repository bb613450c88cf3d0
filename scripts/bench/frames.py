"""One frame of a custom cell: frozen, beside the bare cell and ONNX Runtime; and whole sequences
of an exported scan."""

import io
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import torch_cudnnrnn as cr

from .peers import ONNX_RUNTIME, installed_peers, onnx_runtime_model
from .recurrences import Case, loop
from .scan import make_case
from .timing import Contender, heading, row, summary, time_in_turn
from .workload import check_values, grad_mode

_CELLS = [
    ("layer_norm_lstm", 64, 128),
    ("layer_norm_lstm", 256, 256),
    ("dreamer_gru", 256, 256),
    ("reset_before_gru", 40, 96),
    ("scalar_lstm", 64, 128),
    ("liquid_time_constant", 8, 16),
]
_SEQUENCE_STEPS = 100


class Cell(nn.Module):
    """A sample step as a cell, which returns (output, state)."""

    def __init__(self, case: Case) -> None:
        super().__init__()
        held = [cell.cell_contents for cell in case.step.__closure__]
        self.step, self.parts = (
            case.step,
            nn.ModuleList(m for m in held if isinstance(m, nn.Module)),
        )
        self.weights = nn.ParameterList(p for p in held if isinstance(p, nn.Parameter))

    def forward(self, x: Any, state: Any) -> Any:
        state, y = self.step(state, x)
        return y, state


def _on_onnx_runtime(module: nn.Module, given: Any, threads: int, dynamo: bool) -> list[Contender]:
    if ONNX_RUNTIME not in installed_peers():
        return []
    file: Any = None if dynamo else io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(module, given, file, dynamo=dynamo, verbose=False)
    model = program.model_proto.SerializeToString() if program else file.getvalue()
    arrays = [tensor.numpy() for tensor in tree_leaves(given)]
    sessions = [onnx_runtime_model(model, count) for count in {1, threads}]
    return [Contender(lambda run=run: run(arrays)) for run in sessions]  # type: ignore[misc]


def _calling(module: Any, *given: Any) -> Callable[[], Any]:
    return lambda: module(*given)


def _times(contenders: dict[str, list[Contender]], rounds: int) -> dict[str, float]:
    def first_step(contender: Contender) -> Callable[[], Any]:
        return lambda: [torch.as_tensor(tree_leaves(contender.run())[0]).flatten()[:8]]

    contenders = {name: variants for name, variants in contenders.items() if variants}
    with grad_mode("infer"):
        exact = first_step(next(iter(contenders.values()))[0])
        for name, variants in contenders.items():
            check_values(name, first_step(variants[0]), exact, 0.05 if "int8" in name else 1e-4)
        return time_in_turn(contenders, rounds)


def report_frames(threads: int, rounds: int) -> None:
    names = "bare", "Recurrent", ONNX_RUNTIME, "frozen", "frozen int8"
    heading(
        "One frame of a custom cell, in microseconds", "cell", *names, "vs bare", "vs ONNX Runtime"
    )
    ratios: dict[str, list[float]] = {"bare": [], ONNX_RUNTIME: []}
    for name, features, units in _CELLS:
        case = make_case(name, 1, 1, features, units)
        cell = Cell(case).eval()
        layer, frame = cr.Recurrent(cell), (case.xs[0], case.init)
        runs = {"Recurrent": layer, "frozen": cr.freeze(layer)}
        runs["frozen int8"] = cr.freeze(layer, precision="int8")
        seconds = _times(
            {
                "bare": [Contender(_calling(cell, *frame), count) for count in {1, threads}],
                ONNX_RUNTIME: _on_onnx_runtime(cell, frame, threads, dynamo=False),
                **{
                    k: [Contender(_calling(m, case.xs, case.init), threads)]
                    for k, m in runs.items()
                },
            },
            rounds,
        )
        found = {peer: seconds[peer] / seconds["frozen"] for peer in ratios if peer in seconds}
        for peer, ratio in found.items():
            ratios[peer].append(ratio)
        times = [f"{seconds[key] * 1e6:.0f}" if key in seconds else "" for key in names]
        row(f"{name}({features}, {units})", *times, *[f"{ratio:.2f}x" for ratio in found.values()])
    print()
    for peer in filter(ratios.get, ratios):
        print(f"Frozen against {peer}: {summary(ratios[peer])}.")
    _report_sequences(threads, rounds)


def _report_sequences(threads: int, rounds: int) -> None:
    names = "the loop", "torch.export", "Scan on ONNX Runtime", "frozen"
    heading(f"{_SEQUENCE_STEPS} steps of one sequence, in milliseconds", "cell", *names)
    for name, features, units in _CELLS[:3]:
        case = make_case(name, _SEQUENCE_STEPS, 1, features, units)
        layer, given = cr.Recurrent(Cell(case)).eval(), (case.xs, case.init)
        with torch.no_grad():
            exported = torch.export.export(layer, given).module()
            on_runtime = _on_onnx_runtime(layer, given, threads, dynamo=True)
        contenders = [
            [Contender(lambda case=case: loop(*case[:3])[1])],  # type: ignore[misc]
            [Contender(_calling(exported, *given))],
            on_runtime,
            [Contender(_calling(cr.freeze(layer), *given), threads)],
        ]
        seconds = _times(dict(zip(names, contenders, strict=True)), rounds)
        times = [f"{seconds[key] * 1e3:.3g}" if key in seconds else "" for key in names]
        row(f"{name}({features}, {units})", *times)
