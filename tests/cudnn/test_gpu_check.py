"""The script for a GPU keeps to its time, and loses nothing that it had already found."""

import time

import gpu_check
import pytest


def test_the_steps_fit_even_if_each_takes_all_that_it_may():
    names, left = list(gpu_check.SHARES)[1:], gpu_check.TOTAL_SECONDS - 100
    for i in range(len(names)):
        allowed = gpu_check.allowance(names[i:], left)
        assert allowed >= 5  # importing torch takes 4
        left -= allowed
    assert left == pytest.approx(0)


def test_a_timeout_keeps_the_outcomes_of_the_tests_that_ended(tmp_path):
    tests, record = tmp_path / "test_three.py", tmp_path / "record"
    tests.write_text(
        "import os, signal\n"
        "def test_passes(): pass\n"
        "def test_fails(): assert 1 == 2\n"
        "def test_is_killed(): os.kill(os.getpid(), signal.SIGKILL)\n"
    )
    runner = gpu_check.Runner(rehearse=True, scratch=tmp_path)
    runner.deadline = time.monotonic() + 100
    plugin = ["-p", "checks.gpu_steps.outcomes", f"--outcomes={record}"]
    assert runner.python(["-m", "pytest", *plugin, str(tests)])["status"] == "failed"
    passes, fails = gpu_check.read_entries(record).values()
    assert passes == "passed" and "1 == 2" in fails

    runner.deadline = time.monotonic() + 0.2
    assert runner.python(["-c", "while True: pass"])["status"] == "timed out"
