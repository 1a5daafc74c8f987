"""Answering a guest during a call: its imports, output, warnings and log records."""

import logging
import os
import sys
import warnings
from typing import Any

from . import exceptions, reply, wire
from .sources import NOTHING, Answer, Sources
from .untrusted import escaped, expect, line, number

# What one call may log and warn in all, and the least that a record counts for.
_MAX_BYTES, _MIN_RECORD_BYTES = 16 << 20, 128
_MAX_REGISTERED = 4096
_SHORT_WARNING, _MAX_REGISTERED_TEXT = 1 << 10, 4 << 20

_PACKAGE = os.path.dirname(__file__)

# A warning is shown by these, so a class that has its own is not one that a guest may choose.
_SHOWING = "__str__", "__repr__", "__getattr__", "__getattribute__", "__del__"

_levels: dict[str, int] = {}


def levels() -> dict[str, int]:
    """The level of each logger that has one. It is the same object until one of them changes."""
    global _levels
    # Any change of level clears each logger's cache, and so removes this mark.
    cache = vars(logging.root)["_cache"]
    if "cofferdam" not in cache:
        cache["cofferdam"] = False
        loggers = [logging.root, *list(logging.root.manager.loggerDict.values())]
        now = {it.name: it.level for it in loggers if isinstance(it, logging.Logger) and it.level}
        _levels = _levels if (now := {"root": 0, **now}) == _levels else now
    return _levels


class Relay:
    """Serves one instance."""

    def __init__(
        self, sources: Sources, timeout: float | None, registry: dict[Any, Any], is_quiet: bool
    ) -> None:
        self._sources, self._timeout, self._registry = sources, timeout, registry
        self._is_quiet = is_quiet
        self.is_trusted = False
        self.is_muted = False
        self.spent = 0

    def __call__(self, question: bytes) -> Answer:
        limit = 4 * wire.MAX_QUESTION_BYTES
        fields = reply.Decoder(question, 0, limit, self._timeout, self._sources).next()
        try:
            kind, *fields = expect(tuple, fields)
            if number(kind) == wire.FIND:
                (name,) = fields
                return self._sources.find(expect(str, name)[:1000], self.is_trusted)
            if self.is_muted:
                return NOTHING
            if kind == wire.WRITE:
                descriptor, data = fields
                action = self._write, number(descriptor), expect(bytes, data)
            elif not self._has_room(len(question)):
                return NOTHING
            else:
                action = self._warning(*fields) if kind == wire.WARN else self._record(*fields)
        except (TypeError, ValueError) as error:
            raise reply.bad(error) from None
        # What the host's own streams and handlers raise is no fault of the guest's.
        return action[0](*action[1:]) or b"", (), ()

    def _has_room(self, size: int) -> bool:
        had_room = self.spent <= _MAX_BYTES
        self.spent += max(size, _MIN_RECORD_BYTES)
        if had_room and self.spent > _MAX_BYTES:
            message = "a guest has logged 16 MiB in one call; dropping the rest"
            logging.getLogger("cofferdam").warning(message)
        return self.spent <= _MAX_BYTES

    def _write(self, descriptor: int, data: bytes) -> None:
        stream = sys.stdout if descriptor == 1 else sys.stderr
        if stream is None or self._is_quiet:
            return
        try:
            stream.write(data.decode())
        except UnicodeError:
            if not hasattr(stream, "buffer"):
                stream.write(data.decode("ascii", "backslashreplace"))
                return
            stream.flush()
            stream.buffer.write(data)
        stream.flush()

    def _warning(
        self, classes: object, text: object, file: object, position: object, module: object
    ) -> tuple[Any, ...]:
        known = {wire.name_of(cls): cls for cls in exceptions.descendants(Warning)}
        names = [expect(str, name) for name in expect(list, classes)]
        found = (known[name] for name in names if name in known)
        category = next((cls for cls in found if _is_shown_plainly(cls)), Warning)
        message = escaped(expect(str, text))
        if names and wire.name_of(category) != names[0]:
            message = f"{line(names[0])}: {message}"
        warning = exceptions.allocate(category)
        exceptions.set_member(warning, "args", (message,))
        place = expect(str, file), number(position), line(module)
        if place[0].startswith(_PACKAGE):
            place = _caller()
        elif not self._sources.is_source(place[0]):
            # Showing a warning reads its line from the file, unless the name is in brackets.
            place = f"<{line(file).strip('<>')}>", *place[1:]
        return self._warn, warning, *place

    def _warn(self, warning: Warning, file: str, position: int, module: str) -> bytes:
        # The registry keeps each text, so that it is shown only once.
        texts = (key[0] for key in self._registry if type(key) is tuple)
        if len(self._registry) > _MAX_REGISTERED or (
            len(warning.args[0]) > _SHORT_WARNING and sum(map(len, texts)) > _MAX_REGISTERED_TEXT
        ):
            self._registry.clear()
        try:
            warnings.warn_explicit(warning, type(warning), file, position, module, self._registry)
        except Warning:
            # The guest raises it, where the function may catch it.
            self._registry.clear()
            return wire.RAISE
        return b""

    def _record(
        self,
        name: object,
        level: object,
        file: object,
        position: object,
        function: object,
        message: object,
        trace: object,
        stack: object,
        extra: object,
    ) -> tuple[Any, ...]:
        logger = _nearest_logger(name := line(name))
        message, trace, stack = (escaped(expect(str, it)) for it in (message, trace, stack))
        place = line(file), number(position)
        record = logger.makeRecord(
            name, number(level), *place, message, (), None, line(function), None, stack or None
        )
        record.exc_text = trace or None
        for key, value in expect(dict, extra).items():
            if not hasattr(record, expect(str, key)) and not key.startswith("__"):
                setattr(record, key, escaped(value) if type(value) is str else value)
        return _log, logger, record


def _log(logger: logging.Logger, record: logging.LogRecord) -> None:
    if record.levelno > logger.manager.disable:
        logger.handle(record)


def _nearest_logger(name: str) -> logging.Logger:
    """A logger that exists already, since each new one would last for ever."""
    while name:
        if isinstance(logger := logging.root.manager.loggerDict.get(name), logging.Logger):
            return logger
        name = name.rpartition(".")[0]
    return logging.root


def _is_shown_plainly(cls: type) -> bool:
    own = [it for it in cls.__mro__ if it.__module__ != "builtins"]
    return not any(name in vars(it) for it in own for name in _SHOWING)


def _caller() -> tuple[str, int, str]:
    """Where the host has called the isolated function."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__", "")
