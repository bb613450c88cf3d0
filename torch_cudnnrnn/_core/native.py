"""Loads the main library, which holds the validation and the CPU engine."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import torch

from .version import torch_problem

PACKAGE = Path(__file__).resolve().parents[1]


def library_path(name: str) -> Path:
    return PACKAGE / (f"{name}.pyd" if sys.platform == "win32" else f"{name}.abi3.so")


def build_record() -> dict[str, Any]:
    """The torch version of the build, whether it made the cuDNN back end, and why."""
    record: dict[str, Any] = json.loads((PACKAGE / "_build.json").read_text())
    return record


if _problem := torch_problem(torch.__version__):
    raise ImportError(_problem)
if not library_path("_C").exists():
    raise ImportError(
        f"torch_cudnnrnn in {PACKAGE} has not been compiled. In a checkout, run `make build`; "
        "if you installed it with pip, start Python outside the checkout."
    )
from .schemas import library as library  # noqa: E402  (needs the version checked above)

torch.ops.load_library(str(library_path("_C")))

ops = torch.ops.torch_cudnnrnn


try:
    ops.cpu_targets(os.environ.get("TORCH_CUDNNRNN_ISA") or None)
except RuntimeError as error:
    raise ImportError(f"TORCH_CUDNNRNN_ISA: {error}") from None
