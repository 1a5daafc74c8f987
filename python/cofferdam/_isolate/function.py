"""`isolate`, and the function that it returns."""

import functools
import inspect
import os
import pickle
import threading
from collections.abc import Callable, Iterable
from types import MethodType
from typing import TYPE_CHECKING, Any, TypeVar, Unpack, overload

from .._errors import InvalidInput
from .._options import Given, checked
from . import named
from .settings import Settings, count

if TYPE_CHECKING:
    from .pool import Pool

F = TypeVar("F", bound=Callable[..., Any])

# With these, `inspect` takes an object for a function, and sees whether it is `async`.
_LIKE_A_FUNCTION = "__code__", "__defaults__", "__kwdefaults__"

# The functions that were unpickled last. A worker gets the same one with each task.
_MAX_UNPICKLED = 16
_unpickled: dict[tuple[str, bytes], "Isolated"] = {}

# The functions that this thread is pickling or unpickling, which may refer to themselves.
_in_progress = threading.local()


class Keywords(Given, total=False):
    init: Callable[[], object] | None
    types: type | Iterable[type] | None
    persistent: bool
    instances: int | None
    max_reply: int | str | None


@overload
def isolate(function: F, /, **options: Unpack[Keywords]) -> F: ...
@overload
def isolate(function: None = None, /, **options: Unpack[Keywords]) -> Callable[[F], F]: ...
def isolate(function: Any = None, /, **options: Any) -> Any:
    """Has a function run in a domain, with its extension modules, in a second copy of Python.

    A call that crashes, hangs or runs out of memory raises a `cofferdam.Error`. Arguments are
    pickled. Results are plain data, NumPy arrays, and the types that are annotated or named.

    Args:
        timeout, memory, read, write, hide, presets, discard_output, env, engine, policy,
        max_processes, cpus, check_return_addresses, core_directory: As for `CDLL`.
        init: Runs once in the domain. Each call starts from the state that it leaves.
        types: More classes that a result may hold, and exceptions that cross as themselves.
        persistent: Keeps state between calls. By default no call sees anything of another.
        instances: The most calls that run at once. By default 1 if it is persistent, and otherwise
            4 more than there are CPUs, up to 32.
        max_reply: The most memory that a result may take. By default `memory`, or else 1 GiB.
    """
    is_persistent = bool(options.pop("persistent", False))
    usual = 1 if is_persistent else min(32, len(os.sched_getaffinity(0)) + 4)
    settings = Settings(
        init=options.pop("init", None),
        types=named.checked(options.pop("types", None)),
        is_persistent=is_persistent,
        instances=count("instances", options.pop("instances", None), usual),
        max_reply=options.pop("max_reply", None),
        options=checked(**options),
    )

    def decorate(function: Any) -> Any:
        if isinstance(function, staticmethod | classmethod):
            return type(function)(decorate(function.__func__))
        if not callable(function):
            raise InvalidInput(f"isolate takes a function, and options by name, not {function!r}")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidInput("a generator cannot be isolated: return a list of its items")
        return Isolated(function, settings)

    return decorate if function is None else decorate(function)


isolate.__module__ = "cofferdam"


class Isolated:
    """A function that runs in a domain. Its first call sets that up."""

    # Slots keep these from decorators that copy `__dict__`.
    __slots__ = "__dict__", "__weakref__", "_is_async", "_owner", "_pools", "_settings", "_token"

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], settings: Settings) -> None:
        functools.update_wrapper(self, function)
        if inspect.isfunction(function):
            vars(self).update((name, getattr(function, name)) for name in _LIKE_A_FUNCTION)
        self._settings, self._token = settings, os.urandom(16).hex()
        self._is_async = inspect.iscoroutinefunction(function)
        self._owner: type | None = None
        self._pools: list[Pool] = []

    def _pool(self) -> "Pool":
        if not self._pools:
            from .pool import Pool

            # If threads race here, all use the first.
            self._pools.append(Pool(self._settings, self.__wrapped__, self._owner))
        return self._pools[0]

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        pool = self._pools[0] if self._pools else self._pool()
        return pool.call_async(args, keywords) if self._is_async else pool.call(args, keywords)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __set_name__(self, owner: type, name: str) -> None:
        self._owner = owner

    def __repr__(self) -> str:
        return f"<cofferdam.isolate of {self.__wrapped__!r}>"

    def __deepcopy__(self, memo: object) -> "Isolated":
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        import cloudpickle

        from .request import STEPS, path_to

        if (path := path_to(self)) and path[-1] not in STEPS:
            return ".".join(path)
        if self._token in vars(_in_progress):
            return _being_unpickled, (self._token,)
        vars(_in_progress)[self._token] = self
        try:
            return _unpickle, (self._token, cloudpickle.dumps((self.__wrapped__, self._settings)))
        finally:
            del vars(_in_progress)[self._token]


def _unpickle(token: str, pickled: bytes) -> Isolated:
    if (function := _unpickled.pop((token, pickled), None)) is None:
        function = vars(_in_progress)[token] = object.__new__(Isolated)
        try:
            Isolated.__init__(function, *pickle.loads(pickled))
        finally:
            del vars(_in_progress)[token]
        function._token = token
    _unpickled[token, pickled] = function
    for old in list(_unpickled)[:-_MAX_UNPICKLED]:
        _unpickled.pop(old, None)
    return function


def _being_unpickled(token: str) -> object:
    return vars(_in_progress)[token]


def pool_of(subject: object, expected: str) -> "Pool":
    """The pool of an `Executor`, or of an isolated function, perhaps bound or decorated again."""
    from .executor import Executor

    found: Any = subject
    if not isinstance(found, Executor) and callable(found):
        found = inspect.unwrap(
            getattr(found, "__func__", found), stop=lambda it: type(it) is Isolated
        )
    if not isinstance(found, Isolated | Executor):
        raise TypeError(f"expected {expected}, not {subject!r}")
    return found._pool()
