"""Builds the main library with the clang inside PyPI's ziglang.

On Windows, where MSVC lacks the vector extensions that the engine is written in; and for macOS from
Linux, as a check.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import native

WINDOWS, MACOS = "x86_64-windows-gnu", "aarch64-macos"


def build_library(target: str, torch_folder: Path, objects: Path, library: Path) -> None:
    """Naming the target also keeps zig from tuning for this machine's processor."""
    compiler = [sys.executable, "-m", "ziglang", "c++", "-target", target]
    flags = [*native.compile_flags(), "-isystem", str(torch_folder / "include")]

    def compile_one(source: str) -> Path:
        made = objects / Path(source).with_suffix(".o")
        made.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run([*compiler, *flags, "-c", source, "-o", made], cwd=native.ROOT, check=True)
        return made

    objects = objects.resolve()
    with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)) as pool:
        made = list(pool.map(compile_one, native.main_sources()))
    torch_cpu = (
        torch_folder / "lib" / ("torch_cpu.lib" if target == WINDOWS else "libtorch_cpu.dylib")
    )
    # Beside the objects, since the linker leaves other files with it.
    linked = objects / library.name
    print("torch_cudnnrnn: linking; the first time, zig builds its C++ library", flush=True)
    subprocess.run(
        [*compiler, "-O3", "-s", "-w", "-shared", *made, torch_cpu, "-o", linked], check=True
    )
    library.parent.mkdir(parents=True, exist_ok=True)
    library.write_bytes(linked.read_bytes())
