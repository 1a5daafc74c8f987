import functools
import importlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import cofferdam

ENGINE = os.environ.get("COFFERDAM_TEST_ENGINE", "auto")

os.environ.setdefault("COFFERDAM_CACHE", "off")


@pytest.fixture(scope="session")
def guest(tmp_path_factory):
    output = tmp_path_factory.mktemp("guest") / "guest.so"
    flags = ["-O1", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-pthread"]
    subprocess.run(["cc", *flags, "-o", output, Path(__file__).with_name("guest.c")], check=True)
    return str(output)


@pytest.fixture
def load():
    return functools.partial(cofferdam.CDLL, engine=ENGINE)


@pytest.fixture
def lib(load, guest):
    return load(guest)


@pytest.fixture
def compile_library(tmp_path):
    def compile_library(name, source, *flags):
        command = ["cc", "-shared", "-fPIC", "-o", tmp_path / name, "-xc", "-", "-xnone", *flags]
        subprocess.run(command, input=source, text=True, check=True)
        return str(tmp_path / name)

    return compile_library


@pytest.fixture
def script(guest, tmp_path):
    """Runs code in a new interpreter, where `load()` opens the test library."""

    def run(code, *options):
        preamble = (
            "import cofferdam\n"
            f"def load(**options): return cofferdam.CDLL({guest!r}, engine={ENGINE!r}, **options)"
        )
        (file := tmp_path / "script.py").write_text(f"{preamble}\n{textwrap.dedent(code)}")
        command = [sys.executable, *options, file]
        return subprocess.run(command, capture_output=True, text=True, timeout=100)

    return run


@pytest.fixture
def isolate():
    return functools.partial(cofferdam.isolate, engine=ENGINE)


@pytest.fixture(scope="session")
def run():
    """Calls a function in a transient domain. Tests share it, since starting one takes time."""
    with cofferdam.Executor(1, engine=ENGINE) as executor:
        yield lambda function, *args: executor.submit(function, *args).result()


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes modules into a new directory on the path, and imports the first."""
    before = set(sys.modules)
    monkeypatch.syspath_prepend(tmp_path)

    def write(**modules):
        for name, source in modules.items():
            file = tmp_path / f"{name.replace('_DOT_', '/')}.py"
            file.parent.mkdir(exist_ok=True)
            file.write_text(f"import cofferdam\nENGINE = {ENGINE!r}\n{textwrap.dedent(source)}")
        importlib.invalidate_caches()
        return importlib.import_module(next(iter(modules)).replace("_DOT_", "."))

    yield write
    for name in set(sys.modules) - before:
        if str(getattr(sys.modules[name], "__file__", "")).startswith(str(tmp_path)):
            del sys.modules[name]
