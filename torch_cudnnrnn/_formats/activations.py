"""Other frameworks' activations. Pickles name the functions here, so they must stay importable."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def affine(x: Tensor, alpha: float, beta: float) -> Tensor:
    return alpha * x + beta


def hard_sigmoid(x: Tensor, alpha: float, beta: float) -> Tensor:
    return (alpha * x + beta).clamp(0, 1)


def scaled_tanh(x: Tensor, alpha: float, beta: float) -> Tensor:
    return alpha * torch.tanh(beta * x)


# Not hard_sigmoid, which Keras 2 and Keras 3 define differently.
KERAS_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "relu": torch.relu,
    "linear": torch.positive,
    **{
        name: getattr(nn.functional, name)
        for name in ("elu", "selu", "gelu", "silu", "mish", "relu6", "softplus", "softsign")
    },
    "swish": nn.functional.silu,
    "leaky_relu": functools.partial(nn.functional.leaky_relu, negative_slope=0.2),
    "hard_silu": nn.functional.hardswish,
    "hard_tanh": nn.functional.hardtanh,
    "exponential": torch.exp,
}
KERAS_2_HARD_SIGMOID = functools.partial(hard_sigmoid, alpha=0.2, beta=0.5)

_BOTH = {"alpha": None, "beta": None}
# By name in lower case: the function, and its keywords for alpha and beta with their defaults.
ONNX_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], dict[str, Any]]] = {
    **{
        name: (KERAS_ACTIVATIONS[name], {})
        for name in ("tanh", "sigmoid", "relu", "softsign", "softplus")
    },
    "elu": (nn.functional.elu, {"alpha": 1.0}),
    "leakyrelu": (nn.functional.leaky_relu, {"negative_slope": 0.01}),
    "thresholdedrelu": (functools.partial(nn.functional.threshold, value=0.0), {"threshold": 1.0}),
    "hardsigmoid": (hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "affine": (affine, _BOTH),
    "scaledtanh": (scaled_tanh, _BOTH),
}
