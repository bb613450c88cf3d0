"""Rounding error, beside torch.nn's."""

import functools

import pytest
import torch
from cases import CELLS, Case, assert_same
from torch import nn

import torch_cudnnrnn as cr


def rms(tensor):
    return tensor.double().square().mean().sqrt().item()


def saturate(layer):
    """Through the input weights and biases: large recurrent weights would be chaotic."""
    with torch.no_grad():
        for name, weight in layer.named_parameters():
            weight *= 1 if "_hh" in name else 64
    return layer


@functools.cache
def on_torch_nn(case, prepare, device, dtype):
    """Every instruction set and the stand-in are held against the same slow run."""
    return [tensor.detach() for tensor in case.run(prepare(case.layer(nn, device, dtype)))]


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(
    ("steps", "prepare"),
    [(20, lambda layer: layer), (1000, lambda layer: layer), (50, saturate)],
    ids=["short", "long", "saturated"],
)
def test_float32_error_is_within_four_times_torchs(device_per_isa, cell, steps, prepare):
    case = Case(cell, steps, batch=4, input_size=20, hidden=36, layers=1)
    exact = on_torch_nn(case, prepare, "cpu", torch.float64)
    theirs = on_torch_nn(case, prepare, device_per_isa, torch.float32)
    ours = case.run(prepare(case.layer(cr, device_per_isa, torch.float32)))
    for mine, torchs, truth in zip(ours, theirs, exact, strict=True):
        assert rms(mine.cpu() - truth) <= max(4 * rms(torchs.cpu() - truth), 1e-6)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(60, 3, 20, 36), (1, 1, 37, 70), (2, 9, 70, 19)])
def test_half_precision_accumulates_in_float32(device_per_isa, cell, dtype, shape):
    case = Case(cell, *shape, layers=1)
    layer, inputs = (
        case.layer(device=device_per_isa, dtype=dtype),
        case.inputs(device_per_isa, dtype),
    )
    exact = case.layer(nn)
    exact.load_state_dict(layer.state_dict())
    exact_inputs = [tensor.detach().cpu().double().requires_grad_() for tensor in inputs]

    def run(layer, inputs):
        results = case.call(layer, *inputs)
        loss = sum(result.sum() for result in results)
        return [*results, *torch.autograd.grad(loss, [*inputs, *layer.parameters()])]

    # cuDNN itself rounds the state at every step, which can also flip a relu.
    roundings = 1 if device_per_isa == "cpu" else 16
    for ours, truth in zip(run(layer, inputs), run(exact, exact_inputs), strict=True):
        assert ours.dtype == dtype
        assert rms(ours.cpu() - truth) <= roundings * torch.finfo(dtype).eps * rms(truth)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_activations_keep_their_relative_accuracy(isa, dtype):
    magnitudes = torch.logspace(-30, 1.9, 4001, dtype=dtype)
    x = torch.cat([magnitudes, -magnitudes]).view(1, -1, 1)
    bound = 4 * torch.finfo(dtype).eps

    tanh = cr.RNN(1, 1, bias=False, input_mode="skip_input", dtype=dtype)
    assert (tanh(x)[0] / x.double().tanh() - 1).abs().max() < bound

    # With every weight 0 but the update gate's, a GRU that starts from 1 gives sigmoid(x).
    sigmoid = cr.GRU(1, 1, bias=False, dtype=dtype)
    sigmoid.weight_ih_l0.data = torch.tensor([[0], [1], [0]], dtype=dtype)
    sigmoid.weight_hh_l0.data.zero_()
    assert (sigmoid(x, torch.ones_like(x))[0] / x.double().sigmoid() - 1).abs().max() < bound


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf, 1e30])
def test_nan_and_infinity_appear_where_torchs_do(isa, cell, dtype, poison):
    case = Case(cell, steps=5, batch=7, hidden=19, has_hx=False)
    (x,) = case.inputs(dtype=dtype)
    clean = case.call(case.layer(dtype=dtype), x)
    x = x.detach().clone()
    x[2, 3, 1] = poison
    found = case.call(case.layer(dtype=dtype), x)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        expected = case.call(case.layer(nn, dtype=dtype), x)
    torch.testing.assert_close(found, expected, equal_nan=True, rtol=1e-4, atol=1e-5)
    others = [0, 1, 2, 4, 5, 6]
    assert_same([r[:, others] for r in found], [r[:, others] for r in clean], 0)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(10, 4, 16, 32), (3, 40, 3, 2)])
def test_half_precision_gradients_ignore_the_outputs_rounding(cell, dtype, shape):
    """Saturated units round to 1, where the derivative would be 0."""
    case = Case(cell, *shape, layers=1, bidirectional=False)
    ours, exact = case.layer(dtype=dtype), case.layer(nn)
    ours.bias_ih_l0.data += 5
    exact.load_state_dict(ours.state_dict())
    inputs, grads = case.inputs(dtype=dtype), []
    for layer, given in (ours, inputs), (exact, [tensor.double() for tensor in inputs]):
        loss = case.call(layer, *given)[0].sum()
        grads.append(torch.autograd.grad(loss, [*given, *layer.parameters()]))
    for found, truth in zip(*grads, strict=True):
        assert rms(found - truth) <= 0.004 * rms(truth)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_precision_weight_is_widened_exactly(isa, dtype):
    values = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(dtype)
    tiny = torch.finfo(torch.float32).tiny  # the engine flushes what is smaller
    values = values[~((values != 0) & (values.float().abs() < tiny))]
    for sign in 1, -1:
        layer = cr.RNN(1, 256, nonlinearity="relu", bias=False, dtype=dtype)
        for part in values[: len(values) // 256 * 256].view(-1, 256, 1):
            layer.weight_ih_l0.data = part
            found = layer(torch.full((1, 1), sign, dtype=dtype))[0]
            torch.testing.assert_close(
                found, (sign * part.t()).relu(), rtol=0, atol=0, equal_nan=True
            )
