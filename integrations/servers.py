"""Starting servers on loopback, for the checks and the measurements."""

import contextlib
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

LOOPBACK = "127.0.0.1"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited in vain for {what}")
        time.sleep(0.002)


def passed(what: str) -> None:
    print(f"ok: {what}", flush=True)


def output_of(*command: object, env: Mapping[str, str] | None = None) -> str:
    words, env = list(map(str, command)), {**os.environ, **(env or {})}
    ended = subprocess.run(words, env=env, input="", capture_output=True, text=True, timeout=900)
    if ended.returncode:
        raise RuntimeError(f"{words} has ended with {ended.returncode}: {ended.stderr}")
    return ended.stdout


def read_all(client: socket.socket) -> bytes:
    """Until the server closes the connection, in whatever way."""
    data = b""
    with contextlib.suppress(ConnectionError):
        while piece := client.recv(65536):
            data += piece
    return data


def children_of(pid: int) -> list[int]:
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for file in lists for child in file.read_text().split()]


@dataclass
class Server:
    process: "subprocess.Popen[bytes]"
    port: int | Path  # on loopback, or a socket's file
    log: Path

    def connect(self) -> socket.socket:
        if isinstance(self.port, Path):
            client = socket.socket(socket.AF_UNIX)
            client.connect(str(self.port))
            return client
        client = socket.create_connection((LOOPBACK, self.port), timeout=30)
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return client

    def is_up(self) -> bool:
        if self.process.poll() is not None:
            raise RuntimeError(f"the server has ended: {self.log.read_text()}")
        with contextlib.suppress(ConnectionError, FileNotFoundError), self.connect():
            return True
        return False

    def family(self) -> list[int]:
        found = [self.process.pid]
        for pid in found:
            found += children_of(pid)
        return found

    def cpu_ns(self) -> int:
        """Of all its threads and descendants."""
        files = [
            file for pid in self.family() for file in Path(f"/proc/{pid}/task").glob("*/schedstat")
        ]
        return sum(int(file.read_text().split()[0]) for file in files)


@contextlib.contextmanager
def serving(
    command: Sequence[object], port: int | Path, log: Path, env: Mapping[str, str] | None = None
) -> Iterator[Server]:
    with log.open("ab") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={**os.environ, **(env or {})},
            start_new_session=True,
        )
    try:
        server = Server(process, port, log)
        wait_until(server.is_up, "the server to start")
        yield server
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def memcached(
    program: Path, folder: Path, *options: str
) -> contextlib.AbstractContextManager[Server]:
    port = free_port()
    user = ["-u", "root"] if os.geteuid() == 0 else []
    command = [program, "-l", LOOPBACK, "-p", port, *user, *options]
    return serving(command, port, folder / f"memcached-{port}.log")


def nginx(
    program: Path,
    folder: Path,
    listen: str = "",
    server: str = "",
    env: Mapping[str, str] | None = None,
    workers: int = 1,
) -> contextlib.AbstractContextManager[Server]:
    """Serves the files in `folder`, as nobody under root. In `server`, LISTEN shares the port."""
    port = free_port()
    folder.chmod(0o755)
    # Debian's would make these under /var.
    kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"] * (listen == "ssl")
    server = server.replace("LISTEN", f"listen {LOOPBACK}:{port};")
    (configuration := folder / f"nginx-{port}.conf").write_text(f"""
        daemon off; pid nginx-{port}.pid; error_log stderr error; env OVER_READ;
        worker_processes {workers}; events {{ worker_connections 1024; }}
        http {{
            access_log off; keepalive_requests 1000000000; sendfile on; root .;
            {" ".join(f"{kind}_temp_path {kind};" for kind in kinds)}
            server {{ listen {LOOPBACK}:{port} {listen}; {server} }}
        }}
    """)
    command = [program, "-e", "stderr", "-p", folder, "-c", configuration]
    return serving(command, port, folder / f"nginx-{port}.log", env)


def make_key(folder: Path, name: str, *algorithm: str) -> None:
    """Writes NAME.key, its certificate NAME.crt, and NAME.ref, which names the key."""
    key, certificate = folder / f"{name}.key", folder / f"{name}.crt"
    subject = ["-subj", f"/CN={LOOPBACK}", "-addext", f"subjectAltName=IP:{LOOPBACK}"]
    command = ["openssl", "req", "-x509", "-nodes", "-newkey", *algorithm, *subject]
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    (folder / f"{name}.ref").write_text(f"cofferdam key: {key}\n")


def https(
    built: Path, folder: Path, key: str, env: Mapping[str, str]
) -> contextlib.AbstractContextManager[Server]:
    """Debian's own nginx. `key` is a file in `folder`, beside its certificate."""
    settings = f"""
        ssl_certificate {Path(key).stem}.crt; ssl_certificate_key {key};
        ssl_protocols TLSv1.2 TLSv1.3; ssl_session_tickets off;
        ssl_ecdh_curve X25519:prime256v1:secp384r1;
    """
    return nginx(built / "nginx", folder, "ssl", settings, env)
