"""Figures for monitoring."""

import dataclasses
from collections.abc import Mapping


@dataclasses.dataclass(frozen=True)
class Counters:
    """What a library or an isolated function has done so far, as plain values."""

    __module__ = "cofferdam"

    calls: int
    faults: int
    """Calls that were cut short, for any reason."""
    failures: Mapping[str, int]
    """The same calls, by the `kind` of their error."""
    rollbacks: int
    reloads: int
    """Times that the fault budget has had it loaded again."""
    refusals: int
    seconds: float
    """The wall time of the calls."""
    domains: int
    memory: int
    """The bytes that its domains have mapped for writing now."""
