"""The types that a caller names or annotates, and building them from a guest's fields.

An object is allocated by its built-in base, and given its attributes directly. So none of its
class's methods runs: not `__new__`, `__init__`, `__setattr__`, `__setstate__` or a property. Only a
key's `__hash__` and `__eq__` do.
"""

import contextlib
import dataclasses
import enum
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Collection, Iterable
from typing import Any

from .._errors import InvalidInput
from . import wire
from .standard import is_standard
from .untrusted import expect

Types = tuple[type, ...]

_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9
_MISSING = object()

# A flag class keeps each combination that it has seen, for ever.
_MAX_COMBINATIONS, _MAX_FLAG_BITS = 1 << 14, 64


def checked(given: type | Iterable[type] | None) -> Types:
    """The option `types`."""
    classes = (given,) if isinstance(given, type | str) else tuple(given or ())
    for cls in classes:
        if not isinstance(cls, type):
            raise InvalidInput(f"types={given!r}: give classes, such as dataclasses")
        if cls.__module__ != "builtins" and not is_standard(cls) and (why := obstacle(cls)):
            raise InvalidInput(f"a {wire.name_of(cls)} cannot be a result, since {why}")
    return classes


def obstacle(cls: type) -> str | None:
    """Why a guest must not choose the attributes of an instance, if it must not."""
    if hasattr(cls, "__del__"):
        return "its __del__ would act on what the guest chose: return plain data"
    if issubclass(cls, Exception | enum.Enum):
        return None
    for ancestor in cls.__mro__:
        is_native = ancestor.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE or isinstance(
            vars(ancestor).get("__new__"), types.BuiltinFunctionType
        )
        if is_native and ancestor not in (*wire.BASES, typing.Generic):
            return "native code keeps its state: return plain data"
    return None


def allowed(function: Callable[..., object] | None, given: Types, owner: type | None) -> Types:
    """The given types, those in the function's return annotation, and those of their fields."""
    found: dict[type, None] = {}
    seen: dict[int, object] = {}
    nearby = {cls.__name__: cls for cls in (*given, *filter(None, [owner]))}
    pending: list[Any] = list(given)
    while isinstance(function, functools.partial):
        function = function.func
    if function is not None:
        function = inspect.unwrap(function)
        plain = function if inspect.isroutine(function) else type(function).__call__
        with contextlib.suppress(TypeError, ValueError):
            nearby |= inspect.getclosurevars(plain).nonlocals
        hint = _annotations(plain).get("return")
        pending.append(_resolved(hint, getattr(plain, "__globals__", {}), nearby))
    while pending:
        if id(hint := pending.pop()) in seen:
            continue
        seen[id(hint)] = hint
        origin, args = typing.get_origin(hint), typing.get_args(hint)
        if hint is typing.Self:
            pending.append(owner)
        elif origin is typing.Literal:
            pending += map(type, args)
        elif origin is not None:
            if origin not in (type, typing.ClassVar, Callable):
                pending += origin, *args
        elif isinstance(hint, type):
            if hint.__module__ in ("builtins", "typing", "collections.abc") or is_standard(hint):
                continue
            if not obstacle(hint):
                found[hint] = None
                pending += _field_hints(hint, nearby)
        elif type(hint).__module__ in ("typing", "typing_extensions"):
            # An alias, a NewType or a TypeVar.
            pending += (
                getattr(hint, it, None) for it in ("__value__", "__supertype__", "__bound__")
            )
    return tuple(cls for cls in found if not typing.is_typeddict(cls))


def _annotations(owner: object) -> dict[str, object]:
    if sys.version_info >= (3, 14):
        import annotationlib

        with contextlib.suppress(TypeError):
            return annotationlib.get_annotations(owner, format=annotationlib.Format.FORWARDREF)
    return dict(getattr(owner, "__annotations__", {}))


def _field_hints(cls: type, nearby: dict[str, Any]) -> list[object]:
    hints = []
    for ancestor in cls.__mro__:
        if ancestor is cls or not ancestor.__module__.startswith(("builtins", "typing", "enum")):
            names = getattr(sys.modules.get(ancestor.__module__), "__dict__", {})
            inner = {name: it for name, it in vars(ancestor).items() if isinstance(it, type)}
            local = {**nearby, **inner, ancestor.__name__: ancestor}
            hints += [_resolved(hint, names, local) for hint in _annotations(ancestor).values()]
    return hints


def _resolved(hint: object, names: dict[str, Any], local: dict[str, Any]) -> object:
    """None if a name in the hint exists only for type checkers. A result will then name the fix."""
    holder = types.SimpleNamespace(__annotations__={"it": hint})
    try:
        return typing.get_type_hints(holder, names, local)["it"]
    except Exception:
        return None


def build(allowed: Types, index: object, core: Any, attributes: object) -> object:
    if not 0 <= (position := expect(int, index)) < len(allowed):
        raise ValueError("a type is not one of the caller's")
    cls: Any = allowed[position]
    if issubclass(cls, enum.Flag):
        return _flag(cls, expect(int, core))
    if issubclass(cls, enum.Enum):
        return cls.__members__[expect(str, core)]
    base: Any = next(base for base in wire.BASES if issubclass(cls, base))
    if base is object:
        instance = object.__new__(cls)
    else:
        instance = base.__new__(cls, expect(base, core))
        if base in (list, dict, set):
            base.__init__(instance, core)
        elif base is tuple and len(core) != len(getattr(cls, "_fields", core)):
            raise ValueError(f"a {cls.__name__} has the wrong number of fields")
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else None
    given: dict[str, object] = expect(dict, attributes)
    if fields and any(field.init and field.name not in given for field in fields):
        raise ValueError(f"a {cls.__name__} lacks a field")
    set_attributes(instance, given, None if fields is None else {it.name for it in fields})
    return instance


def _flag(cls: Any, bits: int) -> object:
    known = cls._value2member_map_
    if (flag := known.get(bits)) is not None:
        return flag
    if bits < 0 or bits.bit_length() > max(_MAX_FLAG_BITS, cls._flag_mask_.bit_length()):
        raise ValueError(f"a {cls.__name__} is out of range")
    flag = vars(enum.Flag)["_missing_"].__func__(cls, bits)
    # One that is an `int` equals its copies. Others are compared by identity.
    if len(known) > _MAX_COMBINATIONS and isinstance(flag, int):
        known.pop(bits, None)
    return flag


def set_attributes(
    instance: object, attributes: dict[str, object], fields: Collection[str] | None = None
) -> None:
    """Refuses a name that would hide a method. Given `fields`, it may hide nothing else."""
    cls = type(instance)
    for name, value in attributes.items():
        expect(str, name)
        owner = next((it for it in cls.__mro__ if name in vars(it)), None)
        there = _MISSING if owner is None else vars(owner)[name]
        if type(there) is types.MemberDescriptorType and owner and "__slots__" in vars(owner):
            there.__set__(instance, value)
            continue
        is_constant = not callable(there) and not hasattr(type(there), "__get__")
        is_free = there is _MISSING or isinstance(there, functools.cached_property)
        is_allowed = is_free or (is_constant if fields is None else name in fields)
        if not is_allowed or name.startswith("__") or not cls.__dictoffset__:
            raise ValueError(f"a {cls.__name__} cannot have the attribute {name!r}")
        object.__getattribute__(instance, "__dict__")[name] = value
