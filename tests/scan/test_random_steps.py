import contextlib

import pytest
import torch
from cases import threaded
from hypothesis import given
from hypothesis import strategies as st
from random_steps import MOVES, ROUGH_MOVES, draw_options, fewer, integers, random_recurrence
from scan_oracle import check, tensors_in, without_interpreter

import torch_cudnnrnn as cr
from torch_cudnnrnn._core.native import ops

SEEDS = st.integers(0, 2**31)
PROGRAMS = st.lists(st.sampled_from(MOVES), min_size=2, max_size=9)
# Threads, the size of a team, and the rows of a tile and steps of a block.
DIVISIONS = st.tuples(st.integers(1, 4), st.integers(0, 3), st.integers(1, 7))


@fewer(3)
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float64, 1e-9), pytest.param(torch.float32, 2e-3, marks=pytest.mark.slow)],
)
@given(SEEDS, PROGRAMS, st.integers(1, 5), st.sampled_from([1, 2, 3, 4, 9, 17, 40]), DIVISIONS)
@pytest.mark.interpreter
def test_values_and_gradients_on_every_instruction_set(
    dtype, tolerance, seed, moves, steps, batch, division
):
    torch.set_default_dtype(dtype)
    problem = random_recurrence(seed, moves, steps, batch)
    before = ops.cpu_targets(None)[0]
    try:
        for name in ops.cpu_targets(None)[1:]:
            ops.cpu_targets(name)
            with threaded(*division):
                check(*problem, tolerance=tolerance, **draw_options(seed, steps, batch))
    finally:
        ops.cpu_targets(before)


@pytest.mark.slow
@fewer(6)
@given(SEEDS, PROGRAMS, st.integers(1, 5), st.integers(1, 4))
def test_staged_in_torch(seed, moves, steps, batch):
    with without_interpreter():
        check(*random_recurrence(seed, moves, steps, batch), **draw_options(seed, steps, batch))


@fewer(5)
@given(SEEDS, PROGRAMS, st.integers(1, 5), st.sampled_from([1, 3, 17]), st.randoms())
def test_integers_half_precision_and_noise(seed, moves, steps, batch, order):
    """The loop is given the noise that scan drew."""
    moves = [*moves[:5], integers, *ROUGH_MOVES]
    order.shuffle(moves)
    step, init, xs, learned = random_recurrence(seed, moves, steps, batch)
    options = draw_options(seed, steps, batch)
    with without_interpreter() if seed % 4 == 3 else contextlib.nullcontext():
        found = cr.scan(step, init, xs, strict=True, **options)
    check(step, init, [*xs, *found[1][1]], learned, scan=lambda *_, **__: found, **options)


@pytest.mark.slow
@fewer(6)
@given(SEEDS, PROGRAMS, st.integers(1, 3))
def test_gradcheck(seed, moves, batch):
    step, init, xs, learned = random_recurrence(seed, moves, 3, batch, detach=False)
    options = draw_options(seed, 3, batch)

    def run(*_):
        return tensors_in(cr.scan(step, init, xs, strict=True, **options))

    if learned:
        assert torch.autograd.gradcheck(run, learned, fast_mode=True, check_undefined_grad=False)
