"""Every private name of torch that this package uses.

Each has a stand-by for the day torch drops it, under which we get slower, never wrong.
"""

import contextlib
import functools
import importlib
import logging
import math
import random
import threading
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from .threads import on_new_thread, replaced_on_this_thread


def _find(path: str, stand_by: Any) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        missing.append(path)
        return stand_by


missing: list[str] = []

# None means that a call without gradients goes through the autograd.Function like any other.
below_autograd: Callable[[], Any] | None = _find("_C._AutoDispatchBelowAutograd", None)
transforms_active: Callable[[], bool] = _find("_C._are_functorch_transforms_active", lambda: True)
# Public, but torch is removing TorchScript.
is_tracing: Callable[[], bool] = _find("jit.is_tracing", lambda: False)
# This one is quicker, but Dynamo cannot follow it.
tracer_is_on: Callable[[], bool] = _find("_C._is_tracing", is_tracing)
dispatch_modes: Callable[[], int] = _find("_C._len_torch_dispatch_stack", lambda: 1)
any_autocast: Callable[[], bool] = _find("_C._is_any_autocast_enabled", lambda: True)
graph_is_kept: Callable[[], bool] = _find(
    "_C._autograd._get_current_graph_task_keep_graph", lambda: True
)
_exclude_key = _find("_C._SetExcludeDispatchKeyGuard", lambda *_: contextlib.nullcontext())
_AUTOGRAD_KEYS = [
    _find(f"_C.DispatchKey.{name}", None)
    for name in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView")
]
_LAZY_KEYS = [_find(f"_C.DispatchKey.{name}", None) for name in ("Conjugate", "Negative")]
_frame_callback: Callable[[], Any] = _find(
    "_C._dynamo.eval_frame.get_eval_frame_callback", lambda: True
)
_function_modes: Callable[[], int] = _find("_C._len_torch_function_stack", lambda: 1)
_saved_tensor_hooks = _find("_C._autograd._top_saved_tensors_default_hooks", lambda _: True)
_HAS_DUAL_LEVEL = _find("autograd.forward_ad._current_level", None) is not None


def dual_level_is_open() -> bool:
    """Any thread's level counts, such as torch.func.jvp's. Without one no tensor has a tangent."""
    return not _HAS_DUAL_LEVEL or forward_ad._current_level >= 0


def compiling() -> bool:
    """Answers for this thread. Outside Dynamo, torch's own answer is one flag for the process."""
    return is_dynamo_compiling() or (dispatch_modes() > 0 and torch.compiler.is_compiling())


_call_boxed = _find("_C._dispatch_call_boxed", None)


def quick_call(operator: Any) -> Callable[..., Any]:
    """Enters the dispatcher without looking for a __torch_function__, so only for plain tensors."""
    handle = getattr(operator, "_handle", None)
    return functools.partial(_call_boxed, handle) if _call_boxed and handle else operator


def autocast_is_on(device_type: str) -> bool:
    return any_autocast() and device_type != "meta" and torch.is_autocast_enabled(device_type)


def _copy_each(destinations: list[Tensor], sources: list[Tensor]) -> None:
    for destination, source in zip(destinations, sources, strict=True):
        destination.copy_(source)


copy_all: Callable[[list[Tensor], list[Tensor]], Any] = _find("_foreach_copy_", _copy_each)


# Unlike data_ptr, this does not count as a write.
data_address: Callable[[Tensor], int] = _find("_C._data_address", lambda tensor: 0)
_lazy_clone = _find("_lazy_clone", None)


def lazy_clone(tensor: Tensor) -> Tensor | None:
    """A clone that shares the tensor's memory until either is written to, if there can be one."""
    if _lazy_clone is None or not data_address(tensor):
        return None
    try:
        return _lazy_clone(tensor.detach())  # type: ignore[no-any-return]
    except RuntimeError:  # Its memory is not from torch's own allocator.
        return None


def storage_slice(whole: torch.UntypedStorage, start: int, end: int) -> torch.UntypedStorage:
    """A storage for a part of another's memory, which it keeps alive."""
    part: Any = whole[start:end]

    def share() -> tuple[Any, ...]:
        device, handle, size, offset, *rest = whole._share_cuda_()
        return device, handle, size - start, offset + start, *rest

    # torch.multiprocessing calls this, and torch's own knows only where allocations begin.
    part._share_cuda_ = share
    return part  # type: ignore[no-any-return]


def _has_no_storage(tensor: Tensor) -> bool:
    try:
        tensor.untyped_storage()
    except RuntimeError:
        return True
    return False


# is_grads_batched=True and jacobian(vectorize=True) use torch's older vmap.
is_legacy_batched: Callable[[Tensor], bool] = _find(
    "_C._functorch.is_legacy_batchedtensor", _has_no_storage
)
add_legacy_batch: Callable[[Tensor, int, int], Tensor] | None = _find("_add_batch_dim", None)
_remove_legacy_batch = _find("_remove_batch_dim", None)
_LEGACY_LEVELS = 64


def without_legacy_batch(tensor: Tensor) -> tuple[Tensor, int] | None:
    """The samples side by side along dimension 0, and their level. None if it has several."""
    for level in range(_LEGACY_LEVELS if _remove_legacy_batch else 0):
        samples = _remove_legacy_batch(tensor, level, 0, 0)  # empty at a level that it lacks
        if samples.shape[0]:
            return None if is_legacy_batched(samples) else (samples, level)
    return None


# The stand-by relies on the caller's dropping the last reference, which has the same effect.
unregister: Callable[[Any], None] = _find("library.Library._destroy", lambda library: None)
_will_execute = _find("_C._will_engine_execute_node", lambda node: True)


def gradient_is_asked_for(node: Any) -> bool:
    """Whether the running backward pass has any use for what flows into `node`."""
    try:
        return bool(_will_execute(node))
    except RuntimeError:  # it is a leaf that autograd.grad returns
        return True


@contextlib.contextmanager
def autograd_inside_kernel() -> Iterator[None]:
    """Turns autograd back on inside an operator's kernel, where the dispatcher has it off."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        for key in _AUTOGRAD_KEYS:
            stack.enter_context(_exclude_key(key, False))
        stack.enter_context(torch.enable_grad())
        yield


def register_at_private_key(
    library: torch.library.Library, op: str, kernel: Callable[..., Any], key: str
) -> None:
    try:
        library.impl(op, kernel, key)
    except (RuntimeError, ValueError):
        missing.append(key)


# The rest serves scan, whose steps run as Python loops if one of these is missing.
_FOR_PLANS = {
    "decomposition_table": "_decomp",
    "TorchDispatchMode": "utils._python_dispatch",
    "_push_mode": "utils._python_dispatch",
    "_pop_mode": "utils._python_dispatch",
    "_force_original_view_tracking": "autograd",
    "_has_any_global_hook": "nn.modules.module",
    "_DisableAutocast": "_C",
    "_current_graph_task_id": "_C",
    "_get_current_function_mode_stack": "overrides",
    "DeviceContext": "utils._device",
    "_dispatch_has_kernel_for_dispatch_key": "_C",
}
# Only users' steps need these, and looking one up imports Dynamo.
_FOR_DYNAMO = {
    "BaseHOP": "_higher_order_ops",
    "scan": "_higher_order_ops.scan",
    "scan_op": "_higher_order_ops.scan",
    "is_fake": "_subclasses.fake_tensor",
    "config": "_dynamo",
    "BaseHOPVariable": "_dynamo.variables.higher_order_ops",
    "_hop_name_to_variable_class": "_dynamo.variables.higher_order_ops",
    "InstructionTranslator": "_dynamo.symbolic_convert",
    "OutputGraph": "_dynamo.output_graph",
    "TracingContext": "_guards",
    "_ForceDispatchKeyGuard": "_C",
    "_dispatch_tls_local_include_set": "_C",
    "_dispatch_tls_local_exclude_set": "_C",
    "set_eval_frame": "_C._dynamo.eval_frame",
    "VariableBuilder": "_dynamo.variables.builder",
    "SourcelessBuilder": "_dynamo.variables.builder",
    "TorchInGraphFunctionVariable": "_dynamo.variables",
    "UserDefinedObjectVariable": "_dynamo.variables",
    "ConstDictVariable": "_dynamo.variables",
    "trace_rules": "_dynamo",
    "higher_order_ops": "_dynamo.variables",
    "TorchPatcher": "_dynamo.eval_frame",
    "SideEffects": "_dynamo.side_effects",
    "InstructionTranslatorBase": "_dynamo.symbolic_convert",
    "UserDefinedClassVariable": "_dynamo.variables",
    "ConstantVariable": "_dynamo.variables",
    "TensorVariable": "_dynamo.variables",
}
_LOOK_UP = "getitem_const_raise_exception_if_absent"
# By default Dynamo misses a hook that is added later, a changed default argument, and more.
_CAREFUL_TRACING = {
    "skip_nnmodule_hook_guards": False,
    "skip_fsdp_guards": False,
    "skip_guards_on_constant_func_defaults": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    "assume_dunder_attributes_remain_unchanged": False,
    "suppress_errors": False,
    "allow_rnn": True,
    "specialize_float": False,
    "record_runtime_overhead": False,
    "recompile_limit": 256,
    "accumulated_recompile_limit": 256,
}


@functools.cache
def for_scan(name: str) -> Any:
    """Looked up on first use, since some take seconds to import."""
    try:
        return getattr(importlib.import_module(f"torch.{(_FOR_PLANS | _FOR_DYNAMO)[name]}"), name)
    except (ImportError, AttributeError):
        return None


def _lacking(modules: dict[str, str], *owned: tuple[Any, str]) -> str:
    lacking = [f"torch.{where}.{name}" for name, where in modules.items() if for_scan(name) is None]
    return ", ".join(lacking + [name for owner, name in owned if not hasattr(owner, name)])


@functools.cache
def lacking_for_plans() -> str:
    return _lacking(
        _FOR_PLANS,
        (torch.UntypedStorage, "_cdata"),
        (torch.ops.aten.add.Tensor, "_schema"),
        (Tensor, "_backward_hooks"),
        (Tensor, "_version"),
        (torch, "_assert_async"),
    )


def lacking_for_dynamo() -> str:
    return lacking_for_plans() or _lacking(
        _FOR_DYNAMO,
        *[(for_scan("config"), name) for name in _CAREFUL_TRACING],
        (for_scan("TracingContext"), "get_traced_code"),
        (for_scan("InstructionTranslator"), "current_tx"),
        (for_scan("OutputGraph"), "install_global_by_id"),
        (for_scan("trace_rules"), "is_callable_allowed"),
        (for_scan("higher_order_ops"), "dynamo_enable_grad"),
        (for_scan("TorchPatcher"), "patch"),
        (for_scan("ConstDictVariable"), _LOOK_UP),
        (for_scan("ConstDictVariable"), "install_dict_contains_guard"),
        (for_scan("SideEffects"), "check_allowed_side_effect"),
        (for_scan("InstructionTranslatorBase"), "step"),
        (torch, "_is_all_true"),
    )


class DispatchMode(for_scan("TorchDispatchMode") or object):  # type: ignore[misc,valid-type]
    """It only serves outside Dynamo, which torch's own class imports at its first operation."""

    def __init_subclass__(cls) -> None:
        """Inside a mode torch ignores a tensor's lazy conjugation, on which some kernels rely."""
        if (handle := vars(cls).get("__torch_dispatch__")) is None:
            return

        def dispatch(*arguments: Any, **keywords: Any) -> Any:
            with _exclude_key(_LAZY_KEYS[0], False), _exclude_key(_LAZY_KEYS[1], False):
                return handle(*arguments, **keywords)

        cls.__torch_dispatch__ = dispatch

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    # Torch's own methods also save and restore flags of the whole process, over which threads race.
    def __enter__(self) -> Any:
        for_scan("_push_mode")(self)
        return self

    def __exit__(self, *raised: object) -> None:
        for_scan("_pop_mode")()


class Onlooker(DispatchMode):
    """It only watches a user's step, so it lets pass whatever it cannot look into."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def outside_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Works as torch.compiler.disable, but costs nothing and imports nothing until Dynamo runs."""
    disabled = None

    @functools.wraps(function)
    def run(*arguments: Any) -> Any:
        nonlocal disabled
        if not is_dynamo_compiling() and not _frame_callback():
            return function(*arguments)
        disabled = disabled or torch.compiler.disable(function)
        return disabled(*arguments)

    return run


def has_function_mode() -> bool:
    """The mode that sets the default device does not count, since it changes no result."""
    if not _function_modes():
        return False
    modes = for_scan("_get_current_function_mode_stack")()
    return any(type(mode) is not for_scan("DeviceContext") for mode in modes)


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def in_backward_pass() -> bool:
    return bool(for_scan("_current_graph_task_id")() != -1)


def no_autocast() -> Any:
    return for_scan("_DisableAutocast")()


def any_global_hook() -> bool:
    return bool(for_scan("_has_any_global_hook")())


def storage_identity(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def version_of(tensor: Tensor) -> int:
    """Counts the writes to it, which inference mode does not."""
    return 0 if tensor.is_inference() else tensor._version


def transient_buffers(module: torch.nn.Module) -> set[str] | None:
    return getattr(module, "_non_persistent_buffers_set", None)


def has_plain_storage(thing: Any) -> bool:
    is_plain = type(thing) in (Tensor, torch.nn.Parameter) and thing.layout == torch.strided
    return is_plain and not thing.is_nested and not _has_no_storage(thing)


def written_arguments(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    written: list[Any] = []
    for i, parameter in enumerate(op._schema.arguments):
        if parameter.alias_info and parameter.alias_info.is_write:
            given = args[i] if i < len(args) else kwargs.get(parameter.name)
            written += given if isinstance(given, (list, tuple)) else [given]
    if str(op).split(".")[1].endswith("batch_norm") and len(args) > 5 and args[5] is True:
        written += args[3:5]  # Its schema hides that it updates the running statistics.
    return [tensor for tensor in written if tensor is not None]


def replayed_views() -> Any:
    """The gradient of a write to a view then repeats the view, rather than its strides."""
    return for_scan("_force_original_view_tracking")(True)


def has_vmap_rule(op: Any) -> bool:
    """For an operator with no rule, vmap warns and loops."""
    has_kernel = for_scan("_dispatch_has_kernel_for_dispatch_key")
    keys = ("FuncTorchBatched", "FuncTorchBatchedDecomposition", "CompositeImplicitAutograd")
    return not hasattr(op, "tags") or any(has_kernel(op.name(), key) for key in keys)


def careful_tracing() -> Any:
    return for_scan("config").patch(_CAREFUL_TRACING)


def sizes_as_given() -> Any:
    """Dynamo otherwise traces as symbols the sizes and numbers that it has seen change.

    Not every step can take a symbol, and torch 2.16's export fails on one from an earlier export.
    """
    return for_scan("config").patch(automatic_dynamic_shapes=False, assume_static_by_default=True)


def _on_symbols(function: Callable[..., float]) -> Callable[..., float]:
    def on_symbols(*numbers: Any) -> float:
        if all(isinstance(number, (int, float)) for number in numbers):
            return function(*numbers)
        # On a fake tensor this gives a new symbol, whose value Dynamo cannot ask for.
        return torch.zeros((), dtype=torch.float64, device="cpu").item()

    return on_symbols


_MATH_ON_SYMBOLS = {
    f"_sym_{name}": _on_symbols(getattr(math, name))
    for name in ("exp", "expm1", "log", "log1p", "log10", "pow", "erf", "hypot", "atan2")
}


@contextlib.contextmanager
def math_on_symbols() -> Iterator[None]:
    """Dynamo ties a graph to the argument of math.f, unless torch has a function named _sym_f."""
    added = [name for name in _MATH_ON_SYMBOLS if not hasattr(torch, name)]
    for name in added:
        setattr(torch, name, _MATH_ON_SYMBOLS[name])
    try:
        yield
    finally:
        for name in added:
            delattr(torch, name)


def assert_in_graph(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def _assumed_true(valid: Tensor) -> bool:
    assert_in_graph(valid.all(), "a distribution was given a value outside its support")
    return True


def _trace_call(tx: Any, function: Any, args: Any, kwargs: Any = None) -> Any:
    """Has Dynamo trace one of our functions on its own variables."""
    return for_scan("SourcelessBuilder").create(tx, function).call_function(tx, args, kwargs or {})


def _shaped_like(results: Any, states: Any) -> Any:
    """On fake tensors, torch 2.11's LSTM gives its states a dimension too many."""
    output, h, c = results
    return output, h.reshape(states[0].shape), c.reshape(states[1].shape)


def _variable(data: Tensor, requires_grad: bool = False) -> Tensor:
    return data.detach().requires_grad_() if requires_grad else data.detach()


def _nothing(original: Any, *arguments: Any, **keywords: Any) -> None:
    pass


@contextlib.contextmanager
def _unlogged(logger: logging.Logger) -> Iterator[None]:
    thread = threading.get_ident()

    def is_anothers(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logger.addFilter(is_anothers)
    try:
        yield
    finally:
        logger.removeFilter(is_anothers)


@contextlib.contextmanager
def leaving_the_process_alone() -> Iterator[None]:
    """Keeps Dynamo from what it does to the whole process when it traces.

    It would switch off the validation of distributions, and rewind the generators under other
    threads. Without a GPU it would pretend to have some. Autograd then starts a thread for each,
    after which a forked child cannot run backward; in a child those threads race to make a pool.
    """

    def rewind_if_alone(original: Any, state: Any) -> None:
        if threading.active_count() == 1:  # Tracing a step that draws uses up a number.
            original(state)

    with (
        # It logs a page for a step's own error, which the loop then raises.
        _unlogged(logging.getLogger("torch._subclasses.fake_tensor")),
        replaced_on_this_thread(for_scan("TorchPatcher"), "patch", _nothing),
        replaced_on_this_thread(torch._C, "_ensureCUDADeviceGuardSet", _nothing),
        replaced_on_this_thread(torch.random, "set_rng_state", _nothing),
        replaced_on_this_thread(torch.cuda, "get_rng_state", _nothing),  # It would start CUDA.
        replaced_on_this_thread(torch.cuda, "set_rng_state", _nothing),
        replaced_on_this_thread(random, "setstate", rewind_if_alone),
    ):
        yield


@contextlib.contextmanager
def tracing_all_python(
    see: Callable[[Any], None], is_users: Callable[[Any], bool]
) -> Iterator[list[Callable[[Any], Any]]]:
    """Shows `see` each Python object that Dynamo reads, and has Dynamo trace more than it would.

    It enters the user's functions that are marked allow_in_graph, keeps a no_grad in a custom
    backward, guards that a missing key stays missing, and takes the validation of a distribution
    for an assertion. The list that it yields gets a function for each value that a custom backward
    reads, which fetches that from `step`.
    """
    fetchers: list[Callable[[Any], Any]] = []
    in_backward: list[bool] = []

    def build(original: Any, builder: Any, value: Any) -> Any:
        see(value)
        if in_backward and _outline(value) is not _UNWATCHED:
            fetchers.append(_fetcher_of(builder))
        if type(value) is torch.distributions.utils.lazy_property:
            # A guard would ask its class for it, which hands out another object.
            return for_scan("UserDefinedObjectVariable")(value)
        return original(builder, value)

    def call(original: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if function.value is torch.nn.functional.batch_norm:
            # Lifted into the state, its statistics would seem to need a gradient.
            args = [
                arg.call_method(tx, "detach", [], {})
                if i in (1, 2) and isinstance(arg.realize(), for_scan("TensorVariable"))
                else arg
                for i, arg in enumerate(args)
            ]
        if function.value is torch.lstm and not isinstance(args[1], for_scan("TensorVariable")):
            return _trace_call(tx, _shaped_like, [original(function, tx, args, kwargs), args[1]])
        if function.value is not torch._is_all_true:
            return original(function, tx, args, kwargs)
        return _trace_call(tx, _assumed_true, args, kwargs)

    def construct(original: Any, cls: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if cls.value is not torch.autograd.Variable:
            return original(cls, tx, args, kwargs)
        return _trace_call(tx, _variable, args, kwargs)

    def rule_for(original: Any, thing: Any, *arguments: Any, **keywords: Any) -> Any:
        """Dynamo refuses this function so as not to validate. It gets the rule of a plain one."""
        is_validation = thing is torch.distributions.constraints.is_dependent
        return original(_assumed_true if is_validation else thing, *arguments, **keywords)

    def look_up(original: Any, mapping: Any, translator: Any, key: Any) -> Any:
        mapping.call_method(translator, "__contains__", [key], {})  # Dynamo guards the answer.
        return original(mapping, translator, key)

    def is_allowed(original: Any, function: Any) -> bool:
        return original(function) and not is_users(function)

    @contextlib.contextmanager
    def as_backward() -> Iterator[None]:
        in_backward.append(True)
        try:
            yield
        finally:
            in_backward.pop()

    def grad_mode(original: Any, translator: Any, enable: bool = True) -> Any:
        """Dynamo turns gradients off for nothing but a custom backward."""
        return original(translator, enable) if enable else as_backward()

    with (
        replaced_on_this_thread(for_scan("VariableBuilder"), "__call__", build),
        replaced_on_this_thread(for_scan("TorchInGraphFunctionVariable"), "call_function", call),
        replaced_on_this_thread(for_scan("UserDefinedClassVariable"), "call_function", construct),
        replaced_on_this_thread(for_scan("ConstDictVariable"), _LOOK_UP, look_up),
        replaced_on_this_thread(for_scan("trace_rules"), "is_callable_allowed", is_allowed),
        replaced_on_this_thread(for_scan("trace_rules"), "lookup_inner", rule_for),
        replaced_on_this_thread(for_scan("higher_order_ops"), "dynamo_enable_grad", grad_mode),
        _tracing_transposes(),
    ):
        yield fetchers


def _transposed(tensor: Tensor, how: str) -> Tensor:
    if how == "T":
        return tensor.permute(list(range(tensor.dim()))[::-1])
    return tensor.adjoint() if how == "mH" else tensor.transpose(-2, -1)


def _tracing_transposes() -> Any:
    """Torch 2.11 would compute `weight.T` outside the step, as one more tensor from there."""
    variable = for_scan("TensorVariable")
    if "var_getattr" not in vars(variable):
        return contextlib.nullcontext()

    def member(original: Any, tensor: Any, tx: Any, name: str) -> Any:
        if name not in ("T", "mT", "mH") or tensor.source is None:
            return original(tensor, tx, name)
        given = [tensor, for_scan("ConstantVariable").create(name)]
        return _trace_call(tx, _transposed, given)

    return replaced_on_this_thread(variable, "var_getattr", member)


def tracing_changes_to(ids: Collection[int]) -> Any:
    """Lets the body of a higher-order operator change these objects. Dynamo's code repeats that."""

    def check(original: Any, effects: Any, item: Any) -> Any:
        is_allowed = any(effects.id_to_variable.get(each) is item for each in ids)
        return is_allowed or original(effects, item)

    return replaced_on_this_thread(for_scan("SideEffects"), "check_allowed_side_effect", check)


def tracing_branches(guess: Callable[..., Any], assume: Callable[..., bool]) -> Any:
    """Where a tensor is a condition, Dynamo traces `assume(tensor, *guess(...))` in its place."""

    def step(original: Any, tx: Any) -> Any:
        at = tx.instruction_pointer
        name = "" if at is None else tx.instructions[at].opname
        if name.startswith("POP_JUMP") and name.endswith(("TRUE", "FALSE")):
            condition, jump = tx.stack[-1].realize(), tx.instructions[at]
            if isinstance(condition, for_scan("TensorVariable")):
                starts = (at + 1, tx.indexof[jump.target])[:: 1 if name.endswith("TRUE") else -1]
                sides = [[each.opname for each in tx.instructions[start:]] for start in starts]
                line = getattr(jump.positions, "lineno", None) or tx.lineno
                if guessed := guess((tx.f_code.co_filename, line), *sides):
                    given = [condition, *map(for_scan("ConstantVariable").create, guessed)]
                    tx.stack[-1] = _trace_call(tx, assume, given)
        return original(tx)

    return replaced_on_this_thread(for_scan("InstructionTranslatorBase"), "step", step)


_WHOLE = (bool, int, float, str, bytes, type(None), Tensor, torch.nn.Parameter, types.FunctionType)
_UNWATCHED = object()


def _outline(value: Any) -> Any:
    """Gives what can change about a value, beside those of its parts that are read themselves."""
    if type(value) in _WHOLE:
        return value
    if isinstance(value, (list, tuple)):
        return len(value)
    if isinstance(value, (types.ModuleType, torch.nn.Module, type)):
        return _UNWATCHED  # These gain members all the time.
    keys = value if isinstance(value, (dict, set)) else getattr(value, "__dict__", None)
    return _UNWATCHED if keys is None else frozenset(keys)


def _fetcher_of(builder: Any) -> Callable[[Any], Any]:
    """Dynamo names each value by the expression that its own guards evaluate."""
    name, names = builder.source.name, builder.tx.output.global_scope
    code = compile(name() if callable(name) else name, "<guard>", "eval")

    def fetch(step: Any) -> Any:
        try:
            return _outline(eval(code, {"G": names, "L": {"step": step}}))
        except Exception:  # What it was part of has gone.
            return None

    return fetch


def is_marked_constant(function: Any) -> bool:
    return bool(vars(function).get("_dynamo_marked_constant"))


def keep_with_compiled_code(thing: Any) -> None:
    """It then lives as long as any code that Dynamo is compiling on this thread."""
    try:
        output = for_scan("InstructionTranslator").current_tx().output
    except AttributeError:
        return
    output.install_global_by_id("__scan_step", thing)


def hiding_sizes_from_data(fake: Tensor) -> Any:
    """The compiler would look for each such size among an operator's results."""
    sizes = getattr(getattr(fake, "fake_mode", None), "shape_env", None)
    return getattr(sizes, "ignore_fresh_unbacked_symbols", contextlib.nullcontext)()


def traced_code() -> list[Any]:
    """The code objects that Dynamo has followed in this compilation."""
    return list(for_scan("TracingContext").get_traced_code())


def has_saved_tensor_hooks() -> bool:
    """As under a checkpoint, whose two runs of forward must save the same tensors."""
    return _saved_tensor_hooks(True) is not None


def only_compiled_code(function: Callable[..., Any]) -> Any:
    """Runs what Dynamo made of it if the guards hold, and otherwise the function as it is."""
    set_callback = for_scan("set_eval_frame")

    def run(*arguments: Any) -> Any:  # torch._dynamo.run, which costs more than the guards
        before = set_callback(False)
        try:
            return function(*arguments)
        finally:
            set_callback(before)

    return run


def allow_aliased_operands(name: str) -> None:
    """Dynamo refuses a higher-order operator two views of one tensor, which ours only reads."""
    variable = type("ScanVariable", (for_scan("BaseHOPVariable"),), {"supports_aliasing": True})
    for_scan("_hop_name_to_variable_class")[name] = variable


def share_floats_between_bodies(name: str) -> None:
    """Dynamo reads a float that changes inside the first body to use it, and fails at a second."""
    variable = for_scan("_hop_name_to_variable_class")[name]
    call = variable.call_function

    def outside_the_body(original: Any, builder: Any, value: float) -> Any:
        tracers = getattr(builder.tx.output, "tracers", [])
        inner, tracers[1:] = tracers[1:], []
        try:
            return original(builder, value)
        finally:
            tracers += inner

    def call_function(*arguments: Any) -> Any:
        with (
            replaced_on_this_thread(for_scan("VariableBuilder"), "wrap_symfloat", outside_the_body),
            for_scan("config").patch(allow_rnn=True),  # The body runs them as their cells.
        ):
            return call(*arguments)

    variable.call_function = call_function


@functools.cache
def _keys_of_a_new_thread() -> Any:
    getters = [for_scan(f"_dispatch_tls_local_{kind}_set") for kind in ("include", "exclude")]
    return on_new_thread(lambda: [get() for get in getters])


@contextlib.contextmanager
def as_outside_any_kernel() -> Iterator[None]:
    """Inside a kernel the dispatcher has switched off autograd, and perhaps all of torch.func."""
    with torch.inference_mode(False), for_scan("_ForceDispatchKeyGuard")(*_keys_of_a_new_thread()):
        yield
