"""A library's function, with the attributes that ctypes gives one."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

from . import _native
from ._errors import Unsupported
from ._layout import CData


class Function(_native.Function):
    """Made by looking a name up in a `CDLL`."""

    __module__ = "cofferdam"
    __name__ = "function pointer"

    _argtypes: Sequence[Any] | None = None
    _restype: Any = ctypes.c_int
    _errcheck: Callable[..., Any] | None = None
    _library: Any = None
    _lost_because: str | None = None
    _uses_errno = False

    def _declare(self, **attributes: object) -> None:
        vars(self).update(attributes, _lost_because=None)
        self._forget_signature()

    @property
    def argtypes(self) -> Sequence[Any] | None:
        return self._argtypes

    @argtypes.setter
    def argtypes(self, argtypes: Sequence[Any] | None) -> None:
        for number, argtype in enumerate(argtypes or (), 1):
            if not hasattr(argtype, "from_param"):
                raise TypeError(f"item {number} in _argtypes_ has no from_param method")
        self._declare(_argtypes=argtypes)

    @argtypes.deleter
    def argtypes(self) -> None:
        self._declare(_argtypes=None)

    @property
    def restype(self) -> Any:
        return self._restype

    @restype.setter
    def restype(self, restype: Any) -> None:
        if restype is not None and not callable(restype):
            raise TypeError("restype must be a type, a callable, or None")
        self._declare(_restype=restype)

    @restype.deleter
    def restype(self) -> None:
        self._declare(_restype=ctypes.c_int)

    @property
    def errcheck(self) -> Callable[..., Any] | None:
        return self._errcheck

    @errcheck.setter
    def errcheck(self, errcheck: Callable[..., Any]) -> None:
        if not callable(errcheck):
            raise TypeError("the errcheck attribute must be callable")
        self._declare(_errcheck=errcheck)

    @errcheck.deleter
    def errcheck(self) -> None:
        self._declare(_errcheck=None)

    @property
    def _as_parameter_(self) -> ctypes.c_void_p:
        return ctypes.c_void_p(self._handle())

    def _prepare(self) -> _native.Signature:
        if self._lost_because:
            raise Unsupported(
                f"the declaration of {self.__name__} could not be pickled ({self._lost_because}): "
                "set its argtypes and restype again in this process"
            )
        restype, check = self._restype, getattr(self._restype, "_check_retval_", None)
        if restype is not None and not (isinstance(restype, type) and issubclass(restype, CData)):
            restype, check = ctypes.c_int, restype
        argtypes = list(self._argtypes or ())
        return _native.Signature(argtypes, restype, check, self._errcheck, self._uses_errno)

    def __reduce__(self) -> tuple[Any, ...]:
        if vars(self._library or self).get(self.__name__) is not self:
            raise Unsupported("only a function that is an attribute of a CDLL can be pickled")
        return getattr, (self._library, self.__name__)

    def __repr__(self) -> str:
        return f"<cofferdam.Function {self.__name__!r}>"
