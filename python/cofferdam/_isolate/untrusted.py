"""Checks for single fields of what a guest sends."""

from typing import TypeVar

T = TypeVar("T")

_ESCAPES = {
    code: ascii(chr(code))[1:-1]
    for code in (*range(32), *range(127, 160), *range(0x2028, 0x202F), *range(0x2066, 0x206A))
    if chr(code) not in "\t\n"
}


def escaped(text: str) -> str:
    """A guest's text, with nothing that would drive a terminal or fail to be encoded."""
    return text.translate(_ESCAPES).encode(errors="backslashreplace").decode()


def expect(cls: type[T], value: object) -> T:
    if type(value) is not cls:
        raise TypeError(f"a {type(value).__name__} stands for a {cls.__name__}")
    return value


def paragraph(value: object) -> str:
    """An exception's text. An honest guest has cut it to this length already."""
    return escaped(expect(str, value)[: 1 << 20])


def line(value: object, limit: int = 1000) -> str:
    """A name or a path from a guest, fit to be shown within a line."""
    return escaped(expect(str, value)[:limit]).replace("\n", "\\n")


def number(value: object) -> int:
    """A line number, a level or the like."""
    if not -(1 << 31) <= (checked := expect(int, value)) < 1 << 31:
        raise ValueError("a number is out of range")
    return checked
