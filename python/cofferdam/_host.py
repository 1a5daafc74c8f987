"""Hooks into the interpreter: forks, `faulthandler` and the collector."""

import faulthandler
import functools
import gc
import os
import threading
from collections.abc import Callable
from typing import Any

from . import _hooks, _native

_is_prepared = False
_preparing = threading.Lock()


def prepare() -> None:
    """Installs the hooks, once. Each load of a library calls this first."""
    global _is_prepared
    if _is_prepared:
        return
    with _preparing:
        if not _is_prepared:
            _hooks.install()
            gc.callbacks.append(_after_collection)
            follow_interpreter()
            _is_prepared = True


@functools.cache
def follow_interpreter() -> None:
    """Installs the hooks that any domain needs."""
    _native.set_main_thread(threading.main_thread().ident)
    os.register_at_fork(after_in_child=_native.after_fork)
    follow_faulthandler()


@functools.cache
def follow_faulthandler() -> None:
    for name in ("enable", "disable"):
        setattr(faulthandler, name, _then_reinstall(getattr(faulthandler, name)))


def _after_collection(phase: str, details: dict[str, int]) -> None:
    if phase == "stop" and details["generation"] == 2:
        _native.sweep_all()


def _then_reinstall(switch: Callable[..., Any]) -> Callable[..., Any]:
    """`faulthandler` takes every fault for a fatal one, so it has to come second."""

    @functools.wraps(switch)
    def wrapper(*args: object, **keywords: object) -> Any:
        try:
            return switch(*args, **keywords)
        finally:
            _native.reinstall_signal_handlers()

    return wrapper
