"""Serving the host's requests."""

from __future__ import annotations

import gc
import os
import site
import sys
from _pickle import loads
from types import CoroutineType

from .. import wire
from . import fields, generators, imports, output, package
from .encode import CannotCross, Encoder, too_deep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    # A function, and the index of each type that its caller has named.
    Target = tuple[Callable[..., object], dict[type, int]]

_DATA_OF_BYTES = bytes.__basicsize__ - 1

# The globals of functions that came by value, and the classes that did so at the set-up.
_namespaces: dict[int, dict[str, object]] = {}
_classes: list[type] = []


def start(settings: dict[str, Any]) -> None:
    """Makes this interpreter resemble the host's, and offers `Server.serve`."""
    for name in settings["own_variables"]:
        del os.environ[name]
    vars(sys).update(settings["sys"])
    site.setquit()
    site.sethelper()
    package.install(settings["names"], settings["version"])
    output.install(settings["is_quiet"])
    imports.Finder(settings["installed"]).install()
    # The first block teaches `malloc` to keep those of its size, and the second stays as free heap.
    # A process learns that in its first job, but a rollback would undo it.
    for _ in range(2):
        bytes(settings["spare_heap"])
    vars(sys)["_cofferdam_serve"] = Server().serve


class Server:
    def __init__(self) -> None:
        self._mailbox: memoryview = vars(sys).pop("_cofferdam_mailbox")
        self._inbox: list[bytes] = vars(sys).pop("_cofferdam_inbox")
        self._target: Target = int, {}
        self._named: dict[type, int] = {}
        self._runner: Any = None
        self._surroundings: tuple[set[tuple[str, str]], list[str]] = set(), []
        # The reply, and the buffers in it, which the host reads after the call.
        self._kept: list[object] = []

    def serve(self) -> None:
        inbox, kept = self._inbox, self._kept
        kept.clear()
        self._named = {}
        try:
            try:
                request = loads(self._mailbox if self._mailbox[0] else inbox.pop(), buffers=inbox)
                if request[0] == wire.CALL:
                    inbox.clear()
                    result = self._call(*request)
                else:
                    result = (self._set_up if request[0] == wire.SET_UP else self._import)(*request)
            finally:
                inbox.clear()
            encoder = Encoder(self._named, kept)
            encoder.out.append(wire.RETURNED)
            try:
                encoder.value(result, 0)
            except RecursionError:
                raise too_deep() from None
        except BaseException as error:
            kept.clear()
            encoder = self._failure(error)
        if imports.searched:
            encoder.value(self._new_modules(), 0)
        if output.warned:
            output.warned.clear()
        for stream in output.streams:
            if not stream.closed:
                stream.flush()
        kept.append(reply := bytes(encoder.out))
        wire.PLACE.pack_into(self._mailbox, 0, id(reply) + _DATA_OF_BYTES, len(reply))

    def _call(
        self,
        _: int,
        is_fresh: bool,
        levels: dict[str, int] | None,
        target: Target | None,
        args: tuple[object, ...],
        keywords: dict[str, object],
        bindings: list[tuple[dict[str, object], str, object]] | None,
    ) -> object:
        if is_fresh and generators.frozen:
            generators.reseed(generators.frozen)
        if levels is not None:
            output.set_levels(levels)
        if bindings:
            for names, name, value in bindings:
                names[name] = value
            if is_fresh:
                generators.reseed(generators.among_globals([value for *_, value in bindings]))
        function, self._named = target or self._target
        result = function(*args, **keywords)
        if type(result) is CoroutineType:
            self._runner = self._runner or __import__("asyncio").Runner()
            return self._runner.run(result)
        return result

    def _set_up(self, _: int, path: list[str], levels: dict[str, int], pickled: bytes) -> object:
        sys.path[:] = path
        output.set_levels(levels)
        init, self._target, is_async, _owner, _classes[:] = loads(pickled, buffers=self._inbox)
        self._named = self._target[1]
        if is_async:
            __import__("asyncio")
        output.restore_handlers({})
        if init is not None and type(result := init()) is CoroutineType:
            __import__("asyncio").run(result)
        return self._seal()

    def _import(self, _: int, names: list[str], has_host_too: bool) -> object:
        handlers = output.handlers()
        for name in names:
            __import__(name)
        if has_host_too:
            output.restore_handlers(handlers)
        return self._seal()

    def _seal(self) -> tuple[list[str], int]:
        """Readies the present state to be a checkpoint, and describes all of its imports."""
        generators.note_new()
        # The collector would write to every page that has an object, in each call that ran it.
        gc.freeze()
        imports.searched.clear()
        change, self._surroundings = self._change(), (set(os.environ.items()), list(sys.path))
        return [name for name in sys.modules if type(name) is str], change

    def _change(self) -> int:
        variables, path = self._surroundings
        return hash((frozenset(os.environ.items() ^ variables), sys.path != path and str(sys.path)))

    def _new_modules(self) -> tuple[list[str], int]:
        names = [name for name in dict.fromkeys(imports.searched) if name in sys.modules]
        imports.searched.clear()
        return names, self._change() if names else 0

    def _failure(self, error: BaseException) -> Encoder:
        encoder = Encoder(self._named, self._kept, is_lenient=True)
        if isinstance(error, CannotCross):
            status, value = error.args
        elif isinstance(error, Exception):
            status, value = wire.RAISED, error
        else:
            code = error.code if isinstance(error, SystemExit) else None
            status, value = wire.ENDED, (*fields.summary(error), code)
        encoder.out.append(status)
        try:
            encoder.value(value, 0)
        except (CannotCross, RecursionError, MemoryError):
            # Its text can cross, if its arguments cannot.
            assert isinstance(error, Exception)
            del encoder.out[1:]
            encoder.exception_as_text(error)
        return encoder


# The host's pickles call these.


def namespace(key: int, initial: dict[str, object]) -> dict[str, object]:
    return _namespaces.setdefault(key, initial)


def globals_of(module: str) -> dict[str, object]:
    __import__(module)
    return vars(sys.modules[module])


def known_class(index: int) -> type:
    return _classes[index]


def unwrapped(module: str, path: list[str]) -> object:
    found = globals_of(module)[path[0]]
    for name in path[1:]:
        if name != wire.PAST_ISOLATE:
            found = getattr(found, name)
        elif type(found) is package.Isolated:
            found = found.__wrapped__
    return found
