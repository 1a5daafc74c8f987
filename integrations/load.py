"""One server under load, for `scripts/bench servers`. It answers as the benchmarks' subjects do.

load.py SCENARIO METRIC protected|unprotected BUILT

Each round is a second of load, and its answer is the nanoseconds for one good request: of wall
time, or with the metric "cpu", of the server's own CPU time.
"""

import contextlib
import os
import re
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import agents
import databases
import servers
import tls_servers
from servers import LOOPBACK, Server, output_of, read_all

# Does one round, and returns its time and its number of good requests.
Load = Callable[[], tuple[float, int]]
BROWSER_HEADERS = [f"-HX-Header-{number}: {'some value ' * 3}" for number in range(12)]


def found(pattern: str, text: str) -> str:
    if not (match := re.search(pattern, text)):
        raise RuntimeError(f"the load generator said: {text}")
    return match[1]


def wrk(url: str, *options: str) -> tuple[float, int]:
    # The machine's own settings could choose a slower key exchange, which would hide our cost.
    text = output_of("wrk", "-t1", "-c16", "-d1s", *options, url, env={"OPENSSL_CONF": os.devnull})
    if "Non-2xx" in text:
        raise RuntimeError(f"a good request has failed: {text}")
    count = int(found(r"(\d+) requests in", text))
    return count / float(found(r"Requests/sec: +(\S+)", text)), count


def memcaslap(server: Server) -> tuple[float, int]:
    """Nine gets to each set, of values of 1 KiB."""
    text = output_of("memcaslap", f"-s{LOOPBACK}:{server.port}", "-T1", "-c16", "-t1s")
    count = int(found(r"Ops: (\d+)", text))
    return count / float(found(r"TPS: (\d+)", text)), count


def fill(server: Server, count: int, size: int) -> None:
    with server.connect() as client:
        for first in range(0, count, 1000):
            keys = range(first, min(count, first + 1000))
            client.sendall(
                b"".join(
                    b"set k%d 0 0 %d noreply\r\n%s\r\n" % (key, size, bytes(size)) for key in keys
                )
            )
        client.sendall(b"mn\r\n")
        client.recv(16)


def with_attacks(server: Server, request: bytes, load: Load) -> Load:
    """Adds one request that hits the bug for each hundred good ones of the round before."""
    rate = 1000.0

    def attack(stop: threading.Event) -> None:
        start, sent = time.monotonic(), 0
        while not stop.wait(max(0, start + sent / rate - time.monotonic())):
            with server.connect() as attacker:
                attacker.sendall(request)
                read_all(attacker)
            sent += 1

    def one_round() -> tuple[float, int]:
        nonlocal rate
        attacker = threading.Thread(target=attack, args=(stop := threading.Event(),))
        attacker.start()
        seconds, count = load()
        stop.set()
        attacker.join()
        rate = count / seconds / 100
        return seconds, count

    return one_round


def closing(server: Server, request: bytes) -> Load:
    """Times a request until the server closes the connection, and so is free for the next."""

    def once() -> float:
        with server.connect() as client:
            client.sendall(b"mn\r\n")
            client.recv(16)
            start = time.perf_counter()
            client.sendall(request)
            read_all(client)
            return time.perf_counter() - start

    return lambda: (sorted(once() for _ in range(1001))[500], 1)


def restart(program: Path, folder: Path) -> tuple[float, int]:
    start = time.perf_counter()
    with servers.memcached(program, folder, "-m2048") as server:
        fill(server, 100_000, 1000)
        return time.perf_counter() - start, 1


@contextlib.contextmanager
def memcached(scenario: str, side: str, built: Path, folder: Path) -> Iterator[tuple[Server, Load]]:
    is_attacked = side == "protected" and scenario in ("bugs", "fault", "recovery")
    program = built / (side + "-planted" * is_attacked)
    bug = b"touch key bug:null\r\n"
    with servers.memcached(
        program, folder, "-t2" if scenario == "two" else "-t1", "-m2048"
    ) as server:
        load: Load = lambda: memcaslap(server)  # noqa: E731
        if scenario == "bugs" and is_attacked:
            load = with_attacks(server, bug, load)
        elif scenario == "recovery" and not is_attacked:
            load = lambda: restart(program, folder)  # noqa: E731
        elif scenario in ("fault", "recovery"):
            load = closing(server, bug if is_attacked else b"quit\r\n")
        elif scenario == "memory":
            fill(server, 1 << 20, 1 << 10)
        yield server, load


@contextlib.contextmanager
def nginx(scenario: str, side: str, built: Path, folder: Path) -> Iterator[tuple[Server, Load]]:
    is_attacked = side == "protected" and scenario == "bugs"
    (folder / "file").write_bytes(bytes(128 << 10 if scenario == "large" else 1 << 10))
    program, workers = built / (side + "-planted" * is_attacked), 2 if scenario == "two" else 1
    with servers.nginx(program, folder, "reuseport", workers=workers) as server:
        headers = BROWSER_HEADERS * (scenario == "browser")

        def load() -> tuple[float, int]:
            return wrk(f"http://{LOOPBACK}:{server.port}/file", *headers)

        bug = b"GET /line-bug:null HTTP/1.1\r\n\r\n"
        yield server, with_attacks(server, bug, load) if is_attacked else load


def key_for(side: str, built: Path, folder: Path) -> tuple[str, dict[str, str]]:
    """An RSA key's file, and the environment of an OpenSSL that reads it."""
    servers.make_key(folder, "rsa", "rsa:2048")
    if side == "protected":
        return "rsa.ref", {"OPENSSL_CONF": f"{built}/openssl.cnf"}
    return "rsa.key", {}


@contextlib.contextmanager
def https(scenario: str, side: str, built: Path, folder: Path) -> Iterator[tuple[Server, Load]]:
    (folder / "file").write_bytes(bytes(1 << 10))
    with servers.https(built, folder, *key_for(side, built, folder)) as server:
        yield server, lambda: wrk(f"https://{LOOPBACK}:{server.port}/file", "-HConnection: close")


@contextlib.contextmanager
def httpd(scenario: str, side: str, built: Path, folder: Path) -> Iterator[tuple[Server, Load]]:
    (folder / "file").write_bytes(bytes(1 << 10))
    with tls_servers.apache(folder, *key_for(side, built, folder)) as server:
        # It listens before it has a worker.
        tls_servers.fetch(server, folder / "rsa.crt")
        url = f"https://{LOOPBACK}:{server.port}/file"
        yield server, lambda: wrk(url, "-c32", "-HConnection: close")


@contextlib.contextmanager
def mbedtls(scenario: str, side: str, built: Path, folder: Path) -> Iterator[tuple[Server, Load]]:
    """The sample serves one client at a time."""
    servers.make_key(folder, "rsa", "rsa:2048")
    client = tls_servers.client_for(folder / "rsa.crt", "ECDHE-RSA-AES128-GCM-SHA256")
    env = {"LD_PRELOAD": f"{built}/mbedtls.so"} if side == "protected" else {}
    with tls_servers.mbedtls(built, folder, "rsa", env) as server:

        def load() -> tuple[float, int]:
            start, count = time.perf_counter(), 0
            while (seconds := time.perf_counter() - start) < 1:
                if b"200 OK" not in tls_servers.fetch_with(client, server):
                    raise RuntimeError(f"a good request has failed: {server.log.read_text()}")
                count += 1
            return seconds, count

        yield server, load


def resident_bytes(server: Server) -> int:
    rollups = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in server.family()]
    return sum(int(found(r"Pss: +(\d+) kB", text)) << 10 for text in rollups)


def main(name: str, metric: str, side: str, built: str) -> None:
    kind, _, scenario = name.partition("-")
    start = {
        "memcached": memcached,
        "nginx": nginx,
        "https": https,
        "agent": agents.under_load,
        "httpd": httpd,
        "mbedtls": mbedtls,
        "mariadb": databases.under_load,
    }[kind]
    with (
        tempfile.TemporaryDirectory() as folder,
        start(scenario, side, Path(built), Path(folder)) as (server, load),
    ):
        for _ in sys.stdin:
            before = server.cpu_ns()
            seconds, count = load()
            spent = server.cpu_ns() - before if metric == "cpu" else seconds * 1e9
            print(round(spent / count), resident_bytes(server), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
