"""What torch's staged operations cost the host, which on a GPU is all that a small step costs."""

from unittest import mock

import torch_cudnnrnn as cr
from torch_cudnnrnn._scan.targets.choice import TARGETS

from .recurrences import CASES, loop
from .scan import MODES, make_case, runner
from .timing import Contender, heading, row, summary, time_in_turn
from .workload import check_values, grad_mode


def _ratio(name: str, steps: int, mode: str, rounds: int) -> float:
    """The tensors are so small that their arithmetic takes no time."""
    case, short = make_case(name, steps, 2, 3, 4), make_case(name, 4)
    runs = {"ours": runner(cr.scan, case, mode), "loop": runner(loop, case, mode)}
    with grad_mode(mode):
        check_values(name, runner(cr.scan, short, mode), runner(loop, short, mode))
        seconds = time_in_turn({key: [Contender(run, 1)] for key, run in runs.items()}, rounds)
    return seconds["loop"] / seconds["ours"]


def report_scan_staged(threads: int, rounds: int) -> None:
    heading("scan as torch's operations, against the Python loop", "steps", *MODES)
    with mock.patch.dict(TARGETS, clear=True):  # The CPU then takes the path of other devices.
        for steps in 8, 32, 128, 512:
            ratios = [[_ratio(c.__name__, steps, mode, rounds) for c in CASES] for mode in MODES]
            row(steps, *map(summary, ratios))
