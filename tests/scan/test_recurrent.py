import copy
import pickle
import threading

import pytest
import torch
from cases import assert_same
from scan_oracle import learn, outcome
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import torch_cudnnrnn as cr

pytestmark = pytest.mark.filterwarnings("error:scan runs this step")


class OwnStart(nn.Module):
    """With no state it starts from a learned one, which a reset does not."""

    def __init__(self):
        super().__init__()
        self.cell, self.start = nn.LSTMCell(3, 4), nn.Parameter(torch.randn(2, 4))

    def forward(self, x, state=None):
        return self.cell(x, [s.expand(len(x), 4) for s in self.start] if state is None else state)


class WithOutput(nn.Module):
    """Its result looks like an LSTM's state."""

    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(3, 4), nn.Linear(4, 4)

    def forward(self, x, h=None, elapsed=None):
        h = self.cell(x, h) * (1 if elapsed is None else elapsed)
        return self.head(h), h


def by_hand(cell, xs, lengths, resets, reverse):
    """One sequence at a time."""
    outputs, states = torch.zeros(*xs.shape[:2], 4), []
    for b, length in enumerate(lengths):
        result = cell(xs[0, b, None], None)
        zeros = (
            [torch.zeros_like(t) for t in result] if isinstance(cell, OwnStart) else result[1] * 0
        )
        state = None
        for t in range(length)[:: -1 if reverse else 1]:
            if t + reverse < length and resets[t + reverse, b]:
                state = zeros
            result = cell(xs[t, b, None], state)
            outputs[t, b], state = result[0], result if isinstance(cell, OwnStart) else result[1]
        states.append(zeros if state is None else state)
    if isinstance(cell, OwnStart):
        return outputs, tuple(torch.cat(parts) for parts in zip(*states, strict=True))
    return outputs, torch.cat(states)


@pytest.mark.parametrize("make", [OwnStart, WithOutput])
@pytest.mark.parametrize(("steps", "masked"), [(1, False), (5, False), (5, True)])
def test_the_first_call_gets_none(make, steps, masked):
    layer, xs = cr.Recurrent(make(), make()), learn(steps, 4, 3)
    lengths, resets = [steps] * 4, torch.zeros(steps, 4, dtype=torch.bool)
    if masked:
        lengths, resets[0, 0], resets[2, 2:] = [5, 0, 3, 4], True, True
    found = layer(xs, **({"lengths": lengths, "resets": resets} if masked else {}))
    runs = [by_hand(cell, xs, lengths, resets, i) for i, cell in enumerate(layer.children())]
    expected = torch.cat([runs[0][0], runs[1][0]], -1), (runs[0][1], runs[1][1])
    learned = [xs, *layer.parameters()]
    assert_same(outcome(found, learned)[::2], outcome(expected, learned)[::2])


def lstm_and_twin(batch_first=False):
    layer = cr.Recurrent(nn.LSTMCell(3, 4), nn.LSTMCell(3, 4), batch_first=batch_first)
    twin = nn.LSTM(3, 4, bidirectional=True, batch_first=batch_first)
    twin.load_state_dict(dict(zip(twin.state_dict(), layer.parameters(), strict=True)))
    return layer, twin


@pytest.mark.parametrize("form", ["time-major", "batch-first", "packed", "sorted"])
def test_stock_cells_make_torchs_layer(form):
    layer, twin = lstm_and_twin(form != "time-major")
    leaf, (h, c) = learn(5, 5, 3), torch.randn(2, 2, 5, 4)
    outcomes = []
    for module in layer, twin:
        xs = leaf
        if form in ("packed", "sorted"):
            lengths = [5, 5, 3, 2, 1] if form == "sorted" else [2, 5, 1, 4, 2]
            xs = pack_padded_sequence(leaf, lengths, enforce_sorted=form == "sorted")
        output, state = module(xs, list(zip(h, c, strict=True)) if module is layer else (h, c))
        if module is layer:
            state = [torch.stack(parts) for parts in zip(*state, strict=True)]
        assert type(output) is type(xs)
        outcomes.append(outcome((output, state), [leaf, *module.parameters()]))
    assert_same(*outcomes)


def test_more_arguments_and_batch_first_resets():
    cell, xs, elapsed = WithOutput(), torch.randn(2, 5, 3), torch.rand(2, 5, 1)
    resets, h, outputs = torch.rand(2, 5) < 0.4, torch.ones(2, 4), []
    found = cr.Recurrent(cell, batch_first=True)((xs, elapsed), h, resets=resets)
    for t in range(5):
        output, h = cell(xs[:, t], h * ~resets[:, t, None], elapsed[:, t])
        outputs.append(output)
    assert_same(found, (torch.stack(outputs, 1), h))


def test_copies_and_pickles():
    layer, xs = cr.Recurrent(WithOutput()), torch.randn(5, 2, 3)
    expected = layer(xs)
    assert next(iter(layer.state_dict())).startswith("cell.")
    for twin in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert_same(twin(xs), expected)


@pytest.mark.slow
@pytest.mark.parametrize("make", [OwnStart, WithOutput, lambda: nn.LSTMCell(3, 4)])
def test_compile_and_export(make, fresh_compiler):
    layer = cr.Recurrent(make(), make())
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for i, sizes in enumerate([(5, 7), (2, 6)]):
        xs = torch.randn(*sizes, 3)
        with torch._dynamo.config.patch(error_on_recompile=i > 0):
            found = compiled(xs)
        assert_same(*[outcome(r, list(layer.parameters())) for r in (found, layer(xs))])
    free = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(layer, (torch.randn(5, 6, 3),), dynamic_shapes=free)
    with torch.no_grad():
        assert_same(program.module()(xs), layer(xs))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cr.Recurrent(nn.GRUCell), "cell: expected a module or a function"),
        (lambda: cr.Recurrent(WithOutput(), True), "reverse_cell: expected"),
        (lambda: cr.Recurrent(WithOutput())(torch.ones(5)), "input: expected steps and a batch"),
        (lambda: cr.Recurrent(WithOutput())([1.0]), "input: expected tensors"),
        (
            lambda: cr.Recurrent(WithOutput())(torch.ones(5, 2, 3), lengths=[6, 1]),
            r"lengths\[0\].* 0 to 5",
        ),
        (lambda: cr.Recurrent(WithOutput())(torch.ones(5, 2, 3), 0), "hx: expected tensors"),
        (lambda: lstm_and_twin()[0](torch.ones(5, 2, 3), torch.ones(2, 4)), "hx: expected a pair"),
        (
            lambda: cr.Recurrent(lambda x, h: (h, h, h))(torch.ones(5, 2), torch.ones(2)),
            "cell: expected it to return",
        ),
        (
            lambda: cr.Recurrent(WithOutput())(
                pack_padded_sequence(torch.ones(2, 1, 3), [2]), lengths=[2]
            ),
            "lengths: expected None",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("batch", [2, 3])
def test_results_that_could_be_read_either_way(batch):
    def output_and_state(x, state):
        h = x if state is None else x + state[0]
        return 2 * h, (h,)

    def pair(x, state):
        return (x, x) if state is None else (x + state[0], x + state[1])

    xs = torch.randn(4, batch, 3)
    assert_same(cr.Recurrent(output_and_state)(xs)[0], 2 * xs.cumsum(0))
    assert_same(cr.Recurrent(pair)(xs)[0], xs.cumsum(0))


@pytest.mark.parametrize("lengths", [[5, 2, 3, 1], [0, 4, 4, 5], [0, 0, 0, 0]])
def test_an_input_that_the_sequences_share_in_reverse(lengths):
    weight, xs, times = learn(3), learn(5, 4, 3), learn(5)
    resets = torch.tensor([[1, 0, 0, 1], [0, 1, 0, 0], [0, 0, 1, 0], [0, 1, 0, 0], [1, 0, 0, 1]])

    def cell(x, h, time):
        return torch.tanh((x if h is None else weight * h + x) + time)

    layer, zeros = cr.Recurrent(cell, cell), torch.zeros(4, 3)
    found, expected = (
        outcome(layer((xs, times), hx, lengths=lengths, resets=resets), [weight, xs, times])
        for hx in (None, (zeros, zeros))
    )
    assert_same(found, expected)


def test_the_output_is_the_first_tensor_that_the_cell_returns():
    def cell(x, state):
        c = x if state is None else 0.5 * state["c"] + x
        return {"h": c.tanh(), "c": c}

    layer, xs, zeros = cr.Recurrent(cell), torch.randn(5, 3, 4), torch.zeros(3, 4)
    assert_same(layer(xs, {"c": zeros, "h": zeros}), layer(xs))


@pytest.mark.parametrize("reverse", [False, True])
def test_rows_that_do_not_reset_never_start_from_zeros(reverse):
    weight, xs = learn(4), learn(5, 3, 4)

    def cell(x, h):
        h = (torch.ones_like(x) if h is None else h) * weight
        return h / (h.square().sum(1, True) + x[:, :1].clamp(min=0)).sqrt() + x

    layer, resets = cr.Recurrent(cell, cell if reverse else None), torch.zeros(5, 3)
    with torch.no_grad():
        xs[:, 0, 0], xs[:, 1:, 0] = 1, -1  # only the first sequence can start from zeros
    for resets[0, 0] in 0, 1:
        found = outcome(layer(xs, resets=resets)[0][:, 1:], [weight])
        assert_same(found, outcome(layer(xs[:, 1:])[0], [weight]))


@pytest.mark.filterwarnings("ignore:.*weight_norm", "ignore:scan runs this step")
@pytest.mark.parametrize("kind", ["weight norm", "closure", "lock"])
def test_the_trial_of_a_pair_leaves_no_trace(kind):
    class Cell(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm = nn.utils.weight_norm(nn.Linear(4, 4)), nn.BatchNorm1d(4)
            self.lock = threading.Lock() if kind == "lock" else None

        def forward(self, x, state):
            h, c = (x * 0, x * 0) if state is None else state
            c = c + self.norm(self.linear(x + h))
            return c.tanh(), c

    cell = Cell()
    given = (lambda x, state: cell(x, state)) if kind == "closure" else cell
    cr.Recurrent(given)(torch.randn(5, 3, 4), resets=torch.zeros(5, 3))[0].sum().backward()
    assert cell.norm.num_batches_tracked == 5
