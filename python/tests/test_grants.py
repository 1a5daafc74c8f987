"""What a library may reach, and what it has of Python's surroundings."""

import ctypes
import inspect
import locale
import os
import pickle
import time
from ctypes import byref, c_char_p, c_long, c_size_t, c_void_p
from pathlib import Path

import pytest

import cofferdam


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "a file").write_text("text")
    return path


def test_a_file_that_exists_needs_a_grant(load, file):
    libc = load("libc.so.6")
    assert libc.open(bytes(file) + b".absent", 0) == -1
    with pytest.raises(cofferdam.Refused) as caught:
        libc.open(bytes(file), 0)
    refused = pickle.loads(pickle.dumps(caught.value))
    assert f'read="{file}"' in str(refused) and "hide=" in str(refused)
    assert "Policy::" not in refused.report
    assert (refused.kind, len(refused.missing_grants)) == ("refused", 1)


def test_a_refusal_in_a_constructor_fails_the_load(load, compile_library, file):
    library = compile_library(
        "eager.so",
        f"""int open(const char *, int), found;
        __attribute__((constructor)) void look(void) {{ found = open("{file}", 0) >= 0; }}""",
    )
    with pytest.raises(cofferdam.Refused, match="a file"):
        load(library)
    for options, found in ({"read": file}, 1), ({"hide": file}, 0):
        assert ctypes.c_int.in_dll(load(library, **options), "found").value == found


def test_files_and_environment(load, file, tmp_path):
    (output := tmp_path / "out").mkdir()
    libc = load("libc.so.6", read=file, write=[output], env={"COLOUR": "blue"})
    libc.getenv.restype = c_char_p
    assert (libc.getenv(b"COLOUR"), libc.getenv(b"PATH")) == (b"blue", None)
    assert libc.read(libc.open(bytes(file), 0), byref(c_size_t()), 8) == 4
    assert libc.creat(bytes(output / "made"), 0o600) >= 0 and (output / "made").exists()


def test_hide_keeps_one_file_back(load, file, tmp_path):
    (other := tmp_path / "other").touch()
    libc = load("libc.so.6", read=tmp_path, hide=[file])
    assert (libc.access(bytes(other), os.R_OK), libc.access(bytes(file), os.R_OK)) == (0, -1)


@pytest.mark.parametrize("presets", ["users", {"dns", "users"}])
def test_presets(load, presets):
    libc, start = load("libc.so.6", presets=presets), ctypes.create_string_buffer(16)
    assert libc.read(libc.open(b"/etc/passwd", 0), start, 16) == 16
    assert start.raw == Path("/etc/passwd").read_bytes()[:16]


def test_the_library_follows_pythons_surroundings(load, tmp_path, monkeypatch):
    libc = load("libc.so.6", write=tmp_path)
    libc.ctime.restype = c_char_p
    umask, ctype = os.umask(0o027), locale.setlocale(locale.LC_CTYPE)
    try:
        with monkeypatch.context() as patch:
            patch.chdir(tmp_path)
            patch.setenv("TZ", "EAST-3")
            locale.setlocale(locale.LC_CTYPE, "C.UTF-8")
            assert libc.creat(b"made", 0o666) >= 0
            assert libc.ctime(byref(c_long(0))) == b"Thu Jan  1 03:00:00 1970\n"
            assert libc.mbstowcs(c_void_p(), "\u6c34!".encode(), c_size_t(0)) == 2
    finally:
        os.umask(umask)
        locale.setlocale(locale.LC_CTYPE, ctype)
        time.tzset()
    assert (tmp_path / "made").stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(("discards", "output"), [(False, "hello, counted 2\n"), (True, "")])
def test_output_arrives_and_exit_handlers_run_last(script, discards, output):
    ended = script(f"""
        import atexit, ctypes
        atexit.register(lambda: lib.count())
        lib = load(discard_output={discards})
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(lib))  # Nothing will close it.
        lib.greet(), lib.count()
    """)
    assert (ended.stdout, ended.stderr, ended.returncode) == (output, "", 0)


def test_each_option_of_a_recipe_is_a_documented_keyword():
    """Loading fails if the recipe lacks an option that the option table gives Python."""
    recipe = cofferdam.CDLL("libc.so.6")._recipe
    keywords = inspect.signature(cofferdam.CDLL).parameters
    for name in vars(recipe):
        assert name in keywords
        assert f" {name}: " in cofferdam.CDLL.__doc__
