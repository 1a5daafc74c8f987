"""Building a guest's exceptions, and the text of their tracebacks."""

import builtins
import types
from collections.abc import Iterable, Iterator
from typing import Any

from . import named, wire
from .sources import Sources
from .untrusted import expect, line, number, paragraph

_BUILT_IN: dict[str, type[Exception]] = {
    name: cls
    for name, cls in vars(builtins).items()
    if isinstance(cls, type) and issubclass(cls, Exception)
}

# Their constructors take certain arguments, and set what their `__str__` relies on.
_CODECS: tuple[Any, ...] = UnicodeDecodeError, UnicodeEncodeError, UnicodeTranslateError
_PARTICULAR = (*_CODECS, ExceptionGroup)

# A traceback draws that many columns.
_MAX_COLUMN = 1 << 20
_MAX_CAUSES, _MAX_FRAMES = 16, 100


class GuestTraceback(Exception):
    """The cause of each exception that comes from a guest. Its text is the guest's traceback."""

    __module__ = "cofferdam"


def build(
    allowed: named.Types,
    sources: Sources,
    name: object,
    text: object,
    chain: object,
    base_name: object,
    args: object,
    attributes: object,
) -> Exception:
    base, given = _BUILT_IN[expect(str, base_name)], expect(dict, attributes)
    cls = base if (name := expect(str, name)) == base.__name__ else _find(allowed, name)
    error = None
    if cls is not None and base in cls.__mro__ and args is not None:
        error = _as_itself(cls, base, expect(tuple, args), given)
    if error is None:
        message = paragraph(text)
        if cls is not base:
            message = f"{line(name)}: {message}".removesuffix(": ")
        error = next(it for it in base.__mro__ if it not in (*_PARTICULAR, BaseExceptionGroup))(
            message
        )
        if isinstance(error, OSError) and type(given.get("errno")) is int:
            error.errno = number(given["errno"])
    set_member(error, "__cause__", traceback(sources, chain))
    return error


def set_member(error: BaseException, name: str, value: object) -> None:
    """Sets one of `BaseException`'s own members, past any property of a subclass."""
    vars(BaseException)[name].__set__(error, value)


def descendants(cls: type[Any]) -> Iterator[type[Any]]:
    yield cls
    for subclass in type.__subclasses__(cls):
        yield from descendants(subclass)


def _find(allowed: named.Types, name: str) -> type[Exception] | None:
    """The named exception, or the subclass of one, that has this name."""
    roots = [cls for cls in allowed if issubclass(cls, Exception)]
    found = (cls for root in roots for cls in descendants(root) if wire.name_of(cls) == name)
    return next((cls for cls in found if not named.obstacle(cls)), None)


def allocate(cls: type[Any], *args: object) -> Any:
    """An instance from the nearest native `__new__`, with no method of a Python class run."""
    maker: Any = cls
    while not isinstance(vars(maker).get("__new__"), types.BuiltinFunctionType):
        maker = maker.__base__
    return maker.__new__(cls, *args)


def _as_itself(
    cls: type[Exception], base: Any, args: tuple[Any, ...], attributes: dict[str, Any]
) -> Exception | None:
    """None if the class is an extension module's, and cannot be made with no arguments."""
    needed: tuple[object, ...] = ()
    if base is ExceptionGroup:
        message, members = args
        needed = expect(str, message), expect(list, members)
    try:
        error: Exception = allocate(cls, *needed)
    except TypeError:
        return None
    if base in _CODECS:
        *names, data, start, end, reason = args
        for text in *names, reason:
            expect(str, text)
        length = len(expect(bytes if base is UnicodeDecodeError else str, data))
        # Some versions of CPython read outside the text for a position that is outside it.
        if not 0 <= expect(int, start) <= length or number(end) < 0:
            raise ValueError("a codec's error is outside its text")
        base.__init__(error, *args)
    set_member(error, "args", args)
    for name in wire.EXCEPTION_MEMBERS:
        if name in attributes and hasattr(base, name):
            getattr(base, name).__set__(error, _member(base, name, attributes.pop(name)))
    if (notes := attributes.pop("__notes__", None)) is not None:
        notes = [paragraph(it) for it in expect(list, notes)]
        object.__getattribute__(error, "__dict__")["__notes__"] = notes
    named.set_attributes(error, attributes)
    return error


def _member(base: type[Exception], name: str, value: object) -> object:
    if not issubclass(base, SyntaxError):
        return value
    if name.endswith(("lineno", "offset")):
        return min(number(value), _MAX_COLUMN) if name.endswith("offset") else number(value)
    return expect(str, value) if name == "text" else value


def traceback(sources: Sources, chain: object) -> GuestTraceback:
    """`chain` has a title and frames for an exception, and for each that led to it."""
    parts = []
    for link in reversed(expect(list, chain)[:_MAX_CAUSES]):
        title, frames = expect(tuple, link)
        shown = format_frames(sources, expect(list, frames)[-_MAX_FRAMES:])
        parts.append(f"{shown}{paragraph(title)}")
    return GuestTraceback("\n" + "\n\nThat led to:\n\n".join(parts))


def format_frames(sources: Sources, frames: Iterable[object]) -> str:
    lines = ["Traceback in the domain (most recent call last):\n"]
    for frame in frames:
        file, position, function = expect(tuple, frame)
        lines.append(f'  File "{line(file)}", line {number(position)}, in {line(function)}\n')
        if source := sources.line(expect(str, file), number(position)):
            lines.append(f"    {source[:200]}\n")
    return "".join(lines)
