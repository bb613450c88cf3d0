"""The `rnn` operator's schema is a stored format, and must be able to grow."""

import collections

import torch
from torch import Tensor

from torch_cudnnrnn._core import schemas
from torch_cudnnrnn._core.arguments import Call
from torch_cudnnrnn._core.native import ops
from torch_cudnnrnn._ops.call_template import CallTemplate, tensors_of

V1 = torch._C.parse_schema(
    "torch_cudnnrnn::rnn(Tensor input, Tensor[] states, Tensor[] weights, Tensor? batch_sizes, "
    "Tensor? lengths, Tensor? resets, str cell, int hidden_size, int num_layers, "
    "bool bidirectional, bool bias, int proj_size, bool skip_input, float? clip_min, "
    "float? clip_max, bool clip_nan, str algorithm) -> Tensor[]"
)


def test_it_takes_what_the_first_release_stored():
    assert ops.rnn.default._schema.is_backward_compatible_with(V1)


def test_the_frozen_operator_takes_what_it_first_stored():
    first = torch._C.parse_schema(
        "torch_cudnnrnn::frozen_rnn(Tensor packed_weights, Tensor input, Tensor[] states, "
        "Tensor? batch_sizes, Tensor? lengths, Tensor? resets, str cell, int hidden_size, "
        "int num_layers, bool bidirectional, int proj_size) -> Tensor[]"
    )
    assert ops.frozen_rnn.default._schema.is_backward_compatible_with(first)


def test_trailing_arguments_fit_it_and_the_operators_that_start_alike():
    kinds = Call.__annotations__ | {"mask": Tensor | None, "gate": str}
    grown = collections.namedtuple("Grown", kinds, defaults=[None, "sigmoid"])
    grown.__annotations__ = kinds
    public = f"torch_cudnnrnn::rnn({schemas.parameters(grown, with_defaults=True)}) -> Tensor[]"
    assert torch._C.parse_schema(public).is_backward_compatible_with(V1)
    private = torch._C.parse_schema(f"f({schemas.parameters(grown)}, Tensor output) -> ()")
    assert [argument.name for argument in private.arguments] == [*kinds, "output"]


def test_every_tensor_of_the_schema_reaches_autograd_and_vmap():
    types = {argument.name: str(argument.type) for argument in ops.rnn.default._schema.arguments}
    call = Call(*([name] if kind.startswith("List") else name for name, kind in types.items()))
    assert tensors_of(call) == [name for name, kind in types.items() if "Tensor" in kind]
    assert CallTemplate(call).call(tensors_of(call)) == call
