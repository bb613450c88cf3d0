"""The benchmark's recurrences, at sizes where steps, batch and units could be confused."""

import pytest
import torch
from bench import library_recurrences
from bench.recurrences import CASES, loop
from scan_oracle import Launches, check, loss_of, tensors_in, without_interpreter

import torch_cudnnrnn as cr
from torch_cudnnrnn._scan.call import ScanCall
from torch_cudnnrnn._scan.explain import prepared
from torch_cudnnrnn._scan.runtime.planned import run_planned

every_sample = pytest.mark.parametrize("make", CASES, ids=lambda make: make.__name__)


@every_sample
@pytest.mark.parametrize("sizes", [(4, 4, 4, 4), (3, 1, 5, 20)])
def test_native(make, sizes):
    case = make(*sizes)
    check(*case)
    lengths = torch.tensor([2, 0, 4, 3])[: sizes[1]]
    check(*case, lengths=lengths, resets=torch.rand(sizes[:2]) < 0.3, reverse=True)


@pytest.mark.parametrize(
    "make",
    [*library_recurrences.CASES, library_recurrences.gated_delta_rule],
    ids=lambda make: make.__name__,
)
@pytest.mark.slow
@pytest.mark.interpreter  # check-kernels takes these on the emulator, where they are slow.
def test_steps_as_libraries_write_them(make):
    case = make(5, 3, 4, 6)
    check(*case)
    check(*case, lengths=torch.tensor([2, 0, 5]), reverse=True)


@every_sample
@pytest.mark.slow
def test_staged_in_torch_launches_no_more_than_the_loop(make):
    case = make(24, 3, 5, 8)
    with without_interpreter():
        assert cr.explain(*case[:3]).startswith("Staged as torch operations")
        check(*case)
        # Under the counting mode, scan itself would take the loop.
        job = prepared(ScanCall(*case[:3]))
    counts = []
    for run in lambda: run_planned(*job), lambda: loop(*case[:3]):
        with Launches() as launches:
            loss = loss_of(tensors_in(run()))
            if case.learned:
                torch.autograd.grad(loss, case.learned)
        counts.append(launches.count)
    assert counts[0] <= counts[1]
