"""Checks the protected memcached beside the unprotected one. `run` builds both, and calls this."""

import contextlib
import itertools
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from servers import LOOPBACK, Server, memcached, passed, read_all

ITEMS = {b"key%d" % number: b"value%d" % number * (1 + number % 50) for number in range(500)}
SHORT_TESTS = ["ascii-auth", "cas", "chunked-items", "getset", "incrdecr", "noreply", "udp"]


def ask(client: socket.socket, request: bytes, end: bytes = b"\r\n") -> bytes:
    client.sendall(request)
    reply = b""
    while not reply.endswith(end):
        reply += (piece := client.recv(1 << 16))
        assert piece, f"the connection closed after {request!r}"
    return reply


def fill(client: socket.socket) -> None:
    for key, value in {**ITEMS, b"counter": b"41"}.items():
        assert ask(client, b"set %s 7 0 %d\r\n%s\r\n" % (key, len(value), value)) == b"STORED\r\n"


def contents(client: socket.socket) -> bytes:
    """Each item with its flags, CAS value and time to live."""
    requests = b"".join(b"mg %s f c t v\r\n" % key for key in [*ITEMS, b"counter", b"new"])
    return ask(client, requests + b"mn\r\n", b"MN\r\n")


def attack(server: Server, request: bytes) -> bytes:
    with server.connect() as attacker:
        attacker.sendall(request)
        return read_all(attacker)


def check_bugs(built: Path, folder: Path) -> None:
    for bug in ("memcpy", "stack"):
        with memcached(built / "unprotected-planted", folder) as server:
            attack(server, b"touch key1 bug:%s\r\n" % bug.encode())
            assert server.process.wait(30) < 0
    with (
        memcached(built / "unprotected-planted", folder, "-t1") as server,
        server.connect() as other,
    ):
        with server.connect() as attacker:
            assert ask(attacker, b"version\r\ntouch key1 bug:").startswith(b"VERSION")
            attacker.sendall(b"loop\r\n")
        other.settimeout(1.5)
        try:
            while ask(other, b"version\r\n"):
                pass
        except TimeoutError:
            passed("unprotected, each bug kills the server or hangs it")

    attacks = {
        b"touch key1 bug:memcpy\r\n": "invalid",
        b"touch key1 bug:stack\r\n": "stack overflow",
        b"touch key1 bug:loop\r\n": "deadline|time",
        # Commands that crash after they have changed the cache, while they hold the key's lock.
        b"set key1 0 bug:late 4\r\nevil\r\n": "write",
        b"append key2 0 bug:late 4\r\nevil\r\n": "write",
        b"add new 0 bug:late 4\r\nevil\r\n": "write",
        b"incr counter bug:late\r\n": "write",
        b"touch key3 bug:late\r\n": "write",
        b"flush_all bug:late\r\n": "write",
    }
    with memcached(built / "protected-planted", folder, "-t1") as server, server.connect() as other:
        fill(other)
        before = contents(other)
        for request, words in attacks.items():
            assert attack(server, request) == b"", request
            report = server.log.read_text().splitlines()[-1]
            assert re.match(f"cofferdam: closing connection.*({words}|bad)", report), report
            assert contents(other) == before, request
        assert len(server.log.read_text().splitlines()) == len(attacks)
        assert ask(other, b"incr counter 1\r\n") == b"42\r\n"
        assert ask(other, b"delete key1\r\n") == b"DELETED\r\n"
    passed("protected, each closes one connection, and leaves every item and lock as it was")


def their_tests(
    built: Path, source: Path, folder: Path, program: str, tests: list[str]
) -> set[str]:
    """Returns those that fail. They look for the server in their working directory."""
    (place := folder / program).mkdir()
    for name, target in {
        "memcached-debug": built / program,
        "timedrun": built / "timedrun",
    }.items():
        (place / name).symlink_to(target)
    for entry in source.iterdir():
        (place / entry.name).symlink_to(entry)

    def fails(test: str) -> bool:
        # A test that dies leaves its server running, so each test has a process group to end.
        command = ["prove", f"t/{test}.t"]
        with (place / f"{test}.log").open("w") as log:
            tester = subprocess.Popen(
                ["timeout", "90", *command],
                cwd=place,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        status = tester.wait()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(tester.pid, signal.SIGKILL)
        if status:
            print(f"{program}, {test}:", (place / f"{test}.log").read_text()[-1500:])
        return status != 0

    with ThreadPoolExecutor(4) as threads:
        return set(itertools.compress(tests, threads.map(fails, tests)))


def main(out: str, mode: str) -> None:
    built, source = Path(out) / "debug", Path(out) / "source"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        check_bugs(built, folder)
        with memcached(built / "protected", folder) as server:
            command = ["memccapable", "-t", "10", "-h", LOOPBACK, "-p", str(server.port)]
            subprocess.run(command, check=True, capture_output=True)
        passed("memccapable")

        tests, failing = SHORT_TESTS, set()
        if mode == "--full":
            tests = sorted(file.stem for file in source.glob("t/*.t"))
            failing = their_tests(built, source, folder, "unprotected", tests)
        worse = their_tests(built, source, folder, "protected", tests) - failing
        assert not worse, f"these of memcached's tests fail only when it is protected: {worse}"
        passed(
            f"{len(tests)} of memcached's tests, but for these that fail anyway: {sorted(failing)}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
