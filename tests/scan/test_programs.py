"""Malformed programs are refused or run harmlessly. `make sanitize` runs this file."""

import functools

import pytest
import torch
from bench.recurrences import attention_decoder, liquid_time_constant, scalar_lstm
from cases import assert_same, threaded
from hypothesis import given
from hypothesis import strategies as st
from scan_oracle import tensors_in

from torch_cudnnrnn._core.native import ops
from torch_cudnnrnn._scan.masks import Masks
from torch_cudnnrnn._scan.program.instructions import Kind
from torch_cudnnrnn._scan.runtime.eager import find_plan

STEPS = 3
WORDS = st.integers(-2, 12) | st.sampled_from([60, 2**41, -(2**41), 2**63 - 1, -(2**63)])
EDITS = st.lists(
    st.tuples(st.floats(0, 1, exclude_max=True), st.booleans(), WORDS), min_size=1, max_size=3
)


@functools.cache
def programs():
    found = []
    for make, batch, width in (
        (attention_decoder, 5, 20),
        (liquid_time_constant, 37, 3),
        (scalar_lstm, 5, 20),
    ):
        step, init, xs, _ = make(STEPS, batch, 3, width)
        plan = find_plan(
            step, init, xs, tensors_in(init), tensors_in(xs), Masks(False, False), True
        )[1]
        for staged in plan.loops:
            found.append(staged.inner.program.words.tolist())
    assert [words[1] for words in found] == [0, 0, 1, 1, 0, 0]  # along and across the rows
    return found


def inputs_for(words):
    """Of the shapes that the words declare, as far as they make sense."""
    inputs, rest = [], words[3:]
    for _ in range(min(words[2], len(words)) if rest else 0):
        if len(rest) < 2 or not 0 <= rest[1] < 8:
            break
        kind, shape, rest = rest[0], rest[2 : 2 + rest[1]], rest[2 + rest[1] :]
        shape = {
            Kind.FIXED: shape,
            Kind.STREAM: [STEPS, *shape],
            Kind.STATE: [words[0], *shape],
        }.get(kind)
        if (
            shape is not None
            and all(0 <= size <= 400 for size in shape)
            and torch.Size(shape).numel() < 1e6
        ):
            inputs.append(torch.rand(shape))
    return inputs


def run(words, inputs, steps=STEPS, reverse=False, wide=True):
    return ops.run_program(torch.tensor(words, dtype=torch.int64), inputs, steps, reverse, wide)


@given(
    st.integers(0, 5),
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
            assert str(error).startswith(("program: expected", "inputs: expected")), error
        else:
            assert all(result.is_contiguous() for result in results)


@pytest.mark.parametrize("which", range(6))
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
