"""Importing the project's own modules, which the host finds and grants one by one."""

from __future__ import annotations

import marshal
import sys
from _frozen_importlib import ModuleSpec
from _frozen_importlib_external import FileFinder, PathFinder, spec_from_file_location

from .. import wire
from . import output
from .host import ask

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

# Each module that has been searched for since the checkpoint, in order.
searched: list[str] = []


class _Unlisted(FileFinder):
    """Keeps imports from listing a package's directory, which would fail the call."""

    def find_spec(self, fullname: str, target: object = None) -> None:
        return None


class Finder:
    def __init__(self, installed: tuple[str, ...]) -> None:
        self._installed = installed

    def install(self) -> None:
        finders: list[Any] = sys.meta_path
        finders.insert(finders.index(PathFinder), self)

    def _own(self, directories: Sequence[str]) -> list[str]:
        return [it for it in directories if not f"{it}/".startswith(self._installed)]

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        searched.append(name)
        if name == "logging":
            output.follow_logging(spec := PathFinder.find_spec(name))
            return spec
        if (path is not None and not self._own(path)) or not (answer := ask(wire.FIND, name)):
            return None
        file, locations = marshal.loads(answer)
        sys.path_importer_cache.update((it, _Unlisted(it)) for it in self._own(locations or ()))
        if file is None:
            namespace = ModuleSpec(name, None)
            namespace.submodule_search_locations = locations
            return namespace
        return spec_from_file_location(name, file, submodule_search_locations=locations)
