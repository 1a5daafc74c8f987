"""One domain of a pool: setting it up, and each exchange with it."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import _native
from .._errors import Error, Timeout, of_kind
from . import exceptions, frames, named, relay, reply, request, wire
from .sources import Sources
from .untrusted import expect, line, paragraph

# Setting up may take this long, even if calls get less.
_MIN_TIME_TO_SET_UP = 30.0

# How often a checkpoint takes in the imports of a call, and how many.
_MAX_IMPORT_ROUNDS, _MAX_IMPORT_ATTEMPTS, _MAX_NEW_MODULES = 64, 24, 4096

# A refusal names the one file, and `tempfile` picks another each time.
_TEMPORARY_FILES = 'For temporary files, give it a directory: write=DIR, env={"TMPDIR": DIR}.'

# A limit that was chosen for small results does not hold exceptions, or our own replies.
_ROOM_FOR_OTHER_REPLIES = 16 << 20


class Imports(NamedTuple):
    modules: list[str]
    # A hash of how the environment and the path have changed meanwhile, or None if the host has
    # chosen the modules. If importing alone does not give the same, the call has set the scene for
    # them, and so each call must import them itself.
    change: int | None


@dataclasses.dataclass(frozen=True)
class Context:
    """What all of a pool's instances share."""

    sources: Sources
    timeout: float | None
    is_quiet: bool
    max_reply: int
    # For `warnings`, which shows each only once.
    registry: dict[Any, Any]


@dataclasses.dataclass(frozen=True)
class Saved:
    """A checkpoint, and what the host knows that it holds."""

    checkpoint: _native.Checkpoint
    reloads: int
    types: named.Types
    bindings: request.Bindings
    classes: dict[type, int]
    homes: set[str]
    levels: dict[str, int]
    # The modules that it has imported, or has failed to, and the rounds of that since the set-up.
    tried: frozenset[str]
    rounds: int = 0


class Instance:
    """After any error from these methods, it must be rolled back or dropped."""

    saved: Saved

    def __init__(self, native: _native.Instance, context: Context) -> None:
        self.native, self._context = native, context
        self._relay = relay.Relay(
            context.sources, context.timeout, context.registry, context.is_quiet
        )
        native.configure(context.timeout, self._relay)
        # Its generators are those of the checkpoint, which other calls have used or will.
        self.is_fresh = True
        # It may have seen a caller's data since the checkpoint.
        self.is_used = False
        self.calls = 0
        # What the last call has imported, and what the next one must.
        self.new_modules: Imports | None = None
        self.needed_modules: list[str] = []

    def adopt(self, saved: Saved) -> None:
        self.saved, self._bindings, self._levels = saved, saved.bindings, saved.levels

    def roll_back(self) -> list[str]:
        refusals = self.native.rollback()
        self.adopt(self.saved)
        self.is_fresh, self.is_used, self.calls = True, False, 0
        return refusals

    def set_up(
        self,
        function: Callable[..., object] | None,
        init: Callable[[], object] | None,
        types: named.Types,
        owner: type | None,
        path: list[str],
        reloads: int,
    ) -> None:
        """Imports the function, runs `init`, and takes the first checkpoint."""
        homes, levels = request.homes_of(function, init), relay.levels()
        pickler = request.Pickler(self._context.sources, {}, {}, homes)
        is_async = inspect.iscoroutinefunction(function)
        target = function, _indexed(types)
        pickled, buffers = pickler.dumps((init, target, is_async, owner, pickler.classes))
        self.native.admit([*path, *pickler.files])
        # The guest needs its path before it can unpickle the rest.
        message = request.plain((wire.SET_UP, path, levels, pickled))[0], buffers
        modules = frozenset(self._prepare(message, self._context.timeout, types, True).modules)
        classes, checkpoint = _indexed(tuple(pickler.classes)), self.native.checkpoint()
        bindings = pickler.bindings
        self.adopt(Saved(checkpoint, reloads, types, bindings, classes, homes, levels, modules))

    def import_modules(self) -> None:
        """Makes the last call's imports and the next one's in the checkpoint, so calls need not.

        The guest is unused, so the new checkpoint has seen no caller's data.
        """
        new, needed = self.new_modules, self.needed_modules
        self.new_modules, self.needed_modules = None, []
        if new:
            self._import_round(*new)
        self._import_round(needed, None)

    def _import_round(self, names: list[str], change: int | None) -> None:
        tried, rounds = self.saved.tried, self.saved.rounds
        if not (names := [it for it in names if it not in tried]) or rounds >= _MAX_IMPORT_ROUNDS:
            return
        self.adopt(dataclasses.replace(self.saved, tried=tried.union(names), rounds=rounds + 1))
        # Halving sets apart a module that fails. Each call then imports that one itself.
        batches = [names]
        for _ in range(_MAX_IMPORT_ATTEMPTS):
            if batches and not self._import(batch := batches.pop(), change) and len(batch) > 1:
                batches += batch[len(batch) // 2 :], batch[: len(batch) // 2]

    def _import(self, names: list[str], change: int | None) -> bool:
        """False if fewer of these might succeed."""
        self._relay.is_muted = True
        try:
            message = request.plain((wire.IMPORT, names, is_trusted := change is None))
            done = self._prepare(message, self._context.timeout or 0, (), is_trusted)
            if not is_trusted and done.change != change:
                self.roll_back()
                return True
            checkpoint, tried = self.native.checkpoint(), self.saved.tried.union(done.modules)
            self.adopt(dataclasses.replace(self.saved, checkpoint=checkpoint, tried=tried))
        except Exception as error:
            self.roll_back()
            if isinstance(error, Error) and error.kind == "cancelled":
                raise
            return isinstance(error, Timeout)
        finally:
            self._relay.is_muted = False
        return True

    def _prepare(
        self, message: request.Request, timeout: float | None, types: named.Types, is_trusted: bool
    ) -> Imports:
        """Returns the modules that the guest now has. `is_trusted` if no guest chose the work."""
        longer = None if timeout is None else max(timeout, _MIN_TIME_TO_SET_UP)
        self.native.configure(longer, self._relay)
        self._relay.is_trusted = is_trusted
        try:
            has_raised, outcome = self.exchange(message, types, _ROOM_FOR_OTHER_REPLIES)
        finally:
            self._relay.is_trusted = False
            self.native.configure(self._context.timeout, self._relay)
            self.new_modules = None
        if has_raised:
            raise outcome
        return _imports(outcome)

    def pack(
        self, target: tuple[object, named.Types] | None, args: Any, keywords: dict[str, Any]
    ) -> request.Request | None:
        """The request for a call, or None if `import_modules` should come first.

        If this fails, the guest has not changed.
        """
        is_plain = target is None and not (self._bindings and request.is_rebound(self._bindings))
        for value in (*args, *keywords.values()) if keywords else args:
            if (cls := type(value)) not in request.ATOMS:
                is_plain = False
            if (cls is bytes or cls is bytearray) and len(value) >= wire.FAR:
                args, keywords = request.with_buffers_apart(args, keywords)
        levels = relay.levels()
        head = wire.CALL, self.is_fresh, None if levels is self._levels else levels
        if is_plain:
            message = request.plain((*head, None, args, keywords, None))
        else:
            saved = self.saved
            pickler = request.Pickler(
                self._context.sources, self._bindings, saved.classes, saved.homes
            )
            pickler.rebind()
            job = target and (target[0], _indexed(target[1]))
            message = pickler.dumps((*head, job, args, keywords, pickler.assignments))
            if not self.is_used and saved.rounds < _MAX_IMPORT_ROUNDS:
                self.needed_modules = sorted(pickler.modules - saved.tried)
                if self.needed_modules:
                    return None
            if pickler.files:
                self.native.admit(list(pickler.files))
            if pickler.bindings:
                self._bindings = self._bindings | pickler.bindings
        self.is_fresh, self.is_used, self._levels = False, True, levels
        return message

    def exchange(
        self, message: request.Request, types: named.Types, limit: int | None = None
    ) -> tuple[bool, Any]:
        """Whether the guest has raised, and its result or exception."""
        pickled, buffers = message
        if len(pickled) > wire.MAILBOX_BYTES:
            pickled, buffers = wire.IN_BUFFER, [*buffers, memoryview(pickled)]
        context, native = self._context, self.native
        limit = limit or context.max_reply
        self._relay.spent = 0
        try:
            data = native.exchange(pickled, buffers, limit + _ROOM_FOR_OTHER_REPLIES)
        except Error as error:
            self._add_python_frames(error)
            if any(it.startswith("writing /tmp/") for it in error.missing_grants):
                error.add_note(_TEMPORARY_FILES)
            raise
        if data is None:
            raise reply.too_large(limit)
        if (status := data[0] if data else None) != wire.RETURNED:
            limit = max(limit, _ROOM_FOR_OTHER_REPLIES)
        decoder = reply.Decoder(
            data, 1, limit, context.timeout, context.sources, types, native.read
        )
        value = decoder.next()
        if decoder.at < len(data):
            decoder.room = decoder.limit = _MAX_NEW_MODULES << 9
            self.new_modules = imports if (imports := _imports(decoder.next())).modules else None
        if status == wire.RETURNED:
            return False, value
        try:
            return True, self._exception(status, value)
        except Error:
            raise
        except (TypeError, ValueError) as error:
            raise reply.bad(error) from None

    def _exception(self, status: int | None, value: Any) -> Exception:
        """Raises those that call for a rollback, and returns the others."""
        if status == wire.UNSUPPORTED:
            return of_kind("unsupported", line(value))
        if status == wire.TOO_LARGE:
            return of_kind("invalid_input", line(value))
        if status == wire.ENDED:
            name, text, chain, code = expect(tuple, value)
            message = f"the function raised {line(name)}: {paragraph(text)}"
            error = of_kind(
                "exited" if name == "SystemExit" else "failed", message.removesuffix(": ")
            )
            if name == "SystemExit":
                error.status = code if type(code) is int else int(code is not None)
            cause: BaseException | None = exceptions.traceback(self._context.sources, chain)
        elif status != wire.RAISED or not issubclass(type(value), Exception):
            raise ValueError("it is neither a result nor an exception")
        elif type(value) is MemoryError and (not value.args or self._is_starved()):
            error = of_kind("out_of_memory", "the function ran out of memory: raise memory=")
            error.refusals, cause = self.native.refusals(), value.__cause__
        else:
            exception: Exception = value
            return exception
        error.report = f"{error}{cause}"
        raise error from cause

    def _is_starved(self) -> bool:
        return any("memory=" in it or "addresses" in it for it in self.native.refusals())

    def _add_python_frames(self, error: Error) -> None:
        if error.kind in ("cancelled", "refused") or not error.backtrace:
            return
        if found := frames.of_failed_call(self.native):
            file, position, function = found[-1]
            error.args = (f"{error}, at line {position} of {line(file)}, in {line(function)}",)
            shown = exceptions.format_frames(self._context.sources, found)
            error.report = f"{shown}{error.report}"
        error.__cause__ = exceptions.GuestTraceback(f"\n{error.report}")


def _indexed(types: named.Types) -> dict[type, int]:
    return {cls: index for index, cls in enumerate(types)}


def _imports(value: Any) -> Imports:
    """Those of a guest's names that may be imported for it. A `__main__` would run a program."""
    names, change = value if type(value) is tuple and len(value) == 2 else (None, None)
    if type(names) is not list or type(change) is not int or {*map(type, names)} - {str}:
        raise reply.bad("it has more after its value")
    parts = ((name, name.split(".")) for name in names[:_MAX_NEW_MODULES] if len(name) < 256)
    names = [name for name, it in parts if "__main__" not in it and all(map(str.isidentifier, it))]
    return Imports(names, change)
