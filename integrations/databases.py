"""Starting MariaDB and loading it, for its checks and its measurements."""

import contextlib
import getpass
import re
import subprocess
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from servers import Server, serving

# More than there are protection keys.
CONNECTIONS = 32


def start(
    built: Path, folder: Path, side: str, *options: str, env: Mapping[str, str] | None = None
) -> contextlib.AbstractContextManager[Server]:
    """It has no network, and its socket is in a private folder."""
    shared = [
        *("--no-defaults", f"--user={getpass.getuser()}", f"--tmpdir={folder}"),
        *(f"--basedir={built}/usr", f"--datadir={folder}/data"),
        *("--innodb-buffer-pool-size=16M", "--innodb-log-file-size=8M"),
    ]
    if not (folder / "data").exists():
        accounts = ["--auth-root-authentication-method=normal", "--skip-name-resolve"]
        installing = [f"{built}/usr/bin/mariadb-install-db", *shared, *accounts, "--skip-test-db"]
        subprocess.run(installing, check=True, stdout=subprocess.DEVNULL)
        (folder / "data/sbtest").mkdir()
    launcher = [built / "cofferdam-mariadb"] if side == "protected" else []
    command = [
        *(*launcher, built / "usr/sbin/mariadbd", *shared, f"--plugin-dir={built}"),
        *(f"--socket={folder}/socket", "--skip-networking", *options),
    ]
    (folder / "socket").unlink(missing_ok=True)
    return serving(command, folder / "socket", folder / "mariadb.log", env)


def sysbench(server: Server, engine: str, *options: str) -> str:
    command = [
        *("sysbench", "oltp_read_write", f"--mysql-socket={server.port}", "--tables=4"),
        # Tables in memory have no transactions, so two clients may insert the same row.
        *(f"--mysql-storage-engine={engine}", "--mysql-ignore-errors=1062,1213,1205"),
        *("--mysql-user=root", "--table-size=1000", *options),
    ]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=300)
    if ended.returncode:
        raise RuntimeError(f"sysbench said: {ended.stdout}\n{server.log.read_text()}")
    return ended.stdout


def load(server: Server, engine: str, connections: int, seconds: int) -> tuple[float, int]:
    text = sysbench(server, engine, f"--threads={connections}", f"--time={seconds}", "run")
    if not (match := re.search(r"transactions: +(\d+) +\((\S+) per sec", text)):
        raise RuntimeError(f"sysbench said: {text}")
    return int(match[1]) / float(match[2]), int(match[1])


@contextlib.contextmanager
def under_load(
    scenario: str, side: str, built: Path, folder: Path
) -> Iterator[tuple[Server, Callable[[], tuple[float, int]]]]:
    """`scenario` is the number of connections, if it is not the usual one."""
    with start(built, folder, side) as server:
        sysbench(server, "memory", "prepare")
        yield server, lambda: load(server, "memory", int(scenario or CONNECTIONS), 1)
