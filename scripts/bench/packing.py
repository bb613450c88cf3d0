"""Where the time goes when ragged batches are trained through torch's packing functions."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import torch_cudnnrnn as cr

from .timing import Contender, heading, row, time_in_turn
from .workload import Workload, check_values, load_workloads

_WAYS = ("padded", "lengths=", "already packed", "pack, layer, pad", "pack and pad alone")


def _ways(workload: Workload) -> list[Callable[[], Any]]:
    layer, lengths = workload.layer(cr), workload.ragged_lengths()
    x = workload.sequence(workload.input).requires_grad_()
    grad = workload.sequence((1 + workload.bidirectional) * workload.hidden)
    leaves = [x, *layer.parameters()]
    packed_output = pack_padded_sequence(grad, lengths).data.requires_grad_()

    def with_packing() -> Any:
        output = pad_packed_sequence(layer(pack_padded_sequence(x, lengths))[0])[0]
        return torch.autograd.grad(output, leaves, grad)

    def packing_alone() -> Any:
        packed = pack_padded_sequence(x, lengths)
        output = pad_packed_sequence(PackedSequence(packed_output, packed.batch_sizes))[0]
        return torch.autograd.grad(
            [packed.data, output], [x, packed_output], [packed.data.detach(), grad]
        )

    return [
        lambda: torch.autograd.grad(layer(x)[0], leaves, grad),
        lambda: torch.autograd.grad(layer(x, lengths=lengths)[0], leaves, grad),
        workload.runner(layer, "ragged"),
        with_packing,
        packing_alone,
    ]


def report_packing(threads: int, rounds: int) -> None:
    heading("Our training time on ragged batches, in milliseconds", "shape", *_WAYS)
    for workload in load_workloads():
        if "ragged" not in workload.modes:
            continue
        runs = dict(zip(_WAYS, _ways(workload), strict=True))
        check_values(workload.name, runs["lengths="], runs["pack, layer, pad"])
        seconds = time_in_turn(
            {way: [Contender(run, threads)] for way, run in runs.items()}, rounds
        )
        row(workload.name, *(f"{seconds[way] * 1e3:.3g}" for way in _WAYS))
