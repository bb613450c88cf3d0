"""Builds the main library and, where cuDNN's headers are found, the cuDNN back end."""

import json
import os
import platform
import sys
from pathlib import Path

from setuptools import Extension, setup

sys.path.insert(0, str(Path(__file__).resolve().parent / "scripts"))
try:
    import torch
    from torch.utils.cpp_extension import BuildExtension, CppExtension
except ModuleNotFoundError as error:
    raise SystemExit(
        f"torch_cudnnrnn is built against torch, but: {error}. "
        "Run: pip install 'torch>=2.11' setuptools ninja"
    ) from error

from building import native, zig


def extension(name: str, sources: list[str], flags: list[str], link_flags: list[str]) -> Extension:
    library: Extension = CppExtension(
        f"torch_cudnnrnn.{name}",
        sources,
        depends=native.sources("csrc/**/*.h"),
        extra_compile_args={"cxx": native.compile_flags() + flags},
        extra_link_args=link_flags + native.sanitizer_flags(),
        py_limited_api=True,
    )
    return library


def cudnn_extensions() -> tuple[list[Extension], str]:
    """The cuDNN back end if it is to be built, and the reason either way."""
    choice = os.environ.get("TORCH_CUDNNRNN_CUDNN") or "auto"
    if choice not in ("auto", "0", "1"):
        raise SystemExit(f"TORCH_CUDNNRNN_CUDNN: expected auto, 0 or 1, got {choice!r}")
    if choice == "0":
        return [], "TORCH_CUDNNRNN_CUDNN=0"
    try:
        cudnn = native.find_cudnn()
    except native.CudnnUnavailableError as reason:
        if choice == "1":
            raise SystemExit(f"TORCH_CUDNNRNN_CUDNN=1, but {reason}") from None
        return [], str(reason)
    link_flags = [*cudnn.link_flags(), "-ltorch_cuda"]
    library = extension("_cudnn_C", native.cudnn_sources(), cudnn.compile_flags(), link_flags)
    return [library], "cuDNN's headers and library were found"


os.environ["PATH"] = native.path_with_ninja()
if sys.platform == "darwin":  # a universal Python would also build for a processor that torch lacks
    os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}")
CUDNN_EXTENSIONS, CUDNN_REASON = cudnn_extensions()


class Build(BuildExtension):
    def build_extensions(self) -> None:
        if sys.platform != "win32":
            return super().build_extensions()
        for ext in self.extensions:  # torch would look for MSVC first
            self.build_extension(ext)

    def build_extension(self, ext: Extension) -> None:
        if sys.platform == "win32":
            folders = Path(torch.__file__).parent, Path(self.build_temp)
            return zig.build_library(zig.WINDOWS, *folders, Path(self.get_ext_fullpath(ext.name)))
        # The libraries share sources but not flags, so each needs object files of its own.
        shared: str = self.build_temp
        self.build_temp: str = os.path.join(shared, ext.name)
        try:
            super().build_extension(ext)
        finally:
            self.build_temp = shared

    def run(self) -> None:
        native.check_prerequisites()
        super().run()
        record = {
            "torch": torch.__version__,
            "cudnn": bool(CUDNN_EXTENSIONS),
            "reason": CUDNN_REASON,
        }
        package = Path(self.get_ext_fullpath("torch_cudnnrnn._C")).parent
        (package / "_build.json").write_text(json.dumps(record))
        outcome = "built" if CUDNN_EXTENSIONS else "not built"
        print(f"torch_cudnnrnn: CPU engine built; cuDNN back end {outcome} ({CUDNN_REASON})")


setup(
    ext_modules=[extension("_C", native.main_sources(), [], []), *CUDNN_EXTENSIONS],
    cmdclass={"build_ext": Build},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
