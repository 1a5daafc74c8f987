"""Building the standard library's value types, and NumPy's arrays, from a guest's fields.

Each builder checks the exact types of its fields first, so no constructor meets an object whose
methods it would call. Modules are imported only when a reply has one of their types.
"""

import array
import collections
import datetime
import math
import pathlib
import re
import types
from collections.abc import Callable
from typing import Any

from . import wire
from .untrusted import expect

# Dividing or converting numbers takes time in the square of their size.
_MAX_BITS = _MAX_DIGITS = 1 << 16

_FACTORIES = {it.__name__: it for it in (bytes, dict, float, frozenset, int, list, set, str, tuple)}

# Booleans, numbers, times, strings and raw bytes: nothing that holds a pointer. NumPy divides by
# the multiple in a unit of time, so that is never zero.
_DTYPE = re.compile(r"[<>|]([biufcSUV]\d{1,9}|[mM]8(\[([1-9]\d{0,8})?[a-zA-Z]{1,2}\])?)", re.ASCII)
_ZONE = re.compile(r"[\w+-]{1,40}(/[\w+-]{1,40}){0,3}", re.ASCII)


def build(key: object, *fields: object) -> object:
    return _BUILDERS[expect(str, key)](*fields)


def is_standard(cls: type) -> bool:
    return wire.key_of(cls) in _BUILDERS


def _ints(*fields: object) -> list[int]:
    numbers = [expect(int, field) for field in fields]
    if any(number.bit_length() > _MAX_BITS for number in numbers):
        raise ValueError(f"part of an object is an int of over {_MAX_BITS} bits")
    return numbers


def _zone(zone: object) -> Any:
    if zone is not None and wire.key_of(type(zone)) not in (
        "datetime.timezone",
        "zoneinfo.ZoneInfo",
    ):
        raise TypeError("a time zone is neither a timezone nor a ZoneInfo")
    return zone


def _moment(cls: Any) -> Callable[..., object]:
    def build(*fields: object) -> object:
        *numbers, zone, fold = fields
        return cls(*_ints(*numbers), tzinfo=_zone(zone), fold=expect(int, fold))

    return build


def _timezone(offset: object, *name: object) -> object:
    return datetime.timezone(expect(datetime.timedelta, offset), *(expect(str, it) for it in name))


def _zone_info(key: object) -> object:
    import zoneinfo

    if not _ZONE.fullmatch(text := expect(str, key)):
        raise ValueError("that is no time zone's key")
    try:
        return zoneinfo.ZoneInfo(text)
    except OSError:
        raise ValueError("that is no time zone's key") from None


def _decimal(text: object) -> object:
    import decimal

    if len(digits := expect(str, text)) > _MAX_DIGITS:
        raise ValueError(f"a Decimal has over {_MAX_DIGITS} digits")
    return decimal.Decimal(digits)


def _fraction(numerator: object, denominator: object) -> object:
    import fractions

    return fractions.Fraction(*_ints(numerator, denominator))


def _uuid(number: object) -> object:
    import uuid

    return uuid.UUID(int=expect(int, number))


def _path(cls: type[pathlib.PurePath]) -> Callable[[object], object]:
    def build(text: object) -> object:
        # Each of its parts becomes an object, which the limit on a reply has not counted.
        if len(path := expect(str, text)) > 4096:
            raise ValueError("a path has over 4096 characters")
        return cls(path)

    return build


def _deque(items: object, most: object) -> object:
    return collections.deque(expect(list, items), None if most is None else expect(int, most))


def _defaultdict(factory: object, items: object) -> object:
    make = None if factory is None else _FACTORIES[expect(str, factory)]
    return collections.defaultdict(make, expect(dict, items))


def _namespace(attributes: object) -> object:
    checked: dict[str, object] = expect(dict, attributes)
    # Functions such as `copy.copy` would call one of these.
    if any(expect(str, name).startswith("__") for name in checked):
        raise ValueError("a SimpleNamespace has a special attribute")
    return types.SimpleNamespace(**checked)


def _dtype(description: object) -> Any:
    import numpy

    if type(description) is str:
        if not _DTYPE.fullmatch(description):
            raise ValueError("an array has a type that is not plain data")
        return numpy.dtype(description)
    if type(description) is tuple:
        base, shape = description
        return numpy.dtype((_dtype(base), tuple(_ints(*expect(tuple, shape)))))
    record = expect(dict, description)
    parts = [expect(tuple, part) for part in expect(list, record["fields"])]
    layout: Any = {
        "names": [expect(str, name) for name, _, _ in parts],
        "formats": [_dtype(kind) for _, kind, _ in parts],
        "offsets": [expect(int, offset) for _, _, offset in parts],
        "itemsize": expect(int, record["size"]),
    }
    return numpy.dtype(layout)


def _elements(dtype: Any) -> int:
    """How many objects `tolist` would make of one item, even if they have no bytes."""
    if dtype.subdtype:
        return math.prod(max(1, it) for it in dtype.shape) * _elements(dtype.base)
    return max(1, sum(_elements(dtype[name]) for name in dtype.names or ()))


def _ndarray(description: object, shape: object, is_transposed: object, data: object) -> Any:
    import numpy

    dtype, buffer = _dtype(description), expect(bytearray, data)
    sizes = _ints(*expect(tuple, shape))
    if len(sizes) > 64 or not all(0 <= size < 1 << 48 for size in sizes) or dtype.subdtype:
        raise ValueError("an array has an impossible shape")
    count = math.prod(sizes)
    if count * dtype.itemsize != len(buffer) or count * _elements(dtype) > len(buffer) + (1 << 16):
        raise ValueError("an array's shape does not match its bytes")
    result = numpy.ndarray(sizes, dtype, buffer)
    return result.T if expect(bool, is_transposed) else result


_BUILDERS: dict[str, Callable[..., object]] = {
    "array.array": lambda code, data: array.array(expect(str, code), expect(bytes, data)),
    "builtins.complex": lambda real, imag: complex(expect(float, real), expect(float, imag)),
    "builtins.range": lambda *parts: range(*_ints(*parts)),
    "builtins.slice": slice,
    "collections.Counter": lambda items: collections.Counter(expect(dict, items)),
    "collections.OrderedDict": lambda items: collections.OrderedDict(expect(dict, items)),
    "collections.defaultdict": _defaultdict,
    "collections.deque": _deque,
    "datetime.date": lambda *parts: datetime.date(*_ints(*parts)),
    "datetime.datetime": _moment(datetime.datetime),
    "datetime.time": _moment(datetime.time),
    "datetime.timedelta": lambda *parts: datetime.timedelta(*_ints(*parts)),
    "datetime.timezone": _timezone,
    "decimal.Decimal": _decimal,
    "fractions.Fraction": _fraction,
    "numpy.generic": lambda kind, _, order, data: _ndarray(kind, (), order, data)[()],
    "numpy.ndarray": _ndarray,
    "pathlib.PosixPath": _path(pathlib.PosixPath),
    "pathlib.PurePosixPath": _path(pathlib.PurePosixPath),
    "pathlib.PureWindowsPath": _path(pathlib.PureWindowsPath),
    "types.SimpleNamespace": _namespace,
    "uuid.UUID": _uuid,
    "zoneinfo.ZoneInfo": _zone_info,
}
