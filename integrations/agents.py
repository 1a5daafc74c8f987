"""Starting ssh-agent and talking to it, for its checks and its measurements."""

import base64
import contextlib
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from servers import Server, serving

KINDS = {"ed25519": ["-t", "ed25519"], "ecdsa": ["-t", "ecdsa"], "rsa": ["-t", "rsa", "-b", "3072"]}
SIGN, SIGNED = b"\x0d", b"\x0e"
RSA_SHA512 = 4


def start(
    program: Path, folder: Path, env: Mapping[str, str]
) -> contextlib.AbstractContextManager[Server]:
    (path := folder / "agent").unlink(missing_ok=True)
    return serving([program, "-D", "-a", path], path, folder / "agent.log", env)


def client(agent: Server, *command: object) -> "subprocess.CompletedProcess[bytes]":
    env = os.environ | {"SSH_AUTH_SOCK": str(agent.port)}
    words = list(map(str, command))
    return subprocess.run(
        words, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=120
    )


def make_key(folder: Path, kind: str) -> Path:
    subprocess.run(["ssh-keygen", "-q", "-N", "", "-f", folder / kind, *KINDS[kind]], check=True)
    return folder / kind


def string(data: bytes) -> bytes:
    return len(data).to_bytes(4, "big") + data


def reply(connection: socket.socket) -> bytes:
    length = int.from_bytes(connection.recv(4, socket.MSG_WAITALL), "big")
    return connection.recv(length, socket.MSG_WAITALL) if length else b""


def ask(connection: socket.socket, request: bytes) -> bytes:
    connection.sendall(string(request))
    return reply(connection)


def signing_request(public: Path) -> bytes:
    key = base64.b64decode(public.read_text().split()[1])
    return SIGN + string(key) + string(bytes(128)) + RSA_SHA512.to_bytes(4, "big")


@contextlib.contextmanager
def under_load(
    scenario: str, side: str, built: Path, folder: Path
) -> Iterator[tuple[Server, Callable[[], tuple[float, int]]]]:
    """One client asks for signatures, by a key of the kind that `scenario` names."""
    key = make_key(folder, scenario)
    technique = "keys" if os.environ.get("COFFERDAM_ENGINE") == "keys" else "pages"
    with start(built / side, folder, {"COFFERDAM_TECHNIQUE": technique}) as agent:
        client(agent, "ssh-add", key).check_returncode()
        request = signing_request(key.with_suffix(".pub"))

        def one_round() -> tuple[float, int]:
            with agent.connect() as connection:
                begun, count = time.perf_counter(), 0
                while (seconds := time.perf_counter() - begun) < 1:
                    if not ask(connection, request).startswith(SIGNED):
                        raise RuntimeError(f"a signature has failed: {agent.log.read_text()}")
                    count += 1
            return seconds, count

        yield agent, one_round
