"""The arithmetic of sizes that vary, against that of the numbers that they stand for."""

import operator

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torch_cudnnrnn._scan.sizes import FixedSizeNeededError, assuming, quotient, resolved, symbol

SIZES = st.tuples(*[st.integers(2, 40)] * 3)
_LEAVES = st.integers(-5, 9).map(lambda n: lambda s: n) | st.integers(0, 2).map(operator.itemgetter)
# Each is a function of three sizes, which may be numbers or symbols.
FORMULAS = st.recursive(
    _LEAVES,
    lambda parts: st.builds(
        lambda join, a, b: lambda s: join(a(s), b(s)),
        st.sampled_from([operator.add, operator.sub, operator.mul]),
        parts,
        parts,
    ),
    max_leaves=6,
)
SYMBOLS = tuple(map(symbol, range(3)))


@given(FORMULAS, FORMULAS, SIZES)
def test_sums_products_and_exact_quotients(first, second, sizes):
    a, b = first(SYMBOLS), second(SYMBOLS)
    assert resolved((a, b), sizes) == (first(sizes), second(sizes))
    if b != 0:
        assert quotient(a * b, b) == a
        if (found := quotient(a, b)) is not None:
            assert resolved(found, sizes) * second(sizes) == first(sizes)


@given(FORMULAS, FORMULAS, SIZES, st.lists(SIZES, min_size=20, max_size=20))
def test_an_ordering_is_right_wherever_its_assumptions_hold(first, second, sizes, others):
    for compare in operator.lt, operator.le, operator.gt, operator.ge:
        with assuming(sizes) as assumptions:
            answer = compare(first(SYMBOLS), second(SYMBOLS))
        assert assumptions.hold_at(sizes)
        for other in filter(assumptions.hold_at, [sizes, *others]):
            assert compare(first(other), second(other)) == answer


@pytest.mark.parametrize("use", [range, lambda n: n // 2, lambda n: n * 0.5, lambda n: [0] * n])
def test_whatever_needs_the_number_raises(use):
    with pytest.raises(FixedSizeNeededError):
        use(symbol(0) + 1)
