"""Teaches the classes of pointers to ask before they follow one.

A class is guarded once a library could put an address in one of its instances. A pointer into the
host's memory behaves as before, except that it cannot leave an object that a library was given.
"""

import ctypes
import operator
import struct
from typing import Any

from . import _native, _paramflags, _views
from ._errors import BadPointer
from ._function import Function
from ._layout import USE_ERRNO, FunctionPointer, Pointer, Simple

_unpack = struct.Struct("P").unpack


def guard_class(ctype: Any) -> None:
    for base in ctype.__mro__:
        if "_cofferdam_is_guarded_" in vars(base):
            return
        if base.__base__ is Pointer:
            _guard_pointer(base)
        elif base.__base__ is FunctionPointer:
            _guard_function(base)
        elif base.__base__ is Simple and base._type_ in "zZ":
            _guard_text(base)
        else:
            continue
        base._cofferdam_is_guarded_ = True


def _guard_pointer(cls: Any) -> None:
    native_get, native_set, native_contents = cls.__getitem__, cls.__setitem__, cls.contents

    def locate(pointer: Any, first: int, count: int, writing: bool = False) -> int:
        size, (address,) = ctypes.sizeof(pointer._type_), _unpack(pointer)
        return _native.locate(address, first * size, count * size, pointer._type_, pointer, writing)

    def get_item(self: Any, index: Any) -> Any:
        if not isinstance(index, slice):
            handle = locate(self, operator.index(index), 1)
            return _views.get(handle, self._type_, self) if handle else native_get(self, index)
        step = 1 if index.step is None else index.step
        is_open = index.stop is None or step == 0 or (index.start is None and step < 0)
        if is_open or not (chosen := range(index.start or 0, index.stop, step)):
            return native_get(self, index)
        first, last = sorted((chosen[0], chosen[-1]))
        if handle := locate(self, first, last - first + 1):
            return _views.get_range(handle, self._type_, last - first + 1, step, self)
        return native_get(self, index)

    def set_item(self: Any, index: Any, value: object) -> None:
        if handle := locate(self, operator.index(index), 1, writing=True):
            _views.put(handle, self._type_, value, self)
        else:
            native_set(self, index, value)

    def get_contents(self: Any) -> Any:
        handle = locate(self, 0, 1)
        return _views.view(handle, self._type_, self) if handle else native_contents.__get__(self)

    def set_contents(self: Any, value: object) -> None:
        native_contents.__set__(self, value)
        if place := _views.place_of(self):
            _views.put(place[0], type(self), self, self if place[1] is None else place[1])

    cls.__getitem__, cls.__setitem__ = get_item, set_item
    cls.contents = property(get_contents, set_contents, doc=native_contents.__doc__)


def _guard_text(cls: Any) -> None:
    native, width = cls.value, 1 if cls._type_ == "z" else _views.WIDE

    def get_value(self: Any) -> Any:
        (address,) = _unpack(self)
        handle = _native.locate_text(address, width, self)
        if not handle:
            value = native.__get__(self)
            # A pointer that leads nowhere is copied as an empty string.
            if value or not (handle := _native.locate(address, 0, 0, None, None)):
                return value
        text = _native.read_text(handle, width)
        return text if width == 1 else _views.decode_wide(text)

    cls.value = property(get_value, native.__set__, doc=native.__doc__)


def _guard_function(cls: Any) -> None:
    native = cls.__call__

    def call(self: Any, /, *args: object, **keywords: object) -> Any:
        (address,) = _unpack(self)
        if _native.is_handle(address):
            function = _function_for(self, address)
            if flags := vars(self).get("_cofferdam_paramflags_"):
                return _paramflags.call(self, function, flags, args, keywords)
            return function(*args, **keywords)
        if _native.role_at(address) in ("data", "object"):
            raise BadPointer("that pointer leads to data, not to a function")
        return native(self, *args, **keywords)

    cls.__call__ = call


def _function_for(pointer: Any, handle: int) -> Function:
    declared = handle, pointer.argtypes, pointer.restype, pointer.errcheck
    known, function = vars(pointer).get("_cofferdam_function_", (None, None))
    if function is None or known != declared:
        function = Function(handle)
        function.argtypes, function.restype = pointer.argtypes, pointer.restype
        function._uses_errno = bool(pointer._flags_ & USE_ERRNO)
        if pointer.errcheck is not None and "_cofferdam_paramflags_" not in vars(pointer):
            function.errcheck = pointer.errcheck
        vars(pointer)["_cofferdam_function_"] = declared, function
    assert isinstance(function, Function)
    return function
