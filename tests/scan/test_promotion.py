"""An input of one number for each step takes part in torch's type promotion as a number does."""

import contextlib
import itertools

import pytest
import torch
from scan_oracle import loop, without_interpreter

import torch_cudnnrnn as cr

FUNCTIONS = [torch.eq, torch.le, torch.gt, torch.div, torch.mul, torch.add, torch.maximum]
FUNCTIONS += [torch.logical_and, torch.fmax, lambda a, b: a.clamp(max=b)]
FUNCTIONS += [lambda a, b: torch.where(a > 1, a, b)]
TENTHS, COUNTS = torch.arange(1, 9, dtype=torch.float64) / 10, torch.arange(1, 9) * 64
PAIRS = {
    "float32 and float64": (TENTHS.float(), TENTHS),
    "bfloat16 and float32": (TENTHS.bfloat16(), TENTHS.float()),
    "uint8 and int64": (COUNTS.to(torch.uint8), COUNTS),
}


@pytest.mark.parametrize("target", [contextlib.nullcontext, without_interpreter])
@pytest.mark.parametrize("pair", PAIRS)
def test_off_the_cycle(pair, target):
    narrow, wide = PAIRS[pair]
    rows, one = narrow.expand(8, 2, 8), wide[2].clone()

    def step(h, x):
        row, wide_number, narrow_number = x
        pairs = [(narrow, wide_number), (row, wide_number), (narrow_number, one)]
        return h + 1, [f(*given) for f, given in itertools.product(FUNCTIONS, pairs)]

    call = step, torch.zeros(2), (rows, wide, narrow)
    with target():
        found = cr.scan(*call, strict=True)
    for ours, theirs in zip(found[1], loop(*call)[1], strict=True):
        # Whether torch rounds the number before it adds it in half precision depends on the device.
        rounding = torch.finfo(ours.dtype).eps if ours.dtype == torch.bfloat16 else 0
        torch.testing.assert_close(ours, theirs, rtol=rounding, atol=0, equal_nan=True)
