"""Keys torch's compile caches to this build of the package.

Torch keys them on the `rnn` call, not on the private operators that it traces beneath it, so a
backward graph would otherwise outlive an upgrade.
"""

import zlib
from pathlib import Path

import torch.compiler.config

from .._core.native import PACKAGE
from .._core.version import __version__


def checksum(package: Path) -> int:
    """Of every source file and library."""
    total = 0
    for path in sorted(package.rglob("*")):
        if path.suffix in (".py", ".so", ".pyd"):
            total = zlib.crc32(path.relative_to(package).as_posix().encode(), total)
            total = zlib.crc32(path.read_bytes(), total)
    return total


# Taken at import, since the files may be replaced under a running process.
TAG = f"torch_cudnnrnn-{__version__}-{checksum(PACKAGE):08x}"


def tag_compile_caches() -> None:
    """The setting is per thread and users may assign to it, so every traced call repeats this."""
    if TAG not in torch.compiler.config.cache_key_tag:
        torch.compiler.config.cache_key_tag += TAG
