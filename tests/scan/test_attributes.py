"""Steps that keep state in attributes, fill caches, or write to their state."""

import copy
import warnings

import pytest
import torch
from cases import assert_same
from scan_oracle import counting_work, learn, loop, outcome, tensors_in
from torch import nn
from torch.autograd import Variable
from torch.utils.checkpoint import checkpoint

import torch_cudnnrnn as cr

T, B, H = 9, 3, 4


class Neuron(nn.Module):
    """Its potential starts as `start`, and gets the input's shape at the first step."""

    def __init__(self, start=None, width=H):
        super().__init__()
        self.mix, self.v = nn.Linear(width, width), start

    def forward(self, x):
        if self.v is None or (isinstance(self.v, torch.Tensor) and not self.v.numel()):
            self.v = torch.zeros_like(x)
        self.v = 0.8 * self.v + torch.tanh(self.mix(x))
        return torch.sigmoid(self.v)


class InBuffer(Neuron):
    def __init__(self):
        super().__init__()
        del self.v
        self.register_buffer("v", torch.zeros(0), persistent=False)


class InPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("v", torch.randn(B, H))

    def forward(self, x):
        self.v.mul_(0.5).add_(x.detach())
        return self.v * 2 + x


class InContainers(nn.Module):
    """One state lies in a dict behind __setattr__, and two in a tuple."""

    def __init__(self):
        super().__init__()
        self.cell, self.memories, self.pair = nn.LSTMCell(H, H), {"v": 0.0}, None

    def __setattr__(self, name, value):
        if name in self.__dict__.get("memories", ()):
            self.memories[name] = value
        else:
            super().__setattr__(name, value)

    def __getattr__(self, name):
        if name in self.__dict__.get("memories", ()):
            return self.memories[name]
        return super().__getattr__(name)

    def forward(self, x):
        self.pair = self.cell(x, self.pair)
        self.v = 0.5 * self.v + self.pair[0]
        return self.v


class Caching(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.memory, self.keys = nn.Linear(H, H), torch.randn(B, 5, H), None
        self.previous = None

    def forward(self, x):
        if self.keys is None:
            self.keys, self.previous = self.project(self.memory), torch.zeros(B, 5)
        self.previous = ((self.keys @ x[..., None])[..., 0] + self.previous).softmax(1)
        return (self.previous[:, None] @ self.memory)[:, 0]


MODULES = {
    "None": Neuron,
    "a number": lambda: Neuron(0.5),
    "a tensor": lambda: Neuron(torch.randn(B, H)),
    "a buffer": InBuffer,
    "in place": InPlace,
    "containers": InContainers,
    "a cache": Caching,
    "a stack": lambda: nn.Sequential(Neuron(), nn.Linear(H, H), InBuffer()),
}


def held_by(module):
    names = ("v", "pair", "previous", "keys")
    return [getattr(part, name, None) for part in module.modules() for name in names]


def carrying(module):
    return lambda h, x: (torch.tanh(h + module(x + h)), h)


def stateless(module):
    return lambda state, x: (state, module(x))


def run(scan, module, make_step, init, xs, calls=1, **options):
    module = copy.deepcopy(module)
    results = [scan(make_step(module), init, xs, **options) for _ in range(calls)]
    return outcome((results, held_by(module)), [*module.parameters(), xs])


def assert_alike(found, expected):
    assert_same([*found[0], *found[2]], [*expected[0], *expected[2]], 1e-9)
    assert found[1] == expected[1]


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("has_state", [False, True])
def test_attributes_end_as_in_the_loop_with_their_history(name, has_state):
    case = MODULES[name](), *((carrying, torch.randn(B, H)) if has_state else (stateless, ()))
    xs = learn(T, B, H)
    assert_alike(run(cr.scan, *case, xs, calls=2, strict=True), run(loop, *case, xs, calls=2))


@pytest.mark.parametrize("steps", [1, 2, 3, 4])
@pytest.mark.parametrize("reverse", [False, True])
def test_short_and_reversed(steps, reverse):
    case = Neuron(), carrying, torch.randn(B, H), learn(steps, B, H)
    assert_alike(
        run(cr.scan, *case, reverse=reverse, strict=True), run(loop, *case, reverse=reverse)
    )


def test_later_calls_need_no_trace():
    module, xs = InBuffer(), learn(T, B, H)
    step = stateless(module)
    for _ in range(2):
        module.v = torch.zeros(0)
        cr.scan(step, (), xs, strict=True)
    with counting_work() as counts:
        module.v = torch.zeros(0)
        cr.scan(step, (), xs, strict=True)
    assert not counts


def test_a_buffer_that_is_written_to_stays_the_same_tensor():
    module = InPlace()
    buffer, twin, xs = module.v, copy.deepcopy(module), torch.randn(T, B, H)
    cr.scan(stateless(module), (), xs, strict=True)
    loop(stateless(twin), (), xs)
    assert module.v is buffer
    assert_same([buffer], [twin.v], 1e-9)


def with_state_passed(module):
    """The same recurrence, with the potential as an ordinary state."""

    def step(state, x):
        module.v = state[1]
        h, y = carrying(module)(state[0], x)
        return (h, module.v), y

    return step


@pytest.mark.filterwarnings("ignore:scan runs this step")
@pytest.mark.parametrize("way", ["native", "loop", pytest.param("watched", marks=pytest.mark.slow)])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("masks", ["lengths", "resets", "lengths resets"])
@pytest.mark.parametrize("make", [MODULES["a tensor"], InPlace], ids=["rebound", "in place"])
def test_lengths_and_resets_reach_attributes(make, masks, reverse, way):
    module, init, xs = make(), torch.randn(B, H), learn(T, B, H)
    resets = torch.rand(T, B) < 0.3
    resets[0, 0] = resets[-1, 1] = True
    options = {"lengths": torch.tensor([T - 2, T, 0]), "resets": resets}
    options = {name: options[name] for name in masks.split()} | {"reverse": reverse}
    twin = copy.deepcopy(module)

    def passed(state, x):
        return with_state_passed(twin)((state[0], state[1].clone()), x)

    (h, v), ys = loop(passed, (init, twin.v), xs, **options)
    expected = outcome((h, ys, v), [*twin.parameters(), xs])

    def step(h, x):
        return (x.tolist() if way == "loop" else None, carrying(module)(h, x))[1]

    with torch.overrides.BaseTorchFunctionMode() if way == "watched" else torch.enable_grad():
        results = cr.scan(step, init, xs, strict=way == "native", **options)
    assert_alike(outcome((*results, module.v), [*module.parameters(), xs]), expected)


def test_resets_spare_a_cache():
    module, xs = Caching(), torch.randn(T, B, H)
    twin, resets = copy.deepcopy(module), torch.zeros(T, B, dtype=torch.bool)
    resets[1, 0] = resets[5, 1] = True
    _, ys = cr.scan(stateless(module), (), xs, resets=resets, strict=True)
    for t in range(T):
        twin.previous = twin.previous * ~resets[t, :, None] if t else None
        assert_same([ys[t]], [twin(xs[t])], 1e-9)


@pytest.mark.filterwarnings("ignore:scan runs this step")
def test_resets_spare_statistics_of_as_many_units_as_sequences():
    class Tracking(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.average = nn.BatchNorm1d(H), torch.ones(1, H)

        def forward(self, x):
            self.average = 0.9 * self.average + x.mean(0)
            return self.norm(x)

    module, xs = Tracking(), torch.randn(T, H, H)
    twin, resets = copy.deepcopy(module), torch.rand(T, H) < 0.5
    cr.scan(carrying(module), torch.zeros(H, H), xs, resets=resets)
    loop(carrying(twin), torch.zeros(H, H), xs, resets=resets)
    torch.testing.assert_close(module.state_dict(), twin.state_dict())
    torch.testing.assert_close(module.average, twin.average)


def test_a_shorter_sequence_in_reverse_needs_a_start():
    options = {"lengths": [T, 2, 5], "reverse": True, "strict": True}
    with pytest.raises(ValueError, match="attribute v to have a value before the first step"):
        cr.scan(stateless(Neuron()), (), torch.randn(T, B, H), **options)

    class Logging(nn.Module):
        def forward(self, x):
            self.latest = torch.tanh(x)
            return self.latest

    case = carrying(Logging()), torch.randn(B, H), torch.randn(T, B, H)
    assert_same(cr.scan(*case, **options), loop(*case, [T, 2, 5], reverse=True), 1e-9)


def test_explain_and_a_refusal_leave_the_module_alone():
    module, xs = Neuron(), torch.randn(T, B, H)
    text = cr.explain(stateless(module), (), xs)
    assert "Native" in text
    assert "State in attributes: v" in text
    with pytest.raises(RuntimeError, match="strict=True"):
        cr.scan(lambda state, x: (state, module(x) * module.v.sum().item()), (), xs, strict=True)
    assert module.v is None


@pytest.mark.filterwarnings("ignore:scan runs this step")
@pytest.mark.parametrize("change", ["counts", "appends", "grows", "alternates"])
def test_other_changes_take_the_loop(change):
    class Changing(Neuron):
        def __init__(self):
            super().__init__()
            self.count, self.seen, self.all = 0, [], torch.zeros(B, 0)

        def forward(self, x):
            if change == "counts":
                self.count += 1
            elif change == "appends":
                self.seen.append(x)
            elif change == "grows":
                self.all = torch.cat([self.all, x], 1)
            else:
                self.count = 1 - self.count
            return super().forward(x) * (1 + self.count + len(self.seen)) + self.all.sum()

    case = Changing(), stateless, (), learn(T, B, H)
    assert_alike(run(cr.scan, *case, calls=2), run(loop, *case, calls=2))


def test_under_a_checkpoint_and_torch_compile():
    module, xs = Neuron(), learn(T, B, H)

    def whole(scan, xs):
        module.v = None
        return scan(stateless(module), (), xs)[1]

    learned = [*module.parameters(), xs]
    expected = outcome(whole(loop, xs), learned)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "scan runs")
        for _ in range(2):
            found = checkpoint(whole, cr.scan, xs, use_reentrant=False)
            assert_alike(outcome(found, learned), expected)
        found = torch.compile(whole, backend="aot_eager")(cr.scan, xs)
        assert_alike(outcome(found, learned), expected)


def adds_in_place(state, x):
    h, total = state
    h = torch.tanh(h + x + total)
    total += h
    return (h, total), h


def test_adding_to_a_state_changes_init_as_the_loop_does():
    xs, outcomes = learn(T, B, H), []
    for scan in loop, lambda *case: cr.scan(*case, strict=True):
        init = torch.zeros(B, H), torch.ones(B, H)
        results = scan(adds_in_place, init, xs)
        assert results[0][1] is init[1]
        outcomes.append(outcome(results, [xs]))
    assert_alike(*outcomes)


@pytest.mark.filterwarnings("ignore:scan runs this step")
def test_a_write_to_a_state_that_was_also_returned():
    def step(total, x):
        total += x
        return total, total

    xs = torch.randn(T, B, H)
    assert_same(cr.scan(step, torch.zeros(B, H), xs), loop(step, torch.zeros(B, H), xs), 1e-9)


def test_a_write_to_a_leaf_raises_as_in_the_loop():
    with pytest.raises(RuntimeError, match="leaf Variable"):
        cr.scan(adds_in_place, (torch.zeros(B, H), learn(B, H)), learn(T, B, H))


def test_variable():
    def step(h, x):
        return torch.tanh(h + x + Variable(torch.ones(B, H)) * Variable(h.data)), h

    init, xs = learn(B, H), learn(T, B, H)
    found = outcome(cr.scan(step, init, xs, strict=True), [init, xs])
    assert_alike(found, outcome(loop(step, init, xs), [init, xs]))


def test_a_cache_that_is_filled_for_good():
    cache = {}

    def step(h, x):
        if "scale" not in cache:
            cache["scale"] = torch.linspace(0.1, 1, H)
        return torch.tanh(h + x * cache["scale"]), h

    case = step, torch.randn(B, H), torch.randn(T, B, H)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "scan runs")
        for _ in range(3):
            assert_same(cr.scan(*case), loop(*case), 1e-9)


def _two_names():
    first, second = nn.Module(), nn.Module()
    first.register_buffer("t", torch.zeros(H))
    second.register_buffer("t", first.t)
    return lambda s, x: (s, (first.t.add_(1), x * second.t)[1]), ()


def _one_tensor_twice():
    def step(state, x):
        a, b = state
        a += x
        b += x
        return (a, b), a * 1

    return step, (torch.zeros(B, H),) * 2


def _a_view_outside():
    init = torch.zeros(B, H)
    first = init[0]
    return lambda h, x: (h.add_(x), first * 1), init


@pytest.mark.filterwarnings("ignore:scan runs this step")
@pytest.mark.parametrize("make", [_two_names, _one_tensor_twice, _a_view_outside])
def test_a_write_reaches_every_alias(make):
    xs = torch.randn(T, B, H)
    assert_same(*(tensors_in(scan(*make(), xs)) for scan in (cr.scan, loop)), 1e-9)


COUNTER = nn.Module()


def _counted(x):
    COUNTER.age = COUNTER.age + 1
    COUNTER.memory = {"sum": COUNTER.memory["sum"] + x}
    COUNTER.total += x
    return COUNTER.memory["sum"] + COUNTER.total


@pytest.mark.filterwarnings("ignore:scan runs this step")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_masks_reach_a_global_module_through_a_helper(mode):
    with mode():
        COUNTER.age, COUNTER.total = torch.zeros(B), torch.zeros(B, 1)
        COUNTER.memory, resets = {"sum": torch.zeros(B, 1)}, torch.zeros(6, B)
        resets[4, 0] = 1
        options = {"lengths": [6, 2, 4], "resets": resets}
        _, ys = cr.scan(lambda s, x: (s, _counted(x)), (), torch.ones(6, B, 1), **options)
    assert ys[:, 0, 0].tolist() == [2, 4, 6, 8, 2, 4]
    assert COUNTER.age.tolist() == [2, 2, 4]


@pytest.mark.parametrize("in_attribute", [False, True])
def test_a_batch_that_is_merged_with_heads_is_refused(in_attribute):
    module, start = nn.Module(), torch.zeros(B * 2, 2)
    module.w = start

    def step(state, x):
        new = (module.w if in_attribute else state[1]) + x.view(B * 2, 2)
        if in_attribute:
            module.w = new
        return (state[0] + x, state[1] if in_attribute else new), x

    with pytest.raises(ValueError, match="merged with another"):
        cr.scan(step, (torch.zeros(B, H), start), torch.ones(T, B, H), resets=torch.ones(T, B))


def test_a_cache_alone_is_native_under_masks():
    module = nn.Module()
    module.keys = None

    def step(h, x):
        module.keys = torch.full_like(x, 2) if module.keys is None else module.keys
        return h / 2 + x * module.keys, h

    case = torch.zeros(B, H), torch.randn(T, B, H)
    found = cr.scan(step, *case, lengths=[T, 4, 5], strict=True)
    assert_same(found, loop(step, *case, [T, 4, 5]), 1e-9)


@pytest.mark.filterwarnings("ignore:scan runs this step")
@pytest.mark.parametrize("steps", [1, 5])
def test_until_stops_what_the_sequences_share(steps):
    norm = nn.BatchNorm1d(H)

    def counts(state, x):
        return (state[0] + x, state[1] + 1), x

    for step in counts, lambda state, x: (counts(state, x)[0], norm(x)):
        init, xs = (torch.zeros(B, H), torch.tensor(0)), torch.ones(40, B, H)
        (_, count), _ = cr.scan(step, init, xs, until=lambda state: state[0][:, 0] >= steps)
        assert count == steps
    assert norm.num_batches_tracked == steps


@pytest.mark.filterwarnings("ignore:scan runs this step")
def test_finding_the_attributes_under_masks_counts_no_step_twice():
    module, log, resets = Neuron(torch.randn(B, H)), [None] * 300, torch.ones(T, B)

    def logging(h, x):
        module.latest = h + x
        log.append(None)
        return module.latest, h

    def counting(count, x):
        count += 1
        return count, module(x)

    cr.scan(logging, torch.zeros(B, H), torch.randn(T, B, H), resets=resets)
    assert len(log) == 300 + T
    init = torch.zeros(B, H), torch.zeros(())
    final, _ = cr.scan(
        lambda s, x: ((s[0], counting(s[1], x)[0]), x), init, torch.randn(T, B, H), resets=resets
    )
    assert final[1] == T
