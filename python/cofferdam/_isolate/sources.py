"""The project's own modules: finding them for a guest, and deciding which it may read.

During the set-up no caller's data has reached the guest, so it gets each module that it asks for.
Later it may have been taken over. It then gets only those that its code names in an import, and
those of the objects that the host has sent it. So an unused `settings.py` stays closed.
"""

import dis
import importlib.machinery
import importlib.util
import linecache
import marshal
import os
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import NamedTuple

_SUFFIXES = tuple(importlib.machinery.all_suffixes())
_DYNAMIC_IMPORTS = {"__import__", "import_module"}

# What `Instance.configure` takes of an answerer: the answer, the paths to grant, and those that the
# policy itself must have granted.
Answer = tuple[bytes, Sequence[str], Sequence[str]]
NOTHING: Answer = b"", (), ()


class Place(NamedTuple):
    file: str | None
    directories: list[str] | None


class Sources:
    def __init__(self, installed: tuple[str, ...]) -> None:
        self._installed = installed
        # The project's files of code that the guest has had.
        self._files: set[str] = set()
        self._named: set[str] = set()
        # Code whose imports are not in `_named` yet, or its file, with its package.
        self._unscanned: dict[CodeType | str, str] = {}

    def allow_module(self, name: str) -> None:
        while name and name not in self._named:
            self._named.add(name)
            name = name.rpartition(".")[0]

    def allow_code(self, code: CodeType, package: str) -> None:
        """Allows the imports of a function that is sent by value."""
        self._files.add(code.co_filename)
        self._unscanned[code] = package

    def find(self, name: str, is_trusted: bool) -> Answer:
        """Answers a guest that is importing a module. It finds installed ones by itself."""
        if name.count(".") > 32 or "/" in name or name == "__main__":
            return NOTHING
        is_allowed = is_trusted or self._is_named(name)
        if (place := _locate(name, is_allowed)) is None:
            return NOTHING
        file, directories = place
        if all(
            f"{it}/".startswith(self._installed) for it in ([file] if file else directories or ())
        ):
            return NOTHING
        answer = marshal.dumps(tuple(place))
        if file is None:
            return (answer, directories or (), ()) if is_allowed else NOTHING
        if not is_allowed:
            return answer, (), [file]
        if not file.endswith(".py"):
            return answer, [file], ()
        if file not in self._files:
            self._unscanned[file] = name if directories else name.rpartition(".")[0]
            self._files.add(file)
        return answer, [file, importlib.util.cache_from_source(file)], ()

    def is_source(self, file: str) -> bool:
        """True if the host may read a file that a guest has named, to show one of its lines."""
        return file in self._files or (
            file.startswith(self._installed)
            and file.endswith(".py")
            and file == os.path.normpath(file)
            and os.path.isfile(file)
        )

    def line(self, file: str, number: int) -> str:
        return linecache.getline(file, number).strip() if self.is_source(file) else ""

    def _is_named(self, name: str) -> bool:
        if name not in self._named:
            for source, package in list(self._unscanned.items()):
                for imported in _imports(source, package):
                    self.allow_module(imported)
                self._unscanned.pop(source, None)
        return name in self._named


def _locate(name: str, may_run_finders: bool) -> Place | None:
    """Where the host has a module, or would find it. This imports nothing."""
    if (module := sys.modules.get(name)) is not None:
        # Any ordinary look-up would run a module that is loaded lazily.
        has_names = type(module).__dictoffset__
        names = object.__getattribute__(module, "__dict__") if has_names else {}
        return _place(names.get("__file__"), names.get("__path__"))
    path = None
    if parent := name.rpartition(".")[0]:
        outer = _locate(parent, may_run_finders)
        if (path := outer and outer.directories) is None:
            return None
    # Other finders, such as those of editable installs, may run anything.
    for finder in sys.meta_path if may_run_finders else [importlib.machinery.PathFinder]:
        if finder is importlib.machinery.PathFinder and path is not None:
            # That one would need the parent to be imported.
            importers = filter(None, map(pkgutil.get_importer, path))
            spec = next(filter(None, (it.find_spec(name) for it in importers)), None)
        else:
            spec = finder.find_spec(name, path) if hasattr(finder, "find_spec") else None
        if spec:
            return _place(spec.origin, spec.submodule_search_locations)
    return None


def _place(file: object, directories: Sequence[str] | None) -> Place | None:
    paths = None if directories is None else [os.path.abspath(it) for it in directories]
    if file is None:
        return None if paths is None else Place(None, paths)
    is_module = isinstance(file, str) and file.endswith(_SUFFIXES) and os.path.isfile(file)
    return Place(os.path.abspath(str(file)), paths) if is_module else None


def _imports(source: CodeType | str, package: str) -> Iterator[str]:
    """The names in the code's import statements, and the literals that it may pass to an import."""
    try:
        code = source if isinstance(source, CodeType) else _compiled(source)
    except (OSError, SyntaxError):
        return
    wanted = []
    steps = [it for it in dis.get_instructions(code) if it.opname != "EXTENDED_ARG"]
    for level, items, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            name = "." * level.argval + step.argval
            wanted += [name, *(f"{name.removesuffix('.')}.{it}" for it in items.argval or ())]
    if _DYNAMIC_IMPORTS.intersection(code.co_names):
        wanted += [it for it in code.co_consts if isinstance(it, str)]
    for name in wanted:
        try:
            yield importlib.util.resolve_name(name, package)
        except ImportError:
            continue
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _imports(inner, package)


def _compiled(file: str) -> CodeType:
    with open(file, "rb") as source:
        return compile(source.read(), file, "exec", dont_inherit=True)
