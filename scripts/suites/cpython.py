"""CPython's own tests, natively and under `cofferdam run`. `run` says how to use it."""

import argparse
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TESTS = Path("/usr/lib/python3.11/test")
CHILD = Path(__file__).resolve().with_name("cpython_child.py")

# As root, the tests would change files that are not theirs.
USER = 65534 if os.geteuid() == 0 else None

# A test that takes longer has hung.
SECONDS = 90

# They need a display, or are about Python's own build and tools.
LEFT_OUT = re.compile(
    "test_(embed|regrtest|venv|tools|gdb|idle|tk|ttk_.*|tix|lib2to3|distutils|ensurepip|cppext|__all__)"
)

# Why a test fails in a domain, by its name and traceback.
REASONS = {
    "take a controlling terminal": r"PtyTest\.test_fork|builtin\.PtyTests|login_tty",
    "list or name network interfaces": r"if_name(index|toindex)",
    "use a directory of /proc as a pidfd": r"test_pidfd_send_signal",
    "pass flags to preadv2": r"RWF_HIPRI",
    "use F_NOTIFY": r"test_fcntl_64_bit",
    "run code from a shared mapping": r"MmapTests\.test_access_parameter",
}

# For each test, "passed" or the reason why it has not.
Outcomes = dict[str, str]


def has_stalled(process: subprocess.Popen[bytes], log: Path) -> bool:
    size = -1
    while size < (size := log.stat().st_size):
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(SECONDS)
            return False
    return True


def run_once(prefix: list[str], module: str, choice: object) -> Outcomes:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name)
        log, errors, work = folder / "log", folder / "errors", folder / "work"
        (folder / "choice").write_text(json.dumps(choice))
        log.touch()
        work.mkdir()
        for path in folder, log, work:
            os.chown(path, USER or -1, -1)
        variables = {"TMPDIR": name, "HOME": name, "LANG": "C.UTF-8", "PATH": "/usr/bin:/bin"}
        passed_on = [*(f"--env={it}" for it in variables), "--"] if prefix else []
        command = ["/usr/bin/python3", shutil.copy(CHILD, name), module, "../choice", "../log"]
        with errors.open("wb") as output:
            process = subprocess.Popen(
                [*prefix, *passed_on, *command],
                cwd=work,
                env={**variables, "COFFERDAM_CACHE": os.environ.get("COFFERDAM_CACHE", "off")},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=output,
                user=USER,
                group=USER,
                start_new_session=True,
            )
        ending = "hangs" if has_stalled(process, log) else f"ends with {process.returncode}"
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        ending += f": {errors.read_text(errors='replace')[-1500:]}"
        outcomes = dict(map(json.loads, log.read_text().splitlines())) or {module: "started"}
    return {test: ending if why == "started" else why for test, why in outcomes.items()}


def run(prefix: list[str], module: str, only: list[str] | None) -> Outcomes:
    """Starts the interpreter again after each test that ends it or hangs."""
    outcomes: Outcomes = {}
    while True:
        count = len(outcomes)
        outcomes |= run_once(prefix, module, {"only": only, "but": list(outcomes)})
        if outcomes.pop("", None) or len(outcomes) == count:
            return outcomes


def kept(file: Path) -> Outcomes:
    outcomes: Outcomes = json.loads(file.read_text()) if file.exists() else {}
    return outcomes


def native_passes(folder: Path, module: str) -> list[str]:
    file = folder / f"{module}.native"
    if not file.exists():
        file.write_text(json.dumps(run([], module, None)))
    return [test for test, outcome in kept(file).items() if outcome == "passed"]


def compare(options: argparse.Namespace, module: str) -> Counter[str]:
    wanted, file = native_passes(options.folder, module), options.folder / f"{module}.confined"
    outcomes = kept(file) if options.again else {}
    if left := [test for test in wanted if outcomes.get(test) != "passed"]:
        prefix = [options.cofferdam, "run", "--dangerously-allow-all", "--write=/dev/ptmx"]
        fresh = run(prefix, module, left)
        # If a test has not run, its class or its module has failed to start.
        not_run = " ".join(why for test, why in fresh.items() if test not in left) or "not run"
        outcomes |= {test: fresh.get(test, not_run) for test in left}
        file.write_text(json.dumps(outcomes))
    return Counter(reason_for(test, outcomes[test]) for test in wanted)


def reason_for(test: str, outcome: str) -> str:
    if outcome == "passed":
        return "pass in a domain too"
    reasons = (it for it, pattern in REASONS.items() if re.search(pattern, f"{test}\n{outcome}"))
    reason = next(reasons, "unexplained")
    print(f"{test}: {reason}: {' | '.join(outcome.splitlines()[-2:])[-300:]}", flush=True)
    return reason


def main() -> bool:
    parser = argparse.ArgumentParser()
    parser.add_argument("cofferdam")
    parser.add_argument("folder", type=Path, help="where outcomes are kept")
    parser.add_argument("--again", action="store_true", help="run only what has yet to pass")
    parser.add_argument("modules", nargs="*")
    options = parser.parse_intermixed_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    names = sorted(path.name.removesuffix(".py") for path in TESTS.glob("test_*"))
    modules = options.modules or [
        it for it in names if "." not in it and not LEFT_OUT.fullmatch(it)
    ]
    # The user of the tests may be unable to reach the build.
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        options.cofferdam = shutil.copy(options.cofferdam, folder)
        # Many of the tests mostly sleep.
        with ThreadPoolExecutor(2 * (os.cpu_count() or 1)) as threads:
            counts = sum(threads.map(lambda it: compare(options, it), modules), Counter[str]())
    print(f"{len(modules)} modules have {counts.total()} tests that pass natively: {dict(counts)}")
    return counts.total() > 0 and not counts["unexplained"]


if __name__ == "__main__":
    sys.exit(not main())
