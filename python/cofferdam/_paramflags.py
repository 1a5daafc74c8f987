"""Calls through a prototype with `paramflags`: named arguments, defaults and outputs."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

_IN, _OUT, _ZERO = 1, 2, 4


def call(
    pointer: Any,
    function: Callable[..., Any],
    flags: Sequence[tuple[Any, ...]],
    given: Sequence[object],
    keywords: dict[str, object],
) -> Any:
    """ctypes has checked `flags` against the prototype."""
    unused, named = list(reversed(given)), dict(keywords)
    args: list[Any] = []
    for (flag, *rest), argtype in zip(flags, pointer.argtypes, strict=True):
        name, default = rest[0] if rest else None, rest[1:]
        if flag & 7 == _IN | _ZERO:
            args.append(default[0] if default else 0)
        elif flag & 7 == _OUT:
            args.append(default[0] if default else _output_for(argtype))
        elif unused:
            args.append(unused.pop())
        elif name in named:
            args.append(named.pop(name))
        elif default:
            args.append(default[0])
        else:
            raise TypeError(
                f"required argument '{name}' missing" if name else "not enough arguments"
            )
    if unused or named:
        count = len(given) + len(keywords)
        taken = count - len(unused) - len(named)
        raise TypeError(f"call takes exactly {taken} arguments ({count} given)")

    passed = tuple(args)
    result = function(*passed)
    if pointer.errcheck and (checked := pointer.errcheck(result, pointer, passed)) is not passed:
        return checked
    outputs = [
        value if flag & _IN else value.__ctypes_from_outparam__()
        for (flag, *_), value in zip(flags, passed, strict=True)
        if flag & _OUT
    ]
    return tuple(outputs) if len(outputs) > 1 else outputs[0] if outputs else result


def _output_for(argtype: Any) -> Any:
    if isinstance(argtype._type_, str):
        raise TypeError(f"{argtype.__name__} 'out' parameter must be passed as default value")
    return argtype() if issubclass(argtype, ctypes.Array) else argtype._type_()
