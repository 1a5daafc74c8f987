"""Runs one module of CPython's tests, and logs a line of JSON as each test starts and ends.

Usage: cpython_child.py MODULE CHOICE LOG. CHOICE is a file of JSON: `only` lists the tests to run,
or is null, and `but` those to leave out.
"""

import importlib
import json
import os
import sys
import unittest
from collections.abc import Iterator
from pathlib import Path
from typing import Any


class Log(unittest.TestResult):
    def __init__(self, path: str) -> None:
        super().__init__()
        self.path, self.process, self.has_passed = os.path.abspath(path), os.getpid(), False

    def write(self, test: str, outcome: str) -> None:
        # The file is not kept open, since tests count descriptors and close them.
        if os.getpid() == self.process:
            with open(self.path, "a") as file:
                print(json.dumps([test, outcome]), file=file)

    def write_others(self) -> None:
        others: list[Any] = [self.errors, self.failures, self.skipped]
        for listed in others:
            for test, why in listed:
                self.write(getattr(test, "test_case", test).id(), why)
            listed.clear()

    def startTest(self, test: unittest.TestCase) -> None:
        self.write_others()
        self.write(test.id(), "started")

    def addSuccess(self, test: unittest.TestCase) -> None:
        self.write(test.id(), "passed")


def each_test(suite: Any) -> Iterator[unittest.TestCase]:
    for member in suite:
        yield from each_test(member) if isinstance(member, unittest.TestSuite) else [member]


def main(module: str, choice: str, path: str) -> None:
    support: Any = importlib.import_module("test.support")
    # None of the tests that use the Internet, or much time or memory.
    support.use_resources, support.verbose = [], 0
    log, chosen = Log(path), json.loads(Path(choice).read_text())
    try:
        tests = list(each_test(unittest.defaultTestLoader.loadTestsFromName(f"test.{module}")))
    except unittest.SkipTest as why:
        log.write(module, str(why))
        tests = []
    wanted = set(chosen["only"] or (test.id() for test in tests)) - set(chosen["but"])
    unittest.TestSuite(test for test in tests if test.id() in wanted).run(log)
    log.write_others()
    log.write("", "done")
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
