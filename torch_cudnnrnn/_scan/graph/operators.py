"""The table of operators: all that scan assumes about each of ATen's.

An operator with no row runs as it was written, one step at a time, on tensors with the strides
that it was recorded with. Nothing is moved through it, and its result may alias any input. The
evidence for a row is tests/support/operator_sweep.py, which runs torch's own samples.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch

from ..program import contractions, elementwise, indexing, matrices, movements, reductions, windows
from ..program.elementwise import call, equal, function, scaled, unequal, where
from ..program.reductions import largest, least, reduction
from ..program.values import Value
from . import attention, expansions, fused, noise

Rule = Callable[..., Any]


class Operands(Enum):
    """The dtype that torch brings an operator's tensors to before it computes."""

    AS_RESULT = auto()
    AS_COMMON = auto()  # the one that they promote to, since the result is a truth value
    AS_GIVEN = auto()


class Bits(Enum):
    """What backward gets if it computes a value again, rather than keep it."""

    SAME = auto()
    CLOSE = auto()


@dataclass(frozen=True)
class Operator:
    """A row. Its defaults claim only that vmap gives the operator's result for many steps."""

    # How it is recorded.
    expand: Rule | None = None  # as simpler operators, which launch no more
    expand_for_program: Rule | None = None  # likewise, where launches cost nothing
    expand_at_once: Rule | None = None  # likewise, and the operator itself never runs
    decomposes: bool = False  # torch's own decomposition may serve as that
    reshapes: bool = False
    fills: Rule | None = None  # gives the one number in its result, or None
    draw: Rule | None = None  # it is random, and this makes it of plain draws
    requires: Rule | None = None  # it only raises, unless the truth value that this gives holds
    # How it is written in a program.
    lower: Rule | None = None
    operands: Operands = Operands.AS_RESULT
    conditions: tuple[int, ...] = ()  # the arguments that stay truth values
    broadcasts: bool = False
    # What a plan may do with it.
    view: bool = False  # its result is its first argument's memory; otherwise it is new
    linear: tuple[tuple[int, ...], ...] = ()  # groups of arguments in which it is linear
    keeps_zeros: bool = False  # a first argument of zeros gives zeros, even beside NaN
    cheap: Bits | None = None  # computing it again costs less than keeping it
    keeps_strides: bool = False  # its kernel counts on the layout that torch's own caller gave it
    off_cycle_in_torch: bool = False  # for many steps at once, torch's kernel is the quicker
    many_steps: bool = True
    takes_streams: bool = False  # it serves many steps as it is, with time in front of what varies
    fixed_for_many_steps: tuple[int, ...] = ()  # its vmap rule is wrong if these vary


_FIRST, _EITHER, _BOTH = ((0,),), ((0,), (1,)), ((0, 1),)
_each = functools.partial(Operator, broadcasts=True)
_exact = functools.partial(_each, cheap=Bits.SAME)
_compare = functools.partial(_exact, operands=Operands.AS_COMMON)
_test = functools.partial(_each, operands=Operands.AS_GIVEN)
_logic = functools.partial(_each, operands=Operands.AS_COMMON)
_search = functools.partial(Operator, operands=Operands.AS_GIVEN)
_view = functools.partial(Operator, view=True, linear=_FIRST, keeps_zeros=True, cheap=Bits.SAME)
_move = functools.partial(Operator, linear=_FIRST)
_indexed = functools.partial(Operator, operands=Operands.AS_GIVEN, off_cycle_in_torch=True)
_window = functools.partial(Operator, operands=Operands.AS_GIVEN)
_kernel = functools.partial(Operator, many_steps=False, keeps_strides=True)


def _fused(rule: Rule) -> Operator:
    return _kernel(expand_for_program=rule)


def _attention(rule: Rule) -> Operator:
    return _kernel(expand_at_once=rule)


def _rows(names: str, row: Operator) -> dict[str, Operator]:
    return dict.fromkeys(names.split(), row)


def _functions(names: str, make: Callable[..., Operator] = _each) -> dict[str, Operator]:
    """Each is lowered to the program's function of the same name."""
    return {name: make(lower=function(name)) for name in names.split()}


def _truth(x: Value) -> Value:
    return x.to(torch.bool)


def _number_at(index: int) -> Rule:
    return lambda *args: None if isinstance(args[index], torch.Tensor) else args[index]


# A key is an operator's name, or its name and an overload that differs from the others.
OPERATORS: dict[str, Operator] = {
    # These are recorded as others, and never appear in a graph.
    **_rows("alias detach lift_fresh", Operator(expand=lambda x: x)),
    **_rows("view.default _unsafe_view _reshape_alias squeeze unsqueeze", Operator(reshapes=True)),
    **_rows("t transpose", Operator(expand=expansions.swapped)),
    **_rows(
        "split split_with_sizes unsafe_split unsafe_split_with_sizes",
        Operator(expand=expansions.pieces),
    ),
    "unbind": Operator(expand=expansions.unbind),
    "copy": Operator(expand=expansions.copied),
    "fill": Operator(fills=_number_at(1), expand=expansions.copied),
    **_rows(
        "zeros zeros_like new_zeros zero empty empty_like new_empty empty_strided "
        "new_empty_strided",
        Operator(fills=lambda *args: 0),
    ),
    **_rows("ones ones_like new_ones", Operator(fills=lambda *args: 1)),
    **_rows("full full_like", Operator(fills=_number_at(1))),
    "new_full": Operator(fills=_number_at(2)),
    "scalar_tensor": Operator(fills=_number_at(0)),
    "_assert_async": Operator(requires=lambda condition, *message: condition.bool()),
    "_linalg_check_errors": Operator(requires=lambda info, *name, is_matrix: (info == 0).all()),
    # Views and other movements.
    "getitem": Operator(lower=operator.getitem, operands=Operands.AS_GIVEN),
    "reshape": _view(lower=Value.reshape, reshapes=True),
    "permute": _view(lower=Value.permute),
    "expand": _view(lower=movements.expand),
    "slice": _view(lower=movements.slice_of),
    "select": _view(lower=movements.select),
    "diagonal": _view(lower=movements.diagonal),
    "clone": _move(lower=lambda x, memory_format=None: x, keeps_zeros=True, cheap=Bits.SAME),
    # Lowering converts the operand of each operator to its result's dtype, which is all this does.
    "_to_copy": Operator(lower=lambda x, **options: x, keeps_zeros=True, cheap=Bits.SAME),
    "cat": _move(lower=movements.cat, cheap=Bits.SAME),
    "stack": _move(lower=movements.stack, cheap=Bits.SAME),
    "flip": _move(lower=movements.flip),
    "roll": _move(expand=expansions.rolled_scalar, lower=movements.roll),
    "constant_pad_nd": Operator(lower=movements.pad),
    "slice_scatter": Operator(lower=movements.slice_scatter, linear=_BOTH),
    "select_scatter": Operator(lower=movements.select_scatter, linear=_BOTH),
    "slice_backward": _move(lower=movements.slice_backward, keeps_zeros=True),
    "select_backward": _move(lower=movements.select_backward, keeps_zeros=True),
    "repeat": _move(expand_for_program=expansions.repeat),
    "diagonal_scatter": Operator(expand_for_program=expansions.diagonal_scatter),
    "diagonal_backward": _move(expand_for_program=expansions.diagonal_backward),
    "unfold": _view(lower=windows.unfold),
    "unfold_backward": _move(lower=windows.unfold_backward),
    # Indices.
    "embedding": _indexed(lower=indexing.embedding, takes_streams=True, fixed_for_many_steps=(0,)),
    "index": _indexed(lower=indexing.index),
    "index_select": _indexed(lower=indexing.index_select, linear=_FIRST),
    "gather": _indexed(lower=indexing.gather),
    "scatter": _indexed(lower=indexing.scatter),
    "scatter_add": _indexed(lower=indexing.scatter_add),
    "index_add": _indexed(lower=indexing.index_add),
    "index_copy": _indexed(lower=indexing.index_copy, many_steps=False),
    "index_fill": _indexed(lower=indexing.index_fill, many_steps=False),
    "index_put": _indexed(lower=indexing.index_put, expand_for_program=expansions.put_where),
    # Only torch knows the order in which it gives equal elements.
    **_rows("topk sort", _indexed(lower=movements.in_torch)),
    # Windows.
    "convolution": _indexed(expand_for_program=expansions.channels_last, lower=windows.convolution),
    "convolution_backward": _indexed(
        expand=expansions.convolution_backward,
        expand_for_program=expansions.as_convolution,
        lower=windows.convolution_backward,
        linear=_FIRST,
    ),
    "im2col": _window(lower=windows.im2col),
    "col2im": _window(lower=windows.col2im),
    "max_pool2d_with_indices": _indexed(lower=windows.max_pool),
    "max_pool2d_with_indices_backward": _indexed(
        expand=expansions.pool_backward(torch.ops.aten.max_pool2d_with_indices_backward.default),
        lower=windows.max_pool_backward,
        linear=_FIRST,
    ),
    "avg_pool2d": _indexed(lower=windows.average_pool),
    "avg_pool2d_backward": _indexed(
        expand=expansions.pool_backward(torch.ops.aten.avg_pool2d_backward.default),
        lower=windows.average_pool_backward,
        linear=_FIRST,
    ),
    "_adaptive_avg_pool2d": _indexed(lower=windows.adaptive_average_pool),
    "_adaptive_avg_pool2d_backward": _indexed(
        lower=windows.adaptive_average_pool_backward, linear=_FIRST
    ),
    **{
        f"{mode}_pad{rank}d{suffix}": _window(lower=rule(mode == "reflection"))
        for mode in ("reflection", "replication")
        for rank in (1, 2)
        for suffix, rule in (("", windows.edge_pad), ("_backward", windows.edge_pad_backward))
    },
    # Small matrices.
    "linalg_cholesky_ex": _window(lower=matrices.cholesky),
    "cholesky_solve": _window(lower=matrices.cholesky_solve),
    "cholesky_inverse": _window(lower=matrices.cholesky_inverse),
    "linalg_solve_triangular": _window(lower=matrices.solve_triangular),
    "triangular_solve": _window(lower=matrices.triangular_solve, many_steps=False),
    "linalg_lu_factor_ex": _window(lower=matrices.lu_factor),
    "linalg_lu_solve": _window(lower=matrices.lu_solve),
    "linalg_inv_ex": _window(lower=matrices.inverse),
    # Complex numbers, whose rules are those of pairs.
    **_rows("view_as_real _conj", Operator(lower=movements.in_torch, view=True)),
    "view_as_complex": _kernel(lower=movements.in_torch, view=True),
    **_rows("_neg_view", Operator(lower=function("neg"), view=True)),
    **_rows("complex polar angle _conj_physical", Operator(lower=movements.in_torch)),
    # Arithmetic.
    "add": _exact(lower=lambda a, b, alpha=1: a + scaled(b, alpha), linear=_BOTH),
    "sub": _exact(lower=lambda a, b, alpha=1: a - scaled(b, alpha), linear=_BOTH),
    "rsub": _exact(lower=lambda a, b, alpha=1: b - scaled(a, alpha)),
    "mul": _exact(lower=function("mul"), linear=_EITHER),
    # On a GPU torch divides by a number through its reciprocal, so its last bit is not ours.
    "div": _each(lower=function("div"), linear=_FIRST, cheap=Bits.CLOSE),
    **_rows("div.Tensor_mode div.Scalar_mode", _each(lower=elementwise.rounded_divide)),
    "neg": _exact(lower=function("neg"), linear=_FIRST, keeps_zeros=True),
    **_functions("abs maximum minimum", _exact),
    "floor_divide": _each(lower=elementwise.floor_divide),
    "fmod": _each(lower=elementwise.fmod),
    "remainder": _each(lower=elementwise.remainder),
    "addcmul": _each(lower=lambda x, a, b, *, value=1: x + scaled(a, value) * b),
    "addcdiv": _each(lower=lambda x, a, b, *, value=1: x + scaled(a, value) / b),
    "lerp": _each(lower=elementwise.lerp),
    "pow": _each(lower=elementwise.power),
    "reciprocal": _each(lower=lambda x: 1 / x),
    "rsqrt": _each(lower=lambda x: 1 / elementwise.sqrt(x)),
    "floor": _each(lower=elementwise.rounding(function("floor"))),
    "ceil": _each(lower=elementwise.rounding(lambda x: -call("floor", -x))),
    "round": _each(lower=elementwise.rounding(function("round"))),
    "trunc": _each(lower=elementwise.rounding(elementwise.truncated)),
    **_rows("sign sgn", _each(lower=elementwise.sign)),
    # Functions of analysis.
    **_functions("sqrt exp expm1 log log2 log10 log1p erf erfc copysign"),
    **_functions("sin cos tan asin acos atan atan2 sinh cosh asinh acosh"),
    "exp2": _each(lower=lambda x: call("pow", 2, x)),
    "atanh": _each(lower=lambda x: (call("log1p", x) - call("log1p", -x)) * 0.5),
    # Comparisons, logic and choices.
    **_functions("lt le eq ne", _compare),
    "gt": _compare(lower=operator.gt),
    "ge": _compare(lower=operator.ge),
    "isnan": _test(lower=lambda x: unequal(x, x)),
    "signbit": _test(lower=elementwise.signbit),
    "logical_not": _test(lower=lambda x: equal(x, 0), cheap=Bits.SAME),
    "logical_and": _logic(lower=lambda a, b: _truth(a) & _truth(b)),
    "logical_or": _logic(lower=lambda a, b: _truth(a) | _truth(b)),
    "logical_xor": _logic(lower=lambda a, b: _truth(a) ^ _truth(b)),
    "bitwise_not": _exact(lower=lambda x: x ^ (True if x.dtype == torch.bool else -1)),
    **{f"bitwise_{name}": _each(lower=function(name)) for name in ("and", "or", "xor")},
    "where": _exact(lower=where, conditions=(0,), linear=((1, 2),)),
    "masked_fill": _exact(
        lower=lambda x, mask, value: where(mask, value, x), conditions=(1,), linear=((0, 2),)
    ),
    "clamp": _exact(lower=elementwise.clamp),
    "clamp_min": _each(lower=elementwise.maximum),
    "clamp_max": _each(lower=elementwise.minimum),
    # Activations and their derivatives.
    **_functions("sigmoid tanh", functools.partial(_each, cheap=Bits.CLOSE)),
    **_functions("sigmoid_backward tanh_backward", functools.partial(_each, linear=_FIRST)),
    "relu": _exact(lower=lambda x: elementwise.maximum(x, 0)),
    "threshold_backward": _each(
        lower=lambda grad, x, threshold: where(x <= threshold, 0, grad), linear=_FIRST
    ),
    "hardtanh": _each(
        lower=lambda x, min_val=-1, max_val=1: elementwise.clamp(x, min_val, max_val)
    ),
    "silu": _each(lower=lambda x: x * elementwise.sigmoid(x)),
    "silu_backward": _each(lower=elementwise.silu_backward, linear=_FIRST),
    "gelu": _each(lower=elementwise.gelu),
    "softplus": _each(lower=elementwise.softplus),
    "softplus_backward": _each(lower=elementwise.softplus_backward, linear=_FIRST),
    "log_sigmoid_forward": _each(lower=elementwise.log_sigmoid),
    "log_sigmoid_backward": Operator(
        expand_for_program=lambda grad, x, buffer: grad * torch.sigmoid(-x), linear=_FIRST
    ),
    **_rows(
        "softshrink_backward hardshrink_backward",
        Operator(expand_for_program=expansions.shrink_backward, linear=_FIRST),
    ),
    **{
        name: Operator(expand_for_program=getattr(expansions, name), linear=_FIRST)
        for name in ("elu_backward", "hardswish_backward", "hardtanh_backward")
    },
    # Along dimensions.
    "sum": Operator(lower=reduction(reductions.total), keeps_zeros=True),
    "mean": Operator(lower=reduction(reductions.mean), linear=_FIRST),
    "prod": Operator(lower=reduction(reductions.product)),
    "cumsum": Operator(lower=reductions.cumsum, linear=_FIRST),
    "amax": Operator(lower=reduction(largest)),
    "amin": Operator(lower=reduction(least)),
    "max": Operator(lower=reductions.extreme(largest)),
    "min": Operator(lower=reductions.extreme(least)),
    "argmax": _search(lower=reductions.position(largest)),
    "argmin": _search(lower=reductions.position(least)),
    "any": _search(lower=reduction(lambda x, dims: largest(_truth(x), dims))),
    "all": _search(lower=reduction(lambda x, dims: least(_truth(x), dims))),
    "logsumexp": Operator(lower=reduction(reductions.logsumexp)),
    "linalg_vector_norm": Operator(
        expand_for_program=expansions.complex_norm, lower=reductions.norm
    ),
    "var": Operator(lower=reduction(reductions.variance)),
    "std": Operator(lower=reduction(reductions.deviation)),
    "var_mean": Operator(lower=reduction(reductions.variance_and_mean)),
    "_softmax": Operator(lower=reductions.softmax),
    "_safe_softmax": Operator(lower=reductions.safe_softmax),
    "_log_softmax": Operator(lower=reductions.log_softmax),
    "_softmax_backward_data": Operator(lower=reductions.softmax_backward, linear=_FIRST),
    "_log_softmax_backward_data": Operator(lower=reductions.log_softmax_backward, linear=_FIRST),
    "native_layer_norm": Operator(lower=reductions.layer_norm),
    "native_layer_norm_backward": Operator(
        expand_for_program=expansions.layer_norm_backward,
        lower=reductions.layer_norm_backward,
        linear=_FIRST,
    ),
    # Products.
    **_rows("mm bmm", Operator(lower=contractions.multiply, linear=_EITHER)),
    "addmm": Operator(
        expand=expansions.whole_factors(torch.addmm),
        expand_for_program=expansions.add_product(torch.mm),
        lower=lambda addend, left, right: contractions.multiply(left, right, addend),
    ),
    "baddbmm": Operator(
        expand=expansions.whole_factors(torch.baddbmm),
        expand_for_program=expansions.add_product(torch.bmm),
    ),
    "addmv": Operator(
        expand=expansions.whole_factors(torch.addmv),
        expand_for_program=expansions.add_product(torch.mv),
    ),
    "mv": Operator(expand_for_program=lambda a, b: torch.mm(a, b[:, None])[:, 0]),
    "dot": Operator(expand_for_program=lambda a, b: (a * b).sum(0, dtype=a.dtype)),
    **{f"_scaled_dot_product_{name}": _attention(rule) for name, rule in attention.RULES.items()},
    # Torch picks these on a GPU alone.
    "_thnn_fused_lstm_cell": _fused(fused.lstm_cell),
    "_thnn_fused_lstm_cell_backward_impl": _fused(fused.lstm_cell_backward),
    "_thnn_fused_gru_cell": _fused(fused.gru_cell),
    "_thnn_fused_gru_cell_backward": _fused(fused.gru_cell_backward),
    "_fused_rms_norm": _fused(fused.rms_norm),
    "_fused_rms_norm_backward": _fused(fused.rms_norm_backward),
    "cudnn_batch_norm": _fused(fused.batch_norm),
    # Torch's decompositions lead from these to the rows above.
    **_rows(
        "celu elu glu hardshrink hardsigmoid hardswish leaky_relu mish softshrink threshold "
        "_prelu_kernel _prelu_kernel_backward deg2rad rad2deg fmax fmin frac heaviside isinf "
        "isneginf isposinf ldexp logaddexp logaddexp2 logit nan_to_num sinc special_entr "
        "special_xlog1py xlogy addr aminmax count_nonzero dist nansum norm renorm std_mean vdot "
        "native_batch_norm _native_batch_norm_legit native_batch_norm_backward "
        "binary_cross_entropy_backward "
        "binary_cross_entropy_with_logits huber_loss huber_loss_backward mse_loss "
        "mse_loss_backward smooth_l1_loss smooth_l1_loss_backward soft_margin_loss block_diag "
        "channel_shuffle pixel_shuffle pixel_unshuffle rot90 _native_batch_norm_legit_no_training",
        Operator(decomposes=True),
    ),
    **_rows(
        "gelu_backward glu_backward hardsigmoid_backward leaky_relu_backward logit_backward "
        "mish_backward native_dropout_backward diag_embed tril triu",
        Operator(decomposes=True, linear=_FIRST),
    ),
    **_rows(
        "trace _weight_norm_interface alias_copy diagonal_copy expand_copy narrow_copy "
        "permute_copy squeeze_copy t_copy transpose_copy unsqueeze_copy view_copy",
        Operator(decomposes=True, many_steps=False),
    ),
    **_rows("native_group_norm native_group_norm_backward", _kernel(decomposes=True)),
    # Torch runs these, for many steps at once.
    **_rows("cumprod _fft_r2c _fft_c2r _fft_c2c lgamma digamma", Operator()),
    "embedding_dense_backward": Operator(linear=_FIRST),
    **_rows("_standard_gamma_grad _dirichlet_grad", Operator(broadcasts=True, takes_streams=True)),
    "binary_cross_entropy": Operator(),  # Its decomposition would not check the probabilities.
    "_weight_norm_interface_backward": Operator(linear=_FIRST, many_steps=False),
    # Random operators.
    **{
        method: Operator(draw=noise.filling(method), many_steps=False)
        for method in "bernoulli_ uniform_ normal_ exponential_ cauchy_ log_normal_ random_".split()  # noqa: SIM905
    },
    **_rows("rand rand_like", Operator(draw=noise.making("uniform_"), many_steps=False)),
    **_rows("randn randn_like", Operator(draw=noise.making("normal_"), many_steps=False)),
    "native_dropout": Operator(draw=noise.dropout, many_steps=False),
    "bernoulli": Operator(draw=noise.bernoulli, many_steps=False),
    "normal": Operator(draw=noise.normal, many_steps=False),
    "multinomial": _kernel(draw=noise.multinomial, lower=movements.in_torch),
    "_standard_gamma": _kernel(draw=noise.gamma, lower=movements.in_torch),
    "_sample_dirichlet": _kernel(draw=noise.dirichlet, lower=movements.in_torch),
    **_rows("randint randint_like", Operator(draw=noise.integers, many_steps=False)),
    # No bounded number of plain draws would do for these.
    **_rows("poisson binomial", _kernel(lower=movements.in_torch)),
}
AS_WRITTEN = _kernel()
_REPLACED = ("view", "_linalg_solve_ex", "_linalg_slogdet")  # before a recording sees them


@functools.lru_cache(maxsize=4096)
def name_of(op: Any) -> str:
    """An operator from outside ATen keeps its namespace, so it can never match a row."""
    if op is operator.getitem:
        return "getitem"
    return op if isinstance(op, str) else str(op).removeprefix("aten.").rsplit(".", 1)[0]


@functools.lru_cache(maxsize=4096)
def row_of(op: Any) -> Operator:
    with_overload = str(op).removeprefix("aten.")
    return OPERATORS.get(with_overload) or OPERATORS.get(name_of(op), AS_WRITTEN)


def may_be_in_a_program(op: Any) -> bool:
    """Whether it can be lowered for some arguments. One in place counts as its plain form."""
    row = OPERATORS.get(name_of(op).removesuffix("_")) or row_of(op)
    rules = row.expand, row.expand_for_program, row.fills, row.draw, row.lower, row.requires
    is_rewritten = row.expand_at_once or row.decomposes or row.reshapes
    return any(rules) or bool(is_rewritten) or name_of(op) in _REPLACED


def makes_a_shape_from_data(op: Any, args: Any) -> bool:
    if name_of(op) == "index":
        return any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in args[1])
    return torch.Tag.dynamic_output_shape in getattr(op, "tags", ())


def is_random(op: Any) -> bool:
    """Torch's tag answers for the operators that have no row too."""
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


def draws_nothing(op: Any, args: Any) -> bool:
    """Attention is tagged as random whatever its dropout, which is its one positional float."""
    return bool(row_of(op).expand_at_once) and not any(type(a) is float and a for a in args)


def is_impure(op: Any) -> bool:
    """Whether two calls on equal arguments may differ. Nothing is known of a user's operator."""
    return is_random(op) or getattr(op, "namespace", "aten") != "aten"


def from_draws(op: Any, args: Any, kwargs: Any, draw: noise.Drawer) -> Any:
    """The result of a random operator, made of plain draws, or else NotImplemented."""
    rule, options = row_of(op).draw, dict(kwargs)
    if rule is None or options.pop("generator", None) is not None:
        return NotImplemented
    return rule(draw, *args, **options)
