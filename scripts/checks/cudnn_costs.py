"""Counts what each kind of call asks of a GPU, on the stand-in with its arithmetic switched off.

All tensors are then in host memory, so int32 lengths and boolean resets play the device's.
"""

import copy
import math
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import stand_in
import torch
from bench.timing import heading, row
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

import torch_cudnnrnn as cr
from torch_cudnnrnn._cudnn import race, runtime

STEPS, BATCH, WIDTH = 32, 8, 16
Run = Callable[[], object]

_ELEMENT_BYTES = {"float": 4, "c10::Half": 2, "c10::BFloat16": 2, "bool": 1, "unsigned char": 1}
_NO_KERNEL = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_"),
    *("as_strided", "view", "reshape", "flatten", "slice", "select", "unsqueeze", "expand"),
    *(
        "detach",
        "alias",
        "to",
        "split_with_sizes",
        "split",
        "resolve_conj",
        "resolve_neg",
        "lift_fresh",
    ),
}
_MAKES_A_COPY = ("index_select", "cat", "where")


class Cost(NamedTuple):
    cudnn_calls: int
    other_operations: int
    bytes_copied: int
    waits: int
    plans: int


def _call(
    layer: Any, training: bool, steps: int = STEPS, keywords: Callable[[], dict[str, Any]] = dict
) -> Run:
    x, grad = torch.randn(steps, BATCH, WIDTH), torch.randn(steps, BATCH, WIDTH)
    hx = (torch.randn(2, BATCH, WIDTH), torch.randn(2, BATCH, WIDTH))
    leaves = list(layer.parameters())

    def run() -> object:
        with torch.set_grad_enabled(training):
            output = layer(x, hx, **keywords())[0]
        return training and torch.autograd.grad(output, leaves, grad.to(output.dtype))

    return run


def _layer(**options: Any) -> Any:
    """It gets to the device as a `.cuda()` layer does."""
    return cr.LSTM(WIDTH, WIDTH, 2, **options, dtype=torch.float64).to(torch.float32)


def _under_autocast(run: Run) -> Run:
    return torch.autocast("cpu", torch.bfloat16)(run)  # type: ignore[no-any-return]


def _new_each_time(**values: Tensor) -> Callable[[], dict[str, Any]]:
    def keywords() -> dict[str, Any]:
        stand_in.forget_plans()  # The call then costs what one with new values would.
        return values

    return keywords


def kinds() -> dict[str, Callable[[], Run]]:
    lengths = torch.arange(BATCH) * 4 + 1
    resets = (torch.arange(STEPS)[:, None] + torch.arange(BATCH)) % 11 == 0
    on_host, on_device = _new_each_time(lengths=lengths), _new_each_time(lengths=lengths.int())
    return {
        "Inference": lambda: _call(_layer(), False),
        "Training": lambda: _call(_layer(), True),
        "Training, `bias=False`": lambda: _call(_layer(bias=False), True),
        "Training, a deep copy": lambda: _call(copy.deepcopy(_layer()), True),
        "Training, autocast": lambda: _under_autocast(_call(_layer(), True)),
        "Training, compiled": lambda: _call(torch.compile(_layer(), backend="aot_eager"), True),
        "Training, dropout": lambda: _call(_layer(dropout=0.5), True),
        "Inference, dropout": lambda: _call(_layer(dropout=0.5).eval(), False),
        "Training, `cell_clip`": lambda: _call(_layer(cell_clip=9), True),
        "Training, `lengths`, packed": lambda: _call(
            _layer(algorithm="standard"), True, keywords=on_host
        ),
        "Training, `lengths`, padded": lambda: _call(_layer(), True, keywords=on_host),
        "Training, dropout, `lengths` on the device": lambda: _call(
            _layer(dropout=0.5), True, keywords=on_device
        ),
        "Training, `resets`, padded": lambda: _call(
            _layer(), True, keywords=_new_each_time(resets=resets.long())
        ),
        "One step, `resets` on the device": lambda: _call(
            _layer(), False, 1, _new_each_time(resets=resets[:1])
        ),
    }


class _Transfers:
    """Takes the place of the runtime's, and keeps count."""

    def __init__(self) -> None:
        self.waits = 0
        self.uploaded: list[int] = []

    def wait_for(self, device: torch.device) -> None:
        self.waits += 1

    def download(self, tensor: Tensor) -> Tensor:
        self.waits += 1
        return torch.from_numpy(tensor.numpy().astype("int64"))

    def upload(self, tensor: Tensor, device: torch.device) -> Tensor:
        self.uploaded.append(tensor.nbytes)
        return tensor


class _Event(NamedTuple):
    name: str
    start: int
    end: int
    shapes: list[list[int]]
    dtypes: list[str]

    def holds(self, other: "_Event") -> bool:
        return other is not self and self.start <= other.start and other.end <= self.end

    def bytes_of(self, argument: int) -> int:
        return torch.Size(self.shapes[argument]).numel() * _ELEMENT_BYTES[self.dtypes[argument]]


def _operations(run: Run) -> tuple[list[_Event], list[tuple[int, int]]]:
    """Torch's operators that touch the device's tensors, and the time and size of allocations."""
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True, profile_memory=True) as p:
        run()
    found = p.profiler.kineto_results.events()  # type: ignore[union-attr]
    events = [
        _Event(e.name().removeprefix("aten::"), e.start_ns(), e.end_ns(), e.shapes(), e.dtypes())
        for e in found
        if e.name().startswith("aten::")
    ]
    on_device = [
        e
        for e in events
        if e.name not in _NO_KERNEL and e.dtypes and e.dtypes[0] in (*_ELEMENT_BYTES, "TensorList")
    ]
    return on_device, [(e.start_ns(), e.nbytes()) for e in found if e.name() == "[memory]"]


def _bytes_copied(event: _Event, events: list[_Event], allocations: list[tuple[int, int]]) -> int:
    if event.name == "index_select":
        rows, others = event.shapes[2][0], event.bytes_of(0) // event.shapes[0][0]
        return rows * others
    if event.name in _MAKES_A_COPY:
        made = [size for at, size in allocations if event.start <= at <= event.end]
        return event.bytes_of(2) if event.name == "where" else max(made)
    if event.name == "index_copy_":
        return event.bytes_of(3)
    return sum(
        e.bytes_of(0) for e in events if e.name == "copy_" and (e is event or event.holds(e))
    )


def measure(make: Callable[[], Run], timed_runs: int = 0) -> tuple[Cost, float]:
    """The counts for one call after a warm-up, and the median microseconds of further ones."""
    transfers = _Transfers()
    counting = {name: getattr(transfers, name) for name in ("wait_for", "download", "upload")}
    with (
        mock.patch.multiple(runtime, **counting),
        stand_in.as_if_on_device(torch.int32, torch.bool),
    ):
        stand_in.set(no_arithmetic=0)
        run = make()
        run()
        stand_in.set(no_arithmetic=1)
        stand_in.reset_counters()
        transfers.waits, transfers.uploaded = 0, []
        stand_in.forget_plans()
        events, allocations = _operations(run)
        outermost = [e for e in events if not any(other.holds(e) for other in events)]
        calls = ("training_forwards", "inference_forwards", "backward_data_calls")
        reads = sum(e.name == "_local_scalar_dense" for e in events)
        uploaded = transfers.uploaded
        cost = Cost(
            sum(map(stand_in.get, (*calls, "backward_weights_calls"))),
            len(outermost) + len(uploaded),
            sum(_bytes_copied(e, events, allocations) for e in outermost) + sum(uploaded),
            transfers.waits + reads,
            stand_in.plans_made(),
        )
        times = []
        for _ in range(timed_runs):
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
    return cost, statistics.median(times or [0]) * 1e6


def main() -> None:
    torch.set_num_threads(1)
    cr.show_config()
    columns = ("cuDNN calls", "Other operations", "Bytes copied", "Waits", "Plans", "Host µs")
    # A race would change the way in the middle of the timing.
    with stand_in.installed(), mock.patch.object(race, "CALLS_BEFORE_ROUND", (math.inf,) * 2):
        rounds = [{name: measure(make, 100) for name, make in kinds().items()} for _ in range(15)]
    heading("On the stand-in, not a GPU", "Call", *columns)
    for name, (cost, _) in rounds[0].items():
        row(name, *cost, round(min(found[name][1] for found in rounds)))


if __name__ == "__main__":
    main()
