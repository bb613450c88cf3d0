"""Times the CPU engine beside its peers, after checking their values. Prints Markdown."""

import argparse
import functools
import warnings
from pathlib import Path

from bench.bfloat16 import report_bfloat16
from bench.chart import draw_chart
from bench.cliffs import report_cliffs
from bench.contention import report_contention
from bench.frames import report_frames
from bench.growth import report_memory, report_resets, report_scaling
from bench.options import report_options
from bench.packing import report_packing
from bench.scan import report_library_steps, report_scan, report_scan_costs
from bench.scan_growth import report_scan_growth
from bench.scan_staged import report_scan_staged
from bench.serving import report_frozen, report_stream
from bench.speed import report_speed
from bench.sweep import report_sweep
from bench.switching import report_accelerate, report_cells
from bench.workload import load_workloads

import torch_cudnnrnn as cr

MODES = ["infer", "train", "ragged"]
OTHER_SECTIONS = [
    "packing",
    "memory",
    "scaling",
    "resets",
    "sweep",
    "bfloat16",
    "cliffs",
    "contention",
    "cells",
    "accelerate",
    "scan",
    "scan-libraries",
    "scan-costs",
    "scan-growth",
    "scan-staged",
    "options",
    "frozen",
    "stream",
    "frames",
]


def main() -> None:
    known = [*MODES, *OTHER_SECTIONS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sections",
        nargs="*",
        default=MODES,
        help=f"all, or any of {', '.join(known)} (default: the first three)",
    )
    parser.add_argument("--shapes", nargs="+", default=[], help="names in bench/workloads.json")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument(
        "--rounds", type=int, default=7, help="the fewest turns that each contender gets"
    )
    parser.add_argument("--seed", type=int, default=0, help="chooses the sweep's shapes")
    parser.add_argument(
        "--no-peers", action="store_true", help="leave ONNX Runtime and OpenVINO out"
    )
    parser.add_argument("--chart", type=Path, help="draw the first three sections into this image")
    arguments = parser.parse_args()
    sections = known if arguments.sections == ["all"] else arguments.sections
    if set(sections) - set(known):
        parser.error(f"expected all, or sections from {', '.join(known)}; got {' '.join(sections)}")

    warnings.filterwarnings("ignore", "LSTM with projections")
    print("```text")
    cr.show_config()
    print("```")
    modes = [mode for mode in MODES if mode in sections]
    results = report_speed(
        load_workloads(arguments.shapes),
        modes,
        arguments.threads,
        arguments.rounds,
        not arguments.no_peers,
    )
    if arguments.chart and results:
        draw_chart(results, arguments.chart)
    sweep = functools.partial(report_sweep, seed=arguments.seed)
    reports = [
        report_packing,
        report_memory,
        report_scaling,
        report_resets,
        sweep,
        report_bfloat16,
        report_cliffs,
        report_contention,
        report_cells,
        report_accelerate,
        report_scan,
        report_library_steps,
        report_scan_costs,
        report_scan_growth,
        report_scan_staged,
        report_options,
        functools.partial(report_frozen, load_workloads(arguments.shapes)),
        report_stream,
        report_frames,
    ]
    for section, report in zip(OTHER_SECTIONS, reports, strict=True):
        if section in sections:
            report(arguments.threads, arguments.rounds)  # type: ignore[operator]


if __name__ == "__main__":
    main()
