"""The options of a policy, which `CDLL`, `isolate` and `Executor` share."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import TypedDict, Unpack

from ._errors import InvalidInput

Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]


class Given(TypedDict, total=False):
    """The options as users write them. `CDLL` says what each means."""

    engine: str | None
    timeout: float | str | timedelta | None
    memory: int | str | None
    max_processes: int | None
    cpus: int | None
    read: Path | Iterable[Path] | None
    write: Path | Iterable[Path] | None
    hide: Path | Iterable[Path] | None
    presets: str | Iterable[str] | None
    discard_output: bool
    env: Mapping[str, str] | None
    check_return_addresses: bool
    core_directory: Path | None
    policy: Path | None


@dataclasses.dataclass(frozen=True)
class Options:
    """The options in a form that pickles, and means the same from any working directory.

    The native half reads a field for each option that the option table gives Python.
    """

    engine: str | None
    timeout: float | str | None
    memory: int | str | None
    max_processes: int | None
    cpus: int | None
    read: list[str]
    write: list[str]
    hide: list[str]
    presets: list[str]
    discard_output: bool
    env: dict[str, str]
    check_return_addresses: bool
    core_directory: str | None
    policy: str | None


def checked(**given: Unpack[Given]) -> Options:
    if unknown := sorted(given.keys() - Given.__annotations__.keys()):
        raise TypeError(f"there is no option {unknown[0]!r}: see help(cofferdam.isolate)")
    timeout, presets = given.get("timeout"), given.get("presets")
    env = given.get("env") or {}
    return Options(
        engine=given.get("engine"),
        timeout=timeout.total_seconds() if isinstance(timeout, timedelta) else timeout,
        memory=given.get("memory"),
        max_processes=given.get("max_processes"),
        cpus=given.get("cpus"),
        read=_paths(given.get("read")),
        write=_paths(given.get("write")),
        hide=_paths(given.get("hide")),
        presets=[presets] if isinstance(presets, str) else list(presets or ()),
        discard_output=bool(given.get("discard_output")),
        env={os.fsdecode(key): os.fsdecode(value) for key, value in env.items()},
        check_return_addresses=bool(given.get("check_return_addresses")),
        core_directory=_path(given.get("core_directory")),
        policy=_path(given.get("policy")),
    )


def absolute(path: Path) -> str:
    if not (text := os.fsdecode(path)):
        raise InvalidInput('a path is empty: write "." for the working directory')
    return text if os.path.isabs(text) else os.path.join(os.getcwd(), text)


def _path(path: Path | None) -> str | None:
    return None if path is None else absolute(path)


def _paths(paths: Path | Iterable[Path] | None) -> list[str]:
    if isinstance(paths, str | bytes | os.PathLike):
        paths = [paths]
    return [absolute(path) for path in paths or ()]
