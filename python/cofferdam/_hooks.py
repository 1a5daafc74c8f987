"""Teaches ctypes' own functions about a library's addresses. The first CDLL does this.

Each hook asks whether an address has anything to do with a library, and otherwise does just what
ctypes did. Those that turn an object into a bare address note the object, so that it can be copied.
"""

import contextlib
import ctypes
import operator
import os
import sys
from types import ModuleType
from typing import Any

from . import _native, _numpy, _views
from ._errors import BadPointer, Error, Unsupported
from ._function import Function
from ._guards import guard_class
from ._layout import CData, FunctionPointer, Pointer, has_pointers

# ctypes' functions look these private names up at each call, however they were imported themselves.
_ctypes: Any = ctypes
_native_addressof, _native_cast = ctypes.addressof, _ctypes._cast
_native_string_at, _native_wstring_at = _ctypes._string_at, _ctypes._wstring_at
_native_memoryview_at = getattr(ctypes, "_memoryview_at", None)


def install() -> None:
    _ctypes._cast, _ctypes._string_at, _ctypes._wstring_at = _cast, _string_at, _wstring_at
    if _native_memoryview_at:
        _ctypes._memoryview_at = _memoryview_at
    _replace_call(ctypes.memmove, _memmove)
    _replace_call(ctypes.memset, _memset)
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and vars(module).get("addressof") is _native_addressof:
            vars(module)["addressof"] = addressof
    for method in (from_address, from_buffer, from_buffer_copy, in_dll):
        _native.extend_class(CData, method.__name__, classmethod(method))
    guard_class(ctypes.c_char_p)
    guard_class(ctypes.c_wchar_p)
    _ctypes._c_functype_cache = _Prototypes(_ctypes._c_functype_cache)
    _native.guard_strings()
    _numpy.install()


def _address(value: object) -> int:
    """Zero for a value that ctypes will refuse, so that the error is its own."""
    try:
        return _native.address(value)
    except (TypeError, ValueError, BufferError):
        return 0


def addressof(obj: Any, /) -> int:
    """Returns the address of a ctypes object's buffer."""
    address = _native_addressof(obj)
    with contextlib.suppress(Error):
        return _native.expose(obj)
    return address


def _cast(source: object, kept: object, ctype: Any) -> Any:
    address = _address(source)
    is_handle, role = _native.is_handle(address), _native.role_at(address)
    if isinstance(ctype, type) and issubclass(ctype, CData):
        if issubclass(ctype, ctypes.py_object) and (is_handle or role in ("data", "callback")):
            raise BadPointer("that pointer does not lead to a Python object that is still alive")
        target = getattr(ctype, "_type_", None) if issubclass(ctype, Pointer) else None
        # A guest's own addresses are below where Linux starts a PIE, as in `locate.rs`.
        may_be_guests = is_handle or role or (target and 0 < address < 0x5555_0000_0000)
        if may_be_guests or (isinstance(target, type) and has_pointers(target)):
            guard_class(ctype)
    if is_handle or isinstance(source, _native.Region):
        result = _native_cast(address, None, ctype)
        library = source._library if isinstance(source, Function) else None
        if library is not None:
            getattr(result, "__dict__", {})[_views.LIBRARY] = library
        return result
    return _native_cast(source, kept, ctype)


def _read(source: object, count: object, width: int) -> bytes | None:
    address, count = _address(source), _integer(count)
    if count == -1:
        handle = _native.locate_text(address, width, source)
        return _native.read_text(handle, width) if handle else None
    handle = count > 0 and _native.locate(address, 0, count * width, None, source)
    return _native.read(handle, count * width) if handle else None


def _string_at(source: object, count: int) -> Any:
    data = _read(source, count, 1)
    return _native_string_at(source, count) if data is None else data


def _wstring_at(source: object, count: int) -> Any:
    data = _read(source, count, _views.WIDE)
    return _native_wstring_at(source, count) if data is None else _views.decode_wide(data)


def _memoryview_at(source: object, count: object, readonly: bool) -> Any:
    size = _integer(count)
    if size > 0 and (handle := _native.locate(_address(source), 0, size, None, source)):
        memory = memoryview(_views.view(handle, ctypes.c_ubyte * size)).cast("B")
        return memory.toreadonly() if readonly else memory
    return _native_memoryview_at and _native_memoryview_at(source, count, readonly)


def _replace_call(function: Any, replacement: Any) -> None:
    """Changes the object itself, since modules have imported it by name."""
    cls: Any = function.__class__
    members = {name: getattr(cls, name) for name in ("_argtypes_", "_restype_", "_flags_")}
    function.__class__ = type(cls)(cls.__name__, (cls,), {**members, "__call__": replacement})


def _integer(value: Any) -> int:
    """Zero for a value that ctypes will refuse, so that the error is its own."""
    if isinstance(value, CData):
        value = getattr(value, "value", None)
    elif not hasattr(value, "__index__") and hasattr(value, "_as_parameter_"):
        return _integer(value._as_parameter_)
    try:
        return operator.index(value)
    except TypeError:
        return 0


def _memmove(native: Any, target: object, source: object, count: object) -> Any:
    if (size := _integer(count)) > 0:
        to, at = _address(target), _address(source)
        guest_to = _native.locate(to, 0, size, None, target, True)
        guest_at = _native.locate(at, 0, size, None, source)
        if _native.copy_with_pointers(guest_to or to, guest_at or at, size):
            return to
        if guest_at:
            source = _native.read(guest_at, size)
        if guest_to:
            _native.write(guest_to, _native_string_at(source, size))
            return to
    return FunctionPointer.__call__(native, target, source, count)


def _memset(native: Any, target: object, byte: Any, count: object) -> Any:
    to, size = _address(target), _integer(count)
    if size > 0 and (handle := _native.locate(to, 0, size, None, target, True)):
        _native.read(handle + size - 1, 1)
        _native.write(handle, bytes([_integer(byte) & 0xFF]) * size)
        return to
    return FunctionPointer.__call__(native, target, byte, count)


def from_address(cls: Any, address: Any, /) -> Any:
    """Accesses a C instance at the specified address."""
    instance = type(cls).from_address(cls, address)
    if isinstance(address, int):
        handle = _native.locate(_address(address), 0, ctypes.sizeof(cls), cls, None)
        if handle:
            return _views.view(handle, cls)
    return instance


def from_buffer(cls: Any, buffer: Any, offset: int = 0, /) -> Any:
    """Creates a C instance from a writeable buffer."""
    instance = type(cls).from_buffer(cls, buffer, offset)
    if not has_pointers(cls):
        return instance
    try:
        address = _native.expose(instance)
    except Unsupported:
        address = _native.locate(_native_addressof(instance), 0, ctypes.sizeof(cls), cls, None)
    return _views.view(address, cls) if _native.is_handle(address) else instance


def from_buffer_copy(cls: Any, buffer: Any, offset: int = 0, /) -> Any:
    """Creates a C instance from a readable buffer."""
    instance = type(cls).from_buffer_copy(cls, buffer, offset)
    if not isinstance(buffer, bytes) and has_pointers(cls):
        size, offset = ctypes.sizeof(cls), operator.index(offset)
        if handle := _native.locate(_native.expose(buffer), offset, size, cls, None):
            _native.load(handle, instance)
    return instance


def _sandbox_of(library: object) -> _native.Sandbox | None:
    sandbox = getattr(library, "__dict__", {}).get("_sandbox")
    return sandbox if isinstance(sandbox, _native.Sandbox) else None


def in_dll(cls: Any, library: object, name: str, /) -> Any:
    """Accesses a C instance in a library."""
    if sandbox := _sandbox_of(library):
        view = _views.view(sandbox.variable(name), cls)
        # The library holds its synced views, so one that held it would never be collected.
        if _views.place_of(view):
            vars(view)[_views.LIBRARY] = library
        return view
    return type(cls).in_dll(cls, library, name)


class _Prototypes(dict[object, Any]):
    """`CFUNCTYPE`'s cache. Its classes learn to take a handle, or a name and a CDLL."""

    def __init__(self, known: dict[object, Any]) -> None:
        for key, cls in known.items():
            self[key] = cls

    def __setitem__(self, key: object, cls: Any) -> None:
        cls.__new__ = staticmethod(_new_function_pointer)
        super().__setitem__(key, cls)


def _new_function_pointer(cls: Any, *args: Any, **keywords: object) -> Any:
    library = None
    flags: list[Any] = []
    match args:
        case ((str() | bytes() as name, library), *flags) if sandbox := _sandbox_of(library):
            # ctypes checks the flags as it makes a function of its own.
            FunctionPointer.__new__(cls, ("Py_IsInitialized", ctypes.pythonapi), *flags)
            args = (Function(sandbox, os.fsdecode(name))._handle(),)
    pointer = FunctionPointer.__new__(cls, *args, **keywords)
    if args and _native.is_handle(args[0]):
        guard_class(cls)
        if library is not None:
            vars(pointer)[_views.LIBRARY] = library
        if any(flags):
            vars(pointer)["_cofferdam_paramflags_"] = flags[0]
    return pointer
