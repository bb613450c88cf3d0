"""Every private name of torch that this package uses.

Each has a stand-by for the day torch drops it, under which we get slower, never wrong.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling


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
_HAS_DUAL_LEVEL = _find("autograd.forward_ad._current_level", None) is not None


def dual_level_is_open() -> bool:
    """On any thread, as it is inside torch.func.jvp. Without one, no tensor has a tangent."""
    return not _HAS_DUAL_LEVEL or forward_ad._current_level >= 0


def compiling() -> bool:
    """On this thread. Outside Dynamo, torch's own answer is one flag for the whole process."""
    return is_dynamo_compiling() or (dispatch_modes() > 0 and torch.compiler.is_compiling())


def autocast_is_on(device_type: str) -> bool:
    return any_autocast() and device_type != "meta" and torch.is_autocast_enabled(device_type)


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


# What follows serves scan, whose steps run as Python loops if anything that it needs is missing.


def _import(module: str, name: str) -> Any:
    """For modules that `import torch` leaves out."""
    try:
        return getattr(importlib.import_module(f"torch.{module}"), name)
    except (ImportError, AttributeError):
        missing.append(f"{module}.{name}")
        return None


DispatchMode: Any = _find("utils._python_dispatch.TorchDispatchMode", object)
no_autocast: Callable[[], Any] = _find("_C._DisableAutocast", None)
any_global_hook: Callable[[], Any] = _find("nn.modules.module._has_any_global_hook", lambda: True)
_force_view_replay = _find("autograd._force_original_view_tracking", contextlib.nullcontext)


def higher_order_base() -> Any:
    return _import("_higher_order_ops", "BaseHOP")


def torch_scan() -> Any:
    from torch._higher_order_ops.scan import scan  # Dynamo can follow only this form

    return scan


def storage_identity(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def written_arguments(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    written = []
    for i, parameter in enumerate(op._schema.arguments):
        if parameter.alias_info and parameter.alias_info.is_write:
            given = args[i] if i < len(args) else kwargs.get(parameter.name)
            written += given if isinstance(given, (list, tuple)) else [given]
    return [tensor for tensor in written if tensor is not None]


def replayed_views() -> Any:
    """The gradient of a write to a view then repeats the view, rather than its strides."""
    return _force_view_replay(True)


def decomposition_of(op: Any) -> Any:
    return (_import("_decomp", "decomposition_table") or {}).get(op)


def is_fake(tensor: Tensor) -> bool:
    return bool(_import("_subclasses.fake_tensor", "is_fake")(tensor))


def only_compiled_code(function: Callable[..., Any]) -> Any:
    """Runs what Dynamo made of it if the guards hold, and otherwise the function as it is."""
    set_callback = _find("_C._dynamo.eval_frame.set_eval_frame", None)

    def run(*arguments: Any) -> Any:  # torch._dynamo.run, which costs more than the guards
        before = set_callback(False)
        try:
            return function(*arguments)
        finally:
            set_callback(before)

    return run


def careful_tracing() -> Any:
    """By default Dynamo misses a hook that is added later, and changes made through `.data`."""
    config = _import("_dynamo", "config")
    return config.patch(
        skip_nnmodule_hook_guards=False,
        skip_tensor_guards_with_matching_dict_tags=False,
        use_recursive_dict_tags_for_guards=False,
        suppress_errors=False,
        record_runtime_overhead=False,
        specialize_float=False,
        recompile_limit=256,
        accumulated_recompile_limit=256,
    )


@functools.cache
def _keys_of_a_new_thread() -> Any:
    with ThreadPoolExecutor(1) as pool:
        sets = torch._C._dispatch_tls_local_include_set, torch._C._dispatch_tls_local_exclude_set
        return [pool.submit(get).result() for get in sets]


@contextlib.contextmanager
def as_outside_any_kernel() -> Iterator[None]:
    """Inside a kernel the dispatcher has switched off autograd, and perhaps all of torch.func."""
    with torch.inference_mode(False), torch._C._ForceDispatchKeyGuard(*_keys_of_a_new_thread()):
        yield


def allow_aliased_operands(name: str) -> None:
    """Dynamo refuses a higher-order operator two views of one tensor, which ours only reads."""
    stock = _import("_dynamo.variables.higher_order_ops", "BaseHOPVariable")
    by_name = _import("_dynamo.variables.higher_order_ops", "_hop_name_to_variable_class")
    if stock and by_name:
        by_name[name] = type("ScanVariable", (stock,), {"supports_aliasing": True})


def has_vmap_rule(op: Any) -> bool:
    """Without one, vmap warns and loops."""
    has_kernel = _find("_C._dispatch_has_kernel_for_dispatch_key", lambda name, key: False)
    keys = ("FuncTorchBatched", "FuncTorchBatchedDecomposition", "CompositeImplicitAutograd")
    return not hasattr(op, "tags") or any(has_kernel(op.name(), key) for key in keys)
