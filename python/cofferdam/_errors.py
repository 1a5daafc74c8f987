"""The exceptions. Each is also the built-in one that ctypes would have raised, if there is one."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._native import Report


class Error(Exception):
    """Anything that Cofferdam raises. Control characters from a library are escaped in its text."""

    __module__ = "cofferdam"

    kind: str = ""
    """Exactly what happened, such as "bad_read" or "heap_corruption"."""
    address: int | None = None
    """The library's address that was read, written or jumped to."""
    signal: int | None = None
    """The signal that would have ended a process of its own."""
    status: int | None = None
    """What it passed to `exit`."""
    core_file: str | None = None
    """The core file, if there is a `core_directory`. `report` has the command that opens it."""
    stderr: bytes = b""
    refusals: Sequence[str] = ()
    missing_grants: Sequence[str] = ()
    """Those of the refusals that could have changed the library's answer."""
    lost_state: bool = False
    """The rollback has undone earlier calls, which neither `init` nor a checkpoint had kept."""
    _report: "Report | None" = None

    @cached_property
    def report(self) -> str:
        """The message, the backtrace, the end of standard error and what was refused."""
        return self._report.text() if self._report else ""

    @cached_property
    def backtrace(self) -> Sequence[str]:
        """The library's calls in progress, innermost first."""
        return self._report.backtrace() if self._report else ()

    @cached_property
    def fingerprint(self) -> str | None:
        """A short text that is the same for the same bug on every run."""
        return self._report.fingerprint() if self._report else None

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Works out the lazy attributes, since their source cannot be pickled."""
        for name in ("report", "backtrace", "fingerprint"):
            getattr(self, name)
        vars(self).pop("_report", None)
        return super().__reduce__()


class Fault(Error):
    """The library crashed or aborted, and has been rolled back."""


class Exited(Error):
    """The library called `exit`, and has been rolled back."""


class Timeout(Error, TimeoutError):
    """The call passed its deadline or could never end, and the library has been rolled back."""


class OutOfMemory(Error, MemoryError):
    """The library failed for want of memory, or has no room for an argument."""


class Refused(Error):
    """The library wanted something that it was not granted, and has been rolled back."""


class LoadError(Error, OSError):
    """A file is missing, or is not a library that can be loaded."""


class MissingSymbol(Error, AttributeError, ValueError):
    """The library has no function or variable of that name."""


class BadPointer(Error, ValueError):
    """A pointer is stale, is another library's, or leads to no memory. Nothing was rolled back."""


class InvalidInput(Error, ValueError):
    """An option or an argument makes no sense, or is past a stated limit."""


class Unsupported(Error, TypeError):
    """This cannot cross the boundary, or this machine cannot do it. The message says what can."""


class Unavailable(Error):
    """The library refuses calls: its fault budget is spent, or a rollback failed."""


class SystemFailure(Error, OSError):
    """The operating system refused Cofferdam something."""


class Tampered(Error):
    """A vault's contents were changed from outside."""


for _class in Error.__subclasses__():
    _class.__module__ = "cofferdam"

_CLASSES: dict[str, type[Error]] = {
    **dict.fromkeys(("bad_read", "bad_write", "bad_jump", "illegal_instruction"), Fault),
    **dict.fromkeys(("division_by_zero", "stack_overflow", "stack_smashed", "killed"), Fault),
    **dict.fromkeys(("heap_corruption", "abort", "assertion_failed", "uncaught_exception"), Fault),
    **dict.fromkeys(("panic", "failed", "bad_reply", "callback"), Fault),
    "exited": Exited,
    "timeout": Timeout,
    "deadlock": Timeout,
    "out_of_memory": OutOfMemory,
    "refused": Refused,
    "not_found": LoadError,
    "bad_file": LoadError,
    "missing_symbol": MissingSymbol,
    "bad_pointer": BadPointer,
    "invalid_input": InvalidInput,
    "unsupported": Unsupported,
    "unavailable": Unavailable,
    "system": SystemFailure,
    "tampered": Tampered,
}


def of_kind(kind: str, message: str, **details: Any) -> Error:
    """The exception for one of the core's errors."""
    kind = re.sub(r"\B([A-Z])", r"_\1", kind).lower()
    error = _CLASSES.get(kind, Error)(message)
    vars(error).update(details, kind=kind)
    return error
