"""Steps that take the loop, and calls that are refused."""

import collections
import copy
import functools
import inspect
import random
import warnings

import numpy as np
import pytest
import torch
from scan_oracle import check, learn, loop, without_interpreter
from torch import nn
from torch.nn import functional as F

import torch_cudnnrnn as cr

SEEN = []


def branches(h, x):
    return (h + x if h.sum().item() > 0 else h - x), h


def appends(h, x):
    SEEN.append(h)
    return h + x, h


def in_place(h, x):
    h = h * 1
    return h + x.detach().clamp_(max=10), h


def clips_its_gradient(h, x):
    if h.requires_grad:
        h.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    h = h * x
    return h, h


NOT_NATIVE = {
    "uses torch.func": lambda h, x: (h - torch.func.grad(lambda q: q.sin().sum())(h) + x, h),
    "takes a number from data": branches,
    "changes something outside": appends,
    "changes a tensor from outside": in_place,
    "from data": lambda h, x: (h + x[x > 0].sum(), h),
}


@pytest.mark.parametrize("reason", NOT_NATIVE)
@pytest.mark.interpreter
def test_it_takes_the_loop_and_says_why_once(reason):
    step, init, xs = NOT_NATIVE[reason], learn(4, 4), learn(4, 4, 4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            check(step, init, xs, strict=False)
    (warning,) = [w for w in caught if "scan" in str(w.message)]
    assert reason in str(warning.message)
    lines, first = inspect.getsourcelines(step)
    assert any(f"{__file__}:{first + i}" in str(warning.message) for i in range(len(lines)))
    assert reason in cr.explain(step, init, xs)
    with pytest.raises(RuntimeError, match=f"strict=True.*{reason}"):
        cr.scan(step, init, xs, strict=True)


@pytest.mark.filterwarnings("ignore:scan runs this step")
def test_side_effects_happen_once_a_step():
    norm, twin = nn.BatchNorm1d(4), nn.BatchNorm1d(4)
    init, xs = torch.randn(3, 4), torch.randn(5, 3, 4)
    cr.scan(lambda h, x: (h + norm(x), None), init, xs)
    loop(lambda h, x: (h + twin(x), None), init, xs)
    torch.testing.assert_close(norm.state_dict(), twin.state_dict())

    mean, variance = torch.zeros(4), torch.ones(4)
    cr.scan(lambda h, x: (h + F.batch_norm(x, mean, variance, training=True), None), init, xs)
    torch.testing.assert_close(mean, twin.running_mean)

    SEEN.clear()
    cr.scan(appends, init, xs)
    assert len(SEEN) == len(xs)


@pytest.mark.filterwarnings("ignore:scan runs this step")
def test_watching_the_first_step_changes_no_complex_result():
    def step(h, x):
        return h, torch.linalg.lstsq(x, h, driver="gelss").residuals

    init, xs = (torch.randn(*shape, dtype=torch.complex128) for shape in ((4, 2), (3, 4, 3)))
    check(step, init, xs, strict=False)


def test_pythons_random_is_drawn_at_every_step():
    with pytest.warns(UserWarning, match="random"):
        _, ys = cr.scan(lambda h, x: (h, x + random.random()), torch.zeros(1), torch.zeros(9, 1))
    assert len(ys.unique()) == 9


def test_a_step_that_becomes_native():
    class Logging(nn.Module):
        def forward(self, h, x):
            if self.training:
                SEEN.append(h)
            return h + x, h

    cell, init, xs = Logging(), torch.randn(3, 4), torch.randn(5, 3, 4)
    with pytest.warns(UserWarning, match="changes something outside"):
        cr.scan(cell, init, xs)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        check(cell.eval(), init, xs, strict=False)


@pytest.mark.filterwarnings("ignore:scan runs this step")
@pytest.mark.parametrize(
    ("step", "init"),
    [
        (
            lambda state, x: ((state[0] + x, state[1] + 1), state[1]),
            (torch.ones(3, 4).double(), torch.tensor(0)),
        ),
        (lambda state, x: (None, x * 2), None),
        (lambda h, x: (h * 1j + x, h.abs()), torch.ones(3, 4, dtype=torch.complex128)),
        (lambda h, x: (h, x), torch.ones(3, 0)),
        (lambda h, x: (h, x), torch.ones(0, 4)),
    ],
)
def test_unusual_states(step, init):
    check(step, init, learn(5, 3, 4), strict=False)


def test_a_gradient_passes_through_a_complex_state_in_torch():
    init = torch.ones(3, 4, dtype=torch.complex128)
    with without_interpreter():
        check(lambda h, x: (h * 0.5 + x, h.real * h.imag + h.real), init, learn(5, 3, 4))


def test_structures():
    Pair = collections.namedtuple("Pair", "h c")

    def step(state, x):
        pair = Pair(state["pair"].c + x["a"][0], state["pair"].h)
        return {"none": None, "pair": pair}, {"z": [pair.h, None], "y": (x["b"],)}

    init = {"pair": Pair(learn(3, 4), learn(3, 4)), "none": None}
    xs = {"a": [learn(5, 3, 4)], "b": torch.randint(9, (5, 3))}
    found, expected = cr.scan(step, init, xs, strict=True), loop(step, init, xs)
    assert type(found[0]["pair"]) is Pair
    assert found[0]["none"] is found[1]["z"][1] is None
    torch.testing.assert_close(found, expected)


def _plain(h, x):
    return h + x, h


H, XS = torch.zeros(3, 4), torch.zeros(5, 3, 4)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((None, H, XS), {}, "step: expected a function"),
        ((_plain, "0", XS), {}, "init: expected tensors.*got str"),
        ((_plain, 0.0, XS), {}, r"y: expected the shape \[\] at every step"),
        ((_plain, H, [1, 2]), {}, "xs: expected tensors.*got int"),
        ((_plain, H, None), {}, "xs: expected at least one tensor"),
        ((_plain, H, XS[0, 0, 0]), {}, "xs: expected at least one step"),
        ((_plain, H, (XS, XS[:4])), {}, r"xs: expected 5 steps.*\[4, 3, 4\]"),
        ((_plain, H.to_sparse(), XS), {}, "init: expected a dense tensor"),
        (
            (_plain, H[:1], XS),
            {},
            r"state: expected the shape \[1, 4\] at every step, got \[3, 4\]",
        ),
        ((_plain, H.long(), XS), {}, "state: expected dtype torch.int64 at every step"),
        (
            (lambda h, x: ((h, h), h), H, XS),
            {},
            r"state: expected the structure Tensor.*\(Tensor, Tensor\)",
        ),
        ((lambda h, x: h, H, XS), {}, r"step: expected it to return \(state, y\), got Tensor"),
        ((lambda h, x: (h, 1), H, XS), {}, "y: expected tensors.*got int"),
        ((lambda h, x: (h @ x, h), H, XS), {}, "cannot be multiplied"),
        ((_plain, H, XS), {"reverse": 1}, "reverse: expected a bool"),
        ((_plain, H, XS), {"lengths": [1, 2]}, "lengths: expected as many sequences"),
        ((_plain, H, XS), {"lengths": [1, 2, 6]}, r"lengths\[2\]: expected an integer from 0 to 5"),
        ((_plain, H, XS), {"lengths": [1, -1, 2]}, r"lengths\[1\]"),
        ((_plain, H, XS), {"lengths": [1.5, 1, 2]}, r"lengths\[0\]"),
        ((_plain, H, XS), {"resets": torch.zeros(3, 5)}, r"resets: expected shape \[5, batch\]"),
        ((_plain, H, XS), {"resets": torch.zeros(5, 1)}, "resets: expected as many sequences"),
        ((lambda h, x: (h, h.sum()), H, XS), {"lengths": [1, 2, 3]}, "y: with lengths"),
    ],
)
def test_bad_input(arguments, options, message, strict):
    with (
        warnings.catch_warnings(),
        pytest.raises((TypeError, ValueError, RuntimeError), match=message),
    ):
        warnings.filterwarnings("error", "scan")
        cr.scan(*arguments, **options, strict=strict)


@pytest.mark.interpreter
def test_explain_sorts_the_work():
    embed, cell, head = nn.Embedding(9, 4), nn.Linear(8, 4), nn.Linear(4, 2)

    def step(h, token):
        h = torch.tanh(cell(torch.cat([embed(token), h], 1)))
        return h, head(h).log_softmax(1)

    forward = cr.explain(step, H.double(), torch.randint(9, (5, 3))).split("Backward")[0]
    assert [" ".join(line.split()) for line in forward.splitlines()] == [
        "Native, in float64.",
        "Forward",
        "before the loop, in torch: embedding",
        "before the loop: addmm",
        "inside the loop: addmm, tanh",
        "after the loop: addmm, log_softmax",
    ]


def test_a_hook_on_the_state():
    xs = learn(4, 3, 4)
    with pytest.warns(UserWarning, match="it registers a hook|it uses requires_grad"):
        check(clips_its_gradient, torch.ones(3, 4), xs, strict=False)


def test_a_cached_tensor_and_numpys_generator():
    @functools.lru_cache
    def mask():
        return torch.rand(3, 4)

    with pytest.warns(UserWarning, match="mask keeps a tensor in a cache"):
        check(lambda h, x: (h, x * mask()), H, XS + 1, strict=False)
    with pytest.raises(RuntimeError, match="NumPy's generator"):
        cr.scan(lambda h, x: (h, torch.from_numpy(np.random.randn(3))), H, XS, strict=True)


def with_many_obstacles(h, x):
    g = h * 1
    g = g + x @ torch.linalg.pinv(g.t() @ g + torch.eye(4))
    x += 1
    g = g * x.max().item()
    g = g if g.sum() > 0 else -g
    g = g.cumprod(1) + x[x > 0].sum()
    return g, h


def test_all_obstacles_are_reported_at_once_in_the_users_words():
    init, xs = torch.randn(3, 4), torch.randn(5, 3, 4)
    before, first = xs.clone(), with_many_obstacles.__code__.co_firstlineno
    texts = [cr.explain(with_many_obstacles, init, xs)]
    with pytest.raises(RuntimeError, match="strict=True") as raised:
        cr.scan(with_many_obstacles, init, xs, strict=True)
    assert torch.equal(xs, before)
    with pytest.warns(UserWarning, match="Python loop") as told:
        found = cr.scan(with_many_obstacles, init, xs)
    torch.testing.assert_close(found, loop(with_many_obstacles, init, before))
    for text in *texts, str(raised.value), str(told[-1].message):
        for line, words in [
            (2, "linalg.pinv is not a native operation"),
            (3, "+= changes a tensor from outside the step: x"),
            (4, "item takes a number from data into Python"),
            (5, "it branches on a tensor's value"),
            (6, "indexing by a tensor makes a shape from data"),
            (6, "cumprod is not a native operation"),
        ]:
            assert f"{words}, at {__file__}:{first + line}" in text


def adds_in_place(h, x):
    x += h
    return x * 1, h


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (adds_in_place, "+= changes a tensor from outside the step: x"),
        (lambda h, x: (h + x if random.random() < 0.5 else h, h), "Python's random module"),
        (lambda h, x: (h + x * random.random(), h), "Python's random module"),
        (lambda h, x: (h + x * 2 if x.requires_grad else h + x + x, h), "it uses requires_grad"),
        (lambda h, x: (torch.cond(h.sum() > 0, torch.sin, torch.cos, (x,)), h), "torch.cond"),
    ],
)
def test_the_words_and_the_line_of_an_obstacle(step, words):
    text = cr.explain(step, torch.zeros(3, 4), torch.ones(5, 3, 4))
    assert f"{words}, at {__file__}:" in text
    assert ";" not in text


def test_a_freed_storage_is_an_error():
    weight = learn(4)

    def run():
        return cr.scan(lambda h, x: (h * weight + x, None), H.double(), XS.double())[0].sum()

    loss = run()
    weight.untyped_storage().resize_(0)
    for action in run, loss.backward:
        with pytest.raises(RuntimeError, match="was freed"):
            action()


def test_explain_and_strict_leave_the_modules_alone():
    model = nn.Sequential(
        nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), nn.BatchNorm1d(4)
    )
    before, init, xs = copy.deepcopy(model.state_dict()), torch.randn(3, 4), torch.randn(5, 3, 4)

    def step(h, x):
        model.last = model(h + x)
        return model.last, h

    assert "State in attributes: _u, _v, last" in cr.explain(step, init, xs)
    with pytest.raises(RuntimeError, match="strict=True"):
        cr.scan(lambda h, x: (print(end=""), step(h, x))[1], init, xs, strict=True)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not hasattr(model, "last")
