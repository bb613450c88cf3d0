"""Arguments for single cuDNN calls, which pass by the checks that would choose a detour."""

from typing import Any

import torch
from torch import Tensor

from torch_cudnnrnn._core.arguments import Call
from torch_cudnnrnn._core.call import Layout, plain_call, state_shapes
from torch_cudnnrnn._cudnn import driver, runtime
from torch_cudnnrnn._frontend.flat import to_weights, total_size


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
