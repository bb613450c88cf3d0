"""Generated kernels give the loop's results: on the emulator, and on a GPU if there is one."""

import math

import pytest
import torch
from bench.recurrences import CASES, attention_decoder, dreamer_gru, layer_norm_lstm, stock_cell
from cases import assert_same
from hypothesis import given
from hypothesis import strategies as st
from random_steps import MOVES, ROUGH_MOVES, draw_options, fewer, integers, random_recurrence
from scan_oracle import check, counting_work, learn, loop, outcome, tensors_in
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import torch_cudnnrnn as cr

SEEDS = st.integers(0, 2**31)
PROGRAMS = st.lists(st.sampled_from(MOVES), min_size=2, max_size=9)


def native(*call, **options):
    return cr.scan(*call, strict=True, **options)


def made_on(device, make, *sizes):
    with torch.device(device):
        return make(*sizes)


def is_generated(step, init, xs):
    return cr.explain(step, init, xs).startswith("Native, in generated kernels")


@pytest.mark.parametrize("make", CASES, ids=lambda make: make.__name__)
def test_the_sample_steps(every_schedule, make):
    case = made_on(every_schedule, make, 3, 5, 6, 40)
    check(*case)
    assert is_generated(*case[:3])


@pytest.mark.slow
@pytest.mark.parametrize("make", CASES, ids=lambda make: make.__name__)
def test_the_sample_steps_with_lengths_and_resets_in_reverse(kernels, make):
    options = {"lengths": [2, 0, 4, 3], "resets": torch.rand(4, 4) < 0.3, "reverse": True}
    check(*made_on(kernels, make, 4, 4, 4, 4), **options)


@pytest.mark.slow
@fewer(6)
@given(SEEDS, PROGRAMS, st.integers(1, 4), st.sampled_from([1, 2, 3, 9, 70]), st.booleans())
def test_random_steps(every_schedule, seed, moves, steps, batch, wide):
    batch = min(batch, 5) if wide else batch
    problem = random_recurrence(seed, moves, steps, batch, wide=wide, device=every_schedule)
    check(*problem, **draw_options(seed, steps, batch))


@fewer(15)
@given(SEEDS, PROGRAMS, st.integers(1, 4), st.sampled_from([1, 3, 17]), st.randoms())
def test_random_steps_with_integers_halves_and_noise(kernels, seed, moves, steps, batch, order):
    """The loop is given the noise that scan drew."""
    moves = [*moves[:4], integers, *ROUGH_MOVES]
    order.shuffle(moves)
    step, init, xs, learned = random_recurrence(seed, moves, steps, batch, device=kernels)
    options = draw_options(seed, steps, batch)
    found = native(step, init, xs, **options)
    # A GPU's functions are not the host's to the last bit, and half precision shows that.
    options["tolerance"] = 1e-9 if kernels == "cpu" else 2e-2
    check(step, init, [*xs, *found[1][1]], learned, scan=lambda *_, **__: found, **options)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 2e-2), (torch.bfloat16, 1e-1)]
)
def test_narrow_dtypes(every_schedule, dtype, tolerance):
    torch.set_default_dtype(dtype)
    check(*made_on(every_schedule, stock_cell, 3, 3, 5, 72), tolerance=tolerance)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(kernels, dtype):
    torch.set_default_dtype(torch.float32)
    case = made_on(kernels, dreamer_gru, 3, 3, 5, 72)
    with torch.autocast(kernels, dtype):
        check(*case, tolerance=0.15 if dtype == torch.bfloat16 else 0.02)
        assert is_generated(*case[:3])


def test_dropout_is_the_same_in_a_checkpoint(kernels):
    with torch.device(kernels):
        weight, init, xs = learn(40, 40), learn(3, 40), learn(5, 3, 40)

    def step(h, x):
        h = torch.tanh(F.dropout(h, 0.4) @ weight / 6 + x)
        return h, h

    found = []
    for run in native, lambda *call: checkpoint(native, *call, use_reentrant=False):
        torch.manual_seed(1)
        found.append(outcome(run(step, init, xs), [weight, init, xs]))
    assert_same(*found, 0)
    assert 0.25 < (found[0][2][1] == 0).double().mean() < 0.55


def test_compiled(kernels, fresh_compiler):
    compiled = torch.compile(cr.scan, fullgraph=True, backend="aot_eager")
    check(*made_on(kernels, layer_norm_lstm, 3, 3, 4, 8), scan=compiled)


def test_a_layers_options(kernels):
    layer = cr.LSTM(5, 40, 2, bidirectional=True, recurrent_activation=F.softsign, zoneout=0.1)
    x, lengths = learn(4, 3, 5), [4, 1, 3]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch_cudnnrnn._scan.runtime.flat_scan.watcher_of", lambda _: "a test")
        expected = outcome(layer.eval()(x, lengths=lengths), [x, *layer.parameters()])
    layer, x = layer.to(kernels), x.detach().to(kernels).requires_grad_()
    assert_same(outcome(layer(x, lengths=lengths), [x, *layer.parameters()]), expected)
    assert "generated kernels" in cr.explain(layer, x, lengths=lengths)


def test_results_repeat_bit_for_bit_and_ignore_the_other_rows(kernels):
    torch.set_default_dtype(torch.float32)
    with torch.device(kernels):
        weight, bias, init, xs = learn(70, 70), learn(70), learn(9, 70), learn(4, 9, 70)

    def step(h, x):
        h = F.layer_norm(h @ weight + x + bias, (70,))
        return h, h

    runs = [outcome(native(step, init, xs), [weight, bias, xs]) for _ in range(3)]
    assert_same(runs[1:], runs[:2], 0)
    assert_same(native(step, init[2:5], xs[:, 2:5])[1], runs[0][0][1][:, 2:5], 0)


def test_one_plan_serves_many_batches_and_source_lengths(kernels):
    with torch.device(kernels):
        query = nn.Linear(8, 8)

    def attend(state, x):
        h, memory = state
        scores = torch.bmm(memory, query(h + x)[:, :, None]).softmax(1)
        h = (scores * memory).sum(1)
        return (h, memory * 0.9), scores

    with counting_work() as counts:
        for batch, length in [(3, 61), (4, 50), (5, 60), (7, 33), (2, 5), (6, 64), (3, 150)]:
            with torch.device(kernels):
                init, xs = (learn(batch, 8), learn(batch, length, 8)), learn(3, batch, 8)
            check(attend, init, xs, [*query.parameters()])
    assert counts["plans"] <= 4


def test_rows_that_are_too_wide_for_registers(every_schedule):
    """The state is a matrix, as in linear attention."""
    with torch.device(every_schedule):
        decay, init, xs = learn(48, 1), learn(3, 48, 50), (learn(3, 3, 48), learn(3, 3, 50))

    def step(memory, x):
        key, value = x
        memory = decay.sigmoid() * memory + key[:, :, None] * value[:, None]
        return memory, (memory * key[:, :, None]).sum(1)

    check(step, init, xs, [decay])


@pytest.mark.parametrize("batch", [1, 31, 700])
def test_many_narrow_rows_share_a_block(kernels, batch):
    with torch.device(kernels):
        mix, init, xs = learn(3, 3), learn(batch, 3), learn(3, batch, 3)
    check(lambda h, x: ((h @ mix + x).softmax(1), h.flip(1)), init, xs, [mix])


def test_operations_that_we_lack_run_between_kernels(kernels):
    with torch.device(kernels):
        taps, init, xs = learn(4, 2, 3), (learn(3, 2, 7), learn(3, 2, 7)), learn(4, 3, 4, 7)

    def step(state, x):
        gate, new = (F.conv1d(state[0], taps, padding=1) + x).chunk(2, 1)
        c = torch.lerp(state[1], new.tanh(), gate.sigmoid())
        centred = c - torch.cummax(c, 0).values
        return (centred.sin() * 2 + c, c), centred

    for reverse in False, True:
        check(step, init, xs, [taps], reverse=reverse)
    assert "of them generated; not in one, since on the" in cr.explain(step, init, xs)


def test_inputs_that_do_not_lie_as_a_kernel_reads_them(kernels):
    with torch.device(kernels):
        base, init, scale = learn(3, 8, 10), learn(5, 3).t(), learn(10)[::2]
        negated = torch.randn(4, 3, 5, dtype=torch.complex128).conj().imag
    rate = torch.tensor(0.7, device="cpu")

    def step(h, x):
        h = (h * scale * rate + sum(x)).tanh()
        return h, h

    strided = base.transpose(0, 1)[::2, :, 1::2], base[:, 0, :5].expand(4, 3, 5)
    check(step, init, (*strided, torch._neg_view(negated.contiguous())), [base])
    for ys in native(step, init, strided)[1], loop(step, init, strided)[1]:
        # The gradient of sgn is a tensor of zeros without memory.
        assert not torch.autograd.grad(ys.sgn().sum(), init)[0].any()


def test_a_number_that_changes_needs_no_new_kernel(kernels):
    with torch.device(kernels):
        init, xs, module = learn(3, 4), learn(3, 3, 4), nn.Module()

    def step(h, x):
        return h * module.rate + x, h

    with counting_work() as counts:
        for module.rate in [0.9, 0.8, 0.7, -1e300, math.pi]:
            check(step, init, xs)
    assert counts["plans"] <= 2


def test_special_values(kernels):
    numbers = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-310, -1.5, 2.5, 800, -800]
    rows = torch.tensor([numbers[i:] + numbers[:i] for i in range(10)], device=kernels)
    rows = torch.cat([rows, rows.nan_to_num(1, 2, -2)])

    def step(h, x):
        of_one = [h.sigmoid(), h.tanh(), h.relu(), h.round(), h.log1p(), h.sqrt(), 1 / h, h.abs()]
        of_two = [h.maximum(x), h.minimum(x), h.copysign(x), h.atan2(x), h.where(x > 0, -math.inf)]
        folds = [h.amax(1), h.amin(1), h.sum(1), h.logsumexp(1), h.argmax(1), h.softmax(1)]
        return h, (of_one, of_two, folds, h.half(), h.bfloat16(), h.float(), h.bool())

    xs = rows.flip(1)[None]
    torch.testing.assert_close(native(step, rows, xs), loop(step, rows, xs), equal_nan=True)


def test_a_failed_check_gives_the_loops_error(emulated):
    def step(total, x):
        return total + 100 // x, total

    xs, init = torch.tensor([[5, 4], [1, 2], [3, 3], [7, 7]]), torch.zeros(2, dtype=torch.int64)
    check(step, init, xs)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        cr.scan(step, init, xs % 7)


def test_a_kernel_changes_none_of_its_inputs(kernels):
    case = made_on(kernels, attention_decoder, 3, 3, 9, 16)
    given = [*tensors_in(case[1:3]), *case.learned]
    before = [tensor.clone() for tensor in given]
    outcome(native(*case[:3]), case.learned)
    assert_same(given, before, 0)
