"""A copy of the checkout without its build products, which a wheel could otherwise pick up."""

import shutil
import subprocess
from pathlib import Path

from .native import ROOT


def copy_checkout(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, folder / name)
