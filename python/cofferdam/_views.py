"""ctypes objects that show a library's memory: what `pointer.contents` and `pointer[i]` give.

A struct or a union is a *proxy*, whose fields read and write the library's memory as they are used.
So is anything else with pointers. Plain numbers and arrays are *synced*: real buffers, which are
kept in step around calls and callbacks. A view's `keeper` holds what is assigned through it.
"""

import ctypes
from collections.abc import Iterator
from typing import Any

from . import _native
from ._layout import (
    DATA,
    FUNCTION,
    RECORDS,
    Field,
    Simple,
    code_of,
    fields_of,
    has_pointers,
    is_unwrapped,
)
from ._owners import keep

WIDE = ctypes.sizeof(ctypes.c_wchar)
_PLACE = "_cofferdam_place_"

# ctypes never unloads a library, so what leads to its symbols holds the CDLL under this name.
LIBRARY = "_cofferdam_library_"


def from_bytes(ctype: Any, data: bytes) -> Any:
    """Runs neither the class's `__init__` nor any guard."""
    return type(ctype).from_buffer_copy(ctype, data)


def decode_wide(data: bytes) -> str:
    return data.decode("utf-32-le", "surrogatepass")


def view(handle: int, ctype: Any, keeper: object = None) -> Any:
    size = ctypes.sizeof(ctype)
    if size > 1 << 20:
        _native.read(handle + size - 1, 1)  # A wrong size should fail before it is allocated.
    if not issubclass(ctype, RECORDS) and not has_pointers(ctype):
        instance = from_bytes(ctype, bytes(size))
        _native.sync_view(handle, instance)
        return instance
    is_pointer = code_of(ctype) in (DATA, FUNCTION)
    instance = from_bytes(ctype if is_pointer else _proxy_class(ctype), bytes(size))
    _native.load(handle, instance)
    _native.alias(instance, handle)
    if hasattr(instance, "__dict__"):
        vars(instance)[_PLACE] = handle, keeper
    return instance


def place_of(instance: object) -> tuple[int, object] | None:
    """The handle and the keeper of a view that is not synced."""
    return getattr(instance, "__dict__", {}).get(_PLACE)


def get(handle: int, ctype: Any, keeper: object) -> Any:
    if not is_unwrapped(ctype):
        return view(handle, ctype, keeper)
    instance = ctype()
    _native.load(handle, instance)
    return instance.value


def get_range(first: int, ctype: Any, count: int, step: int, keeper: object) -> Any:
    """A slice of the `count` values from the handle `first` on. A negative `step` reverses it."""
    size = ctypes.sizeof(ctype)
    if has_pointers(ctype) or not is_unwrapped(ctype):
        return [get(first + index * size, ctype, keeper) for index in range(count)[::step]]
    data = _native.read(first, count * size)
    if ctype._type_ in "cu":
        return (data if ctype._type_ == "c" else decode_wide(data))[::step]
    return from_bytes(ctype * count, data)[::step]


def put(handle: int, ctype: Any, value: object, keeper: object) -> None:
    holder = (ctype * 1)()
    holder[0] = value
    _native.store(handle, holder)
    if holder._objects:
        while getattr(keeper, "_b_base_", None) is not None:
            keeper = keeper._b_base_  # type: ignore[attr-defined]
        keep(keeper, handle, holder)


def _put_through(instance: object, offset: int, ctype: Any, value: object) -> None:
    handle, keeper = vars(instance)[_PLACE]
    put(handle + offset, ctype, value, instance if keeper is None else keeper)
    _native.load(handle, instance)


def _proxy_class(ctype: Any) -> Any:
    if "_cofferdam_proxy_" not in vars(ctype):
        members: dict[str, object]
        if issubclass(ctype, RECORDS):
            members = {field.name: _field_property(field) for field in _named_fields(ctype)}
        elif issubclass(ctype, Simple):
            members = {"value": _value_property(ctype)}
        else:
            members = {"__getitem__": _get_element, "__setitem__": _set_element}
        proxy = type(ctype)(ctype.__name__, (ctype,), {**members, "__module__": ctype.__module__})
        proxy._cofferdam_proxy_ = ctype._cofferdam_proxy_ = proxy
    return ctype._cofferdam_proxy_


def _named_fields(record: Any) -> Iterator[Field]:
    for field in fields_of(record):
        yield field
        if field.name in getattr(record, "_anonymous_", ()):
            for inner in _named_fields(field.ctype):
                if hasattr(descriptor := getattr(record, inner.name, None), "offset"):
                    yield inner._replace(descriptor=descriptor)


def _field_property(field: Field) -> property:
    ctype, descriptor, offset = field.ctype, field.descriptor, field.offset
    is_text = issubclass(ctype, ctypes.Array) and ctype._type_ in (ctypes.c_char, ctypes.c_wchar)
    is_plain = is_text or (is_unwrapped(ctype) and not has_pointers(ctype))
    size = ctypes.sizeof(ctype)
    scratch_type = ctypes.c_char * (offset + size)

    # ctypes' own descriptor deals with bit fields and byte order, on a copy.
    def scratch(handle: int) -> Any:
        return from_bytes(scratch_type, bytes(offset) + _native.read(handle + offset, size))

    def read(self: object) -> Any:
        if (place := place_of(self)) is None:
            return descriptor.__get__(self)
        if is_plain:
            return descriptor.__get__(scratch(place[0]))
        return get(place[0] + offset, ctype, self if place[1] is None else place[1])

    def write(self: object, value: object) -> None:
        if (place := place_of(self)) is None:
            descriptor.__set__(self, value)
        elif is_plain:
            copy = scratch(place[0])
            descriptor.__set__(copy, value)
            _native.write(place[0] + offset, copy.raw[offset:])
            _native.load(place[0], self)
        else:
            _put_through(self, offset, ctype, value)

    return property(read, write)


def _value_property(ctype: Any) -> property:
    original = ctype.value

    def read(self: object) -> Any:
        if place := place_of(self):
            _native.load(place[0], self)
        return original.__get__(self)

    def write(self: object, value: object) -> None:
        if place_of(self):
            _put_through(self, 0, ctype, value)
        else:
            original.__set__(self, value)

    return property(read, write)


def _get_element(array: Any, index: Any) -> Any:
    if (place := place_of(array)) is None:
        return ctypes.Array.__getitem__(array, index)
    chosen, size = range(len(array))[index], ctypes.sizeof(array._type_)
    if isinstance(chosen, range):
        return [_get_element(array, each) for each in chosen]
    return get(place[0] + chosen * size, array._type_, array if place[1] is None else place[1])


def _set_element(array: Any, index: Any, value: Any) -> None:
    if place_of(array) is None:
        return ctypes.Array.__setitem__(array, index, value)
    chosen, size = range(len(array))[index], ctypes.sizeof(array._type_)
    pairs = zip(chosen, value, strict=True) if isinstance(chosen, range) else [(chosen, value)]
    for each, element in pairs:
        _put_through(array, each * size, array._type_, element)
