"""Runs functions and native libraries in isolated, recoverable domains inside the process.

Decorate a function with `cofferdam.isolate`, or replace `ctypes.CDLL` with `cofferdam.CDLL`, and a
crash or a hang becomes an exception.
"""

from ._counters import Counters
from ._errors import (
    BadPointer,
    Error,
    Exited,
    Fault,
    InvalidInput,
    LoadError,
    MissingSymbol,
    OutOfMemory,
    Refused,
    SystemFailure,
    Tampered,
    Timeout,
    Unavailable,
    Unsupported,
)
from ._function import Function
from ._isolate.executor import Executor
from ._isolate.function import isolate
from ._library import (
    CDLL,
    cdll,
    checkpoint,
    counters,
    engine,
    grant,
    new,
    prepare,
    refusals,
    rollback,
    share,
)
from ._native import Region, reinstall_signal_handlers
from ._native import __version__ as __version__
from ._vault import Vault

__all__ = [
    "CDLL",
    "BadPointer",
    "Counters",
    "Error",
    "Executor",
    "Exited",
    "Fault",
    "Function",
    "InvalidInput",
    "LoadError",
    "MissingSymbol",
    "OutOfMemory",
    "Refused",
    "Region",
    "SystemFailure",
    "Tampered",
    "Timeout",
    "Unavailable",
    "Unsupported",
    "Vault",
    "cdll",
    "checkpoint",
    "counters",
    "engine",
    "grant",
    "isolate",
    "new",
    "prepare",
    "refusals",
    "reinstall_signal_handlers",
    "rollback",
    "share",
]
