"""Malformed programs are refused or run harmlessly. `make sanitize` runs this file."""

import functools
from unittest import mock

import pytest
import torch
from bench.recurrences import attention_decoder, liquid_time_constant, scalar_lstm
from cases import assert_same, threaded
from hypothesis import given
from hypothesis import strategies as st

import torch_cudnnrnn as cr
from torch_cudnnrnn._core.native import ops
from torch_cudnnrnn._scan.call import ScanCall
from torch_cudnnrnn._scan.explain import prepared
from torch_cudnnrnn._scan.targets.cpu import executable
from torch_cudnnrnn._scan.targets.cpu.encode import Kind

pytestmark = pytest.mark.interpreter

STEPS = 3
WORDS = st.integers(-2, 12) | st.sampled_from([60, 2**41, -(2**41), 2**63 - 1, -(2**63)])
EDITS = st.lists(
    st.tuples(st.floats(0, 1, exclude_max=True), st.booleans(), WORDS), min_size=1, max_size=3
)


def counting(steps, batch, inputs, width):
    def step(state, x):
        count, h = state
        count = torch.where(h > 0, count * 3 + x, count.amax(1, True) // 2).to(torch.int32)
        return (count, h + count.cumsum(1).sin()), count < x

    init = torch.zeros(batch, width, dtype=torch.int32), torch.zeros(batch, width)
    return step, init, torch.randint(9, (steps, batch, width))


def frozen_program(precision):
    layer = cr.freeze(cr.Recurrent(torch.nn.GRUCell(3, 21)).float(), precision=precision)
    with mock.patch.object(executable, "_run_program", wraps=executable._run_program) as run:
        layer(torch.ones(STEPS, 5, 3).float())
    words = run.call_args.args[0].tolist()
    assert [kind for kind, *_ in declared(words)].count(Kind.PACKED) == 2
    return words


@functools.cache
def programs():
    found = []
    for make, batch, width, across_rows in (
        (attention_decoder, 5, 20, False),
        (liquid_time_constant, 37, 3, True),
        (scalar_lstm, 5, 20, False),
        (counting, 5, 20, False),
        (counting, 37, 2, True),
    ):
        with mock.patch.object(executable, "is_better_across_rows", return_value=across_rows):
            plan, sizes = prepared(ScanCall(*make(STEPS, batch, 3, width)[:3]))[0].planned
        found += [inner.executable.at(sizes)[0].tolist() for inner in plan.inners]
    found += map(frozen_program, ["bfloat16", "int8"])
    assert [words[1] for words in found] == [
        0,
        0,
        1,
        1,
        0,
        0,
        0,
        1,
        0,
        0,
    ]  # along and across the rows
    return found


def declared(words):
    """The kind of each buffer that the words declare, whether it holds integers, and its shape."""
    rest = words[3:]
    for _ in range(min(words[2], len(words)) if rest else 0):
        if len(rest) < 3 or not 0 <= rest[2] < 8:
            return
        kind, integer, shape, rest = *rest[:2], rest[3 : 3 + rest[2]], rest[3 + rest[2] :]
        timed = kind in (Kind.STREAM, Kind.RESULT, Kind.RESERVE)
        yield kind, integer, [STEPS] * timed + [words[0]] * (kind == Kind.STATE) + shape


def tensor_for(kind, element, shape):
    """`element` is a packed buffer's format, and for another says whether it holds integers."""
    if kind == Kind.PACKED and len(shape) == 2 and all(shape) and element in range(4):
        return ops.pack_product(torch.rand(shape), torch.rand(shape[0]), element)
    return torch.randint(-(2**62), 2**62, shape) if element else torch.rand(shape)


def inputs_for(words):
    """They have the shapes that the words declare, as far as those make sense."""
    return [
        tensor_for(kind, integer, shape)
        for kind, integer, shape in declared(words)
        if kind in (Kind.FIXED, Kind.PACKED, Kind.STREAM, Kind.STATE)
        and all(0 <= size <= 400 for size in shape)
        and torch.Size(shape).numel() < 1e6
    ]


def run(words, inputs, steps=STEPS, reverse=False, wide=True):
    return ops.run_program(torch.tensor(words, dtype=torch.int64), inputs, steps, reverse, wide)


@given(
    st.integers(0, 9),
    st.lists(EDITS, min_size=20, max_size=20),
    st.tuples(st.integers(1, 3), st.integers(0, 2), st.integers(1, 4)),
    st.booleans(),
)
def test_edited_programs(which, attempts, division, flag):
    for edits in attempts:
        words = list(programs()[which])
        for place, relative, word in edits:
            index = int(place**2 * len(words))  # more often in the table of buffers
            words[index] = (
                words[index] + word if relative and abs(word) + abs(words[index]) < 1e6 else word
            )
        try:
            with threaded(*division):
                results = run(words, inputs_for(words), reverse=flag, wide=not flag)
        except RuntimeError as error:
            assert str(error).startswith(
                (
                    "program: expected",
                    "inputs: expected",
                    "in_float64: expected",
                    "expected at most",
                )
            ), error
        else:
            real = torch.float32 if flag else torch.float64
            assert [(list(result.shape), result.dtype) for result in results] == [
                (shape, torch.int64 if integer else real)
                for kind, integer, shape in declared(words)
                if Kind.RESULT <= kind <= Kind.MATRIX_TOTAL or kind == Kind.STATE
            ]


@pytest.mark.parametrize("which", range(8))
def test_every_division_gives_the_same(isa, which):
    words = programs()[which]
    inputs = inputs_for(words)
    with threaded(1):
        expected = run(words, inputs)
    for division in (4, 0, 0), (3, 1, 2), (4, 2, 1), (3, 3, 2), (8, 8, 5):
        with threaded(*division):
            assert_same(run(words, inputs), expected, 1e-9)


def test_wrong_tensors():
    words = programs()[0]
    inputs = inputs_for(words)
    for given_inputs, steps, message in [
        (inputs[:-1], STEPS, "inputs: expected more"),
        ([*inputs, inputs[0]], STEPS, "inputs: expected"),
        ([inputs[0][1:], *inputs[1:]], STEPS, "inputs: expected a CPU tensor of shape"),
        (inputs, STEPS + 1, "inputs: expected a CPU tensor of shape"),
        (inputs, 0, "steps: expected"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            run(words, given_inputs, steps)
    for end in range(len(words))[1:60]:
        with pytest.raises(RuntimeError, match="expected"):
            run(words[:end], inputs)
    with pytest.raises(RuntimeError, match="program: expected a CPU tensor of dtype int64"):
        ops.run_program(torch.tensor(words).int(), inputs, STEPS, False, False)
