"""Decoding what a guest sends. **This is the security boundary**: it may have been taken over.

Whatever the bytes are, the outcome is a value of an allowed type or an error, within these bounds:

- Code is never named. Objects come from the fixed table in `standard`, or from the caller's types.
- Each value is charged to a limit on memory before it is made, and none is shared or cyclic.
- Depth is limited, so hashing, comparing or printing the result cannot overflow a stack.
- Keys can be chosen to collide, so large dicts and sets are built in steps, against a deadline.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

from .._errors import Error, of_kind
from . import exceptions, named, standard, wire
from .sources import Sources
from .untrusted import line
from .wire import NUMBER, REAL

# About the most that these take in memory, with the reference to them, besides their contents.
_NUMBER_BYTES, _VALUE_BYTES, _CONTAINER_BYTES, _OBJECT_BYTES = 40, 64, 192, 512

_KEYS_AT_ONCE = 256
# Comparing an int with a Decimal takes time in the square of its length, and cannot be interrupted.
_LONG_INT_BYTES = 1 << 10

Read = Callable[[int, int, bool], bytes]


class Decoder:
    """Reads the values in `data`. `read` copies large buffers out of the guest."""

    __slots__ = (
        *("at", "data", "deadline", "last_long_int", "last_object", "limit"),
        *("read", "room", "sources", "timeout", "types"),
    )

    def __init__(
        self,
        data: bytes,
        at: int,
        limit: int,
        timeout: float | None,
        sources: Sources,
        types: named.Types = (),
        read: Read | None = None,
    ) -> None:
        self.data, self.at, self.limit, self.room = data, at, limit, limit
        self.timeout, self.sources, self.types, self.read = timeout, sources, types, read
        self.deadline: float | None = None
        # Where in the data the latest of each was.
        self.last_long_int = self.last_object = -1

    def next(self) -> Any:
        try:
            return self._value(0)
        except Error:
            raise
        except RecursionError:
            raise of_kind("invalid_input", "the result nests too deep here: flatten it") from None
        except Exception as error:
            raise bad(error) from None

    def _value(self, depth: int) -> Any:
        data, at = self.data, self.at
        tag = data[at]
        if tag <= wire.TRUE:
            self.at = at + 1
            return None if tag == wire.NONE else tag == wire.TRUE
        if tag <= wire.FLOAT:
            self.at = at + 9
            return (NUMBER if tag == wire.INT else REAL).unpack_from(data, at + 1)[0]
        if tag <= wire.FAR_BYTEARRAY:
            return self._buffer(tag)
        self.at = at + 1
        self._charge(_CONTAINER_BYTES if tag <= wire.DICT else _OBJECT_BYTES)
        items = self._run(depth)
        if tag == wire.LIST:
            return items
        if tag == wire.TUPLE:
            return tuple(items)
        if tag == wire.DICT:
            step = self._step_for_keys(at)
            return self._fill({}, list(zip(items, self._run(depth), strict=True)), step)
        if tag == wire.SET:
            return self._fill(set(), items, self._step_for_keys(at))
        if tag == wire.FROZENSET:
            return frozenset(self._fill(set(), items, self._step_for_keys(at)))
        self.last_object = at
        self._check_time()
        if tag == wire.STANDARD:
            return standard.build(*items)
        if tag == wire.NAMED:
            return named.build(self.types, *items)
        if tag == wire.EXCEPTION:
            return exceptions.build(self.types, self.sources, *items)
        raise ValueError(f"there is no tag {tag}")

    def _buffer(self, tag: int) -> object:
        length = self._count()
        self._charge(length)
        if tag >= wire.FAR_BYTES:
            if self.read is None:
                raise ValueError("a question has a buffer apart from it")
            return self.read(NUMBER.unpack(self._take(8))[0], length, tag == wire.FAR_BYTEARRAY)
        data = self._take(length)
        if tag == wire.TEXT:
            text = data.decode("utf-8", "surrogatepass")
            if len(text) != length:
                # One wide character widens them all.
                self._charge(max(0, sys.getsizeof(text) - length))
            return text
        if tag == wire.BIG_INT:
            if length > wire.MAX_INT_BYTES:
                raise ValueError("an int is too large")
            if length > _LONG_INT_BYTES:
                self.last_long_int = self.at
            return int.from_bytes(data, sys.byteorder, signed=True)
        return data if tag == wire.BYTES else bytearray(data)

    def _run(self, depth: int) -> list[Any]:
        if depth >= wire.MAX_DEPTH:
            raise ValueError(f"it nests over {wire.MAX_DEPTH} deep")
        kind, count = self.data[self.at], self._count()
        if kind == wire.MIXED:
            self._charge(count * _VALUE_BYTES)
            items, value = [], self._value
            # A comprehension would take a third frame for each level.
            for _ in range(count):
                items.append(value(depth + 1))
            return items
        if kind == wire.TEXTS:
            self._charge(count * _VALUE_BYTES)
            if self.data[self.at] != wire.TEXT:
                raise ValueError("a run of strings has none")
            text: str = self._value(depth)
            if text.count("\0") != count - 1:
                raise ValueError("a run of strings has the wrong count")
            return text.split("\0")
        if kind > wire.TEXTS:
            raise ValueError(f"there is no kind of run {kind}")
        self._charge(count * _NUMBER_BYTES)
        numbers = memoryview(self._take(8 * count))
        return (numbers.cast("q") if kind == wire.INTS else numbers.cast("d")).tolist()

    def _step_for_keys(self, start: int) -> int:
        """How many of the keys that have been read since `start` can go in between time checks."""
        if self.last_object < start:
            return _KEYS_AT_ONCE
        if self.last_long_int > start:
            what = f"both objects and ints of over {_LONG_INT_BYTES} bytes"
            raise of_kind("invalid_input", f"the result has {what} as keys: return a list")
        return 1

    def _fill(self, table: dict[Any, Any] | set[Any], entries: list[Any], step: int) -> Any:
        self._charge(len(entries) * _NUMBER_BYTES)
        for start in range(0, len(entries), step):
            self._check_time()
            table.update(entries[start : start + step])
        return table

    def _count(self) -> int:
        """The number after the next byte."""
        count: int = NUMBER.unpack_from(self.data, self.at + 1)[0]
        if count < 0:
            raise ValueError("a length is negative")
        self.at += 9
        return count

    def _take(self, length: int) -> bytes:
        start = self.at
        self.at += length
        if self.at > len(self.data):
            raise ValueError("it ends early")
        return self.data[start : self.at]

    def _charge(self, size: int) -> None:
        self.room -= size
        if self.room < 0:
            raise too_large(self.limit)

    def _check_time(self) -> None:
        """Counts this thread's own time, so that a busy machine fails no honest reply."""
        if self.timeout is None or self.limit - self.room < 1 << 16:
            return
        if self.deadline is None:
            self.deadline = time.thread_time() + self.timeout
        elif time.thread_time() > self.deadline:
            raise of_kind(
                "timeout", f"reading the result took over {self.timeout} s: raise timeout="
            )


def too_large(limit: int) -> Error:
    message = f"the result would take over {limit} bytes: return less, or raise max_reply="
    return of_kind("invalid_input", message)


def bad(why: object) -> Error:
    return of_kind("bad_reply", f"the guest's reply is bad: {line(str(why), 200)}")
