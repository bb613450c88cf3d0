"""Whether scan generates kernels for a GPU. It does so only if asked, until a GPU has run them,
since a bad access there cannot be recovered from."""

import os

import torch

VARIABLE = "TORCH_CUDNNRNN_GPU_KERNELS"


def kernels_are_on() -> bool:
    # A ROCm build calls its devices "cuda" too.
    return os.environ.get(VARIABLE) == "1" and torch.version.cuda is not None
