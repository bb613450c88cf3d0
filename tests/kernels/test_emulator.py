"""The emulator finds each kind of fault, when one is planted in a kernel that scan generated."""

import re

import emulator
import pytest
import torch
from bench.recurrences import layer_norm_lstm

import torch_cudnnrnn as cr


class Planted(emulator.EmulatedGpu):
    def __init__(self, change, limits):
        super().__init__(limits)
        self._change = change

    def function(self, source, name):
        changed = self._change(source)
        assert changed != source
        return super().function(changed, name)


def run_with(change, limits=emulator.ROOMY):
    with emulator.as_gpu(Planted(change, limits)), torch.no_grad():
        cr.scan(*layer_norm_lstm(3, 5, 4, 64)[:3], strict=True)


def replacing(pattern, text, which=0):
    def change(source):
        found = [*re.finditer(pattern, source)][which]
        return source[: found.start()] + found.expand(text) + source[found.end() :]

    return change


BARRIER = r"__syncthreads\(\);"
FAULTS = {
    # This barrier guards words that were written before, or the fault would be an unwritten one.
    "a race in shared memory": replacing(BARRIER, "", 3),
    "a race in global memory": replacing(r"(result0.store\(.*)row \* 64LL", r"\1 0"),
    "an access out of bounds in shared memory": replacing(r"% 64 \+ 192", "% 64 + 193"),
    "an access out of bounds in global memory": replacing(r"n \+ 1 < steps", "n < steps"),
    "a read of an unwritten word in shared memory": replacing(r"< 64\) state0", "< 63) state0"),
    "an output is left unwritten": replacing(r"lane < 64\) result0", "lane < 63) result0"),
    "a divergent barrier": replacing(BARRIER, r"if (lane < 64) \g<0>\nelse \g<0>"),
    "a misaligned access": replacing(r"input<Chunk>\(packed", r"\g<0> + 4"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_it_finds(fault):
    with pytest.raises(emulator.Fault, match=fault):
        run_with(FAULTS[fault])


def test_it_finds_a_shuffle_that_some_lanes_miss():
    with pytest.raises(emulator.Fault, match="a divergent barrier"):
        run_with(replacing(r"\w+ = op::add\(\w+, neighbours", r"if (lane % 2) \g<0>"))


@pytest.mark.parametrize("fault", ["a race", "a read of an unwritten word"])
def test_it_watches_scratch_in_global_memory_too(fault):
    (change,) = [FAULTS[name] for name in FAULTS if name == f"{fault} in shared memory"]
    with pytest.raises(emulator.Fault, match=f"{fault} in global memory"):
        run_with(change, emulator.ROOMY._replace(shared_bytes=0))


@pytest.mark.slow
@pytest.mark.parametrize("which", range(8))
def test_no_barrier_can_go_unnoticed(which):
    with pytest.raises(emulator.Fault, match=r"a race|an unwritten word"):
        run_with(replacing(BARRIER, "", which))


@pytest.mark.parametrize("change", [replacing(r" \+ n % 2 \* \d+", ""), replacing(BARRIER, "", -1)])
def test_it_finds_a_race_between_one_step_or_row_and_the_next(change):
    weight, init, xs = torch.randn(64, 64), torch.randn(20, 64), torch.randn(3, 20, 64)
    with (
        emulator.as_gpu(Planted(change, emulator.ROOMY)),
        pytest.raises(emulator.Fault, match="race"),
    ):
        cr.scan(lambda h, x: (h + h.flip(1) * weight[0], h), init, xs)


def test_a_harmless_change_passes():
    run_with(replacing(BARRIER, r"\g<0> \g<0>"))
