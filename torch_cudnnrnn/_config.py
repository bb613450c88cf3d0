"""What is installed, built and in use."""

import platform

import torch

from ._accelerate import is_accelerated
from ._core.native import build_record, ops
from ._core.version import __version__
from ._cudnn import runtime
from ._scan.gpu_switch import kernels_are_on


def _cudnn_status() -> str:
    failure = runtime.load_failure()
    if failure:
        return f"{'built, but ' if build_record()['cudnn'] else ''}not usable: {failure}"
    if not torch.cuda.is_available():
        return "built and loaded, but not usable: there is no GPU"
    names = ", ".join(torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count()))
    return f"built and usable: cuDNN {torch.backends.cudnn.version()} on {names}"


def show_config() -> None:
    """Prints the versions, the back ends, the instruction set, and if `accelerate` is on."""
    in_use, *available = ops.cpu_targets(None)
    rows = {
        "torch_cudnnrnn": __version__,
        "torch": f"{torch.__version__} (built against {build_record()['torch']})",
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "CPU engine": f"{in_use} (of {', '.join(available)}), {torch.get_num_threads()} threads",
        "bfloat16 on": ops.cpu_bfloat16_multiplier(),
        "accelerate": "on" if is_accelerated() else "off",
        "cuDNN back end": _cudnn_status(),
        "scan on a GPU": "generated kernels" if kernels_are_on() else "torch's operations",
    }
    for name, value in rows.items():
        print(f"{name + ':':16}{value}")
