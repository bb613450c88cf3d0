"""A pytest plugin that records each test's outcome at once, as a killed run writes no report."""

from pathlib import Path
from typing import Any

from . import record


class _Recorder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed:
            record(self.path, report.nodeid, report.longreprtext[-600:] or "failed")
        elif report.skipped or report.when == "call":
            record(self.path, report.nodeid, report.outcome)

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self.pytest_runtest_logreport(report)


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--outcomes", type=Path, required=True)


def pytest_configure(config: Any) -> None:
    if not hasattr(config, "workerinput"):  # xdist's workers report to the main process
        config.pluginmanager.register(_Recorder(config.getoption("outcomes")))
