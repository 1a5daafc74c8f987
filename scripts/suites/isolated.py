"""Runs the tests of Pillow and lxml natively, and then each file of them in one isolated call.

`isolate`, beside this, says how to use it.
"""

import contextlib
import importlib
import importlib.metadata
import io
import json
import multiprocessing
import os
import subprocess
import sys
import tarfile
import tempfile
import unittest
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest

import cofferdam

# A test's name, and why it has not passed.
Outcomes = dict[str, str]

# Runs a file's tests, or only those that are named.
Runner = Callable[[Path, set[str] | None], Outcomes]

JOBS = int(os.environ.get("JOBS") or len(os.sched_getaffinity(0)))


def source_of(package: str, cache: Path) -> Path:
    version = importlib.metadata.version(package)
    folder = cache / f"{package}-{version}"
    if not (folder / "source").exists():
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", f"--dest={folder}"]
        if not any(folder.glob("*.tar.gz")):
            subprocess.run([*pip, f"--no-binary={package}", f"{package}=={version}"], check=True)
        with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
            archive.extractall(folder, filter="data")
            (folder / archive.getnames()[0].split("/")[0]).rename(folder / "source")
    return folder / "source"


def with_pytest(file: Path, wanted: set[str] | None) -> Outcomes:
    outcomes: Outcomes = {}

    class Plugin:
        def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
            items[:] = [item for item in items if wanted is None or item.nodeid in wanted]

        def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
            if not report.passed:
                outcomes[report.nodeid] = report.longreprtext.strip().split("\n")[-1] or "skipped"
            elif report.when == "call":
                outcomes[report.nodeid] = ""

    options = ["-p", "no:cacheprovider", "-p", "no:faulthandler", "--capture=sys", "--tb=native"]
    # Without the last, pytest would list each directory above the tests.
    options += "--assert=plain", "-c", os.devnull, "--rootdir=.", "--confcutdir=."
    with contextlib.redirect_stdout(io.StringIO()):
        pytest.main([*options, str(file)], [Plugin()])
    return outcomes


def with_unittest(file: Path, wanted: set[str] | None) -> Outcomes:
    def tests_of(suite: Any) -> Iterator[unittest.TestCase]:
        for test in suite:
            yield from tests_of(test) if isinstance(test, unittest.TestSuite) else [test]

    # The tests come from the source, and all that they test from the installed package.
    source = Path("src").absolute()
    name = ".".join(file.relative_to(source).with_suffix("").parts)
    for package in "lxml", "lxml.html":
        importlib.import_module(package).__path__.append(str(source / package.replace(".", "/")))
    # Some files count on another to have registered its options for doctests.
    importlib.import_module("lxml.doctestcompare")
    module = importlib.import_module(name)
    suite = getattr(
        module, "test_suite", lambda: unittest.defaultTestLoader.loadTestsFromModule(module)
    )
    outcomes: Outcomes = {}
    for test in tests_of(suite()):
        if wanted is None or test.id() in wanted:
            unittest.TestSuite([test]).run(result := unittest.TestResult())
            whys = [why for _, why in (*result.errors, *result.failures, *result.skipped)]
            outcomes[test.id()] = whys[0].strip().split("\n")[-1] if whys else ""
    return outcomes


def in_domain(run: Runner, file: Path, wanted: list[str]) -> Outcomes:
    """A refusal or a crash fails the whole call, so halving finds the tests that cause it."""
    try:
        return run(file, set(wanted))
    except cofferdam.Error as error:
        if len(wanted) <= 1:
            return dict.fromkeys(wanted or [""], f"{type(error).__name__}: {error}")
    if len(wanted) > 8 and (why := in_domain(run, file, []).get("")):
        return dict.fromkeys(wanted, why)
    half = len(wanted) // 2
    return in_domain(run, file, wanted[:half]) | in_domain(run, file, wanted[half:])


def compare(package: str, source: Path, files: list[Path], run: Runner) -> None:
    os.chdir(source)
    passed: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        # pytest imports `readline`, whose settings are the machine's own.
        variables = {"TMPDIR": scratch, "HOME": scratch, "PATH": scratch, "INPUTRC": os.devnull}
        os.environ.update(variables)
        tempfile.tempdir = None
        isolated = cofferdam.isolate(
            run,
            engine=os.environ.get("COFFERDAM_TEST_ENGINE"),
            write=[source, scratch],
            presets="fonts",
            env=variables,
            timeout=900,
            instances=JOBS,
            max_processes=8,
        )
        if not (kept := source.with_name("native.json")).exists():
            with multiprocessing.get_context("fork").Pool(JOBS, maxtasksperchild=1) as processes:
                natively = processes.starmap(run, [(file, None) for file in files], chunksize=1)
            kept.write_text(json.dumps(natively))

        def again(file: Path, outcomes: Outcomes) -> Outcomes:
            native = [test for test, why in outcomes.items() if not why]
            outcomes = in_domain(isolated, file, native) if native else {}
            return {test: outcomes.get(test, "it was not collected") for test in native}

        with ThreadPoolExecutor(JOBS) as threads:
            for outcomes in threads.map(again, files, json.loads(kept.read_text())):
                passed["native"] += len(outcomes)
                for test, why in outcomes.items():
                    passed["isolated"] += not why
                    if why:
                        print(f"  {test[:100]}: {why[:300]}", flush=True)
    version = importlib.metadata.version(package)
    print(
        f"{package} {version}: {passed['native']} native, {passed['isolated']} isolated", flush=True
    )


def main(cache: str, *packages: str) -> None:
    suites: dict[str, tuple[str, Runner]] = {
        "lxml": ("src/lxml/**/tests/test_*.py", with_unittest),
        "pillow": ("Tests/test_*.py", with_pytest),
    }
    if unknown := set(packages) - set(suites):
        sys.exit(f"{unknown.pop()} is not one of {', '.join(suites)}")
    sources = {package: source_of(package, Path(cache)) for package in packages or suites}
    for package, source in sources.items():
        pattern, run = suites[package]
        compare(package, source, sorted(source.glob(pattern)), run)


if __name__ == "__main__":
    main(*sys.argv[1:])
