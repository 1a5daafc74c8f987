"""Reseeding the random generators that a checkpoint has frozen.

Those of C libraries, such as OpenSSL's, see each rollback as a fork and reseed by themselves.
"""

from __future__ import annotations

import gc
import sys
from posix import urandom

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

_CLASSES = ("random", "Random"), ("numpy.random", "RandomState"), ("numpy.random", "BitGenerator")
_METHODS = "method", "builtin_function_or_method"

frozen: list[object] = []


def note_new() -> None:
    """Finds the generators that have been made since the last checkpoint."""
    frozen.extend(_among(gc.get_objects()))


def among_globals(values: Iterable[Any]) -> list[object]:
    """The generators that these are, or are methods of."""
    owners = [it.__self__ if type(it).__name__ in _METHODS else it for it in values]
    wrapper = getattr(sys.modules.get("numpy.random"), "Generator", None)
    return _among([it.bit_generator if type(it) is wrapper else it for it in owners])


def _among(objects: list[Any]) -> list[object]:
    classes = tuple(getattr(sys.modules[it], name) for it, name in _CLASSES if it in sys.modules)
    found = [it for it in objects if issubclass(type(it), classes)] if classes else []
    wrapped = {id(it._bit_generator) for it in found if hasattr(it, "_bit_generator")}
    return [it for it in found if id(it) not in wrapped]


def reseed(generators: list[Any]) -> None:
    for generator in generators:
        if hasattr(generator, "getrandbits"):
            # With no argument it would ask for 2.5 KB.
            generator.seed(int.from_bytes(urandom(32)))
        elif (inner := getattr(generator, "_bit_generator", None)) is None:
            generator.state = type(generator)().state
        elif type(inner).__name__ == "MT19937":
            generator.seed(sys.modules["numpy"].frombuffer(urandom(32), "u4"))
        else:
            inner.state = type(inner)().state
