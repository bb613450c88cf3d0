"""Malformed arguments to the raw operators: an error or a right result, never a crash.

`make sanitize` runs this under AddressSanitizer and UBSan.
"""

import dataclasses
import math

import pytest
import torch
from cases import CELLS, assert_same, cases, make_cell, plans, threaded
from hypothesis import event, given, settings
from hypothesis import strategies as st
from operators import operator_call

from torch_cudnnrnn._core.arguments import Call
from torch_cudnnrnn._core.call import differentiable, initial_states
from torch_cudnnrnn._core.cells import PLACES
from torch_cudnnrnn._core.native import ops
from torch_cudnnrnn._reference.gradients import reference_gradients
from torch_cudnnrnn._reference.rnn import reference

_DTYPES = [
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.int64,
    torch.uint8,
    torch.bool,
    torch.complex64,
    torch.float8_e5m2,
]


def freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


_TENSOR_DAMAGE = st.sampled_from(
    [
        lambda t: t[1:],
        lambda t: t[..., :-1],
        lambda t: t[:0],
        lambda t: t[None],
        lambda t: t.flatten(),
        lambda t: t.flatten()[:1].sum(),
        lambda t: t.transpose(0, -1),
        lambda t: t.flip(0),
        lambda t: torch.cat([t, t]),
        lambda t: t[:1].expand(t.shape),
        lambda t: t[:1].expand(2**50, *t.shape[1:]),
        lambda t: t.to("meta"),
        lambda t: t.long() + 1,
        lambda t: t.long() - 2,
        lambda t: t.long() * 2**61,
        lambda t: None,
        freed,
        *(lambda t, dtype=dtype: t.to(dtype) for dtype in _DTYPES),
    ]
)
_INTEGERS = st.one_of(st.integers(-2, 8), st.sampled_from([2**31, 2**62, 2**63 - 1, -(2**63)]))
_SMALL_TENSORS = st.lists(st.integers(-1, 5), max_size=5).map(
    lambda v: torch.tensor(v, dtype=torch.int64)
)
_BOUNDS = st.sampled_from([None, 0.0, -1.0, 1.0, 1e300, math.inf, -math.inf, math.nan])
_NAMES = st.sampled_from(
    ["lstm", "gru", "rnn_tanh", "", "lstm\0", "standard", "persist_static", "autotune"]
)


def damaged(data, name, value):
    if isinstance(value, list):
        index = data.draw(st.integers(0, max(len(value) - 1, 0)))
        changed = [damaged(data, name, item) for item in value[index : index + 1]]
        middle = data.draw(st.sampled_from([changed, changed, [], value[index : index + 1] * 2]))
        return value[:index] + middle + value[index + 1 :]
    if isinstance(value, torch.Tensor):
        damage = data.draw(_TENSOR_DAMAGE)
        if value.numel() > 2**30 or (value.numel() and not value.untyped_storage().nbytes()):
            return value  # torch's own operators would fail on it
        try:
            return damage(value)
        except (IndexError, RuntimeError):
            return value
    if name.startswith("clip_m"):
        return data.draw(_BOUNDS)
    if isinstance(value, bool):
        return not value
    return data.draw(
        {int: _INTEGERS, str: _NAMES}.get(
            type(value), _INTEGERS if name == "size" else _SMALL_TENSORS
        )
    )


def with_damage(data, arguments):
    arguments = dict(arguments)
    for name in data.draw(
        st.lists(st.sampled_from(list(arguments)), min_size=1, max_size=2, unique=True)
    ):
        arguments[name] = damaged(data, name, arguments[name])
    return arguments


def sound_call(case, device):
    call = operator_call(dataclasses.replace(case, dropout=0.0), device)
    return call._replace(
        input=call.input.detach(),
        states=[s.detach() for s in call.states],
        weights=[w.detach() for w in call.weights],
    )


def result_or_none(operator, *arguments):
    try:
        return operator(*arguments)
    except RuntimeError:
        return None


FREE_IN_BACKWARD = ("dy", "dh", "dc", "wants_input", "wants_states", "wants_weights", "sole_user")
MANY = settings(max_examples=max(settings().max_examples, 400))
pytestmark = pytest.mark.filterwarnings("ignore:Casting complex")


@MANY
@given(case=cases(small=True), plan=plans, data=st.data())
def test_forward(device, case, plan, data):
    arguments = with_damage(data, sound_call(case, device)._asdict() | {"size": None})
    size, call = arguments.pop("size"), Call(**arguments)
    with threaded(*plan), torch.inference_mode():
        inferred = result_or_none(ops.rnn.default, *call)
        trained = result_or_none(ops.rnn_forward.default, *call, size if size != 2**31 else None)
    assert inferred is not None or trained is None
    for found in inferred, trained and trained[:-2]:
        if found is not None and not call.input.is_meta:
            torch.testing.assert_close(found, reference(call), equal_nan=True)


@MANY
@given(case=cases(small=True), plan=plans, keep_forward=st.booleans(), data=st.data())
def test_backward(device, case, plan, keep_forward, data):
    call = sound_call(case, device)
    output, h, *c, reserve, host = ops.rnn_forward.default(*call, None)
    rest = {"output": output, "reserve": reserve, "dy": output, "dh": h, "dc": c[0] if c else None}
    rest |= {
        "wants_input": True,
        "wants_states": True,
        "wants_weights": True,
        "host": host,
        "sole_user": True,
    }
    sound = call._asdict() | rest
    open_to_damage = {name: sound[name] for name in FREE_IN_BACKWARD} if keep_forward else sound
    before, given = reserve.clone(), sound | with_damage(data, open_to_damage)
    with threaded(*plan), torch.inference_mode():
        found = result_or_none(ops.rnn_backward.default, *given.values())
    assert_same(reserve, before, 0)
    # No kernel can tell that a reserve came from another forward call.
    if found is None or any(given[n] is not sound[n] for n in sound if n not in FREE_IN_BACKWARD):
        return
    wanted = [given["wants_input"], *[given["wants_states"]] * (1 + len(c))]
    wanted += [given["wants_weights"]] * len(call.weights)
    event("gradients compared")
    call, grads = call._replace(states=initial_states(call)), [given[n] for n in ("dy", "dh", "dc")]
    assert_same(found, reference_gradients(call, grads, wanted) if any(wanted) else [])


@MANY
@given(case=cases(small=True, dropout=False), data=st.data())
def test_the_short_operators_of_a_layer(case, data):
    plain = {"lengths": None, "packed": False, "reset_rate": 0.0, "skip": False, "clip": None}
    call = sound_call(dataclasses.replace(case, **plain), "cpu")
    sound = {"tensors": differentiable(call), "place": PLACES[call.cell]}
    sound |= {name: getattr(call, name) for name in call._fields[7:12]}
    output, h, *_, reserve, _ = ops.layer_forward.default(*sound.values(), True)
    rest = {"reserve": reserve, "dy": output, "dh": h, "dc": None}
    result_or_none(
        ops.layer_backward.default, *with_damage(data, sound | rest).values(), True, True, True
    )

    tensors, place, *form = with_damage(data, sound).values()
    if (
        found := result_or_none(ops.layer_forward.default, tensors, place, *form, False)
    ) is not None:
        first_weight = len(tensors) - len(call.weights)
        changes = dict(zip(call._fields[6:12], ([*PLACES][place], *form), strict=True))
        changes |= {"states": tensors[1:first_weight], "weights": tensors[first_weight:]}
        assert_same(found, reference(call._replace(input=tensors[0], **changes)))


@MANY
@given(cell=st.sampled_from(CELLS), batch=st.sampled_from([1, 3, 40]), data=st.data())
def test_one_step_of_a_cell(cell, batch, data):
    module = make_cell(cell, 3, 2, package=torch.nn).requires_grad_(False)
    x, h = torch.randn(batch, 3).double(), torch.randn(batch, 2).double()
    sound = {"input": x, "h": h, "c": h.cos() if cell == "lstm" else None}
    sound |= dict(module.named_parameters()) | {"cell": cell}
    *_, reserve = ops.cell_forward.default(*sound.values(), True)
    rest = {"reserve": reserve, "dh": h, "dc": sound["c"]}
    result_or_none(
        ops.cell_backward.default, *with_damage(data, sound | rest).values(), True, True, True
    )

    x, h, c, *weights, name = with_damage(data, sound).values()
    found = result_or_none(ops.cell_forward.default, x, h, c, *weights, name, False)
    if found is not None:
        states = [state[None] for state in (h, c) if state is not None]
        weights = [weight for weight in weights if weight is not None]
        options = (
            name,
            weights[1].shape[1],
            1,
            False,
            len(weights) > 2,
            0,
            False,
            None,
            None,
            False,
        )
        expected = reference(Call(x[None], states, weights, None, None, None, *options, "auto"))
        torch.testing.assert_close(found, [state[0] for state in expected[1:]], equal_nan=True)
