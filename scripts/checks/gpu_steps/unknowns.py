"""What cuDNN's documentation leaves open, asked through our driver."""

import os
from typing import Any

import torch

from torch_cudnnrnn._core.call import Layout
from torch_cudnnrnn._core.native import ops
from torch_cudnnrnn._cudnn.driver import CODES

from . import NEEDS_GPU, attempt
from .calls import errors, on_cudnn, packed, random_call

LSTM = Layout("lstm", 2, 32, 32, False, 0, False)


def clipping(device: str) -> Any:
    """Errors near 1e-6 mean that cuDNN clips the carried state and zeroes the gradient there."""
    call = random_call(LSTM, 6, 8, device, clip_min=-0.2, clip_max=0.3)
    poisoned = call._replace(states=[call.states[0], call.states[1] * torch.nan])

    def final_c(clip_nan: bool) -> str:
        one_step = poisoned._replace(input=call.input[:1], clip_nan=clip_nan)
        return f"{on_cudnn(one_step)[0][2][0, 0, 0]:.3f}"

    return {
        "difference from the reference": {name: attempt(errors, call, name) for name in CODES},
        "a NaN state clipped to -0.2..0.3": {
            f"clip_nan={flag}": attempt(final_c, flag) for flag in (False, True)
        },
    }


def skip_input(device: str) -> Any:
    skipping = LSTM._replace(skip_input=True)
    layouts = {
        cell: skipping._replace(cell=cell, bidirectional=True)
        for cell in ("lstm", "gru", "rnn_tanh")
    }
    layouts["projected"] = skipping._replace(proj_size=16)
    found = {
        name: attempt(errors, random_call(layout, 6, 8, device)) for name, layout in layouts.items()
    }
    return found | {
        name: attempt(errors, random_call(skipping, 6, 8, device), name) for name in CODES
    }


def determinism(device: str) -> Any:
    size = 256 if device == "cuda" else 4

    def identical(layout: Layout, algorithm: str) -> bool:
        call = random_call(layout, size // 4, size // 4, device)
        runs = [
            torch.cat([t.flatten() for part in on_cudnn(call, algorithm) for t in part])
            for _ in range(20)
        ]
        return all(torch.equal(run, runs[0]) for run in runs)

    hidden = {"standard": size, "persist_static": size, "persist_static_small_h": size // 2}
    return {
        "CUBLAS_WORKSPACE_CONFIG": os.environ.get("CUBLAS_WORKSPACE_CONFIG"),
        "20 runs are bit-identical": {
            name: attempt(identical, Layout("lstm", 3, units, size, True, 0, False), name)
            for name, units in hidden.items()
        },
    }


def packed_capture(device: str) -> Any:
    """Does cuDNN's own upload of the lengths replay, after other lengths have been through it?"""
    if device != "cuda":
        return NEEDS_GPU
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        full = random_call(LSTM, 6, 3, device)
        call = packed(full, [6, 4, 1])
        expected = on_cudnn(call)[0][1]
        with torch.cuda.graph(graph, stream=stream):
            captured = on_cudnn(call)[0][1]
        on_cudnn(packed(full, [5, 5, 2]))
        graph.replay()
        return {"the replay is right": torch.allclose(captured, expected, atol=1e-5)}


def huge_gates(device: str) -> Any:
    """Every tensor is under 2^31 elements, but the gates are not, so a GPU splits the batch."""
    steps, batch, hidden = (1024, 2112, 256) if device == "cuda" else (4, 3, 8)
    if device == "cuda" and torch.cuda.mem_get_info()[0] < 40 * 2**30:
        return "skipped: needs 40 GiB of free memory"
    call = random_call(
        Layout("lstm", 1, hidden, 8, False, 0, False), steps, batch, device, torch.float16
    )
    last = call._replace(input=call.input[:, -1:], states=[state[:, -1:] for state in call.states])

    def difference() -> float:
        whole, alone = (ops.rnn.default(*c)[0][:, -1] for c in (call, last))
        return float((whole - alone).abs().max())

    return {"last sequence against itself alone": attempt(difference)}
