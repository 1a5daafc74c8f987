"""Finding the object that owns some memory, from what ctypes and NumPy keep alive."""

import ctypes
import gc
from typing import Any

from . import _native
from ._errors import Unsupported
from ._layout import USE_ERRNO, CData, Pointer, code_of, has_pointers

_SAMPLE: Any = ctypes.CFUNCTYPE(None, ctypes.c_int, use_errno=True)(print)
_Thunk = type(_SAMPLE._objects["0"])
_Capsule = type(ctypes.c_wchar_p("sample")._objects)
_cast = ctypes._cast  # type: ignore[attr-defined]


def _field(thunk: object, index: int, ctype: Any = ctypes.c_size_t) -> int:
    """What a `CThunkObject` has in one of its words."""
    address = id(thunk) + index * ctypes.sizeof(ctypes.c_void_p)
    return int(type(ctype).from_address(ctype, address).value)


def _parts(thunk: object) -> list[Any]:
    return [part for part in gc.get_referents(thunk) if part is not _Thunk]


def _find_fields(sample: Any) -> tuple[int, int]:
    """`pcl_exec` follows four other words, and `flags` comes just before the argument types."""
    thunk = sample._objects["0"]
    words = range(_Thunk.__basicsize__ // ctypes.sizeof(ctypes.c_void_p))
    flags = next((at - 1 for at in words if _field(thunk, at) == id(_parts(thunk)[0])), 0)
    expected = _cast(sample, None, ctypes.c_void_p).value, sample._flags_
    if (_field(thunk, 4), _field(thunk, flags, ctypes.c_ubyte)) != expected:
        raise ImportError("Cofferdam does not know this Python's version of ctypes")
    return 4, flags


_CODE, _FLAGS = _find_fields(_SAMPLE)


class Callback:
    """A Python function that `CFUNCTYPE` has wrapped. It lives as long as the wrapper's code."""

    def __init__(self, thunk: object) -> None:
        self.argtypes, self.function, self.restype = _parts(thunk)
        self.address = _field(thunk, _CODE)
        self.uses_errno = bool(_field(thunk, _FLAGS, ctypes.c_ubyte) & USE_ERRNO)
        self._thunk = thunk
        self._results: list[object] = []

    def wrap(self, result: object) -> Any:
        code = code_of(self.restype)
        instance = self.restype() if result is None and code != "O" else self.restype(result)
        if code in "zZO":
            # Nothing says when the library is done with it. ctypes keeps it for ever.
            self._results.append(instance)
        return instance


def kept_by(source: object, searched: set[int]) -> list[object]:
    """The buffers, strings and callbacks that a ctypes object keeps alive, at any depth."""
    found: list[object] = []
    pending = [source]
    while pending:
        item = pending.pop()
        if isinstance(item, bytes | _Capsule | Callback):
            found.append(item)
        elif id(item) in searched:
            continue
        elif type(item) is dict:
            searched.add(id(item))
            if type(thunk := item.get("0")) is _Thunk and "cofferdam" not in item:
                item["cofferdam"] = Callback(thunk)
            pending.extend(item.values())
        elif type(item) is tuple:
            pending.extend(item)
        elif isinstance(item, CData):
            searched.add(id(item))
            pending += item._b_base_, item._objects
            found.append(item)
            if (array := getattr(item, "_arr", None)) is not None:
                found.append(array)
    return found


def owner_of(view: Any) -> tuple[object, str]:
    """The object whose memory `view` has, and whether a library is given the "whole" of that or a
    "part". If it is "unknown", that is `view` itself."""
    if getattr(getattr(view, "dtype", None), "hasobject", False):
        raise Unsupported("an array of Python objects cannot be copied: give it a numeric dtype")
    start, end = _native.span(view)
    root, is_sliced = view, False
    while (parent := _parent(root)) is not None and _holds(parent, start, end):
        # From a row or a field of a ctypes object, C code may go on to the rest.
        is_sliced = is_sliced or not isinstance(root, CData)
        root = parent
    is_ctypes = isinstance(view, CData)
    if root is view:
        return view, "unknown" if is_ctypes else "whole"
    # Only an array says how far it reaches. `c_char.from_buffer(b)` stands for all that follows.
    is_open = is_ctypes and (not isinstance(view, ctypes.Array) or has_pointers(type(view)))
    is_all = _native.span(root) == (start, end) and not memoryview(view).readonly
    return root, "whole" if is_open or is_all or not is_sliced else "part"


def _parent(view: Any) -> object:
    if isinstance(view, memoryview):
        return view.obj
    if not isinstance(view, CData):
        base = getattr(view, "base", None)
        # NumPy's `as_strided` puts an object that is no buffer in between.
        return getattr(base, "base", base) if type(base).__name__ == "DummyArray" else base
    if isinstance(view._b_base_, Pointer):
        # What the pointer keeps alive becomes known, and is then found by its address.
        _native.address(view._b_base_)
        return None
    if view._b_base_ is not None or view._b_needsfree_:
        return view._b_base_
    kept = view._objects.values() if type(view._objects) is dict else [view._objects]
    return next((item for item in kept if isinstance(item, memoryview)), None)


def _holds(buffer: object, start: int, end: int) -> bool:
    try:
        first, last = _native.span(buffer)
    except (TypeError, ValueError, BufferError):
        return False
    return first <= start and end <= last


def object_at(address: int) -> object:
    """The object whose address a `py_object` holds."""
    return _cast(address, None, ctypes.py_object).value


def keep(holder: object, key: int, target: object) -> bool:
    """Keeps `target` in the holder's `__dict__`, where the collector sees cycles, if it has one."""
    if not isinstance(holder, CData) or not hasattr(holder, "__dict__"):
        return False
    vars(holder).setdefault("_cofferdam_kept_", {})[key] = target
    return True
