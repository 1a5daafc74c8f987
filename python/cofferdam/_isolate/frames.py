"""Where a guest's Python code was when its call failed, read from its memory before the rollback.

None of its code runs for this, since its heap may be ruined. It has the host's own binary, so the
host finds the offsets of CPython's private fields by looking at one of its own frames.
"""

import ctypes
import functools
import os
import re
import sys
from types import CodeType
from typing import Any, NamedTuple

from .. import _native
from .._errors import Error

_GUEST = os.path.join(os.path.dirname(__file__), "guest")

_MAX_FRAMES, _MAX_NAME, _MAX_TABLE = 64, 1024, 64 << 10

# In an object of variable size, and in a `str`.
_SIZE_AT, _STATE_AT = 16, 32
_FRAME_DATA_AT = 24

# Before 3.13, a thread's state reaches its frame through this pointer.
_C_FRAME_AT = 56 if sys.version_info < (3, 13) else None

# Some versions keep flags in the low bits of a frame's references.
_ADDRESS = ~7


class _Offsets(NamedTuple):
    current_frame: int
    code: int
    previous: int
    instruction: int
    filename: int
    name: int
    line_table: int
    first_line: int


@functools.cache
def _offsets() -> _Offsets:
    """Raises `ValueError` if this CPython is laid out in some other way."""
    return _offsets_in_own_frame()


def _offsets_in_own_frame() -> _Offsets:
    """The caller must be a Python function, so that its frame comes right before this one."""

    def words(address: int, count: int = 16) -> Any:
        return (ctypes.c_uint64 * count).from_address(address)

    frame = sys._getframe()
    code, size = frame.f_code, CodeType.__basicsize__
    own, outer = (words(id(it) + _FRAME_DATA_AT)[0] for it in (frame, frame.f_back))
    state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))()
    holder = words(words(state + _C_FRAME_AT)[0], 2) if _C_FRAME_AT else words(state)
    current = holder[:].index(own)
    in_frame, in_code = words(own, 9)[:], words(id(code), size // 8)[:]
    numbers = (ctypes.c_int32 * (size // 4)).from_address(id(code))
    is_instruction = [0 <= it - id(code) - size < len(code.co_code) for it in in_frame]
    return _Offsets(
        8 * current,
        8 * [it & _ADDRESS for it in in_frame].index(id(code)),
        8 * in_frame.index(outer),
        8 * is_instruction.index(True),
        8 * in_code.index(id(code.co_filename)),
        8 * in_code.index(id(code.co_name)),
        8 * in_code.index(id(code.co_linetable)),
        4 * numbers[:].index(code.co_firstlineno, _SIZE_AT // 4 + 2),
    )


def of_failed_call(instance: _native.Instance) -> list[tuple[str, int, str]]:
    """The file, line and function of each frame, outermost first. A guest can forge them."""
    frames: list[tuple[str, int, str]] = []
    memory = _Memory(instance)
    try:
        offsets, holder = _offsets(), instance.thread_state
        holder = memory.number(holder + _C_FRAME_AT) if _C_FRAME_AT else holder
        frame = memory.number(holder + offsets.current_frame)
        for _ in range(_MAX_FRAMES):
            if not frame:
                break
            frames += memory.frame(frame, offsets)
            frame = memory.number(frame + offsets.previous)
    except (Error, OverflowError, ValueError):
        pass
    return [it for it in reversed(frames) if not it[0].startswith((_GUEST, "<shim>"))]


class _Memory:
    def __init__(self, instance: _native.Instance) -> None:
        self._read = instance.read

    def number(self, address: int, size: int = 8) -> int:
        return int.from_bytes(self._read(address, size, False), sys.byteorder)

    def frame(self, frame: int, offsets: _Offsets) -> list[tuple[str, int, str]]:
        """Nothing for a frame that only marks an entry from native code."""
        if not (code := self.number(frame + offsets.code) & _ADDRESS):
            return []
        position = self.number(frame + offsets.instruction) - code - CodeType.__basicsize__
        if not -2 <= position < min(2 * self.number(code + _SIZE_AT), 1 << 24):
            return []
        table = self.number(code + offsets.line_table)
        length = min(self.number(table + _SIZE_AT), _MAX_TABLE)
        entries = self._read(table + bytes.__basicsize__ - 1, length, False)
        line = self.number(code + offsets.first_line, 4) + _lines_before(position, entries)
        file, name = (self.text(self.number(code + it)) for it in (offsets.filename, offsets.name))
        return [(file, line % (1 << 31), name)]

    def text(self, address: int) -> str:
        length, state = self.number(address + _SIZE_AT), self.number(address + _STATE_AT, 1)
        width, is_ascii = state >> 2 & 7, state & 64
        # Each of these samples ends with its characters and a NUL.
        start = sys.getsizeof("") - 1 if is_ascii else sys.getsizeof(chr(0x100) * 2) - 6
        data = self._read(address + start, width * min(length, _MAX_NAME), False)
        return data.decode({2: "utf-16-le", 4: "utf-32-le"}.get(width, "latin-1"), "replace")


def _lines_before(position: int, table: bytes) -> int:
    """Decodes a code object's `co_linetable` as far as the instruction at this byte."""
    lines = 0
    for match in re.finditer(rb"[\x80-\xff][\x00-\x7f]{0,5}", table):
        head, *rest = match[0]
        if (form := head >> 3 & 15) in (13, 14):
            # Six bits to a byte, while the seventh is set, and the sign in the lowest.
            count = next((at + 1 for at, byte in enumerate(rest) if not byte & 64), 0)
            number = sum((byte & 63) << 6 * at for at, byte in enumerate(rest[:count]))
            lines += -(number >> 1) if number & 1 else number >> 1
        elif 10 <= form <= 12:
            lines += form - 10
        if (position := position - 2 * (head % 8 + 1)) < 0:
            break
    return lines
