"""How much training slows down when there are more threads than cores."""

import multiprocessing
import os
import statistics
import time
from typing import Any

import torch

import torch_cudnnrnn as cr

from .timing import heading, row
from .workload import load_workloads

_SHAPES = ["deepfilternet", "recurrent-ppo", "deepar"]
_SECONDS = 1.0


def _serve(connection: Any) -> None:
    """Times what it is sent; a mean, since stalls are the point."""
    while request := connection.recv():
        workload, ours, threads = request
        torch.set_num_threads(threads)
        run = workload.runner(workload.layer(cr if ours else torch.nn), "train")
        run()
        connection.send(None)
        connection.recv()
        calls, start = 0, time.perf_counter()
        while time.perf_counter() - start < _SECONDS:
            run()
            calls += 1
        connection.send((time.perf_counter() - start) / calls)


def _side_by_side(connections: list[Any], request: Any) -> float:
    for message in (request, "start"):
        for connection in connections:
            connection.send(message)
        answers = [connection.recv() for connection in connections]
    return float(statistics.mean(answers))


def report_contention(threads: int, rounds: int) -> None:
    context, crowd = multiprocessing.get_context("spawn"), 4 * (os.cpu_count() or 1)
    # The crowded process is a third, since OpenMP spins less ever after it has been crowded.
    pipes = [context.Pipe() for _ in range(3)]
    for _, theirs in pipes:
        context.Process(target=_serve, args=(theirs,), daemon=True).start()
    first, second, third = (ours for ours, _ in pipes)
    conditions = [([first], threads), ([third], crowd), ([first, second], threads)]

    columns = [
        f"{c}, {who}" for c in (f"{crowd} threads", "two processes") for who in ("ours", "torch.nn")
    ]
    heading(f"Slow-down against one process on {threads} threads", "shape", *columns)
    for workload in load_workloads(_SHAPES):
        samples = [
            [
                _side_by_side(on, (workload, ours, count))
                for on, count in conditions
                for ours in (True, False)
            ]
            for _ in range(min(rounds, 3))
        ]
        seconds = [statistics.median(column) for column in zip(*samples, strict=True)]
        row(workload.name, *(f"{s / seconds[i % 2]:.1f}x" for i, s in enumerate(seconds[2:])))
    for connection in (first, second, third):
        connection.send(None)
