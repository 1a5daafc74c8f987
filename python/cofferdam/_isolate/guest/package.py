"""What `import cofferdam` gives in a domain, where a function's module is imported again."""

from __future__ import annotations

import sys
from functools import update_wrapper
from types import MethodType

from .. import wire
from .encode import CannotCross

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class Isolated:
    """A function that is in a domain already, and so runs as it is."""

    __wrapped__: Callable[..., object]

    def __init__(self, function: Callable[..., object]) -> None:
        update_wrapper(self, function)

    def __call__(self, /, *args: object, **keywords: object) -> object:
        return self.__wrapped__(*args, **keywords)

    def __get__(self, instance: object, owner: type | None = None) -> object:
        return self if instance is None else MethodType(self, instance)


def isolate(function: Any = None, /, **options: object) -> object:
    if function is None:
        return isolate
    if isinstance(function, staticmethod | classmethod):
        return type(function)(Isolated(function.__func__))
    return Isolated(function)


class _HostsOnly:
    """Stands for something that a module may make as it is imported, but a guest cannot use."""

    def __init__(self, *args: object, **keywords: object) -> None:
        pass

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        raise _unsupported(type(self).__name__)


def _unsupported(name: str) -> Exception:
    message = (
        f"cofferdam.{name} cannot be used inside an isolated function, or by its module as that is "
        "imported: move one of the two to another module, or use ctypes in the function"
    )
    return CannotCross(wire.UNSUPPORTED, message)


def install(names: list[str], version: str) -> None:
    package = vars(sys.modules["cofferdam"])

    def find(name: str) -> object:
        if name not in names:
            raise AttributeError(f"module 'cofferdam' has no attribute {name!r}")
        if name in ("prepare", "reinstall_signal_handlers"):
            return lambda *args: None
        from ... import _errors

        found = getattr(_errors, name, None) or type(name, (_HostsOnly,), {})
        return package.setdefault(name, found if name[0].isupper() else _refuser(name))

    package.update(isolate=isolate, __getattr__=find, __all__=names, __version__=version)


def _refuser(name: str) -> Callable[..., object]:
    def refuse(*args: object, **keywords: object) -> object:
        raise _unsupported(name)

    return refuse
