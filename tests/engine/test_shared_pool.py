import shutil
import subprocess

import pytest
from building.native import ROOT


@pytest.mark.skipif(not shutil.which("c++"), reason="there is no compiler")
@pytest.mark.slow
def test_two_callers_on_a_pool_with_a_queue_do_not_wait_for_each_other(tmp_path):
    sources = ["tests/engine/shared_pool.cpp", "csrc/cpu/threads.cpp", "csrc/cpu/platform.cpp"]
    command = ["c++", "-std=c++20", "-pthread", *sources, "-ldl", "-o", tmp_path / "program"]
    subprocess.run(command, cwd=ROOT, check=True)
    subprocess.run(tmp_path / "program", check=True, timeout=20)
