"""The layer-norm LSTM of recurrences.py in JAX, with its input product taken out of the loop."""

from typing import Any

import jax
import numpy as np
import torch
from jax import numpy as jnp

from .recurrences import Case
from .workload import Run


def _normalised(x: Any, gain: Any, bias: Any) -> Any:
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt((centred * centred).mean(-1, keepdims=True) + 1e-5) * gain + bias


def _outputs(weights: Any, init: Any, xs: Any) -> Any:
    wx, wh, *norms = weights

    def step(state: Any, from_input: Any) -> Any:
        h, c = state
        i, f, g, o = jnp.split(from_input + _normalised(h @ wh.T, *norms[2:4]), 4, 1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(_normalised(c, *norms[4:]))
        return (h, c), h

    return jax.lax.scan(step, init, _normalised(xs @ wx.T, *norms[:2]))[1]


def layer_norm_lstm_runner(case: Case, mode: str) -> Run:
    shape = (*case.xs.shape[:2], case.init[0].shape[1])
    grad = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    device = jax.devices(case.xs.device.type)[0]
    given = jax.tree.map(
        lambda t: jax.device_put(t.detach().cpu().numpy(), device),
        (case.learned, case.init, case.xs, grad),
    )

    @jax.jit
    def compute(weights: Any, init: Any, xs: Any, grad: Any) -> Any:
        if mode == "infer":
            return [_outputs(weights, init, xs)]
        return jax.vjp(lambda weights: _outputs(weights, init, xs), weights)[1](grad)[0]

    if case.xs.is_cuda:  # A download would be timed too.
        return lambda: jax.block_until_ready(compute(*given))
    return lambda: [np.asarray(result) for result in compute(*given)]
