"""Single cuDNN calls through the driver, past the checks that would choose a detour."""

from typing import Any

import torch
from torch import Tensor

from torch_cudnnrnn._core.arguments import Call
from torch_cudnnrnn._core.call import (
    Layout,
    differentiable,
    map_differentiable,
    plain_call,
    state_shapes,
)
from torch_cudnnrnn._core.native import ops
from torch_cudnnrnn._cudnn import driver, runtime
from torch_cudnnrnn._frontend.flat import to_weights, total_size
from torch_cudnnrnn._reference.rnn import reference


def random_call(
    layout: Layout,
    steps: int,
    batch: int,
    device: str,
    dtype: torch.dtype = torch.float32,
    **changes: Any,
) -> Call:
    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, dtype=dtype)

    weights = to_weights("weights", draw(total_size(layout)) / layout.hidden_size**0.5, layout)
    call = plain_call(layout, draw(steps, batch, layout.input_size), [], weights)
    return call._replace(states=[draw(*shape) for shape in state_shapes(call, batch)], **changes)


def packed(call: Call, lengths: list[int]) -> Call:
    sequence = torch.nn.utils.rnn.pack_padded_sequence(call.input, lengths)
    return call._replace(input=sequence.data, batch_sizes=sequence.batch_sizes)


def choice(call: Call, algorithm: str = "standard") -> tuple[int, int]:
    exact = call.input.dtype == torch.float32
    return driver.CODES[algorithm], runtime.FMA_MATH if exact else runtime.math_type(
        call.input.dtype
    )


def on_cudnn(call: Call, algorithm: str = "standard") -> tuple[list[Tensor], list[Tensor]]:
    """The results, and the gradients of the output's sum."""
    *results, reserve = ops.cudnn_forward.default(*call, *choice(call, algorithm), 0)
    backward = (results[0], reserve, torch.ones_like(results[0]), None, None, True, True, True)
    return results, ops.cudnn_backward.default(*call, *backward, *choice(call, algorithm), False)


def errors(call: Call, algorithm: str = "standard") -> dict[str, float]:
    """The largest differences from the reference."""
    results, grads = on_cudnn(call, algorithm)
    exact = map_differentiable(call, lambda tensor: tensor.cpu().double().requires_grad_())
    expected = reference(exact)
    expected_grads = torch.autograd.grad(expected[0].sum(), differentiable(exact))

    def largest(found: Any, truth: Any) -> float:
        return float(
            torch.cat([(a.cpu() - b.detach()).flatten() for a, b in zip(found, truth, strict=True)])
            .abs()
            .max()
        )

    return {
        "output": largest(results[:1], expected[:1]),
        "final states": largest(results[1:], expected[1:]),
        "gradients": largest(grads, expected_grads),
    }
