"""A pytest plugin: it notes each test as it starts and ends, and bounds it in time.

A later pytest with the same `--record` leaves out the tests that the file has.
"""

import faulthandler
import json
import os
import re
from pathlib import Path

import pytest

from gpu_check import selection

_MESSAGE_CHARACTERS = 3000

# pip would have installed these, and the check installs nothing.
_LACKS_A_PACKAGE = re.compile(r"ModuleNotFoundError: No module named '(hjson|safetensors)'")


def pytest_addoption(parser):
    parser.addoption("--record", type=Path, help="a file of JSON lines")
    parser.addoption("--test-seconds", type=float, help="for each test")
    parser.addoption("--rehearsed", action="store_true", help="see selection.py")
    parser.addoption("--part", default="1/1", help="I/N: run the Ith of each N files")
    parser.addoption("--at-most", type=int, help="run only so many tests, evenly spread")


def pytest_configure(config):
    if hasattr(config.option, "deadline"):
        config.option.deadline = config.getoption("test_seconds")
    config.pluginmanager.register(Recorder(config))


class Recorder:
    def __init__(self, config):
        self._path, self._seconds = config.getoption("record"), config.getoption("test_seconds")
        self._most = config.getoption("at_most")
        self._stderr = os.dup(2)  # That of the process, which pytest does not capture yet.
        self._outcome = self._message = None

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config, items):
        if config.getoption("rehearsed"):
            items[:] = filter(selection.is_rehearsed, items)
        part, parts = map(int, config.getoption("part").split("/"))
        ours = sorted({item.path for item in items})[part - 1 :: parts]
        items[:] = [item for item in items if item.path in ours]
        if self._most:
            items[:] = items[:: max(1, len(items) // self._most)][: self._most]
        seen = {json.loads(line)["test"] for line in self._path.read_text().splitlines()}
        items[:] = [item for item in items if item.nodeid not in seen]

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self):
        _skip_for_a_package((yield).get_result())

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self):
        _skip_for_a_package((yield).get_result())

    def pytest_collectreport(self, report):
        if not report.passed:
            self._note(report.nodeid, report.outcome, _message_of(report))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item):
        # Ranks have the same deadline, but first they must start, and then show their stacks.
        seconds = self._seconds * (2 if item.get_closest_marker("ranks") else 1)
        message = f"It killed pytest, or was still running after {seconds:g} s. See the log."
        self._note(item.nodeid, "unfinished", message)
        self._outcome, self._message = "passed", ""
        faulthandler.dump_traceback_later(seconds, exit=True, file=self._stderr)
        yield
        faulthandler.cancel_dump_traceback_later()
        self._note(item.nodeid, self._outcome, self._message)

    def pytest_runtest_logreport(self, report):
        if not report.passed and self._outcome != "failed":
            self._outcome, self._message = report.outcome, _message_of(report)
        if report.failed:  # At once, since pytest may be killed before its summary.
            os.write(self._stderr, f"\n{report.longreprtext}\n".encode(errors="replace"))

    def _note(self, test, outcome, message):
        with open(self._path, "a") as file:
            print(json.dumps({"test": test, "outcome": outcome, "message": message}), file=file)


def _skip_for_a_package(report):
    if report.failed and (found := _LACKS_A_PACKAGE.search(report.longreprtext)):
        reason = f"it needs the package {found[1]}"
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, reason)


def _message_of(report):
    if report.skipped and isinstance(report.longrepr, tuple):
        return re.sub("^Skipped: ", "", report.longrepr[2])
    return report.longreprtext[:_MESSAGE_CHARACTERS]
