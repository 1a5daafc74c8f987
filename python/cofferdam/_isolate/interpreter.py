"""Starting a second copy of the host's CPython, and what it may read of the installation."""

import csv
import dataclasses
import glob
import marshal
import os
import site
import sys

import cofferdam

from .. import _host, _native
from .._options import Options
from . import request, wire
from .sources import NOTHING

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))

_SCRIPT = """\
import marshal, sys
sys.modules["cofferdam"] = type(sys)("cofferdam")
sys.modules["cofferdam"].__path__ = [{package!r}]
__import__("cofferdam._isolate.guest.serve", fromlist="_").start(marshal.loads({settings!r}))
del marshal, sys
"""

_COPIED = "executable", "prefix", "exec_prefix", "base_prefix", "base_exec_prefix"

# CPython specialises a function after a few calls, and a rollback would undo that.
_WARM_UP_CALLS = 16

# The free heap that a call starts with, and the most of the limit on memory that it may take.
_SPARE_HEAP, _SHARE_OF_LIMIT = 8 << 20, 32

# The interpreters that were used last. Functions with the same options start from the same one.
_MAX_SHARED = 4
_shared: dict[str, "Interpreter"] = {}


def search_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]


def installation() -> list[str]:
    """The standard library and the installed packages. A prefix itself may hold a project."""
    found = [os.path.dirname(os.__file__), _PACKAGE]
    sites = {*site.getsitepackages(), site.getusersitepackages()}
    for entry in search_path():
        name = os.path.basename(entry)
        is_site = entry in sites or name in ("site-packages", "dist-packages", "lib-dynload")
        found += [entry] if is_site or os.path.isfile(entry) else _installed_in(entry)
        found += _linked_from(entry) if is_site else []
    return list(dict.fromkeys(os.path.abspath(path) for path in found if os.path.exists(path)))


def _linked_from(directory: str) -> list[str]:
    """The packages that were installed as symbolic links into a store, as uv and Nix can do."""
    real = os.path.realpath(directory)
    files = glob.glob(os.path.join(glob.escape(real), "*.dist-info", "METADATA"))
    links = (it for it in files if os.path.islink(it) or os.path.islink(os.path.dirname(it)))
    stores = {os.path.dirname(os.path.dirname(os.path.realpath(it))) for it in links}
    return [path for store in sorted(stores) for path in _installed_in(store)]


def _installed_in(directory: str) -> list[str]:
    """What `pip install --target` has put in a directory, which may be the project's own."""
    names: set[str] = set()
    for record in glob.glob(os.path.join(glob.escape(directory), "*.dist-info", "RECORD")):
        with open(record, newline="", encoding="utf-8", errors="replace") as rows:
            names.update(row[0].partition("/")[0] for row in csv.reader(rows) if row)
    return [
        os.path.join(directory, name) for name in sorted(names - {"", ".", "..", "__pycache__"})
    ]


def _support() -> list[str]:
    """The libraries and data that the installation keeps outside `sys.path`."""
    files = _executable(), sys.executable, os.path.join(sys.prefix, "pyvenv.cfg")
    found = [file for file in files if file and os.path.isfile(file)]
    for prefix in {sys.prefix, sys.base_prefix}:
        if os.path.isdir(os.path.join(prefix, "conda-meta")):
            names = "lib", "share", "fonts", "etc/fonts", "ssl/openssl.cnf", "ssl/cacert.pem"
            found += [os.path.join(prefix, name) for name in names]
        elif prefix not in ("/", "/usr", "/usr/local"):
            found += glob.glob(os.path.join(glob.escape(prefix), "lib", "*.so*"))
    return [path for path in found if os.path.exists(path)]


def _executable() -> str:
    return os.path.realpath(getattr(sys, "_base_executable", None) or "/proc/self/exe")


def for_options(options: Options, is_quiet: bool) -> "Interpreter":
    options, installed = dataclasses.replace(options, timeout=None), installation()
    # A grant holds its directory open, and a fault budget is its owner's.
    if options.read or options.write or options.policy:
        return Interpreter(options, installed, is_quiet)
    key = repr((options, installed))
    _shared[key] = interpreter = _shared.pop(key, None) or Interpreter(options, installed, is_quiet)
    for old in list(_shared)[:-_MAX_SHARED]:
        _shared.pop(old, None)
    return interpreter


class Interpreter:
    def __init__(self, options: Options, installed: list[str], is_quiet: bool) -> None:
        _host.follow_interpreter()
        self.installed = tuple(f"{path}/" for path in installed)
        own = {"PYTHONHOME": f"{sys.base_prefix}:{sys.base_exec_prefix}"}
        if seed := os.environ.get("PYTHONHASHSEED"):
            own["PYTHONHASHSEED"] = seed
        self._settings = {
            "installed": self.installed,
            "is_quiet": is_quiet,
            "names": cofferdam.__all__,
            "own_variables": sorted(own.keys() - options.env.keys()),
            "spare_heap": min(_SPARE_HEAP, _native.limits(options, None)[2] // _SHARE_OF_LIMIT),
            "sys": {name: getattr(sys, name) for name in _COPIED},
            "version": _native.__version__,
        }
        self.image = _native.Image(
            dataclasses.replace(
                options,
                read=[*installed, *_support(), *options.read],
                # `hashlib` and `ssl` read OpenSSL's settings as they are imported.
                presets=["certificates", *options.presets],
                env=own | options.env,
            )
        )
        # Under keys, each instance has addresses of its own, and so must start from nothing.
        self.can_clone = self.image.engine != "keys"
        self._started: tuple[_native.Checkpoint, int] | None = None

    def spawn(self) -> _native.Instance:
        """An instance that has imported nothing of the caller's."""
        reloads = self.image.reloads
        if self._started and self._started[1] == reloads:
            return self._started[0].spawn()
        flags = ["-S", "-B", "-X", f"utf8={sys.flags.utf8_mode}", *["-O"] * sys.flags.optimize]
        script = _SCRIPT.format(package=_PACKAGE, settings=marshal.dumps(self._settings))
        instance = self.image.start([_executable(), *flags], script)
        instance.configure(None, lambda _: NOTHING)
        empty_call = request.plain((wire.CALL, True, None, None, (), {}, None))
        for _ in range(_WARM_UP_CALLS):
            instance.exchange(*empty_call, wire.MAILBOX_BYTES)
        if self.can_clone:
            self._started = instance.checkpoint(), reloads
        return instance
