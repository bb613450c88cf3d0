"""Every kernel that Python gives the dispatcher, apart from cuDNN's."""

import torch
from torch.utils.flop_counter import register_flop_formula

from .._core.native import library, ops
from .._core.private import below_autograd, register_at_private_key
from . import fake, flops, frozen, kernels
from .cache_tag import tag_compile_caches


def register() -> None:
    library.impl("rnn", kernels.autograd_kernel, "Autograd")
    library.impl("rnn", kernels.autocast_kernel, "AutocastCPU")
    library.impl("rnn", kernels.autocast_kernel, "AutocastCUDA")
    # Under torch.func, Function.apply must run before the transform unwraps its tensors.
    register_at_private_key(
        library, "rnn", kernels.transform_kernel, "FuncTorchDynamicLayerFrontMode"
    )
    register_at_private_key(
        library, "rnn_backward", kernels.legacy_batched_backward_kernel, "Batched"
    )
    if below_autograd:  # otherwise torch itself warns in backward that there is no gradient
        library.impl("frozen_rnn", frozen.autograd_kernel, "Autograd")
    register_at_private_key(
        library, "frozen_rnn", frozen.refuse_transform, "FuncTorchDynamicLayerFrontMode"
    )
    passes = [f"{of}_{way}" for of in ("cell", "layer", "cudnn") for way in ("forward", "backward")]
    for name in (*passes, "check", "frozen_layer", "frozen_cell", "run_program"):
        library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    library.impl("snapshot", lambda tensor: tensor.clone(), "CompositeExplicitAutograd")
    library.impl("refuse_gradient", kernels.refuse_gradient, "CompositeExplicitAutograd")
    torch.library.register_vmap(ops.check.default, kernels.check_under_vmap, lib=library)
    torch.library.register_vmap(ops.snapshot.default, kernels.snapshot_under_vmap, lib=library)
    for name, kernel in fake.KERNELS.items():
        torch.library.register_fake(f"torch_cudnnrnn::{name}", kernel, lib=library)
    register_flop_formula([ops.rnn, ops.rnn_forward])(flops.forward_flops)
    register_flop_formula(ops.rnn_backward)(flops.backward_flops)
    tag_compile_caches()
