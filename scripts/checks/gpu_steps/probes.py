"""What each check before first use says under torch's default switches. A rejection fails."""

import itertools
import sys

import torch

from torch_cudnnrnn._cudnn import driver, probe, runtime

from . import Entries, attempt

_DTYPES = torch.float32, torch.float16, torch.bfloat16, torch.float64
# The dynamic algorithm would compile for each, which takes too long here.
_ALGORITHMS = [name for name in driver.CODES if name != "persist_dynamic"]
# These are a Setting's cell, projected, bias, skip_input, clips and clip_nan.
_KINDS = {cell: (cell, False, True, False, False, False) for cell in driver.CELLS} | {
    "lstm, projected": ("lstm", True, True, False, False, False),
    "gru, no bias": ("gru", False, False, False, False, False),
    "gru, skip_input": ("gru", False, True, True, False, False),
    "lstm, cell_clip": ("lstm", False, True, False, True, False),
    "lstm, clip_nan": ("lstm", False, True, False, True, True),
}


def _verdict(setting: probe.Setting) -> str:
    call = probe.moved(probe.tiny_call(setting), setting.device)
    how = setting.algorithm, setting.math_type
    if fault := probe.fault(call, *how, setting.training):
        return fault
    # A persistent algorithm that refuses the tiny case has no fault, and has not passed either.
    driver.results_and_gradients(call, driver.Choice(*how), setting.training)
    return "passed"


def verdicts(device: str) -> Entries:
    place, rejected = torch.empty(0, device=device).device, []
    for dtype, name, training in itertools.product(_DTYPES, _ALGORITHMS, (False, True)):
        if dtype == torch.bfloat16 and not runtime.supports_bfloat16(place):
            continue
        how = driver.CODES[name], runtime.math_type(dtype), training
        found = {
            label: attempt(_verdict, probe.Setting(place, dtype, *kind, *how))  # type: ignore[call-arg]
            for label, kind in _KINDS.items()
        }
        holds = attempt(probe.holds_memory, place, dtype, *how)
        found["lstm, forced gates"] = {True: "passed", False: "c changes"}.get(holds, holds)
        key = f"{dtype}, {name}, {'train' if training else 'infer'}".removeprefix("torch.")
        yield key, found
        harmless = ("passed",) if name == "standard" else ("passed", "refused")
        rejected += [f"{key}, {k}" for k, text in found.items() if not text.startswith(harmless)]
    if rejected:
        sys.exit(f"These fall back: {'; '.join(rejected)}")
