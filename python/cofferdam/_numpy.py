"""Learns which NumPy array lies behind a bare address, without getting in NumPy's way."""

import contextlib
import sys
from typing import Any

from . import _native


def install() -> None:
    if not _watch():
        sys.meta_path.insert(0, _Watcher)


def _watch() -> bool:
    """Notes the array behind each `array.ctypes`, whose `data` is a bare address."""
    modules = (sys.modules.get(f"numpy.{core}._internal") for core in ("_core", "core"))
    module = next((module for module in modules if hasattr(module, "_ctypes")), None)
    if module is None:
        return False
    native = module._ctypes.__init__

    def initialise(self: object, array: object, *args: object, **keywords: object) -> None:
        native(self, array, *args, **keywords)
        with contextlib.suppress(TypeError, ValueError, BufferError):
            _native.expose(array)

    module._ctypes.__init__ = initialise
    ndarray = type(module.array(0))
    _native.extend_class(ndarray, "resize", _Resize(ndarray.resize))
    return True


class _Resize:
    """NumPy will not resize an array that has a weak reference, so ours is dropped first.

    It also counts the array's references, so no wrapper may hold one during the call.
    """

    def __init__(self, native: Any) -> None:
        self._native = native

    def __get__(self, array: object, cls: type | None = None) -> Any:
        if array is not None:
            _native.forget(array)
        return self._native.__get__(array, cls)


class _Watcher:
    """An import finder that finds nothing, but notices when NumPy is imported."""

    is_done = False

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None, /) -> None:
        if name.startswith("numpy.") and not cls.is_done:
            cls.is_done = _watch()
