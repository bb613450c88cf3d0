"""Programs have real integers, and a text."""

import textwrap

import pytest
import torch
from scan_oracle import check, learn

import torch_cudnnrnn as cr
from torch_cudnnrnn._scan.call import ScanCall
from torch_cudnnrnn._scan.explain import programs

INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]


def exactly(step, init, xs):
    check(step, init, xs, tolerance=0)


@pytest.mark.parametrize("real", [torch.float32, torch.float64])
def test_nanosecond_timestamps_are_native_and_exact(isa, real):
    def step(state, x):
        (last, h), (now, value) = state, x
        gap = now - last
        return (now, h * (gap % 7 == 0) + value * gap), (gap, now // 1000)

    times = 1_798_500_000_123_456_789 + torch.randint(1, 15, (20, 3, 1)).cumsum(0)
    values = torch.randint(9, (20, 3, 5)).to(real)
    exactly(step, (times[0] - 1, torch.zeros(3, 5, dtype=real)), (times, values))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_and_round_as_torchs(isa, dtype):
    limits = torch.iinfo(dtype)

    def step(n, x):
        divisor = (x & 15) + 1
        divisor = torch.where(x > n, divisor, -divisor) if limits.min else divisor
        results = [n + x, n - x, n * x, -n, n.abs(), ~n, n ^ x, n | x, n // divisor, n % divisor]
        results += [n.fmod(divisor), torch.div(n, divisor, rounding_mode="trunc"), n.sign()]
        results += [n.maximum(x), n.clamp(3, 90), n.cumsum(1, dtype=dtype), n.amax(1, True), n**2]
        mixed = n * 31 + (n < x)
        for result in results:
            mixed = mixed * 3 + result
        return mixed, (results, n.sum(1), n.argmax(1), n.to(torch.int8), n.double())

    xs = torch.randint(limits.min, limits.max, (12, 4, 9), dtype=dtype)
    xs[0, 0, :3] = torch.tensor([limits.min, limits.max, 0], dtype=dtype)
    exactly(step, xs[0].flip(1), xs)


def test_a_generator_of_64_bits():
    def step(n, x):
        n = n * 6364136223846793005 + 1442695040888963407 + x
        return n, n

    exactly(step, torch.arange(3), torch.zeros(50, 3, dtype=torch.int64))


def test_a_count_in_float32_company_passes_its_last_exact_integer():
    def step(state, x):
        return (state[0] + 1, state[1] + x), state[0]

    exactly(step, (torch.full((2,), 2**24 - 2), torch.zeros(2).float()), torch.ones(9, 2).float())


def test_division_by_zero_raises_as_in_the_loop():
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        divisors = torch.tensor([3, 2, 1, 1, 0, 5])[:, None]
        cr.scan(lambda n, x: (n // x + 7, n), torch.tensor([100]), divisors)


@pytest.mark.interpreter
def test_the_text_of_a_program():
    weight = learn(4, 4)

    def step(state, x):
        h, count = state
        h = torch.tanh(h @ weight + x)
        return (h, count + (h > 0).sum(1)), h

    init = torch.zeros(3, 4), torch.zeros(3, dtype=torch.int64)
    forward, backward = programs(ScanCall(step, init, torch.randn(5, 3, 4)))
    assert {"state1: int64[]", "fixed0: float64[4, 4]", "t3: bool[1, 4]"} < {*forward.splitlines()}
    assert forward[forward.index("cycle:") :] == textwrap.dedent("""\
        cycle:
          t0[k] = contract.float64(state0[l], fixed0[k + 4*l]) for k < 4, l < 4
          t1[j] = add.float64(t0[j], stream0[4*row + j]) for j < 4
          t2[j] = tanh.float64(t1[j]) for j < 4
          t3[j] = lt.float64(0.0, t2[j]) for j < 4
          t4[j] = convert.int64(t3[j]) for j < 4
          t5[0] = sum.int64(t4[j]) for j < 4
          t6[0] = add.int64(state1[0], t5[0])
          next_state0[j] = copy.float64(t2[j]) for j < 4
          next_state1[0] = copy.int64(t6[0])
        after:
          reserve0[4*row + j] = copy.float64(state0[j]) for j < 4
          result0[4*row + j] = copy.float64(t2[j]) for j < 4""")
    assert backward.endswith(
        "total0[4*j + k] += contract.float64(stream2[4*row + j], t1[k]) for j < 4, k < 4"
    )
