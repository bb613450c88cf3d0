"""Cross-compiles the main library for Apple silicon, and links it to the macOS torch wheel.

The link fails if a symbol is missing there. Nothing is run.
"""

import subprocess
import sys
import zipfile

from building import zig
from building.native import ROOT

_FOLDER = ROOT / "build/macos"
_MACH_O_FOR_ARM64 = bytes.fromhex("cffaedfe0c000001")


def main() -> None:
    if not (_FOLDER / "torch").exists():
        wanted = ["--platform=macosx_14_0_arm64", "--python-version=3.12", "--only-binary=:all:"]
        download = ["download", "--quiet", "--no-deps", *wanted, f"--dest={_FOLDER}", "torch"]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
        with zipfile.ZipFile(next(_FOLDER.glob("torch-*.whl"))) as wheel:
            folders = ("torch/include/", "torch/lib/")
            wheel.extractall(
                _FOLDER, [name for name in wheel.namelist() if name.startswith(folders)]
            )
    library = _FOLDER / "_C.abi3.so"
    zig.build_library(zig.MACOS, _FOLDER / "torch", _FOLDER / "objects", library)
    made = library.read_bytes()
    if not made.startswith(_MACH_O_FOR_ARM64) or b"@rpath/libtorch_cpu.dylib" not in made:
        raise SystemExit(f"{library} is not an arm64 library that uses torch's")
    print(f"ok: linked to {next(_FOLDER.glob('torch-*.whl')).name}")


if __name__ == "__main__":
    main()
