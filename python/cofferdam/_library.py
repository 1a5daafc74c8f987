"""`CDLL`, and what can be done to one."""

import ctypes
import dataclasses
import functools
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from . import _declarations, _host, _native, _views
from ._counters import Counters
from ._errors import InvalidInput, MissingSymbol, Unavailable, Unsupported
from ._function import Function
from ._isolate.function import pool_of
from ._layout import USE_ERRNO
from ._options import Options, Path, absolute, checked

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from ._isolate.pool import Pool

    Isolate = Callable[..., object] | Executor

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Recipe(Options):
    """All that it takes to load a library again, from any working directory."""

    name: str
    use_errno: bool
    init: "Callable[[CDLL], object] | None"


class CDLL:
    """A shared library in a domain of its own, used as a `ctypes.CDLL` is.

    A call that crashes, exits or passes its deadline raises a `cofferdam.Error`, and the library is
    rolled back to how it was after loading and `init`, or at `checkpoint(lib)`.

    Args:
        name: A path, or a name that `dlopen` would find.
        mode: Ignored, since no other library sees this one's symbols.
        use_errno: As in ctypes, for `ctypes.get_errno` and `ctypes.set_errno`.
        init: Is given the new `CDLL` to set up. Each rollback returns to the state that it leaves.
        engine: "auto", "translate", "keys" or "process".
        timeout: For each call: seconds, a `timedelta`, or text such as "500ms".
        memory: Bytes, or text such as "256M".
        max_processes: How many processes it may have. With the default of 1 it can start none.
        cpus: How many of its threads run at once. The default is 1.
        read: Files and directories that it may read. It needs no grant for the distribution's own.
        write: Those that it may also create, change and remove.
        hide: Those that read as missing, instead of raising `Refused`.
        presets: Any of "system", "fonts", "dns", "certificates" and "users", to read their files.
        discard_output: Keeps what it prints from Python's standard output and error.
        env: Its environment, besides the time zone and the locale, which follow Python's.
        check_return_addresses: Makes an overwritten return address a `Fault`, under "translate".
        core_directory: Where to write a core file when it crashes or hangs.
        policy: A policy file, which the other options add to.
    """

    # Any public name here would hide a C function.
    __module__ = "cofferdam"

    # Subclasses set these, as they do for ctypes.
    _func_flags_ = 1
    _func_restype_: Any = ctypes.c_int

    def __init__(
        self,
        name: Path,
        mode: int = 0,
        handle: int | None = None,
        use_errno: bool = False,
        use_last_error: bool = False,
        winmode: int | None = None,
        *,
        init: "Callable[[CDLL], object] | None" = None,
        engine: str | None = None,
        timeout: float | str | timedelta | None = None,
        memory: int | str | None = None,
        max_processes: int | None = None,
        cpus: int | None = None,
        read: Path | Iterable[Path] | None = None,
        write: Path | Iterable[Path] | None = None,
        hide: Path | Iterable[Path] | None = None,
        presets: str | Iterable[str] | None = None,
        discard_output: bool = False,
        env: Mapping[str, str] | None = None,
        check_return_addresses: bool = False,
        core_directory: Path | None = None,
        policy: Path | None = None,
    ) -> None:
        if handle is not None:
            raise Unsupported(
                "a library that Python has loaded cannot be confined: give only its name"
            )
        if init is not None and not callable(init):
            raise InvalidInput(f"init={init!r}: give a function, which is called with the CDLL")
        if not name:
            raise InvalidInput(
                'a domain cannot hold Python itself: name a library, such as "libc.so.6"'
            )
        name = os.fsdecode(name)
        options = checked(
            engine=engine,
            timeout=timeout,
            memory=memory,
            max_processes=max_processes,
            cpus=cpus,
            read=read,
            write=write,
            hide=hide,
            presets=presets,
            discard_output=discard_output,
            env=env,
            check_return_addresses=check_return_addresses,
            core_directory=core_directory,
            policy=policy,
        )
        name = absolute(name) if "/" in name else name
        recipe = Recipe(**vars(options), name=name, use_errno=bool(use_errno), init=init)
        self.__setstate__((recipe, {}))

    def __setstate__(self, state: tuple[Recipe, dict[str, bytes | str]]) -> None:
        self._recipe, declarations = state
        self._name = self._recipe.name
        _host.prepare()
        self._sandbox = _native.Sandbox(self._recipe)
        for name, declaration in declarations.items():
            _declarations.restore(getattr(self, name), declaration)
        if self._recipe.init:
            self._sandbox.set_up(functools.partial(_set_up, weakref.ref(self)))

    def __getstate__(self) -> tuple[Recipe, dict[str, bytes | str]]:
        attributes = list(vars(self).items())
        functions = [f for name, f in attributes if isinstance(f, Function) and f.__name__ == name]
        return self._recipe, {f.__name__: _declarations.dump(f) for f in functions}

    def __getattr__(self, name: str) -> Function:
        if (name.startswith("__") and name.endswith("__")) or "_sandbox" not in vars(self):
            raise AttributeError(name)
        if name == "_handle":
            raise Unsupported(
                "the library is not loaded in Python's own address space, so it has no handle: "
                "look a function up as lib.name, and a variable with c_int.in_dll(lib, name)"
            )
        function: Function = vars(self).setdefault(name, self[name])
        return function

    def __getitem__(self, name: str) -> Function:
        try:
            function = Function(self._sandbox, name)
        except MissingSymbol as error:
            error.args = (f"{self._name}: undefined symbol: {name}",)
            raise
        function.__name__, function._library = name, self
        function._restype = self._func_restype_
        function._uses_errno = bool(self._func_flags_ & USE_ERRNO)
        return function

    def __repr__(self) -> str:
        return f"<cofferdam.CDLL {self._name!r}>"


cdll = ctypes.LibraryLoader(CDLL)  # type: ignore[type-var]


def _set_up(reference: "weakref.ref[CDLL]") -> None:
    if (lib := reference()) is None:
        raise Unavailable(
            "the library must be set up again, and its CDLL is gone: keep a reference"
        )
    # An earlier attempt may have stopped halfway.
    lib._sandbox.rollback()
    if lib._recipe.init:
        lib._recipe.init(lib)
    lib._sandbox.checkpoint(is_set_up=True)


def _sandbox(lib: CDLL) -> _native.Sandbox:
    if not isinstance(lib, CDLL):
        raise TypeError(f"expected a cofferdam.CDLL, not {lib!r}")
    return lib._sandbox


def _domains(lib: "CDLL | Isolate") -> "_native.Sandbox | Pool":
    if isinstance(lib, CDLL):
        return lib._sandbox
    return pool_of(lib, "a cofferdam.CDLL, an isolated function or an Executor")


def prepare(lib: "CDLL | Isolate") -> None:
    """Translates a library now, so that first calls need not. Its state stays as it is.

    For an isolated function or an `Executor`, this also starts Python, imports and runs `init`.
    """
    _domains(lib).prepare()


def checkpoint(lib: CDLL) -> None:
    """Makes the library's present state the one that it is rolled back to."""
    _sandbox(lib).checkpoint()


def rollback(lib: "CDLL | Isolate") -> None:
    """Puts the library back as it was at its checkpoint. Pointers from since then go stale."""
    _domains(lib).rollback()


def share(lib: CDLL, buffer: object) -> None:
    """Copies `buffer` in and out around every call and callback, for as long as it lives.

    A buffer that the library keeps needs this only if the library disguises its address, or if it
    is a large argument that callbacks use directly.
    """
    _sandbox(lib).share(buffer)


def grant(lib: CDLL, region: _native.Region, access: Literal["none", "read", "write"]) -> None:
    """Sets the library's rights to a Region. Without this, passing one grants "write"."""
    _sandbox(lib).grant(region, access)


def new(lib: CDLL, ctype: type[T]) -> T:
    """Zeros in the library's own memory, which last until `lib.free(byref(it))` or a rollback."""
    made: Any = ctype
    instance: T = _views.view(_sandbox(lib).allocate(ctypes.sizeof(made)), ctype)
    return instance


def refusals(lib: "CDLL | Isolate") -> list[str]:
    """What the library has lately been refused, with the option that allows each."""
    return _domains(lib).refusals()


def counters(lib: "CDLL | Isolate") -> Counters:
    """The library's calls, failures, rollbacks, refusals, time and memory."""
    return _domains(lib).counters()


def engine(lib: "CDLL | Isolate") -> str:
    """The engine that confines the library."""
    return _domains(lib).engine
