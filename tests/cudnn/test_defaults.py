"""The settings that users have: torch's default switches, with float32 or half precision."""

import pytest
import torch
from cases import CELLS, Case

import torch_cudnnrnn as cr

# Of the norm, against float64.
TOLERANCES = {"tf32": 5e-3, "float16": 2e-2, "autocast": 2e-2, "bfloat16": 1e-1}
FORMS = {
    "full": {},
    "lengths": {"lengths": (33, 0, 17, 2, 33, 9, 9, 30)},
    "packed with resets": {
        "lengths": (33, 1, 17, 2, 33, 9, 9, 30),
        "packed": True,
        "reset_rate": 0.1,
    },
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("cell", CELLS)
def test_against_float64(cudnn_device, cell, precision, form):
    hidden = 40 if cudnn_device == "cuda" else 4  # There cuDNN has been wrong in float16.
    case = Case(cell, steps=33, batch=8, input_size=hidden, hidden=hidden, **FORMS[form])
    dtype = getattr(torch, precision, None) if "float" in precision else torch.float32
    layer = case.layer(device=cudnn_device, dtype=dtype)
    with (
        torch.backends.cudnn.flags(enabled=True, allow_tf32=True),
        torch.autocast(cudnn_device, torch.float16, precision == "autocast"),
    ):
        found = case.run(layer)
    # Rounding flips a few of relu's units, each of which changes a gradient by its whole share.
    tolerance = max(TOLERANCES[precision], 0.2 * (cell == "rnn_relu"))
    for i, (ours, truth) in enumerate(zip(found, case.expected(), strict=True)):
        bound = TOLERANCES[precision] if i < 2 else tolerance
        assert (ours.cpu() - truth).norm() <= bound * truth.norm()


@pytest.mark.parametrize("kind", [cr.LSTM, cr.GRU, cr.RNN])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("lengths", [None, [40, 3]])
def test_small_layers_do_not_end_up_on_the_standard_algorithm(cudnn_device, kind, dtype, lengths):
    layer = kind(32, 32, device=cudnn_device, dtype=dtype)
    x = torch.ones(40, 2, 32, device=cudnn_device, dtype=dtype)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        assert "algorithm is 'persist_static_small_h'" in cr.explain(layer, x, lengths=lengths)
