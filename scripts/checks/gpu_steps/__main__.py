"""Runs one step. Arguments: module.function, "cuda" or "stand_in", and the file for its result."""

import importlib
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from . import record

name, target, destination = sys.argv[1:]
module, function = name.split(".")
step = getattr(importlib.import_module(f"checks.gpu_steps.{module}"), function)
torch.manual_seed(0)


def run(device: str) -> None:
    found = step(device)
    if not isinstance(found, Iterator):
        found = found.items() if isinstance(found, dict) else [("answer", found)]
    for key, value in found:
        record(Path(destination), key, value)


if target == "cuda":
    if not torch.cuda.is_available():
        sys.exit("There is no GPU. --rehearse runs the steps on the stand-in.")
    from torch_cudnnrnn._cudnn import runtime

    if runtime.load_failure():
        sys.exit(runtime.load_failure())
    run("cuda")
else:
    with importlib.import_module("stand_in").installed():
        run("cpu")
