"""Writing values in the format of `wire`."""

from __future__ import annotations

import sys
from struct import error as PackingError
from struct import pack

from .. import wire
from ..wire import NUMBER, TAGGED_FLOAT, TAGGED_INT
from . import fields

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection
    from typing import Any

_DATA_OF_BYTES = bytes.__basicsize__ - 1
_CONTAINERS: dict[type, int] = {
    list: wire.LIST,
    tuple: wire.TUPLE,
    set: wire.SET,
    frozenset: wire.FROZENSET,
}

# Shorter runs are not worth a search for a common type.
_LONG_RUN = 8


class CannotCross(Exception):
    """Its arguments are the reply's status, and a message that names the fix."""


def too_deep() -> CannotCross:
    message = f"the result contains itself, or nests over {wire.MAX_DEPTH} deep: flatten it"
    return CannotCross(wire.TOO_LARGE, message)


class Encoder:
    """`named` has the index of each type that the host will build. Large buffers are left in
    place if there is a list to keep them in. A lenient encoder sends the `repr` of what cannot
    cross."""

    __slots__ = ("is_lenient", "kept", "named", "out")

    def __init__(
        self, named: dict[type, int], kept: list[object] | None = None, is_lenient: bool = False
    ) -> None:
        self.out = bytearray()
        self.named, self.kept, self.is_lenient = named, kept, is_lenient

    def value(self, value: Any, depth: int) -> None:
        cls, out = type(value), self.out
        if value is None:
            out.append(wire.NONE)
        elif cls is str:
            data = value.encode("utf-8", "surrogatepass")
            out += TAGGED_INT.pack(wire.TEXT, len(data))
            out += data
        elif cls is int:
            try:
                out += TAGGED_INT.pack(wire.INT, value)
            except PackingError:
                self._big_int(value)
        elif cls is float:
            out += TAGGED_FLOAT.pack(wire.FLOAT, value)
        elif cls is bool:
            out.append(wire.TRUE if value else wire.FALSE)
        elif cls is bytes or cls is bytearray:
            self._buffer(value, cls is bytearray)
        elif cls is dict:
            out.append(wire.DICT)
            self._run(value, depth)
            self._run(value.values(), depth)
        elif cls in _CONTAINERS:
            out.append(_CONTAINERS[cls])
            self._run(value, depth)
        elif cls is fields.ArrayData:
            self._array_data(value.array)
        elif found := self._fields(value):
            out.append(found[0])
            self._run(found[1], depth)
        elif self.is_lenient:
            self.value(fields.text_of(value, repr), depth)
        else:
            raise CannotCross(wire.UNSUPPORTED, fields.advice(value))

    def exception_as_text(self, error: Exception) -> None:
        self.out.append(wire.EXCEPTION)
        self._run((*fields.summary(error), fields.base_of(type(error)).__name__, None, {}), 0)

    def _fields(self, value: object) -> tuple[int, tuple[object, ...]] | None:
        if isinstance(value, Exception):
            return wire.EXCEPTION, fields.of_exception(value, self.named)
        if (index := self.named.get(type(value))) is not None:
            return wire.NAMED, (index, *fields.of_named(value))
        standard = fields.of_standard(value)
        return None if standard is None else (wire.STANDARD, standard)

    def _run(self, items: Collection[Any], depth: int) -> None:
        if depth >= wire.MAX_DEPTH:
            raise too_deep()
        count = len(items)
        if count >= _LONG_RUN and self._uniform_run(items, count):
            return
        self.out += TAGGED_INT.pack(wire.MIXED, count)
        for item in items:
            self.value(item, depth + 1)

    def _uniform_run(self, items: Collection[Any], count: int) -> bool:
        classes = set(map(type, items))
        if classes == {str} and (text := "\0".join(items)).count("\0") == count - 1:
            self.out += TAGGED_INT.pack(wire.TEXTS, count)
            self.value(text, 0)
            return True
        if classes != {int} and classes != {float}:
            return False
        kind, code = (wire.INTS, "q") if int in classes else (wire.FLOATS, "d")
        try:
            data = pack(f"={count}{code}", *items)
        except PackingError:
            return False
        self.out += TAGGED_INT.pack(kind, count)
        self.out += data
        return True

    def _big_int(self, value: int) -> None:
        if (length := value.bit_length() // 8 + 1) > wire.MAX_INT_BYTES:
            message = f"the result has an int of over {wire.MAX_INT_BYTES} bytes: use int.to_bytes"
            raise CannotCross(wire.TOO_LARGE, message)
        self.out += TAGGED_INT.pack(wire.BIG_INT, length)
        self.out += value.to_bytes(length, sys.byteorder, signed=True)

    def _buffer(self, data: bytes | bytearray, is_writable: bool) -> None:
        if self.kept is None or len(data) < wire.FAR:
            self.out += TAGGED_INT.pack(wire.BYTEARRAY if is_writable else wire.BYTES, len(data))
            self.out += data
        else:
            self.kept.append(data := bytes(data))
            self._far(id(data) + _DATA_OF_BYTES, len(data), is_writable)

    def _array_data(self, array: Any) -> None:
        if self.kept is None or array.nbytes < wire.FAR:
            self._buffer(array.tobytes(), True)
        else:
            self.kept.append(array)
            self._far(array.__array_interface__["data"][0], array.nbytes, True)

    def _far(self, address: int, length: int, is_writable: bool) -> None:
        self.out += TAGGED_INT.pack(wire.FAR_BYTEARRAY if is_writable else wire.FAR_BYTES, length)
        self.out += NUMBER.pack(address)
