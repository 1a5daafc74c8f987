"""What an isolated function may read with no grant, and what it may not."""

import importlib.util
import sys
import tempfile

import pytest

import cofferdam


def test_its_own_modules_are_open_and_the_projects_other_files_are_closed(
    isolate, project, tmp_path
):
    (tmp_path / ".env").write_text("KEY=secret")
    module = project(
        app_DOT_work="""
        import importlib, os, pathlib, pkgutil
        from . import early
        HERE = pathlib.Path(__file__).resolve().parent

        def lazily():
            from .late import VALUE
            return early.VALUE + VALUE

        def evaluate(text): return eval(text)
        """,
        app_DOT___init__="",
        app_DOT_early="VALUE = 1",
        app_DOT_late="import helper\nVALUE = helper.VALUE",
        app_DOT_settings="KEY = 'secret'",
        helper="VALUE = 2",
        shapes="class Square: side = 3",
    )
    importlib.import_module("app.settings")
    evaluate = isolate(module.evaluate)
    assert [evaluate("lazily()"), evaluate("lazily()")] == [3, 3]
    for text, path in [
        ("(HERE.parent / '.env').read_text()", ".env"),
        ("(HERE / 'settings.py').read_text()", "app/settings.py"),
        ("importlib.import_module('app.settings').KEY", "app/settings.py"),
        ("importlib.import_module('shapes').Square.side", "shapes.py"),
        ("[it.name for it in pkgutil.iter_modules([str(HERE)])]", "app"),
        ("[it.name for it in HERE.glob('*.py')]", "app"),
    ]:
        with pytest.raises(cofferdam.Refused, match=f'read="{tmp_path / path}"'):
            evaluate(text)
    with pytest.raises(ModuleNotFoundError):
        evaluate("importlib.import_module('app.absent')")
    with pytest.raises(PermissionError):
        evaluate("os.listdir(HERE.parent)")
    assert any(f"reading {tmp_path}:" in refusal for refusal in cofferdam.refusals(evaluate))
    assert isolate(lambda it: it.side)(importlib.import_module("shapes").Square()) == 3


@pytest.mark.once
def test_grants_and_hidden_paths_apply_to_modules(isolate, project, tmp_path):
    project(plugin="NAME = 'plugin'", hidden="")
    load = isolate(
        lambda name: importlib.import_module(name).NAME,
        read=tmp_path,
        hide=tmp_path / "hidden.py",
        env={"MODE": "test"},
        engine="process",
    )
    assert load("plugin") == "plugin"
    with pytest.raises(ModuleNotFoundError):
        load("hidden")


@pytest.mark.once
def test_a_module_that_only_a_finder_knows_is_found(run, tmp_path, monkeypatch):
    """Editable installs work so."""
    (tmp_path / "elsewhere.py").write_text("VALUE = 5")

    class Finder:
        def find_spec(self, name, path, target=None):
            if name == "editable":
                return importlib.util.spec_from_file_location(name, tmp_path / "elsewhere.py")

    def use():
        import editable

        return editable.VALUE

    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, Finder()])
    assert run(use) == 5


@pytest.mark.once
def test_a_package_that_was_installed_as_links_is_open(isolate, tmp_path, monkeypatch):
    files = {"linked/__init__.py": "VALUE = 5", "linked-1.dist-info/METADATA": ""}
    for name, text in {**files, "linked-1.dist-info/RECORD": "\n".join(files)}.items():
        for folder in "store", "site-packages":
            (tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "store" / name).write_text(text)
        (tmp_path / "site-packages" / name).symlink_to(tmp_path / "store" / name)
    (tmp_path / "store/.env").touch()
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    evaluate = isolate(eval)
    assert evaluate("__import__('linked').VALUE", {}) == 5
    with pytest.raises(cofferdam.Refused, match=r"\.env"):
        evaluate("open(path).read()", {"path": tmp_path / "store/.env"})


@pytest.mark.once
def test_it_has_the_hosts_python_and_none_of_its_variables(run, monkeypatch):
    def describe():
        import os

        return sys.version, sys.prefix, sys.executable, os.environ.keys() & {"PATH", "PYTHONHOME"}

    assert run(describe) == (sys.version, sys.prefix, sys.executable, set())


@pytest.mark.once
def test_a_temporary_file_names_a_grant_that_lasts(run):
    with pytest.raises(cofferdam.Refused, match="TMPDIR"):
        run(tempfile.gettempdir)


@pytest.mark.once
def test_a_library_object_in_its_module_is_explained(run):
    with pytest.raises(cofferdam.Unsupported, match="another module"):
        run(lambda: cofferdam.CDLL("libz.so.1").crc32)
