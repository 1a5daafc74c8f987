"""The options of `isolate` and `Executor`, checked."""

import dataclasses
import operator
from collections.abc import Callable

from .. import _native
from .._errors import InvalidInput
from .._options import Options


@dataclasses.dataclass(frozen=True)
class Settings:
    options: Options
    init: Callable[[], object] | None
    types: tuple[type, ...]
    is_persistent: bool
    instances: int
    max_reply: int | str | None
    # A persistent instance is rolled back after this many calls.
    max_calls: int | None = None

    def __post_init__(self) -> None:
        if self.init is not None and not callable(self.init):
            raise InvalidInput(f"init={self.init!r}: give a function, which takes no argument")
        _native.limits(self.options, self.max_reply)


def count(name: str, value: int | None, default: int) -> int:
    if value is None:
        return default
    if not hasattr(value, "__index__") or operator.index(value) < 1:
        raise InvalidInput(f"{name}={value!r}: give a whole number, of 1 or more")
    return operator.index(value)
