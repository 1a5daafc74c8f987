"""Sending `print`, warnings and log records to the host."""

from __future__ import annotations

import io
import sys
import warnings

from .. import wire
from . import fields
from .host import ask

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_CHUNK = 1 << 20

# A call sends this many of the warnings from one line, since each costs a round trip.
_MAX_REPEATS = 100

streams: list[io.TextIOWrapper] = []
warned: dict[tuple[type, str, int], int] = {}
_levels: dict[str, int] = {}
_handlers: list[object] = []


class _Stream(io.BufferedIOBase):
    def __init__(self, descriptor: int, name: str) -> None:
        self._descriptor, self.name = descriptor, name

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def write(self, buffer: Any) -> int:
        data = bytes(memoryview(buffer))
        for start in range(0, len(data), _CHUNK):
            ask(wire.WRITE, self._descriptor, data[start : start + _CHUNK])
        return len(data)


def install(is_quiet: bool) -> None:
    if not is_quiet:
        # Each line goes out at once, so that a crash loses none.
        for descriptor, name in (1, "stdout"), (2, "stderr"):
            stream: Any = _Stream(descriptor, f"<{name}>")
            errors = "surrogateescape" if name == "stdout" else "backslashreplace"
            text = io.TextIOWrapper(stream, "utf-8", errors, line_buffering=True)
            vars(sys).update({name: text, f"__{name}__": text})
    streams[:] = vars(sys)["stdout"], vars(sys)["stderr"]
    # The host's filters decide.
    warnings.resetwarnings()
    warnings.simplefilter("always")
    warnings.showwarning = _show_warning


def _show_warning(
    message: Warning | str,
    category: type[Warning],
    filename: str,
    lineno: int,
    file: object = None,
    line: object = None,
) -> None:
    if (count := warned.get((category, filename, lineno), 0)) >= _MAX_REPEATS:
        return
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_filename != filename:
        frame = frame.f_back
    module = str(frame.f_globals.get("__name__")) if frame else ""
    classes, text = [wire.name_of(cls) for cls in category.__mro__], fields.text_of(message, str)
    if ask(wire.WARN, classes, text, str(filename), lineno or 0, module) == wire.RAISE:
        raise message if isinstance(message, Warning) else category(message)
    warned[category, filename, lineno] = count + 1


def follow_logging(spec: Any) -> None:
    """Has the import of `logging`, which many functions do without, end with our handler."""
    execute = spec.loader.exec_module

    def exec_module(logging: Any) -> None:
        execute(logging)
        handler = logging.Handler()
        usual = {*vars(logging.makeLogRecord({})), "message", "asctime"}
        handler.emit = lambda record: _send(handler, record, usual)
        _handlers.append(handler)
        logging.root.addHandler(handler)
        set_levels(dict(_levels))

    spec.loader.exec_module = exec_module


def _send(handler: Any, record: Any, usual: set[str]) -> None:
    try:
        trace = record.exc_text
        if record.exc_info and not trace:
            trace = sys.modules["logging"].Formatter().formatException(record.exc_info)
        texts = record.getMessage(), trace or "", record.stack_info or ""
        extra = {str(name): value for name, value in vars(record).items() if name not in usual}
        place = str(record.pathname), record.lineno or 0, str(record.funcName)
        level = int(record.levelno)
        ask(wire.LOG, str(record.name), level, *place, *(it[: _CHUNK // 4] for it in texts), extra)
    except Exception:
        handler.handleError(record)


def set_levels(levels: dict[str, int]) -> None:
    """Adopts the host's levels, by the name of each logger."""
    changes = {**dict.fromkeys(_levels, 0), **levels}
    _levels.clear()
    _levels.update(levels)
    if _handlers:
        logging = sys.modules["logging"]
        for name, level in changes.items():
            logging.getLogger(name).level = level
        # This clears each logger's cache of its level.
        logging.root.setLevel(logging.root.level)


def handlers() -> dict[Any, tuple[list[object], bool]]:
    """Each logger's handlers, and whether it propagates."""
    if not _handlers:
        return {}
    logging = sys.modules["logging"]
    loggers = logging.root, *logging.root.manager.loggerDict.values()
    return {it: ([*it.handlers], it.propagate) for it in loggers if isinstance(it, logging.Logger)}


def restore_handlers(before: dict[Any, tuple[list[object], bool]]) -> None:
    """Drops the handlers that imports have added. The host has the same ones, from its own."""
    for logger in handlers():
        usual = [] if logger.parent else list(_handlers), True
        logger.handlers, logger.propagate = before.get(logger, usual)
