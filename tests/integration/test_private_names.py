"""Torch's private names that we use: each exists and does what we think, and none is vital."""

import gc
import inspect
import math
import subprocess
import sys
import weakref

import pytest
import torch
from cases import needs_torchscript
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from torch_cudnnrnn._core import private
from torch_cudnnrnn._core.threads import on_new_thread

_TRAIN_WITHOUT_THEM = """
import torch
hidden = [
    (torch._C, "_AutoDispatchBelowAutograd"),
    (torch._C, "_are_functorch_transforms_active"),
    (torch._C, "_is_any_autocast_enabled"),
    (torch._C, "_len_torch_dispatch_stack"),
    (torch._C, "_is_tracing"),
    (torch._C, "_dispatch_call_boxed"),
    (torch._C, "_SetExcludeDispatchKeyGuard"),
    (torch._C._autograd, "_get_current_graph_task_keep_graph"),
    (torch._C._functorch, "is_legacy_batchedtensor"),
    (torch._C, "_will_engine_execute_node"),
    (torch._C._autograd, "_top_saved_tensors_default_hooks"),
    (torch, "_foreach_copy_"),
    (torch, "_lazy_clone"),
    (torch._C, "_data_address"),
    (torch, "_add_batch_dim"),
    (torch, "_remove_batch_dim"),
    (torch.autograd.forward_ad, "_current_level"),
]
saved = [(owner, name, getattr(owner, name)) for owner, name in hidden]
for owner, name in hidden:
    delattr(owner, name)
import torch_cudnnrnn as cr
for entry in saved:  # torch itself still needs them
    setattr(*entry)
assert len(cr._core.private.missing) == len(hidden)
copies = [torch.zeros(1).half(), torch.zeros(1).half()]
cr._core.private.copy_all(copies, [torch.ones(1), -torch.ones(1)])
assert torch.cat(copies).tolist() == [1, -1]
ours, theirs, x = cr.LSTM(3, 4), torch.nn.LSTM(3, 4), torch.randn(5, 2, 3, requires_grad=True)
ours.load_state_dict(theirs.state_dict())
torch.testing.assert_close(*(torch.autograd.grad(m(x)[0].sum(), x) for m in (ours, theirs)))
with torch.no_grad():
    torch.testing.assert_close(ours(x), theirs(x))

ours, theirs, x = ours.double(), theirs.double(), x.double()
def derivatives(layer):
    ad, f = torch.autograd.forward_ad, lambda x: layer(x)[0]
    with torch.no_grad(), ad.dual_level():
        tangent = ad.unpack_dual(f(ad.make_dual(x, x.cos()))).tangent
    jacobian = torch.autograd.functional.jacobian(f, x, create_graph=True, vectorize=True)
    return tangent, torch.autograd.grad(jacobian.square().sum(), layer.weight_hh_l0)
torch.testing.assert_close(derivatives(ours), derivatives(theirs))
"""


def test_all_are_present():
    assert private.missing == []
    assert private.lacking_for_dynamo() == ""


@pytest.mark.slow
def test_scan_loops_without_one_of_its_own():
    program = """
import pytest, torch, torch._dynamo
del torch._C._ForceDispatchKeyGuard
import torch_cudnnrnn as cr
with pytest.warns(UserWarning, match="this torch lacks torch._C._ForceDispatchKeyGuard"):
    state, ys = cr.scan(lambda h, x: (h + x, h), torch.zeros(1), torch.ones(3, 1), lengths=[2])
assert (state.tolist(), ys.tolist()) == ([2], [[0], [1], [0]])
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_quick_call_is_dispatched():
    x = torch.tensor([1j]).conj().imag  # It is negated only in name.
    assert private.quick_call(torch.ops.aten.exp.default)(x) == math.exp(-1)


@pytest.mark.filterwarnings("ignore")
@needs_torchscript
def test_the_tracer_is_seen():
    seen = []
    torch.jit.trace(lambda x: seen.append(private.tracer_is_on()) or x + 1, torch.ones(1))
    assert seen[0] and not private.tracer_is_on()


def test_a_lazy_clone_shares_memory_until_a_write():
    tensor = torch.zeros(3)
    clone = private.lazy_clone(tensor)
    assert private.data_address(tensor) == private.data_address(clone) != 0
    tensor.data.add_(1)
    assert private.data_address(tensor) != private.data_address(clone) and not clone.any()
    assert private.lazy_clone(torch.zeros(3).share_memory_()) is None


def test_what_scan_asks_about_operators_and_storage():
    x, aten = torch.ones(4), torch.ops.aten
    assert private.written_arguments(aten.add_.Tensor, (x, x + 1), {}) == [x]
    assert private.written_arguments(aten.view.default, (x, [4]), {}) == []
    assert (
        private.storage_identity(x[2:])
        == private.storage_identity(x)
        != private.storage_identity(x + 1)
    )
    assert private.has_vmap_rule(aten.mm.default)
    assert not private.has_vmap_rule(aten._weight_norm_interface_backward.default)
    with private.below_autograd(), private.as_outside_any_kernel():
        assert (2 * x.requires_grad_()).requires_grad


def test_hooks_on_saved_tensors_are_seen():
    with torch.autograd.graph.save_on_cpu():
        assert private.has_saved_tensor_hooks()
    assert not private.has_saved_tensor_hooks()


def test_a_slice_of_a_storage_is_shared_as_a_part_of_the_whole():
    whole = torch.arange(8, dtype=torch.uint8).untyped_storage()
    part = private.storage_slice(whole, 2, 5)
    assert (part.tolist(), part.data_ptr()) == ([2, 3, 4], whole.data_ptr() + 2)
    whole._share_cuda_ = lambda: (0, b"handle", 8, 512, *"rest")
    assert part._share_cuda_() == (0, b"handle", 6, 514, *"rest")
    source = inspect.getsource(torch.multiprocessing.reductions.reduce_tensor)
    assert "storage_size_bytes,\n            storage_offset_bytes," in source
    assert "._share_cuda_()" in source


def test_what_scan_asks_about_modes_hooks_and_backward():
    with torch.device("cpu"):
        assert not private.has_function_mode()
    with torch.overrides.BaseTorchFunctionMode():
        assert private.has_function_mode()
    x, seen = torch.ones((), requires_grad=True), []
    assert not private.has_hooks(x)
    x.register_hook(lambda _: seen.append(private.in_backward_pass()))
    assert private.has_hooks(x)
    x.sin().backward()
    assert [*seen, private.in_backward_pass()] == [True, False]


@pytest.mark.slow
def test_our_dispatch_modes_and_explicit_scans_import_no_dynamo():
    program = """
import sys, torch
from torch_cudnnrnn._core import private
class Negating(private.DispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return -op(*args, **kwargs)
with Negating():
    ones = private.outside_dynamo(torch.ones)(2)
assert ones.tolist() == [-1, -1] and "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.usefixtures("fresh_compiler")
def test_what_is_kept_outside_dynamo_or_with_its_code():
    class Thing:
        pass

    things, asks = [], private.outside_dynamo(lambda: torch.compiler.is_dynamo_compiling())

    def back_end(module, example):
        things.append(weakref.ref(thing := Thing()))
        private.keep_with_compiled_code(thing)
        return module

    assert torch.compile(lambda x: (x + 1, asks()), backend=back_end)(torch.ones(1))[1] is False
    gc.collect()
    assert things[0]() is not None


@pytest.mark.usefixtures("fresh_compiler")
def test_math_on_symbols_ties_no_graph_to_a_float():
    graphs = []

    def back_end(module, example):
        graphs.append(module)
        return module

    scaled = torch.compile(lambda x, tau: x * math.exp(-1 / tau), backend=back_end, fullgraph=True)
    with private.careful_tracing(), private.math_on_symbols():
        for tau in 2.0, 3.0, 4.0, 5.0:
            assert scaled(torch.ones((), dtype=torch.float64), tau) == math.exp(-1 / tau)
    assert len(graphs) == 2
    assert not hasattr(torch, "_sym_exp")


@pytest.mark.usefixtures("fresh_compiler")
def test_what_dynamo_shows_and_is_kept_from_while_a_step_is_traced():
    rate, seen, before = [0.5], [], torch.random.set_rng_state
    scaled = torch.compiler.allow_in_graph(lambda x: x * rate[0])
    with (
        private.leaving_the_process_alone(),
        private.tracing_all_python(seen.append, lambda function: function is scaled),
    ):
        state = torch.get_rng_state()
        torch.rand(1)
        torch.random.set_rng_state(state)
        assert not torch.get_rng_state().equal(state)
        on_new_thread(lambda: torch.random.set_rng_state(state))
        assert torch.get_rng_state().equal(state)
        torch.compile(lambda x: scaled(x), backend="eager", fullgraph=True)(torch.ones(1))
    assert any(value is rate for value in seen)
    assert torch.random.set_rng_state is before
    assert private.is_marked_constant(torch.compiler.assume_constant_result(lambda: 1))
    assert not private.is_marked_constant(scaled)


def test_versions_buffers_and_assertions():
    x, module = torch.ones(1), torch.nn.Module()
    assert [private.version_of(x), private.version_of(x.add_(1))] == [0, 1]
    module.register_buffer("passing", x, persistent=False)
    assert private.transient_buffers(module) == {"passing"}
    with pytest.raises(RuntimeError, match="so"):
        private.assert_in_graph(x.sum() < 0, "not so")


@pytest.mark.slow
def test_training_works_without_them():
    subprocess.run([sys.executable, "-c", _TRAIN_WITHOUT_THEM], check=True)


def test_autograd_goes_off_and_on_again():
    x = torch.ones(1, requires_grad=True)
    with private.below_autograd():
        assert not (2 * x).requires_grad
        with private.autograd_inside_kernel():
            assert (2 * x).requires_grad


def test_the_mode_queries():
    seen = []

    def look(x):
        seen.append(
            (private.transforms_active(), private.dual_level_is_open(), private.any_autocast())
        )
        return x

    look(None)
    torch.func.vmap(look)(torch.ones(1))
    with forward_ad.dual_level():
        look(None)
    with torch.autocast("cpu"):
        look(None)
    assert seen == [
        (False, False, False),
        (True, False, False),
        (False, True, False),
        (False, False, True),
    ]


def test_dispatch_modes():
    with FlopCounterMode(display=False):
        assert private.dispatch_modes() == 1
    assert private.dispatch_modes() == 0


def test_graph_is_kept():
    seen, y = [], torch.ones((), requires_grad=True).sin()
    y.register_hook(lambda _: seen.append(private.graph_is_kept()))
    y.backward(retain_graph=True)
    y.backward()
    assert [*seen, private.graph_is_kept()] == [True, False, True]


def test_the_older_vmap_and_what_a_backward_pass_asks_for():
    x, unused, seen = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True), []
    y, grads = x * unused, torch.randn(3, 2)

    def look(grad):
        samples, level = private.without_legacy_batch(grad)
        again = private.add_legacy_batch(samples, 0, level)
        seen.append([private.is_legacy_batched(t) for t in (grad, samples, again)])
        seen.append([private.gradient_is_asked_for(node) for node, _ in y.grad_fn.next_functions])
        assert torch.equal(samples, grads)

    y.register_hook(look)
    torch.autograd.grad(y, x, grads, is_grads_batched=True)
    assert seen == [[True, False, True], [True, False]]
