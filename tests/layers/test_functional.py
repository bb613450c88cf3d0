"""The flat-vector functions."""

import dataclasses
import functools

import pytest
import torch
from cases import CELLS, COMPILERS, Case, assert_same, cases, description, with_gradients
from hypothesis import given
from operators import Recorder
from torch.utils._python_dispatch import TorchDispatchMode

from torch_cudnnrnn import functional as F
from torch_cudnnrnn import interop
from torch_cudnnrnn._frontend import stack
from torch_cudnnrnn._frontend.dropout import seeded_dropout

flat_cases = cases(small=True, dropout=False).map(
    lambda case: dataclasses.replace(
        case, bias=True, has_hx=True, packed=False, reset_rate=0.0, layout="dense"
    )
)


def tensors_of(case, device="cpu"):
    """The flat vector, x and the states."""
    params = torch.tensor(interop.to_flat(case.layer()), device=device, requires_grad=True)
    return [params, *case.inputs(device)]


def cudnn_rnn(case, params, x, *states, **options):
    def turned(tensors):
        return [t.transpose(0, 1) if case.batch_first else t for t in tensors if t is not None]

    options = (
        description(case)[1]
        | {"sequence_lengths": case.lengths, "time_major": not case.batch_first}
        | options
    )
    output, *finals = F.cudnn_rnn(x, *[*turned(states), None][:2], params, **options)
    return (output, *turned(finals))


def mxnet_rnn(case, params, x, *states, **options):
    low, high = case.clip or (None, None)
    return F.mxnet_rnn(
        *(x, params, *[*states, None][:2], case.lengths),
        state_size=case.hidden,
        num_layers=case.layers,
        mode=case.cell,
        bidirectional=case.bidirectional,
        state_outputs=True,
        projection_size=case.proj or None,
        lstm_state_clip_min=low,
        lstm_state_clip_max=high,
        **options,
    )


@pytest.mark.parametrize(
    ("function", "lacks"),
    [(cudnn_rnn, {"clip": None}), (mxnet_rnn, {"skip": False, "batch_first": False})],
)
@given(case=flat_cases)
def test_matches_the_module_and_passes_gradcheck(device, function, lacks, case):
    case = dataclasses.replace(case, **lacks)
    tensors, function = tensors_of(case, device), functools.partial(function, case)
    assert_same(list(function(*tensors)), case.call(case.layer(), *case.inputs()))
    assert torch.autograd.gradcheck(function, tensors, fast_mode=True, nondet_tol=1e-12)


@given(case=flat_cases)
def test_canonical_round_trip(case):
    sizes, options = description(case)
    params = torch.randn(F.params_size(*sizes, **options))
    weights, biases = F.params_to_canonical(params, *sizes, **options)
    gates, passes = {"lstm": 4, "gru": 3}.get(case.cell, 1), case.layers * (1 + case.bidirectional)
    assert len(biases) == 2 * gates * passes
    assert len(weights) == len(biases) + passes * bool(case.proj) - case.skip * gates * (
        1 + case.bidirectional
    )
    assert torch.equal(F.canonical_to_params(weights, biases, *sizes, **options), params)
    assert torch.equal(
        F.canonical_to_params([w.flatten() for w in weights], biases, *sizes, **options), params
    )


def test_auto_select():
    for size, mode in (6, "skip_input"), (5, "linear_input"):
        assert F.params_size(1, 6, size, input_mode="auto_select") == F.params_size(
            1, 6, size, input_mode=mode
        )
    case = Case(input_size=6, skip=True, proj=2)
    assert_same(
        cudnn_rnn(case, *tensors_of(case), input_mode="auto_select"),
        cudnn_rnn(case, *tensors_of(case)),
    )


def test_a_projection_to_the_full_width_means_none():
    assert F.params_size(2, 6, 5, num_proj=6) == F.params_size(2, 6, 5)


def test_only_lstm_reads_input_c():
    params, x, h = tensors_of(Case("gru"))
    assert (
        F.cudnn_rnn(x, h, torch.zeros(()), params, rnn_mode="gru", direction="bidirectional")[2]
        is None
    )


def test_weights_are_views_and_backward_builds_one_vector(monkeypatch):
    tensors, run, weights, full_size = tensors_of(Case()), stack._run, [], []
    monkeypatch.setattr(
        stack, "_run", lambda on, call: weights.extend(call.weights) or run(on, call)
    )

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if torch.is_tensor(result) and result.numel() == tensors[0].numel() and not op.is_view:
                full_size.append(op)
            return result

    with Watch():
        torch.autograd.grad(cudnn_rnn(Case(), *tensors)[0].sum(), tensors[0])
    assert {weight.untyped_storage().data_ptr() for weight in weights} == {tensors[0].data_ptr()}
    assert full_size == [torch.ops.aten.cat.default]


def test_seeds_select_a_stream_that_advances_and_replays(device):
    def two_calls(**seeds):
        tensors = tensors_of(Case(), device)
        torch.manual_seed(5)
        return [cudnn_rnn(Case(), *tensors, dropout=0.5, **seeds)[0].tolist() for _ in range(2)]

    choices = [
        {},
        {"seed": 1},
        {"seed2": 1},
        {"seed": 2},
        {"seed": -1},
        {"seed": 2**40, "seed2": 2**63},
    ]
    runs = [two_calls(**seeds) for seeds in choices]
    assert len({str(call) for run in runs for call in run}) == 2 * len(choices)
    assert runs == [two_calls(**seeds) for seeds in choices]

    layer, inputs = Case(dropout=0.5).layer(device=device), Case().inputs(device)
    torch.manual_seed(5)
    assert_same(Case().call(layer, *inputs)[0].tolist(), runs[0][0])


@pytest.mark.parametrize("p", [0.1, 0.5, 1.0])
def test_seeded_masks_have_the_right_rate_and_are_unrelated(p):
    masks = []
    for seed in 7, 8:
        torch.manual_seed(0)
        masks.append(seeded_dropout(torch.ones(200_000), p, seed, 0))
    assert masks[0].max() == pytest.approx(1 / (1 - p) if p < 1 else 0)
    assert (masks[0] == 0).float().mean() == pytest.approx(p, abs=0.005)
    assert ((masks[0] == 0) & (masks[1] == 0)).float().mean() == pytest.approx(p * p, abs=0.005)


@pytest.mark.parametrize("backend", [None, *COMPILERS])
def test_is_training_false(device, fresh_compiler, backend):
    tensors = tensors_of(Case(), device)

    def infer(*tensors):
        return cudnn_rnn(Case(), *tensors, dropout=0.5, is_training=False)

    results = (torch.compile(infer, fullgraph=True, backend=backend) if backend else infer)(
        *tensors
    )
    assert_same(list(results), Case().expected()[:3])
    with pytest.raises(RuntimeError, match="is_training"):
        results[2].sum().backward()


def test_is_training_false_keeps_no_reserve_and_refuses_forward_mode():
    params, x, *states = tensors_of(Case())
    with Recorder() as recorder:
        cudnn_rnn(Case(), params, x, *states, is_training=False)
    assert recorder.names() == ["rnn"]
    with pytest.raises(RuntimeError, match="is_training"):
        torch.func.jvp(
            lambda x: cudnn_rnn(Case(), params, x, *states, is_training=False), (x,), (x,)
        )


def test_mxnet_drops_only_in_training():
    tensors = tensors_of(Case())
    plain = with_gradients(mxnet_rnn(Case(), *tensors), tensors)
    assert_same(with_gradients(mxnet_rnn(Case(), *tensors, p=0.5), tensors), plain, 0)
    assert not torch.equal(mxnet_rnn(Case(), *tensors, p=0.5, training=True)[0], plain[0])


def test_mxnet_clips_nan(device):
    case = Case(clip=(-0.5, 0.5))
    params, x, h, c = tensors_of(case, device)
    assert mxnet_rnn(case, params, x, h, c * torch.nan)[0].isnan().all()
    assert (
        mxnet_rnn(case, params, x, h, c * torch.nan, lstm_state_clip_nan=True)[0].isfinite().all()
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "case", "options"),
    [
        (
            cudnn_rnn,
            Case(proj=2, lengths=(4, 0, 2), batch_first=True),
            {"dropout": 0.3, "seed": 3, "seed2": -4},
        ),
        (mxnet_rnn, Case(clip=(-0.3, 0.4), lengths=(4, 1, 2)), {"p": 0.3, "training": True}),
    ],
)
def test_in_a_full_graph_with_dropout(device, fresh_compiler, function, case, options):
    tensors, outcomes = tensors_of(case, device), []

    def run(*tensors):
        return function(case, *tensors, **options)

    with torch._inductor.config.patch(fallback_random=True):  # so that the masks are eager mode's
        for form in (run, torch.compile(run, fullgraph=True, dynamic=True)):
            torch.manual_seed(1)
            outcomes.append(with_gradients(form(*tensors), tensors))
    assert_same(*outcomes)


@pytest.mark.parametrize("cell", CELLS)
def test_a_vector_of_the_wrong_length_says_what_was_expected(cell):
    params, *rest = tensors_of(Case(cell))
    for function in (cudnn_rnn, mxnet_rnn):
        with pytest.raises(
            ValueError,
            match=rf"expected a vector of {len(params)} elements.*got shape \[{len(params) - 1}\]",
        ):
            function(Case(cell), params[1:], *rest)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"rnn_mode": "LSTM"},
            "rnn_mode: expected one of lstm, gru, rnn_tanh, rnn_relu, got 'LSTM'",
        ),
        ({"input_mode": "skip"}, "input_mode: expected one of"),
        (
            {"input_mode": "skip_input"},
            "expected the input size to equal the hidden size, got 5 and 6",
        ),
        ({"direction": "both"}, "direction: expected one of"),
        ({"algorithm": "fast"}, "algorithm: expected one of"),
        ({"dropout": 1.5}, "dropout: expected a number from 0 to 1"),
        ({"seed": 0.5}, "seed: expected an integer"),
        ({"num_proj": 7}, "num_proj: expected at most"),
        ({"rnn_mode": "gru", "num_proj": 2}, "num_proj: expected none for gru"),
        ({"sequence_lengths": [1, 2, 5]}, r"lengths\[2\]: expected an integer from 0 to 4"),
    ],
)
def test_bad_cudnn_rnn_options(options, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        cudnn_rnn(Case(), *tensors_of(Case()), **options)


def test_bad_states_and_clips():
    params, x, h, c = tensors_of(Case())
    for run, message in [
        (lambda: cudnn_rnn(Case(), params, x, h), "input_c: expected a tensor, got NoneType"),
        (lambda: cudnn_rnn(Case(), params, x[0], h, c), "input: expected 3 dimensions"),
        (lambda: cudnn_rnn(Case(), params, x, h[:3], c), "input_h: expected 2 state"),
        (lambda: cudnn_rnn(Case(), params, x, h, c[:, :2]), r"input_c: expected shape \[4, 3, 6\]"),
        (lambda: cudnn_rnn(Case(), params.float(), x, h, c), "expected dtype float64, got float32"),
        (lambda: mxnet_rnn(Case(), params, x, h[:2], c), r"state: expected shape \[4, 3, 6\]"),
        (lambda: mxnet_rnn(Case("gru"), params, x, h, c), "state_cell: expected None"),
        (lambda: mxnet_rnn(Case(clip=(1, None)), params, x, h, c), "both or neither"),
        (lambda: mxnet_rnn(Case(clip=(1, 0)), params, x, h, c), "min <= max"),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            run()


def test_canonical_weights_of_the_wrong_shape_or_order():
    weights, biases = F.params_to_canonical(torch.randn(F.params_size(1, 4, 3)), 1, 4, 3)
    for wrong, message in [
        (
            (weights[::-1], biases),
            r"weights\[0\]: expected shape \[4, 3\], a part of weight_ih, got \[4, 4\]",
        ),
        (([w.T for w in weights], biases), r"weights\[0\]: expected shape \[4, 3\]"),
        ((weights, biases[:4]), "biases: expected 8 tensors, got 4"),
        ((weights, [b.double() for b in biases]), r"biases\[0\]: expected torch.float32"),
    ]:
        with pytest.raises(ValueError, match=message):
            F.canonical_to_params(*wrong, 1, 4, 3)
