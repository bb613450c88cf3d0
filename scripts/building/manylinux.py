"""Builds a wheel into dist/, and has auditwheel check it and tag it for manylinux.

The tag follows this machine's glibc, so build on the oldest system that the wheel is to serve.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from .checkout import copy_checkout
from .native import ROOT, path_with_ninja

# Torch has loaded these before ours, and a second copy would be a second torch.
_FROM_TORCH = ["libc10*.so", "libtorch*.so", "libcudnn.so.9"]


def main() -> None:
    variables = os.environ | {"PATH": path_with_ninja()}  # which also finds patchelf
    with tempfile.TemporaryDirectory() as folder:
        copy_checkout(source := Path(folder, "source"))
        options = ["--quiet", "--no-build-isolation", "--no-deps", f"--wheel-dir={folder}"]
        subprocess.run([sys.executable, "-m", "pip", "wheel", *options, source], check=True)
        (wheel,) = Path(folder).glob("*.whl")
        repair = ["repair", *(f"--exclude={name}" for name in _FROM_TORCH), f"-w={ROOT / 'dist'}"]
        subprocess.run(
            [sys.executable, "-m", "auditwheel", *repair, wheel], env=variables, check=True
        )


if __name__ == "__main__":
    main()
