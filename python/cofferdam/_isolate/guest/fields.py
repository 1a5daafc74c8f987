"""Taking objects apart, into the fields from which the host builds them again."""

from __future__ import annotations

import builtins
import sys

from .. import wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_MAX_CAUSES, _MAX_FRAMES, _MAX_TEXT = 16, 100, 1 << 20
_OWN_DIRECTORY = __file__.rpartition("/")[0]


class ArrayData:
    """Stands for the bytes of a C-contiguous NumPy array, which arrive as a `bytearray`."""

    def __init__(self, array: object) -> None:
        self.array = array


def _time(it: Any) -> tuple[object, ...]:
    return it.hour, it.minute, it.second, it.microsecond, it.tzinfo, it.fold


def _dtype(it: Any) -> object:
    if it.names is not None:
        parts = [(name, _dtype(it.fields[name][0]), it.fields[name][1]) for name in it.names]
        return {"fields": parts, "size": it.itemsize}
    return (_dtype(it.base), it.shape) if it.subdtype else it.str


def _array(it: Any) -> tuple[object, ...] | None:
    if it.dtype.hasobject or it.dtype.isbuiltin == 2:
        return None
    is_transposed = it.flags.f_contiguous and not it.flags.c_contiguous
    data = it.T if is_transposed else it if it.flags.c_contiguous else it.copy("C")
    return _dtype(it.dtype), data.shape, is_transposed, ArrayData(data)


def _defaultdict(it: Any) -> tuple[object, ...] | None:
    factory = it.default_factory
    if factory is not None and factory not in wire.BASES:
        return None
    return factory and factory.__name__, dict(it)


# Keyed by name, so that no module is imported for a type that the result does not have.
_STANDARD: dict[str, Callable[[Any], tuple[object, ...] | None]] = {
    "array.array": lambda it: (it.typecode, it.tobytes()),
    "builtins.complex": lambda it: (it.real, it.imag),
    "builtins.range": lambda it: (it.start, it.stop, it.step),
    "builtins.slice": lambda it: (it.start, it.stop, it.step),
    "collections.Counter": lambda it: (dict(it),),
    "collections.OrderedDict": lambda it: (dict(it.items()),),
    "collections.defaultdict": _defaultdict,
    "collections.deque": lambda it: (list(it), it.maxlen),
    "datetime.date": lambda it: (it.year, it.month, it.day),
    "datetime.datetime": lambda it: (it.year, it.month, it.day, *_time(it)),
    "datetime.time": _time,
    "datetime.timedelta": lambda it: (it.days, it.seconds, it.microseconds),
    "datetime.timezone": lambda it: it.__getinitargs__(),
    "decimal.Decimal": lambda it: (str(it),),
    "fractions.Fraction": lambda it: (it.numerator, it.denominator),
    "numpy.ndarray": _array,
    "pathlib.PosixPath": lambda it: (str(it),),
    "pathlib.PurePosixPath": lambda it: (str(it),),
    "pathlib.PureWindowsPath": lambda it: (str(it),),
    "types.SimpleNamespace": lambda it: (vars(it),),
    "uuid.UUID": lambda it: (it.int,),
    "zoneinfo.ZoneInfo": lambda it: (it.key,) if it.key else None,
}


def of_standard(value: object) -> tuple[object, ...] | None:
    key = wire.key_of(type(value))
    if take_apart := _STANDARD.get(key):
        parts = take_apart(value)
    elif key.startswith("numpy.") and isinstance(value, sys.modules["numpy"].generic):
        key, parts = "numpy.generic", _array(sys.modules["numpy"].asarray(value))
    else:
        return None
    return None if parts is None else (key, *parts)


def of_named(value: Any) -> tuple[object, dict[str, object]]:
    """The value of its built-in base, or an enum member's name, and its attributes."""
    if (enum := sys.modules.get("enum")) and isinstance(value, enum.Enum):
        return value._value_ if isinstance(value, enum.Flag) else value._name_, {}
    base: Any = next(base for base in wire.BASES if isinstance(value, base))
    if base in (str, bytes, int, float):
        return base.__getnewargs__(value)[0], _attributes(value)
    items = None if base is object else dict.items(value) if base is dict else base.__iter__(value)
    return None if items is None else base(items), _attributes(value)


def _attributes(value: object) -> dict[str, object]:
    state: Any = object.__getstate__(value)
    in_dict, in_slots = state if type(state) is tuple else (state, None)
    attributes = {**(in_dict or {}), **(in_slots or {})}
    attributes.pop("__orig_class__", None)
    return attributes


def base_of(cls: type) -> type:
    return next(it for it in cls.__mro__ if vars(builtins).get(it.__name__) == it)


def of_exception(error: Exception, named: dict[type, int]) -> tuple[object, ...]:
    cls = type(error)
    base = base_of(cls)
    if cls is not base and not any(it in named for it in cls.__mro__):
        errno = {"errno": error.errno} if isinstance(error, OSError) else {}
        return *summary(error), base.__name__, None, errno
    members = {it: getattr(error, it) for it in wire.EXCEPTION_MEMBERS if hasattr(base, it)}
    attributes = {name: value for name, value in members.items() if value is not None}
    args = error.args
    if isinstance(error, ExceptionGroup):
        args = error.message, list(error.exceptions)
    elif isinstance(error, UnicodeDecodeError) and len(args) == 5:
        args = args[0], error.object, *args[2:]
    own = _attributes(error).items()
    attributes |= {name: it for name, it in own if name == "__notes__" or name[:2] != "__"}
    return *summary(error), base.__name__, args, attributes


def summary(error: BaseException) -> tuple[str, str, list[object]]:
    """The name of its type, its text, and a traceback for it and each that led to it."""
    chain: list[object] = []
    link: BaseException | None = error
    while link is not None and len(chain) < _MAX_CAUSES:
        frames, entry = [], link.__traceback__
        while entry:
            code = entry.tb_frame.f_code
            if not code.co_filename.startswith(_OWN_DIRECTORY):
                frames.append((code.co_filename, entry.tb_lineno or 0, code.co_name))
            entry = entry.tb_next
        title = f"{wire.name_of(type(link))}: {text_of(link, str)}"
        chain.append((title.removesuffix(": "), frames[-_MAX_FRAMES:]))
        link = link.__cause__ if link.__suppress_context__ else link.__context__
    return wire.name_of(type(error)), text_of(error, str), chain


def text_of(value: object, convert: Callable[[object], str]) -> str:
    try:
        return convert(value)[:_MAX_TEXT]
    except Exception:
        return f"<{wire.name_of(type(value))}>"


def advice(value: Any) -> str:
    """Why a value cannot cross, and what can."""
    cls = type(value)
    name = wire.name_of(cls)
    if name == "numpy.ndarray":
        return f"a numpy.ndarray of {value.dtype} cannot be a result: use astype() or tolist()"
    if hasattr(cls, "__next__") or name.startswith("dict_"):
        fix = "return a list of its items"
    elif name == "collections.defaultdict":
        fix = "return dict() of it, since its factory is code"
    elif cls.__module__ == "builtins" or type(vars(cls).get("__new__")) is type(len):
        # Native code keeps its state, so naming the type would not help.
        fix = "return str() of it" if isinstance(value, str) else "return plain data"
    else:
        fix = f"return plain data, annotate the return type, or add types=[{cls.__name__}]"
    return f"a {name} cannot be a result: {fix}"
