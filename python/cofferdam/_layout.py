"""Where a ctypes type has pointers, and how it is passed by value."""

import ctypes
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import _native
from ._errors import Unsupported

CData: Any = ctypes.Structure.__base__
Simple: Any = ctypes._SimpleCData
Pointer: Any = ctypes._Pointer
FunctionPointer: Any = ctypes._CFuncPtr  # type: ignore[attr-defined]
USE_ERRNO: int = ctypes._FUNCFLAG_USE_ERRNO  # type: ignore[attr-defined]
RECORDS = (ctypes.Structure, ctypes.Union)

# Simple types keep the codes that ctypes gives them.
DATA, FUNCTION, ARRAY, RECORD, AMBIGUOUS = "*([{|"
POINTER_CODES = frozenset("PzZO" + DATA + FUNCTION)

# No calling convention looks inside anything larger.
_LARGEST_IN_REGISTERS = 64


class Field(NamedTuple):
    name: str
    ctype: Any
    descriptor: Any

    @property
    def offset(self) -> int:
        offset: int = self.descriptor.offset
        return offset


def code_of(ctype: Any) -> str:
    if issubclass(ctype, Simple):
        is_swapped = getattr(ctype, "__ctype_le__", ctype) is not ctype and _is_own(ctype)
        return ctype._type_ if ctype._type_ in "cbB?hHiIlLqQufdgPzZO" and not is_swapped else RECORD
    if issubclass(ctype, Pointer):
        return DATA
    if issubclass(ctype, FunctionPointer):
        return FUNCTION
    return ARRAY if issubclass(ctype, ctypes.Array) else RECORD


def _is_own(ctype: Any) -> bool:
    return "__ctype_le__" in vars(ctype)


def is_unwrapped(ctype: Any) -> bool:
    """True if ctypes gives values of this type as Python's, as it does for `c_int`."""
    return ctype.__base__ is Simple


def fields_of(record: Any) -> Iterator[Field]:
    for owner in reversed(record.__mro__):
        declared = {name: ctype for name, ctype, *_ in vars(owner).get("_fields_", ())}
        for name, ctype in declared.items():
            descriptor = vars(owner).get(name)
            if hasattr(descriptor, "offset"):
                yield Field(name, ctype, descriptor)
            elif has_pointers(ctype):
                raise Unsupported(
                    f"{owner.__name__}.{name} has been replaced, so the pointer in it cannot be "
                    "found: give the field and its property different names"
                )


def has_pointers(ctype: Any) -> bool:
    while issubclass(ctype, ctypes.Array):
        ctype = ctype._type_
    if issubclass(ctype, RECORDS):
        return _record_has_pointers(ctype)
    return code_of(ctype) in POINTER_CODES


def _record_has_pointers(record: Any) -> bool:
    known: bool | None = vars(record).get("_cofferdam_has_pointers_")
    if known is None:
        known = any(has_pointers(field.ctype) for field in fields_of(record))
        if _is_final(record):
            record._cofferdam_has_pointers_ = known
    return known


def _is_final(ctype: Any) -> bool:
    return not issubclass(ctype, RECORDS) or hasattr(ctype, "_fields_")


def layout_of(ctype: Any) -> _native.Layout:
    """Works a layout out, and guards its pointers' classes, since a library may now fill them."""
    code = code_of(ctype)
    parts = _stand_in(ctype) if code == RECORD else []
    layout = _native.Layout(ctype, code, ctypes.sizeof(ctype), _pointer_fields(ctype), parts)
    if _is_final(ctype):
        ctype._cofferdam_layout_ = layout
    return layout


def _pointer_fields(ctype: Any) -> list[tuple[int, str]]:
    from ._guards import guard_class

    if not has_pointers(ctype):
        return []
    if issubclass(ctype, ctypes.Array):
        step, inner = ctypes.sizeof(ctype._type_), _pointer_fields(ctype._type_)
        starts = range(0, ctypes.sizeof(ctype), step or 1)
        return [(start + offset, code) for start in starts for offset, code in inner]
    if issubclass(ctype, ctypes.Union):
        return _union_pointer_fields(ctype)
    if issubclass(ctype, ctypes.Structure):
        members = [(f.offset, _pointer_fields(f.ctype)) for f in fields_of(ctype)]
        return sorted((start + at, code) for start, found in members for at, code in found)
    guard_class(ctype)
    return [(0, code_of(ctype))]


def _union_pointer_fields(union: Any) -> list[tuple[int, str]]:
    members = [(ctypes.sizeof(f.ctype), dict(_pointer_fields(f.ctype))) for f in fields_of(union)]

    def agreed_code(offset: int) -> str:
        codes = {found.get(offset, AMBIGUOUS) for size, found in members if size > offset}
        return codes.pop() if len(codes) == 1 else DATA if codes == {"P", DATA} else AMBIGUOUS

    return [(at, agreed_code(at)) for at in sorted({at for _, found in members for at in found})]


def _scalars(ctype: Any, offset: int = 0) -> Iterator[tuple[int, int, str]]:
    """The offset, size and class ("f", "d", "g", or "" for an integer) of each scalar."""
    size = ctypes.sizeof(ctype)
    if issubclass(ctype, RECORDS):
        for field in fields_of(ctype):
            yield from _scalars(field.ctype, offset + field.offset)
    elif issubclass(ctype, ctypes.Array):
        for start in range(0, size, ctypes.sizeof(ctype._type_) or 1):
            yield from _scalars(ctype._type_, offset + start)
    elif issubclass(ctype, Simple) and ctype._type_ in "FDG":
        half = size // 2
        yield from ((offset + start, half, ctype._type_.lower()) for start in (0, half))
    else:
        yield (
            offset,
            size,
            ctype._type_ if issubclass(ctype, Simple) and ctype._type_ in "fdg" else "",
        )


def _stand_in(record: Any) -> list[tuple[str, int]]:
    """The fields, as codes and counts, of a plain struct that is passed as this is, if any."""
    size, unit = ctypes.sizeof(record), ctypes.alignment(record)
    integer = {1: "B", 2: "H", 4: "I", 8: "Q", 16: "W"}.get(unit)
    if not size or not integer:
        return []
    if size > _LARGEST_IN_REGISTERS:
        return [(integer, size // unit)]
    scalars = list(_scalars(record))
    classes = {kind for _, _, kind in scalars}
    if classes == {"g"}:
        return [("g", size // unit)]
    if any(offset % width or (kind and width > unit) for offset, width, kind in scalars):
        return [(integer, size // unit)] if size > 16 else []
    if unit == 16:
        return [(integer, size // unit)] if size > 16 or classes == {""} else []

    def part(start: int) -> tuple[str, int]:
        kinds = {kind for at, width, kind in scalars if at < start + unit and start < at + width}
        if "" in kinds or not kinds:
            return integer, 1
        return ("f", unit // 4) if kinds == {"f"} else ("d", 1)

    return [part(start) for start in range(0, size, unit)]
