"""length, no steps, until and batch_first; and states of any shape."""

import dataclasses

import pytest
import torch
from cases import assert_same
from scan_oracle import check, learn, loop, outcome, tensors_in
from torch import nn

import torch_cudnnrnn as cr

T, B, H = 7, 3, 4


def plain(h, x):
    h = torch.tanh(h + x)
    return h, h * 2


def assert_alike(found, expected, learned):
    found, expected = outcome(found, learned, True), outcome(expected, learned, True)
    assert_same([*found[0], *found[2]], [*expected[0], *expected[2]], 1e-9)


def test_length_without_inputs():
    def step(h, x):
        assert x is None
        return torch.sin(h) + 0.1, h

    init = learn(B, H)
    expected = loop(lambda h, _: step(h, None), init, torch.zeros(T))
    assert_alike(cr.scan(step, init, length=T, strict=True), expected, [init])
    assert "Native" in cr.explain(step, init, length=T)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"length": torch.tensor([1, 2, 3])}, TypeError, "pass lengths"),
        ({"length": [1, 2, 3]}, TypeError, "pass lengths"),
        ({"length": 2.0}, TypeError, "length: expected an int"),
        ({"length": -1}, ValueError, "at least 0"),
        ({"length": T + 1}, ValueError, f"xs: expected {T + 1} steps"),
        ({"batch_first": 1}, TypeError, "batch_first: expected a bool"),
        ({"until": 3}, TypeError, "until: expected a function"),
        ({"until": lambda h: h.sum(1)}, TypeError, "one boolean per sequence"),
        ({"until": lambda h: h > 0}, TypeError, "one boolean per sequence"),
        ({"until": lambda h: h[0] > 0}, ValueError, "expected"),
        ({"until": lambda h: h[:, 0] > 0, "reverse": True}, ValueError, "reverse"),
    ],
)
def test_refused(options, error, words):
    with pytest.raises(error, match=words):
        cr.scan(plain, torch.zeros(B, H), torch.zeros(T, B, H), **options)


@pytest.mark.parametrize("batch_first", [False, True])
def test_no_steps(batch_first):
    norm, init = nn.BatchNorm1d(H), learn(B, H)

    def step(h, x):
        return norm(h + x), {"y": h[:, :2] + torch.rand(2), "best": h.argmax(1)}

    before, leading = torch.get_rng_state(), (B, 0) if batch_first else (0, B)
    h, ys = cr.scan(step, init, torch.zeros(*leading, H), batch_first=batch_first)
    assert h is init
    assert (ys["y"].shape, ys["best"].shape) == ((*leading, 2), leading)
    assert ys["best"].dtype == torch.int64
    assert norm.num_batches_tracked == 0
    assert torch.equal(before, torch.get_rng_state())
    assert cr.scan(lambda h, _: (h, h), init, length=0)[1].shape == (0, B, H)


@pytest.mark.parametrize("reverse", [False, True])
def test_batch_first(reverse):
    init, xs, resets = learn(B, H), learn(T, B, H), torch.rand(T, B) < 0.3
    options = {"lengths": [T, 2, 5], "reverse": reverse}
    h, ys = loop(plain, init, xs, resets=resets, **options)
    found = cr.scan(
        plain, init, xs.transpose(0, 1), resets=resets.t(), batch_first=True, strict=True, **options
    )
    assert_alike(found, (h, ys.transpose(0, 1)), [init, xs])


def counting(state, x):
    h = torch.tanh(state[0] + x)
    return (h, state[1] - 1), h * 2


@pytest.mark.filterwarnings("ignore:scan runs this step")
@pytest.mark.parametrize("way", ["native", "loop", "compiled"])
@pytest.mark.parametrize("masks", ["", "lengths"])
def test_until_is_as_if_lengths_had_said_so(way, masks):
    ends, lengths = torch.tensor([1, 16, 17, 40, 99]), torch.tensor([50, 3, 0, 45, 50])
    init, xs = (learn(5, H), ends), learn(50, 5, H)
    options = {"lengths": lengths} if masks else {}

    def step(state, x):
        return (x.tolist() if way == "loop" else None, counting(state, x))[1]

    def run(init, xs):
        return cr.scan(step, init, xs, until=lambda s: s[1] <= 0, strict=way != "loop", **options)

    run = torch.compile(run, backend="aot_eager", fullgraph=True) if way == "compiled" else run
    expected = loop(counting, init, xs, ends.minimum(lengths) if masks else ends.clamp(max=50))
    assert_alike(run(init, xs), expected, [init[0], xs])


def test_a_reset_does_not_revive_a_sequence():
    init, xs = (torch.randn(B, H), torch.zeros(B)), torch.randn(T, B, H)
    resets = torch.zeros(T, B, dtype=torch.bool)
    resets[2, 0] = resets[4, 1] = True
    found = cr.scan(counting, init, xs, resets=resets, until=lambda s: s[1] <= -3, strict=True)
    assert_alike(found, loop(counting, init, xs, [5, 3, 3], resets), [])


@pytest.mark.filterwarnings("ignore:scan runs this step")
def test_work_stops_when_all_have_ended():
    calls = []

    def step(count, _):
        calls.append(None)
        return count + 1, count

    _, ys = cr.scan(step, torch.arange(B), length=1000, until=lambda count: count >= 5)
    assert len(calls) == 5
    assert ys.shape == (1000, B)
    assert not ys[5:].any()


def test_until_without_a_batch():
    root, ys = cr.scan(
        lambda r, _: ((r + 2 / r) / 2, r), 1.0, length=30, until=lambda r: (r * r - 2).abs() < 1e-9
    )
    assert root.item() == pytest.approx(2**0.5)
    assert ys.count_nonzero() == 4


@pytest.mark.parametrize("shape", [(), (H,), (2, B, H), (1, B, H), (2, 2, 2, 2, 2)])
def test_states_of_any_shape(shape):
    weight = learn(shape[-1:])
    check(
        lambda h, x: (torch.tanh(h * weight + x), h.sum()),
        learn(shape),
        learn((T, *shape)),
        [weight],
    )


def test_an_unbatched_product_and_a_counter():
    weight = learn(H, H)

    def step(state, x):
        h = torch.tanh(weight @ state[0] + x / (state[1] + 1))
        return (h, state[1] + 1), h @ h

    check(step, (learn(H), torch.tensor(0)), learn(T, H), [weight])


def test_sequences_that_interact():
    check(
        lambda h, x: (torch.tanh(h - h.mean(0) + h @ h.t() @ x / 9), h), learn(B, H), learn(T, B, H)
    )


@pytest.mark.parametrize("reverse", [False, True])
def test_numbers_in_init(reverse):
    def step(state, x):
        return (state[0] * 0.5 + x, state[1] + 1), state[0] * state[1] + x

    xs = learn(T, H)
    expected = loop(step, (torch.tensor(0.5), torch.tensor(2)), xs, reverse=reverse)
    found = cr.scan(step, (0.5, 2), xs, reverse=reverse, strict=True)
    assert_alike(found, expected, [xs])
    assert found[0][1].dtype == torch.int64


@dataclasses.dataclass(frozen=True)
class State:
    h: torch.Tensor
    more: tuple


def test_dataclasses():
    def step(state, x):
        h = torch.tanh(state.h + x.h + state.more[0])
        return dataclasses.replace(state, h=h, more=(state.h,)), State(h, ())

    init, xs = (learn(B, H), learn(B, H)), learn(T, B, H)
    final, ys = cr.scan(step, State(init[0], init[1:]), State(xs, ()), strict=True)
    expected = loop(lambda s, x: ((h := torch.tanh(s[0] + x + s[1]), s[0]), h), init, xs)
    assert_alike((final.h, final.more, ys.h), expected, [*init, xs])


@pytest.mark.parametrize("layers", [2, B])
@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM, cr.LSTM])
def test_masks_find_the_batch_in_a_layer_first_state(layer, layers):
    stack, xs = layer(H, H, layers), learn(T, B, H)
    is_pair = layer is not nn.GRU
    hx = (learn(layers, B, H), learn(layers, B, H)) if is_pair else learn(layers, B, H)
    options = {"lengths": [T, 2, 5], "resets": torch.rand(T, B) < 0.3}

    def step(state, x):
        y, hx = stack(x[None], state[0])
        return (hx, state[1] + 1), y[0]

    def flipped(states):
        return [state.transpose(0, 1).contiguous() for state in tensors_in(states)]

    def batch_first(state, x):
        (hx, _), y = step((tuple(flipped(state)) if is_pair else flipped(state)[0], 0), x)
        return flipped(hx), y

    states, ys = loop(batch_first, flipped(hx), xs, **options)
    (found, count), found_ys = cr.scan(step, (hx, torch.tensor(0)), xs, strict=True, **options)
    learned = [*stack.parameters(), xs, *tensors_in(hx)]
    assert_alike((found, found_ys), (flipped(states), ys), learned)
    assert count == T


def test_strict_on_recurrent():
    def cell(x, h):
        return h + x * x.sum().item()

    with pytest.raises(RuntimeError, match="strict=True"):
        cr.Recurrent(cell, strict=True)(torch.randn(T, B, H), torch.zeros(B, H))
    assert "strict=True" in repr(cr.Recurrent(cell, strict=True))


def test_a_dataclass_is_never_constructed_again():
    @dataclasses.dataclass
    class Counted:
        h: torch.Tensor
        count: torch.Tensor = dataclasses.field(init=False)

        def __post_init__(self):
            self.h, self.count = self.h * 2, torch.zeros(())

    def step(state, x):
        new = Counted(state.h + x)
        new.count = state.count + 1
        return new, new.count

    final, counts = cr.scan(step, Counted(torch.ones(B)), torch.zeros(4, B), strict=True)
    assert counts.tolist() == [1, 2, 3, 4]
    assert final.h.tolist() == [32] * B


@pytest.mark.parametrize("way", ["lengths", "until", "compiled"])
def test_a_number_takes_the_shape_that_the_step_gives_it(way):
    def run(xs):
        options = {"lengths": [T, 2, 5]} if way == "lengths" else {}
        options |= {"until": lambda total: total[:, 0] > 99} if way == "until" else {}
        return cr.scan(lambda total, x: (total + x, x), 0, xs, strict=True, **options)

    xs = learn(T, B, H)
    found = (torch.compile(run, backend="aot_eager", fullgraph=True) if way == "compiled" else run)(
        xs
    )
    lengths = [T, 2, 5] if way == "lengths" else None
    assert_alike(found, loop(lambda s, x: (s + x, x), torch.zeros(B, H), xs, lengths), [xs])


def test_a_float_counts_beyond_half_precision():
    assert cr.scan(lambda t, x: (t + 1, x), 0.0, torch.ones(600, 1).bfloat16())[0] == 600


def test_a_length_that_varies_compiles():
    run = torch.compile(
        lambda h, n: cr.scan(lambda h, _: (h + 1, h), h, length=n)[0],
        backend="aot_eager",
        fullgraph=True,
    )
    assert [run(torch.zeros(B, H), n)[0, 0].item() for n in (3, 5, 8)] == [3, 5, 8]
