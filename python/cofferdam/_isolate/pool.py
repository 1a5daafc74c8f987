"""The instances of an isolated function or an `Executor`, and the course of each call."""

import collections
import concurrent.futures
import contextvars
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from .. import _native
from .._counters import Counters
from .._errors import Error, of_kind
from . import interpreter, named
from .instance import Context, Instance, Saved
from .settings import Settings
from .sources import Sources

_MAX_REFUSALS = 16

_LOST_STATE = "the function was rolled back to how init= left it, and has lost what calls had kept"

_all: "weakref.WeakSet[Pool]" = weakref.WeakSet()


class Job:
    """Lets another thread stop one call, before it starts or while it runs."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._is_cancelled = False
        self._native: _native.Instance | None = None

    def cancel(self) -> None:
        with self._lock:
            self._is_cancelled = True
            if self._native:
                self._native.cancel()

    def run_on(self, native: _native.Instance | None) -> None:
        with self._lock:
            if self._native:
                self._native.resume()
            self._native = native
            if native and self._is_cancelled:
                native.cancel()


class _Permit:
    """The right to run one call, and the instance that comes with it, once one has been made."""

    __slots__ = "calls", "instance", "rollbacks", "seconds", "thread"

    def __init__(self) -> None:
        self.instance: Instance | None = None
        self.thread: int | None = None
        self.calls, self.rollbacks, self.seconds = 0, 0, 0.0


class Pool:
    """`function` is None if each call brings its own. `owner` is the class of a method."""

    def __init__(
        self, settings: Settings, function: Callable[..., object] | None, owner: type | None
    ) -> None:
        self._settings, self._function, self._owner = settings, function, owner
        self._started: tuple[interpreter.Interpreter, Context] | None = None
        # What new instances are cloned from, if the engine can.
        self._saved: Saved | None = None
        self._types: weakref.WeakKeyDictionary[Any, named.Types] = weakref.WeakKeyDictionary()
        self._refusals: list[str] = []
        self._refusal_count = 0
        self._failures: collections.Counter[str] = collections.Counter()
        self._permits: list[_Permit] = []
        self._idle: list[_Permit] = []
        self._forget_threads()
        _all.add(self)

    def _forget_threads(self) -> None:
        self._lock, self._setting_up = threading.RLock(), threading.RLock()
        self._rolling_back = threading.Lock()
        self._waiters: collections.deque[queue.SimpleQueue[_Permit]] = collections.deque()
        self._threads: concurrent.futures.ThreadPoolExecutor | None = None
        for permit in self._permits:
            if permit not in self._idle and permit.thread != threading.get_ident():
                permit.instance = permit.thread = None
                self._idle.insert(0, permit)
            elif permit.instance:
                permit.instance.is_fresh = True

    def threads(self) -> concurrent.futures.ThreadPoolExecutor:
        """The threads that make calls for callers that must not block."""
        with self._lock:
            if self._threads is None:
                count = self._settings.instances
                self._threads = concurrent.futures.ThreadPoolExecutor(count, "cofferdam-call")
            return self._threads

    def call(
        self,
        args: tuple[Any, ...],
        keywords: dict[str, Any],
        job: Job | None = None,
        function: Callable[..., object] | None = None,
    ) -> Any:
        permit = self._acquire()
        try:
            instance = permit.instance
            if instance is None or job or not self._is_ready(instance):
                instance = self._ready(permit, job)
            target = None if function is None else (function, self._types_of(function))
            while (message := instance.pack(target, args, keywords)) is None:
                instance = self._ready(permit, job)
            types = target[1] if target else instance.saved.types
            permit.calls += 1
            start = time.perf_counter()
            try:
                has_raised, outcome = instance.exchange(message, types)
            except BaseException as error:
                with self._lock:
                    self._failures[error.kind if isinstance(error, Error) else "cancelled"] += 1
                if instance.calls and isinstance(error, Error):
                    error.lost_state = True
                    error.add_note(_LOST_STATE)
                self._roll_back(permit)
                raise
            finally:
                permit.seconds += time.perf_counter() - start
            instance.calls += 1
            if not self._settings.is_persistent or instance.calls == self._settings.max_calls:
                self._roll_back(permit)
        finally:
            if job:
                job.run_on(None)
            self._release(permit)
        if has_raised:
            raise outcome
        return outcome

    async def call_async(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        import asyncio

        # A future of asyncio's would never finish with a `StopIteration`, and copies some others.
        def call() -> tuple[Any, Exception | None]:
            try:
                return self.call(args, keywords, job), None
            except Exception as error:
                return None, error

        job, run = Job(), contextvars.copy_context().run
        try:
            result, error = await asyncio.wrap_future(self.threads().submit(run, call))
        except BaseException:
            job.cancel()
            raise
        if error is not None:
            raise error
        return result

    def _acquire(self) -> _Permit:
        me = threading.get_ident()
        with self._lock:
            if not self._idle and len(self._permits) < self._settings.instances:
                self._permits.append(_Permit())
                self._idle.append(self._permits[-1])
            if self._idle:
                permit = self._idle.pop()
                permit.thread = me
                return permit
            if all(permit.thread == me for permit in self._permits):
                message = "a handler has called the function during its own call: raise instances="
                raise of_kind("deadlock", message)
            turn: queue.SimpleQueue[_Permit] = queue.SimpleQueue()
            self._waiters.append(turn)
        try:
            permit = turn.get()
        except BaseException:
            with self._lock:
                if turn in self._waiters:
                    self._waiters.remove(turn)
                elif not turn.empty():
                    self._release(turn.get())
            raise
        permit.thread = me
        return permit

    def _release(self, permit: _Permit) -> None:
        """The thread that has waited longest goes next."""
        with self._lock:
            permit.thread = None
            if self._waiters:
                self._waiters.popleft().put(permit)
            else:
                self._idle.append(permit)

    def _is_ready(self, instance: Instance) -> bool:
        if self._settings.is_persistent:
            return not instance.needed_modules
        is_current = self._saved is None or self._saved is instance.saved
        return is_current and not (
            instance.is_used or instance.new_modules or instance.needed_modules
        )

    def _ready(self, permit: _Permit, job: Job | None) -> Instance:
        """The permit's instance, which is made or brought up to date first."""
        if (instance := permit.instance) and self._is_ready(instance):
            if job:
                job.run_on(instance.native)
            return instance
        permit.instance = None
        if instance and instance.is_used:
            # Ctrl-C has come between a call and its rollback.
            instance = None
        with self._setting_up:
            if instance is None or (self._saved and self._saved is not instance.saved):
                new_modules, instance = instance.new_modules if instance else None, self._make(job)
                instance.new_modules = new_modules
            if job:
                job.run_on(instance.native)
            instance.import_modules()
            if self._start()[0].can_clone:
                self._saved = instance.saved
        permit.instance = instance
        return instance

    def _start(self) -> tuple[interpreter.Interpreter, Context]:
        with self._setting_up:
            if self._started is None:
                options = self._settings.options
                timeout, is_quiet, max_reply = _native.limits(options, self._settings.max_reply)
                python = interpreter.for_options(options, is_quiet)
                context = Context(Sources(python.installed), timeout, is_quiet, max_reply, {})
                self._started = python, context
            return self._started

    def _make(self, job: Job | None) -> Instance:
        python, context = self._start()
        reloads, settings = python.image.reloads, self._settings
        if self._saved and self._saved.reloads == reloads:
            instance = Instance(self._saved.checkpoint.spawn(), context)
            instance.adopt(self._saved)
            return instance
        instance = Instance(python.spawn(), context)
        if job:
            job.run_on(instance.native)
        types = named.allowed(self._function, settings.types, self._owner)
        path = interpreter.search_path()
        try:
            instance.set_up(self._function, settings.init, types, self._owner, path, reloads)
        except Exception as error:
            error.add_note("This came of setting the domain up: of an import, or of init=.")
            raise
        # A persistent function's first instance goes on from any seed that it was given.
        instance.is_fresh = not settings.is_persistent or any(it.calls for it in self._permits)
        return instance

    def _types_of(self, function: Callable[..., object]) -> named.Types:
        try:
            return self._types[function]
        except KeyError:
            return self._types.setdefault(
                function, named.allowed(function, self._settings.types, None)
            )
        except TypeError:
            return named.allowed(function, self._settings.types, None)

    def _roll_back(self, permit: _Permit) -> None:
        """If that fails, as after a fault budget's reload, the next call makes another instance."""
        instance, permit.instance = permit.instance, None
        permit.rollbacks += 1
        try:
            refusals = instance.roll_back() if instance else []
        except Error:
            return
        permit.instance = instance
        if refusals:
            with self._lock:
                self._refusals = _latest(self._refusals, refusals)
                self._refusal_count += len(refusals)

    def drop_idle(self) -> None:
        """Frees all that a later call could make again."""
        with self._lock:
            self._saved = None
            for permit in self._idle:
                permit.instance = None

    def prepare(self) -> None:
        permit = self._acquire()
        try:
            self._ready(permit, None)
        finally:
            self._release(permit)
        self._start()[0].image.prepare()

    def rollback(self) -> None:
        """Rolls back each instance, once its call has ended."""
        held: list[_Permit] = []
        with self._rolling_back:
            try:
                while len(held) < len(self._permits):
                    held.append(self._acquire())
                    if held[-1].instance:
                        self._roll_back(held[-1])
            finally:
                for permit in held:
                    self._release(permit)

    def refusals(self) -> list[str]:
        return _latest(self._refusals, self._refusals_since_rollback())

    def _refusals_since_rollback(self) -> list[str]:
        with self._lock:
            idle = filter(None, (permit.instance for permit in self._idle))
            return [refusal for instance in idle for refusal in instance.native.refusals()]

    def counters(self) -> Counters:
        with self._lock:
            instances = list(filter(None, (permit.instance for permit in self._permits)))
            return Counters(
                calls=sum(permit.calls for permit in self._permits),
                faults=self._failures.total(),
                failures=dict(self._failures),
                rollbacks=sum(permit.rollbacks for permit in self._permits),
                reloads=self._started[0].image.reloads if self._started else 0,
                refusals=self._refusal_count + len(self._refusals_since_rollback()),
                seconds=sum(permit.seconds for permit in self._permits),
                domains=len(instances),
                memory=sum(instance.native.memory for instance in instances),
            )

    @property
    def engine(self) -> str:
        return self._start()[0].image.engine


def _latest(older: list[str], newer: list[str]) -> list[str]:
    return [*(it for it in older if it not in newer), *dict.fromkeys(newer)][-_MAX_REFUSALS:]


def _after_fork() -> None:
    for pool in list(_all):
        pool._forget_threads()


os.register_at_fork(after_in_child=_after_fork)
