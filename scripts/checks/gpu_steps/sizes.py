"""cuDNN's real reserve sizes against the bound that compiled graphs allocate."""

import itertools
from typing import Any

import torch

from torch_cudnnrnn._core.call import Layout
from torch_cudnnrnn._core.cells import CELLS
from torch_cudnnrnn._core.native import ops
from torch_cudnnrnn._cudnn.driver import CODES
from torch_cudnnrnn._cudnn.reserve_bound import reserve_bound

from . import attempt
from .calls import choice, packed, random_call


def _asked(call: Any, algorithm: str) -> int:
    return len(ops.cudnn_forward.default(*call, *choice(call, algorithm), 0)[-1])


def reserve_against_bound(device: str) -> Any:
    shapes = [(1, 1, 8), (7, 3, 33)] + [(100, 32, 128), (50, 64, 650)] * (device == "cuda")
    dtypes = [torch.float16, torch.float32, torch.float64]
    # The dynamic algorithm compiles for every shape, which takes too long here.
    forms = [
        "packed",
        "projected",
        "stacked",
        *(name for name in CODES if name != "persist_dynamic"),
    ]
    rows = []
    for cell, (steps, batch, hidden), dtype, form in itertools.product(
        CELLS, shapes, dtypes, forms
    ):
        if form == "projected" and cell != "lstm":
            continue
        stacked, proj = form == "stacked", hidden // 2 * (form == "projected")
        call = random_call(
            Layout(cell, 1 + 2 * stacked, hidden, hidden, stacked, proj, False),
            steps,
            batch,
            device,
            dtype,
        )
        if form == "packed":
            call = packed(call, [steps] + [1] * (batch - 1))
        asked = attempt(_asked, call, form if form in CODES else "standard")
        if isinstance(asked, int):
            rows.append(
                (
                    f"{cell} T={steps} B={batch} H={hidden} {dtype} {form}",
                    asked,
                    reserve_bound(call),
                )
            )
    return {
        "largest share of the bound": max(asked / bound for _, asked, bound in rows),
        "above the bound": [name for name, asked, bound in rows if asked > bound],
        "bytes asked and bound": {name: f"{asked} {bound}" for name, asked, bound in rows},
    }
