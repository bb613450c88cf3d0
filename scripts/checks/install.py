"""Installs the committed tree in each documented way, and runs the README's examples on each.

Each install gets a clean environment with a CPU-only torch (see torch_matrix.py). The README's own
commands run as written, and build against that torch. For a wheel, an sdist and the git URL, pip's
isolated builds fetch the CUDA one; those files then also run on this interpreter's torch, which
must load their cuDNN library.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from building.native import ROOT

from .torch_matrix import TORCHES

_KEPT_ITS_TORCH = """
from torch_cudnnrnn._core.native import build_record
assert build_record()["torch"] == torch.__version__ and torch.version.cuda is None
"""
_LOADS_CUDNN = """
from torch_cudnnrnn._cudnn import runtime
assert runtime.load_failure() is None, runtime.load_failure()
"""


def run(*command: str | Path, cwd: Path, **variables: str) -> None:
    subprocess.run(command, cwd=cwd, env=os.environ | variables, check=True)


def new_environment(folder: Path, *packages: str) -> Path:
    run(sys.executable, "-m", "venv", "--clear", folder, cwd=folder.parent)
    run(folder / "bin/pip", "install", "--quiet", *packages, cwd=folder)
    return folder / "bin"


def main() -> None:
    readme = (ROOT / "README.md").read_text()
    commands = re.findall(r"```sh\n(.*?)```", readme, re.DOTALL)[0]
    example = "\n".join(re.findall(r"```python\n(.*?)```", readme, re.DOTALL))
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        run("git", "clone", "--quiet", ROOT, "clone", cwd=scratch)
        run("git", "clone", "--quiet", ROOT, "torch_cudnnrnn", cwd=scratch)
        tools = new_environment(scratch / "user", TORCHES["cpu-only"])
        path = f"{tools}{os.pathsep}{os.environ['PATH']}"
        run("sh", "-ec", commands, cwd=scratch / "torch_cudnnrnn", PATH=path)
        run(tools / "python", "-c", example + _KEPT_ITS_TORCH, cwd=scratch)
        print("ok: the README's commands", flush=True)

        tools = new_environment(scratch / "tools", "build")
        run(tools / "python", "-m", "build", "--outdir", "dist", "clone", cwd=scratch)

        for source in (
            *map(str, sorted((scratch / "dist").iterdir())),
            f"git+file://{scratch}/clone",
        ):
            tools = new_environment(scratch / "user", TORCHES["cpu-only"])
            run(tools / "pip", "install", "--quiet", source, cwd=scratch)
            run(tools / "python", "-c", example, cwd=scratch)

            (package,) = scratch.glob("user/lib/*/site-packages/torch_cudnnrnn")
            if not (package / "py.typed").exists():
                raise SystemExit(f"{source} lacks py.typed")
            shutil.rmtree(scratch / "alone", ignore_errors=True)
            shutil.copytree(package, scratch / "alone" / package.name)
            run(sys.executable, "-c", example + _LOADS_CUDNN, cwd=scratch / "alone")
            print(f"ok: {source}", flush=True)


if __name__ == "__main__":
    main()
