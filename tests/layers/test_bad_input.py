"""Bad input gets a clear error; ordinary input in another form gets the same result."""

import numpy as np
import pytest
import torch
from cases import CELLS, LAYOUTS, Case, assert_same, flat, relaid
from operators import operator_call
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import torch_cudnnrnn as cr
from torch_cudnnrnn._core.native import ops

ERRORS = (TypeError, ValueError, RuntimeError)


def packed(x, sizes):
    return PackedSequence(x.flatten(0, 1), torch.tensor(sizes, dtype=torch.int64))


def with_weight(layer, name, value):
    getattr(layer, name).data = value
    return layer


def without_weight(layer, name):
    delattr(layer, name)
    return layer


def with_freed_weight(layer):
    layer.weight_hh_l1.data = layer.weight_hh_l1.detach().clone()  # A part of a block stays.
    layer.weight_hh_l1.untyped_storage().resize_(0)
    return layer


# Each takes the layer, x of shape [4, 3, 5], and h and c of shape [4, 3, 6].
BAD_CALLS = {
    "Expected input to be 2D or 3D, got 1D": lambda m, x, h, c: m(x[0, 0]),
    "Expected input to be 2D or 3D, got 4D": lambda m, x, h, c: m(x[None]),
    "Expected 5, got 4": lambda m, x, h, c: m(x[..., :4]),
    "Expected 5, got 0": lambda m, x, h, c: m(x[..., :0]),
    "Expected sequence length to be larger than 0": lambda m, x, h, c: m(x[:0]),
    "input: expected a Tensor or PackedSequence, got list": lambda m, x, h, c: m(x.tolist()),
    r"input dtype \(torch.int64\) does not match": lambda m, x, h, c: m(x.long()),
    "expected the input's device meta": lambda m, x, h, c: m(x.to("meta")),
    "expected the input's device .* got meta": lambda m, x, h, c: m(x, (h.to("meta"), c)),
    r"hx: expected a pair of tensors \(h_0, c_0\), got one Tensor": lambda m, x, h, c: m(x, h),
    "hx: expected a pair.*got one Tensor": lambda m, x, h, c: m(x, torch.stack([h, c])),
    r"hx: expected a pair.*\(Tensor, NoneType\)": lambda m, x, h, c: m(x, (h, None)),
    r"hx\[0\]: expected shape \[4, 3, 6\], got \[4, 1, 6\]": lambda m, x, h, c: m(x, (h[:, :1], c)),
    r"hx\[1\]: expected shape \[4, 3, 6\], got \[2, 3, 6\]": lambda m, x, h, c: m(x, (h, c[:2])),
    r"hx\[1\]: expected dtype float64, got float32": lambda m, x, h, c: m(x, (h, c.float())),
    "hx should also be 3-D but got 2-D": lambda m, x, h, c: m(x, (h[0], c[0])),
    "hx should also be 2-D but got 3-D": lambda m, x, h, c: m(x[0], (h, c)),
    r"lengths\[1\]: expected an integer from 0 to 4, got -1": lambda m, x, h, c: m(
        x, lengths=[1, -1, 2]
    ),
    r"lengths\[2\]: expected an integer from 0 to 4, got 5": lambda m, x, h, c: m(
        x, lengths=[1, 1, 5]
    ),
    r"lengths\[0\]: .* got 1.5": lambda m, x, h, c: m(x, lengths=[1.5, 1, 2]),
    r"lengths\[0\]: .* got 2.000000001": lambda m, x, h, c: m(x, lengths=[2.000000001, 1, 2]),
    r"lengths\[0\]: .* got nan": lambda m, x, h, c: m(x, lengths=torch.full((3,), torch.nan)),
    r"lengths: expected shape \[3\].* got \[2\]": lambda m, x, h, c: m(x, lengths=[1, 2]),
    r"lengths: expected shape \[3\].* got \[3, 1\]": lambda m, x, h, c: m(
        x, lengths=[[1], [2], [3]]
    ),
    "lengths: expected integers, got dtype bool": lambda m, x, h, c: m(x, lengths=[True] * 3),
    "lengths: expected a tensor, a list or an array": lambda m, x, h, c: m(x, lengths="123"),
    "lengths: expected None with a PackedSequence": lambda m, x, h, c: m(
        packed(x, [3] * 4), lengths=[4] * 3
    ),
    r"resets: expected shape \[4, 3\].* got \[3, 4\]": lambda m, x, h, c: m(
        x, resets=torch.zeros(3, 4)
    ),
    "resets: expected only 0 and 1, got 0.5": lambda m, x, h, c: m(
        x, resets=torch.full((4, 3), 0.5)
    ),
    r"resets: expected shape \[12\]": lambda m, x, h, c: m(
        packed(x, [3] * 4), resets=torch.zeros(4, 3)
    ),
    "resets: expected it packed with": lambda m, x, h, c: m(
        packed(x, [3] * 4), resets=packed(x[..., 0], [4] * 3)
    ),
    "Expected 5, got 3": lambda m, x, h, c: m(packed(x[..., :3], [3] * 4)),
    "batch_sizes: expected sizes that never grow": lambda m, x, h, c: m(packed(x, [3, 4, 3, 2])),
    "batch_sizes: expected them to add up to the input's 12 rows, got 9": lambda m, x, h, c: m(
        packed(x, [3] * 3)
    ),
    "batch_sizes: .* got at least 15": lambda m, x, h, c: m(packed(x, [3] * 6)),
    r"batch_sizes\[4\]: expected an integer from 1": lambda m, x, h, c: m(
        packed(x, [3, 3, 3, 3, 0])
    ),
    r"batch_sizes\[0\]: expected an integer from 1": lambda m, x, h, c: m(packed(x, [-3, 15])),
    "batch_sizes: expected one entry per step": lambda m, x, h, c: m(packed(x, [])),
    "hx: expected a batch of 2": lambda m, x, h, c: m(
        pack_padded_sequence(x[:, :2], [1, 2], enforce_sorted=False), (h, c)
    ),
    r"bias_hh_l1: expected shape \[24\], got \[5\]": lambda m, x, h, c: with_weight(
        m, "bias_hh_l1", x[0, 0]
    )(x),
    "weight_hh_l0_reverse: expected dtype": lambda m, x, h, c: with_weight(
        m, "weight_hh_l0_reverse", x.new_ones(24, 6).float()
    )(x),
    "weight_ih_l1: expected a tensor, got NoneType": lambda m, x, h, c: without_weight(
        m, "weight_ih_l1"
    )(x),
    "weight_hh_l1: expected a storage": lambda m, x, h, c: with_freed_weight(m)(x),
    "input: expected a dense tensor, got a nested one.*lengths=": lambda m, x, h, c: m(
        torch.nested.nested_tensor([x[:2, 0], x[:, 1]], layout=torch.jagged)
    ),
    "input: expected a dense tensor, got the layout torch.sparse_coo": lambda m, x, h, c: m(
        x.to_sparse()
    ),
    "resets: expected a tensor, a list or an array.*equal size": lambda m, x, h, c: m(
        x, resets=[torch.zeros(3), torch.zeros(2)]
    ),
    "too large": lambda m, x, h, c: m(x[:1, :1].expand(2**30, 2**30, 5)),
}


@pytest.mark.parametrize("message", BAD_CALLS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_bad_calls(device, message, mode):
    layer, inputs = (
        Case().layer(device=device),
        [tensor.detach() for tensor in Case().inputs(device)],
    )
    with mode(), pytest.raises(ERRORS, match=message):
        BAD_CALLS[message](layer, *inputs)
    assert_same(inputs, Case().inputs(), 0)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float64])
def test_autocast_does_not_hide_the_inputs_dtype(dtype):
    with torch.autocast("cpu"), pytest.raises(ValueError, match=rf"input dtype \({dtype}\)"):
        cr.GRU(3, 4)(torch.ones(5, 3, dtype=dtype))


@pytest.mark.filterwarnings("ignore:.*nested")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
@pytest.mark.parametrize("batch_first", [False, True])
def test_a_nested_tensor_is_pointed_to_lengths(layout, batch_first):
    x = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(4, 3)], layout=layout)
    with pytest.raises(TypeError, match=r"input: .* nested one.*lengths="):
        cr.GRU(3, 4, batch_first=batch_first)(x)


def test_token_ids_in_the_flat_functions():
    ids, h = torch.ones(5, 2, 3, dtype=torch.int64), torch.zeros(1, 2, 4)
    with (
        torch.autocast("cpu"),
        pytest.raises(RuntimeError, match=r"input: .* got int64; token ids"),
    ):
        cr.functional.cudnn_rnn(ids, h, h, torch.zeros(cr.functional.params_size(1, 4, 3)))


def test_dropout_does_not_hide_surplus_states():
    with pytest.raises(RuntimeError, match=r"hx: expected shape \[2, batch, 4\], got \[3, 1, 4\]"):
        cr.GRU(3, 4, 2, dropout=0.5)(torch.ones(5, 1, 3), torch.ones(3, 1, 4))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: cr.LSTM(3, 4, input_mode="skip_input"), "input_mode='skip_input'.*got 3 and 4"),
        (lambda: cr.LSTM(3, 4, input_mode="skip"), "input_mode: expected one of"),
        (lambda: cr.LSTM(3, 4, algorithm=1), "algorithm: expected one of"),
        (lambda: cr.LSTM(3, 4, cell_clip=-1), "cell_clip: expected a bound of at least 0"),
        (lambda: cr.LSTM(3, 4, cell_clip=(0, float("nan"))), "cell_clip: expected .* min <= max"),
        (lambda: cr.LSTM(3, 4, cell_clip="1"), "cell_clip: expected a bound or a pair"),
        (lambda: cr.LSTM(3, 4, clip_nan=True), "clip_nan: expected cell_clip"),
        (lambda: cr.GRU(3, 4, cell_clip=1), "only supported for LSTM"),
        (lambda: cr.GRU(3, 4, proj_size=2), "only supported for LSTM"),
        (lambda: cr.GRU(3, 4, layers=2), "unexpected keyword argument 'layers'"),
        (lambda: cr.RNN(3, 4, nonlinearity="gelu"), "nonlinearity: expected one of tanh, relu"),
        (lambda: cr.GRU(3, 4)(torch.ones(1, 3), (torch.ones(1, 4),)), "hx: expected a tensor"),
        (lambda: cr.convert([nn.GRU(1, 1)]), "model: expected a torch.nn.Module"),
    ],
)
def test_bad_options(make, message):
    with pytest.raises(ERRORS, match=message):
        make()


def test_bad_calls_of_the_raw_operators(device):
    call = operator_call(Case(), device)
    for change, message in [
        ({"weights": call.weights[:-1]}, "weights: expected 16 tensors for these options, got 15"),
        ({"states": call.states[:1]}, "states: expected none or 2"),
        ({"cell": "LSTM"}, "cell: expected one of"),
        ({"algorithm": ""}, "algorithm: expected one of"),
        ({"num_layers": 2**62}, "too large"),
        ({"clip_min": 0.0}, "both or neither"),
        ({"input": call.input[0]}, "input: expected 3 dimensions"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            ops.rnn.default(*call._replace(**change))

    with torch.no_grad():
        output, _, _, reserve, host = ops.rnn_forward.default(*call, None)
        for wrong in (reserve[:-8], torch.cat([reserve, reserve])):
            with pytest.raises(RuntimeError, match=f"reserve_space: expected {len(reserve)} bytes"):
                ops.rnn_backward.default(
                    *call, output, wrong, output, None, None, True, True, True, host, False
                )
        with pytest.raises(RuntimeError, match="grad_output: expected shape"):
            ops.rnn_backward.default(
                *call, output, reserve, output[1:], None, None, True, True, True, host, False
            )


def test_lengths_resets_and_states_in_other_forms(device):
    layer, (x, h, c) = Case().layer(device=device), Case().inputs(device)
    lengths, resets = torch.tensor([3, 0, 4]), torch.rand(4, 3) < 0.4
    expected = flat(layer(x, (h, c), lengths=lengths, resets=resets))
    dtypes = [torch.uint8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float32]
    forms = [
        torch.Tensor.tolist,
        torch.Tensor.numpy,
        lambda t: t.flip(0).numpy()[::-1],
        lambda t: list(t.numpy()),
        lambda t: list(t.numpy().astype(np.uint64)),
        lambda t: t.numpy().astype(np.uint64),
        lambda t: list(t.to(device)),
        lambda t: [t[0], *t[1:].tolist()],
    ]
    forms += [lambda t, dtype=dtype: t.to(device, dtype) for dtype in dtypes]
    forms += [lambda t: torch.stack([t, t], -1)[..., 0], lambda t: t.float().requires_grad_()]
    for form in forms:
        found = flat(layer(x, [h, c], lengths=form(lengths), resets=form(resets)))
        found[0].sum().backward()
        assert_same(found, expected, 0)


def test_lengths_as_tensors_of_one_element_or_of_mixed_dtypes():
    layer, x = cr.GRU(1, 2), torch.randn(300, 2, 1)
    for lengths in torch.tensor([[4], [259]]), [torch.tensor(4).bfloat16(), torch.tensor(259)]:
        assert_same(layer(x, lengths=list(lengths)), layer(x, lengths=[4, 259]), 0)
    resets = torch.rand(300, 1) < 0.5
    assert_same(layer(x[:, :1], resets=list(resets)), layer(x[:, :1], resets=resets), 0)


def test_numpy_integers_as_sizes():
    layer = cr.LSTM(
        np.int64(3), np.int32(4), np.uint8(2), proj_size=np.int16(2), cell_clip=np.float32(1)
    )
    assert layer(torch.ones(5, 3))[0].shape == (5, 2)
    assert cr.functional.params_size(np.int8(2), np.int8(100), np.int8(100)) == 161600


def off_by_one_byte(tensor):
    if tensor.is_cuda:
        return tensor  # CUDA itself faults on these
    buffer = bytearray(1) + tensor.numpy().tobytes()
    return torch.frombuffer(buffer, dtype=tensor.dtype, offset=1).view(tensor.shape)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("layout", [*LAYOUTS[1:], "expanded", "byte", "negated"])
def test_tensors_laid_out_in_other_ways(device, cell, layout):
    def other(tensor):
        if layout == "expanded":
            return tensor[:1].expand(tensor.shape)
        if layout == "negated":
            return torch.complex(tensor, -tensor).conj().imag
        return off_by_one_byte(tensor) if layout == "byte" else relaid(tensor, layout)

    def run(prepare):
        case = Case(cell)
        layer = case.layer(device=device)
        for name, weight in list(layer.named_parameters()):
            setattr(layer, name, nn.Parameter(prepare(weight.detach())))
        inputs = [prepare(tensor.detach()).requires_grad_() for tensor in case.inputs(device)]
        results = case.call(layer, *inputs)
        grads = [prepare(result.detach().cos()) for result in results]
        return *results, *torch.autograd.grad(results, [*inputs, *layer.parameters()], grads)

    assert_same(
        run(other), run(lambda t: other(t).clone(memory_format=torch.contiguous_format)), 1e-14
    )


def test_resets_kept_from_inference_mode():
    with torch.inference_mode():
        resets = torch.ones(4, 3, dtype=torch.bool)
    x = Case().inputs()[0]
    grads = [
        torch.autograd.grad(Case().layer()(x, resets=r)[0].sum(), x)
        for r in (resets, resets.clone())
    ]
    assert_same(*grads, 0)


@pytest.mark.parametrize("kept_bytes", [0, 8])
@pytest.mark.parametrize("make", [cr.LSTM, cr.GRUCell, lambda *sizes: cr.freeze(cr.GRU(*sizes))])
def test_a_freed_weight(make, kept_bytes):
    layer = make(3, 4)
    [*layer.state_dict().values()][-1].untyped_storage().resize_(kept_bytes)
    with pytest.raises(RuntimeError, match="freed or shrunk"):
        layer(torch.zeros(2, 3))
