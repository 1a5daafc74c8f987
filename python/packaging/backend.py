"""Builds the distributions: maturin's wheel, with the `cofferdam` command added to it.

Maturin ships a module or a command, never both, and its source distribution would leave the
command's crates out. Besides maturin's own settings, `command=no` builds the module alone.
"""

import base64
import contextlib
import hashlib
import io
import json
import subprocess
import tarfile
import tempfile
import time
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import maturin

PROJECT = Path(__file__).resolve().parent.parent
ROOT = PROJECT.parent
# What Cargo needs in order to read the workspace.
SOURCES = ["Cargo.lock", "Cargo.toml", "LICENSE-*", "README.md"]
SOURCE_TREES = ["crates", "docs", "examples/rust", "python"]

Settings = Mapping[str, Any] | None


def _in_project(hook: str) -> Any:
    """One of maturin's hooks, which looks for its project in the working directory."""

    def run(*args: Any, **kwargs: Any) -> Any:
        with contextlib.chdir(PROJECT):
            return getattr(maturin, hook)(*args, **kwargs)

    return run


get_requires_for_build_wheel = _in_project("get_requires_for_build_wheel")
get_requires_for_build_editable = _in_project("get_requires_for_build_editable")
prepare_metadata_for_build_wheel = _in_project("prepare_metadata_for_build_wheel")
build_editable = _in_project("build_editable")


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    directory = Path(wheel_directory).resolve()
    name: str = _in_project("build_wheel")(str(directory), config_settings, metadata_directory)
    if (config_settings or {}).get("command") != "no":
        _add_script(directory / name, _build_command(config_settings))
    return name


def _build_command(settings: Settings) -> Path:
    given = maturin.get_maturin_pep517_args(settings)
    profile = given[given.index("--profile") + 1] if "--profile" in given else "wheel"
    build = ["cargo", "build", "--locked", "--package=cofferdam-cli", f"--profile={profile}"]
    messages = subprocess.check_output(
        [*build, "--message-format=json-render-diagnostics"], cwd=ROOT
    )
    built = (json.loads(line).get("executable") for line in messages.splitlines())
    return Path(next(filter(None, built)))


def _add_script(wheel: Path, script: Path) -> None:
    with zipfile.ZipFile(wheel) as old:
        files = [(entry, old.read(entry)) for entry in old.infolist()]
    record = next(file for file in files if file[0].filename.endswith(".dist-info/RECORD"))
    files.remove(record)
    path = record[0].filename.replace(".dist-info/RECORD", f".data/scripts/{script.name}")
    entry, contents = zipfile.ZipInfo(path, record[0].date_time), script.read_bytes()
    entry.external_attr = 0o100755 << 16
    digest = base64.urlsafe_b64encode(hashlib.sha256(contents).digest()).decode().rstrip("=")
    line = f"{path},sha256={digest},{len(contents)}\n"
    with zipfile.ZipFile(wheel, "w") as new:
        for each, data in [(entry, contents), *files, (record[0], line.encode() + record[1])]:
            new.writestr(each, data, zipfile.ZIP_DEFLATED)


def build_sdist(sdist_directory: str, config_settings: Settings = None) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        information = Path(scratch, prepare_metadata_for_build_wheel(scratch))
        name, metadata = information.stem, (information / "METADATA").read_bytes()
    # Installers read the file at the top, and maturin reads the one in `python`.
    project = (PROJECT / "pyproject.toml").read_bytes()
    project = project.replace(b'["packaging"]', b'["python/packaging"]')
    with tarfile.open(Path(sdist_directory, f"{name}.tar.gz"), "w:gz", dereference=True) as archive:
        for path in sorted(_sources()):
            archive.add(path, f"{name}/{path.relative_to(ROOT)}", filter=_without_owner)
        for file, contents in ("PKG-INFO", metadata), ("pyproject.toml", project):
            entry = tarfile.TarInfo(f"{name}/{file}")
            entry.size, entry.mtime = len(contents), time.time()
            archive.addfile(entry, io.BytesIO(contents))
    return f"{name}.tar.gz"


def _sources() -> Iterator[Path]:
    for pattern in SOURCES:
        yield from ROOT.glob(pattern)
    for tree in SOURCE_TREES:
        for path in (ROOT / tree).rglob("*"):
            parts = path.relative_to(ROOT).parts
            is_built = path.suffix == ".so" or {"__pycache__", "dist", "target"} & {*parts}
            is_hidden = any(part.startswith(".") for part in parts)
            if (path.is_file() or path.is_symlink()) and not is_built and not is_hidden:
                yield path


def _without_owner(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    return entry
