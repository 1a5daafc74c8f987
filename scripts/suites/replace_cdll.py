"""A pytest plugin for `bindings.py`, which logs each outcome.

SUITE_MODE is "native", "confined" to replace `ctypes.CDLL`, or "beside" to leave that as it is
while Cofferdam is in use for another library.
"""

import ctypes
import json
import os
from typing import Any

import pytest

if os.environ["SUITE_MODE"] != "native":
    import cofferdam

    class Confined(cofferdam.CDLL):
        def __init__(self, *args: Any, **keywords: Any) -> None:
            engine = os.environ.get("COFFERDAM_TEST_ENGINE")
            folders = [os.getcwd(), os.environ["TMPDIR"]]
            presets = ["certificates", "fonts"]
            super().__init__(*args, **keywords, engine=engine, write=folders, presets=presets)

    if os.environ["SUITE_MODE"] == "confined":
        vars(ctypes).update(CDLL=Confined, cdll=ctypes.LibraryLoader(Confined))  # type: ignore[type-var]
    else:
        bystander = Confined("libc.so.6")


def log(name: str, report: pytest.TestReport | pytest.CollectReport) -> None:
    # The first exception is the cause. Those of cleaning up after a rollback follow it.
    lines = (line for line in report.longreprtext.splitlines() if line[:1].strip())
    causes = (line for line in lines if not line.startswith("Traceback"))
    why = "" if report.passed else next(causes, report.outcome)
    with open(os.environ["SUITE_LOG"], "a") as file:
        print(json.dumps([name, why]), file=file)


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if not report.passed:
        log("collection", report)


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    # A subtest's failure comes first, and the test's own report must not replace it.
    if report.nodeid not in failed and (report.when == "call" or not report.passed):
        log(report.nodeid, report)
    if not report.passed:
        failed.add(report.nodeid)


failed: set[str] = set()
