"""The operators' arguments, by name. The schemas are made from these classes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor


class Call(NamedTuple):
    """The arguments of the `rnn` operator. The input is time-major, or packed rows.

    Exported programs store them, so a new one goes last, with a default.
    """

    input: Tensor
    states: list[Tensor]  # none stands for zeros
    weights: list[Tensor]
    batch_sizes: Tensor | None
    lengths: Tensor | None
    resets: Tensor | None
    cell: str
    hidden_size: int
    num_layers: int
    bidirectional: bool
    bias: bool
    proj_size: int
    skip_input: bool
    clip_min: float | None
    clip_max: float | None
    clip_nan: bool
    algorithm: str


class BackwardArguments(NamedTuple):
    """The arguments that follow those of a Call in the backward operators."""

    output: Tensor | None  # only cuDNN reads it
    reserve_space: Tensor
    grad_output: Tensor | None
    grad_h: Tensor | None
    grad_c: Tensor | None
    wants_input: bool
    wants_states: bool
    wants_weights: bool


class FrozenCall(NamedTuple):
    """The arguments of `frozen_rnn`, which exported programs store too.

    The packed weights hold the options. The last five repeat those that decide the results' shapes.
    """

    packed_weights: Tensor
    input: Tensor
    states: list[Tensor]
    batch_sizes: Tensor | None
    lengths: Tensor | None
    resets: Tensor | None
    cell: str
    hidden_size: int
    num_layers: int
    bidirectional: bool
    proj_size: int


CALL_LENGTH = len(Call._fields)
BACKWARD_END = CALL_LENGTH + len(BackwardArguments._fields)
# The positions of the tensors that say how to run the steps, as lengths does. They get no gradient.
STEP_TENSORS = tuple(
    i for i, kind in enumerate(Call.__annotations__.values()) if kind == Tensor | None
)


def split_backward(arguments: Sequence[Any]) -> tuple[Call, BackwardArguments, Tensor, bool]:
    """Names the arguments of `rnn_backward`, as far as host_reserved and sole_user."""
    call, backward = (
        Call(*arguments[:CALL_LENGTH]),
        BackwardArguments(*arguments[CALL_LENGTH:BACKWARD_END]),
    )
    return call, backward, arguments[BACKWARD_END], arguments[BACKWARD_END + 1]
