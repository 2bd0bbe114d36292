"""A pytest plugin that leaves out the tests which have passed before: `-p benchmarks.resuming --passed FILE`."""

from __future__ import annotations

from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--passed", help="a file that lists the tests that have passed, and gets those that pass now")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Record(Path(config.getoption("passed")), hasattr(config, "workerinput")))


class _Record:
    def __init__(self, path: Path, is_worker: bool) -> None:
        # Every worker must collect the same tests, even one that replaces another, so they read a list that stays.
        self.path, self.earlier, self.is_worker = path, path.with_suffix(".earlier"), is_worker
        if not is_worker:
            path.touch()
            self.earlier.write_bytes(path.read_bytes())
        self.passed = set(self.earlier.read_text().splitlines())

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if item.nodeid not in self.passed]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and report.passed and not self.is_worker:
            with self.path.open("a") as file:
                print(report.nodeid, file=file)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.passed and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK
