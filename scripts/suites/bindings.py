"""Runs the tests of packages that use ctypes, natively and with only `CDLL` changed.

`ctypes`, beside this, says how to use it.
"""

import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHE = Path(sys.argv[1])

# Each one's version, and its tests within its source distribution.
PACKAGES = {
    "libarchive-c": ("5.3", "tests"),
    "libnacl": ("2.1.0", "tests/unit"),
    "pymediainfo": ("7.0.1", "tests"),
    "pysodium": ("0.7.19", "test"),
    "rtree": ("1.4.1", "tests"),
}

# A test's name, and why it has not passed.
Outcomes = dict[str, str]


def source_of(package: str) -> Path:
    folder = CACHE / f"{package}-{PACKAGES[package][0]}"
    if not (folder / "source").exists():
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", f"--dest={folder}"]
        wanted = f"{package}=={PACKAGES[package][0]}"
        subprocess.run([*pip, f"--no-binary={package}", wanted], check=True)
        with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
            archive.extractall(folder, filter="data")
            (folder / archive.getnames()[0].split("/")[0]).rename(folder / "source")
    return folder / "source"


def outcomes_of(file: Path, source: Path | None, mode: str) -> Outcomes:
    """A file has a process to itself, so that a crash loses only the rest of that file."""
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "outcomes")
        paths = [HERE, *([source, source / "src"] if source else [])]
        variables = {
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "TMPDIR": scratch,
            "HOME": scratch,
            "SUITE_MODE": mode,
            "SUITE_LOG": str(log),
        }
        options = ["-p", "replace_cdll", "-p", "no:cacheprovider", "-c", os.devnull, "--rootdir=/"]
        pytest = [sys.executable, "-B", "-m", "pytest", "--tb=native", *options, str(file)]
        ended = subprocess.run(
            ["timeout", "--kill-after=5", "600", *pytest],
            cwd=source or scratch,
            env={**os.environ, **variables},
            capture_output=True,
        )
        found = dict(map(json.loads, log.read_text().splitlines() if log.exists() else []))
        return {"": f"its process ended with status {ended.returncode}", **found}


def compare(name: str, files: list[Path], source: Path | None, modes: list[str]) -> None:
    passed: Counter[str] = Counter()
    for file in files:
        native = [test for test, why in outcomes_of(file, source, "native").items() if not why]
        passed["native"] += len(native)
        for mode in modes:
            outcomes = outcomes_of(file, source, mode) if native else {}
            for test in native:
                why = outcomes.get(test, outcomes.get("collection", outcomes[""]))
                passed[mode] += not why
                if why:
                    print(f"  {mode} {re.sub('^[^:]*/', '', test)}: {why[:300]}", flush=True)
    print(f"{name}: {', '.join(f'{count} {mode}' for mode, count in passed.items())}", flush=True)


def main(names: list[str]) -> None:
    for name in names or ["cpython", *PACKAGES]:
        if name == "cpython":
            library = Path(os.__file__).parent
            files = [
                *library.glob("ctypes/test/test_*.py"),
                *library.glob("test/test_ctypes/test_*"),
            ]
            if not files:
                sys.exit("this Python has no tests: install them, as libpython3.11-testsuite does")
            compare(
                f"CPython {sys.version.split()[0]}", sorted(files), None, ["beside", "confined"]
            )
        elif name in PACKAGES:
            version, tests = PACKAGES[name]
            source = source_of(name)
            files = list((source / tests).glob("test_*.py"))
            compare(f"{name} {version}", sorted(files), source, ["confined"])
        else:
            sys.exit(f"{name} is not one of cpython, {', '.join(PACKAGES)}")


if __name__ == "__main__":
    main(sys.argv[2:])
