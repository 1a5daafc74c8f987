"""Pickling for a guest. What it cannot import goes by value, through `cloudpickle`.

Functions that came by value share their globals in the guest, as they do in the host. Each global
is sent once, and again if the host binds it anew. So a later function does not undo what `init` or
an earlier call has assigned.
"""

import functools
import io
import marshal
import pickle
import random
import sys
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from .._errors import Unsupported
from . import wire
from .function import Isolated
from .guest import package, serve
from .sources import Sources

# The host's globals and the value that was sent, by the id of those globals and the name.
Bindings = dict[tuple[int, str], tuple[dict[str, Any], object]]

Request = tuple[bytes, list[memoryview]]

ATOMS = frozenset({bool, bytes, float, int, str, type(None)})

# What leads from a decorator to the function that it wraps.
STEPS = wire.PAST_ISOLATE, "__func__", "__wrapped__"
_MAX_WRAPPERS = 16


class _Call:
    """Unpickles as the result of a call in the guest."""

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self._reduced = function, args

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self._reduced


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles one request, for a guest that has `known` bindings and `classes` already.

    Functions of the modules in `homes` get the real globals, even if they go by value.
    """

    def __init__(
        self, sources: Sources, known: Bindings, classes: dict[type, int], homes: set[str]
    ) -> None:
        self._file = io.BytesIO()
        self._buffers: list[memoryview] = []
        super().__init__(self._file, 5, buffer_callback=_keeper(self._buffers))
        self._sources, self._known, self._classes, self._homes = sources, known, classes, homes
        # What this request sends by value. The lists may end the request itself.
        self.bindings: Bindings = {}
        self.assignments: list[tuple[_Call, str, object]] = []
        self.classes: list[type] = []
        self.files: set[str] = set()
        # What the guest must import to unpickle it.
        self.modules: set[str] = set()

    def rebind(self) -> None:
        """Adds the globals that the host has bound anew."""
        for (_, name), (names, value) in self._known.items():
            if names.get(name, value) is not value:
                self._bind(names, name)

    def dumps(self, value: object) -> Request:
        try:
            self.dump(value)
        except (pickle.PicklingError, TypeError) as error:
            raise Unsupported(
                f"{error}: arguments must pickle, and so must the globals that a lambda, a nested "
                "function or a function of __main__ uses. Make such an object in init= instead"
            ) from error
        return self._file.getvalue(), self._buffers

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if cls is Isolated:
            return package.Isolated, (value.__wrapped__,)
        if value is vars(random)["_inst"]:
            return serve.unwrapped, ("random", ["_inst"])
        if cls is FunctionType:
            return self._function(value)
        if cls is CodeType:
            # The guest is the same CPython. Some versions of `cloudpickle` drop the file's name.
            return marshal.loads, (marshal.dumps(value),)
        is_class = issubclass(cls, type)
        if is_class and value in self._classes:
            return serve.known_class, (self._classes[value],)
        reduced = super().reducer_override(value)
        if is_class and reduced is not NotImplemented:
            self.classes.append(value)
            if len(reduced) > 2:
                # Replies know an exception or a warning by this name, which would be lost.
                reduced[2][0]["__qualname__"] = value.__qualname__
        elif is_class:
            self._need(value.__module__)
        elif cls is type(sys):
            self._need(value.__name__)
        elif isinstance(module := getattr(value, "__module__", None), str):
            self._sources.allow_module(module)
        return reduced

    def _need(self, module: str) -> None:
        self._sources.allow_module(module)
        self.modules.add(module)

    def _function(self, function: FunctionType) -> Any:
        if path := path_to(function):
            self._need(function.__module__)
            is_wrapped = path[-1] in STEPS
            return (serve.unwrapped, (function.__module__, path)) if is_wrapped else NotImplemented
        reduced = super().reducer_override(function)
        if reduced is NotImplemented:
            self._need(function.__module__)
            return reduced
        make, (code, _, *others), (_, slots), *_ = reduced
        names, used = function.__globals__, slots["__globals__"]
        self._sources.allow_code(code, names.get("__package__") or "")
        self.files.add(code.co_filename)
        if (home := names.get("__name__")) in self._homes and names is vars(sys.modules[home]):
            used.clear()
            return make, (code, _Call(serve.globals_of, home), *others), *reduced[2:]
        for name, value in list(used.items()):
            known = self._known.get((id(names), name))
            if known and known[1] is value:
                del used[name]
            else:
                self._bind(names, name)
        return make, (code, _namespace(names), *others), *reduced[2:]

    def _bind(self, names: dict[str, Any], name: str) -> None:
        if (id(names), name) not in self.bindings:
            self.bindings[id(names), name] = names, names[name]
            self.assignments.append((_namespace(names), name, names[name]))


def _namespace(names: dict[str, Any]) -> _Call:
    initial = {it: names[it] for it in ("__name__", "__package__", "__file__") if it in names}
    return _Call(serve.namespace, id(names), initial)


def path_to(function: Any) -> list[str] | None:
    """The attributes that lead from an importable module to the function, past its decorators."""
    module = getattr(function, "__module__", None)
    found: Any = sys.modules.get(module or "")
    if module == "__main__" or not getattr(found, "__file__", None):
        return None
    path: list[str] = getattr(function, "__qualname__", "<").split(".")
    for name in path:
        found = getattr(found, name, None)
    for _ in range(_MAX_WRAPPERS):
        if found is function or found is None:
            break
        step = "__func__" if hasattr(found, "__func__") else "__wrapped__"
        path.append(wire.PAST_ISOLATE if type(found) is Isolated else step)
        found = getattr(found, step, None)
    return path if found is function else None


def plain(request: tuple[object, ...]) -> Request:
    """Pickles a request that has nothing to send by value."""
    buffers: list[memoryview] = []
    return pickle.dumps(request, 5, buffer_callback=_keeper(buffers)), buffers


def _keeper(buffers: list[memoryview]) -> Callable[[pickle.PickleBuffer], bool]:
    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes < wire.FAR:
            return True
        buffers.append(raw)
        return False

    return is_in_band


def with_buffers_apart(
    args: tuple[object, ...], keywords: dict[str, object]
) -> tuple[tuple[object, ...], dict[str, object]]:
    """Has large buffers cross apart from the pickle. The guest gets them as the same types."""

    def apart(value: object) -> object:
        if (type(value) is bytes or type(value) is bytearray) and len(value) >= wire.FAR:
            return pickle.PickleBuffer(value)
        return value

    return tuple(map(apart, args)), {name: apart(value) for name, value in keywords.items()}


def is_rebound(bindings: Bindings) -> bool:
    return any(names.get(key[1], value) is not value for key, (names, value) in bindings.items())


def homes_of(*functions: object) -> set[str]:
    """The modules that a guest imports these from, and in which they keep their state."""
    homes = set()
    for function in functions:
        while isinstance(function, functools.partial):
            function = function.func
        if path_to(function := getattr(function, "__func__", function)):
            homes.add(function.__module__)
    return homes
