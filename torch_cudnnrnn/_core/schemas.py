"""The operators' schemas. Only `rnn` and `frozen_rnn` are public.

csrc/call.cpp reads the arguments in this order.
They are defined here because the stable ABI of torch 2.11 cannot tag an operator.
"""

from typing import Any

import torch
from torch import Tensor

from .arguments import BackwardArguments, Call, FrozenCall

_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    list[Tensor]: "Tensor[]",
    str: "str",
    int: "int",
    bool: "bool",
    float: "float",
    float | None: "float?",
}


def parameters(fields: Any, with_defaults: bool = False) -> str:
    """A NamedTuple in a schema's syntax. Nothing without a default can follow one with."""
    defaults = fields._field_defaults if with_defaults else {}
    return ", ".join(
        f"{_TYPES[kind]} {name}" + (f"={defaults[name]!r}" if name in defaults else "")
        for name, kind in fields.__annotations__.items()
    )


_CALL = parameters(Call)
_BACKWARD = f"{_CALL}, {parameters(BackwardArguments)}"
_CELL = (
    "Tensor input, Tensor? h, Tensor? c, Tensor weight_ih, Tensor weight_hh, Tensor? bias_ih, "
    "Tensor? bias_hh, str cell"
)
_LAYER = (
    "Tensor[] tensors, int cell, int hidden_size, int num_layers, bool bidirectional, bool bias, "
    "int proj_size"
)
_WANTS = "bool wants_input, bool wants_states, bool wants_weights"
_CHOICE = "int algo, int math_type"

_IN_GRAPHS = [
    # Returns the output, then the final states.
    f"rnn({parameters(Call, with_defaults=True)}) -> Tensor[]",
    f"frozen_rnn({parameters(FrozenCall, with_defaults=True)}) -> Tensor[]",
    # Returns those, then reserve_space and host_reserved. A traced graph fixes reserve_bytes.
    f"rnn_forward({_CALL}, SymInt? reserve_bytes) -> Tensor[]",
    # Returns the wanted gradients: of the input, of the initial states, of the weights. The sole
    # user of a reserve may spoil it, if autograd is about to free the graph. With any_strides, a
    # gradient may lie as its weight does, or be a view; a traced graph needs separate, dense ones.
    f"rnn_backward({_BACKWARD}, Tensor host_reserved, bool sole_user, bool any_strides=False)"
    " -> Tensor[]",
]
_INTERNAL = [
    # Validation alone, for the paths that rearrange a call before any back end sees it.
    f"check({_CALL}) -> ()",
    f"check_backward({_BACKWARD}) -> ()",
    # Single cuDNN calls on full or packed batches. Forward appends a reserve space of at least
    # reserve_bytes, unless that is None, and leaves its first bytes to the caller. With
    # zero_biases, the caller knows that zeros lie in the place of the biases that a call lacks.
    f"cudnn_forward({_CALL}, {_CHOICE}, int? reserve_bytes, bool zero_biases=False, "
    "int callers_bytes=0) -> Tensor[]",
    f"cudnn_backward({_BACKWARD}, {_CHOICE}, bool keep_reserve, bool as_views=False, "
    "bool zero_biases=False) -> Tensor[]",
    # Where each weight lies in cuDNN's weight space, and then its size, in elements. There are
    # none unless each weight lies in one piece.
    f"cudnn_weight_offsets({_CALL}, {_CHOICE}) -> int[]",
    # One step on the CPU in eager mode, with few arguments to convert. Forward returns the states,
    # and in training a reserve space; backward returns what rnn_backward does.
    f"cell_forward({_CELL}, bool training) -> Tensor[]",
    f"cell_backward({_CELL}, Tensor reserve_space, Tensor? grad_h, Tensor? grad_c, {_WANTS})"
    " -> Tensor[]",
    # The same for a layer's plain calls, with the results of rnn or rnn_forward, and rnn_backward.
    f"layer_forward({_LAYER}, bool training) -> Tensor[]",
    f"layer_backward({_LAYER}, Tensor reserve_space, Tensor? grad_output, Tensor? grad_h, "
    f"Tensor? grad_c, {_WANTS}) -> Tensor[]",
    # A stack's weights as the bytes that a frozen layer holds; and its plain eager calls.
    # Any `formats` are those of the single matrices.
    f"pack_weights({_CALL}, int format, int[] formats) -> Tensor",
    "frozen_layer(Tensor packed_weights, Tensor input, Tensor? h, Tensor? c) -> Tensor[]",
    "frozen_cell(Tensor packed_weights, Tensor input, Tensor? h, Tensor? c) -> Tensor[]",
    # A copy that no compiler can see through, and so none can drop.
    "snapshot(Tensor tensor) -> Tensor",
    # Raises when it runs, rather than while it is traced.
    "refuse_gradient(Tensor grad, Tensor like, str? message=None) -> Tensor",
    # Runs a step program of scan, after validating it. The tensors follow its buffers' order.
    "run_program(Tensor program, Tensor[] inputs, int steps, bool reverse, bool in_float64)"
    " -> Tensor[]",
    "program_operations() -> str[]",
    "pack_product(Tensor weight, Tensor bias, int format) -> Tensor",
    "draw_noise(int[] shape, float? p, int seed, bool in_float64) -> Tensor",
    # The table of cells: their names, and one's gates and states.
    "cell_names() -> str[]",
    "cell_sizes(str cell) -> int[]",
    # Elements of the CPU engine's reserve for each row of the input.
    "cpu_reserve_per_row(str cell, int hidden_size, int proj_size, int num_layers, int directions)"
    " -> int",
    # Returns the instruction set in use, then all that this processor runs.
    "cpu_targets(str? select) -> str[]",
    "cpu_bfloat16_multiplier() -> str",
    # For tests: the directions, groups and team that the planner picks for float32 on AVX2 with
    # 1 MiB of cache a core; and a way to overrule it.
    "cpu_split(str cell, int steps, int batch, int input_size, int hidden_size, int directions, "
    "bool backward, int threads) -> int[]",
    "cpu_force_plan(int team, int block_tokens) -> ()",
]

library = torch.library.Library("torch_cudnnrnn", "DEF")
for _schema in _IN_GRAPHS:
    # They read lengths and host_reserved on the host, so Inductor must not record them in its
    # CUDA graphs.
    library.define(_schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe))
for _schema in _INTERNAL:
    library.define(_schema)
# A scan in a compiled graph. `step` names one that this process has traced, so these two are
# never stored. Forward returns the final states, the outputs and a ticket for the reserve. A
# checkpoint finds the device whose generator it must rewind only in a tensor outside a list.
library.define(
    "scan_forward(Tensor first, Tensor[] tensors, SymInt[] sizes, bool[] needs, str step, "
    "str kinds, ScalarType? autocast) -> Tensor[]",
    tags=(torch.Tag.cudagraph_unsafe, torch.Tag.nondeterministic_seeded),
)
library.define(
    "scan_backward(Tensor ticket, Tensor?[] grads, Tensor[] like) -> Tensor[]",
    tags=(torch.Tag.cudagraph_unsafe,),
)
