"""Checks the protected nginx beside the unprotected one. `run` builds both, and calls this."""

import os
import random
import re
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

from servers import Server, children_of, nginx, passed, read_all, wait_until

# The reply shows all that the parser has found.
ECHO = """
    underscores_in_headers on; server_tokens off;
    set $line "$request|$request_method|$uri|$args|$request_uri|$server_protocol";
    location / { return 200 "$line|$host|$http_x_a|$http_cookie"; }
    location /proxied { proxy_pass http://$server_addr:$server_port/back; }
    } server { LISTEN server_name strict; location / { return 200 "strict|$http_x_a"; }
"""
GOOD = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"
LAST = b"GET /last HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n"
REQUESTS = [
    GOOD,
    b"\r\n\r\nHEAD /a.html?b=c+d HTTP/1.1\nHost: b:80\nX_A:  spaced  \n\n",
    b"GET /a/./b/../%63.txt?q=%20#fragment HTTP/1.1\r\nHost: a\r\nX-A:\r\nCookie: k=v\r\n\r\n",
    b"DELETE http://example.test:81//x//y.z? HTTP/1.1\r\nHost: a\r\n\r\n",
    b"GET http://example.test?only=args HTTP/1.1\r\nHost: a\r\n\r\n",
    b"GET http://example.test HTTP/1.1\r\nHost: a\r\n\r\n",
    b"GET /proxied HTTP/1.1\r\nHost: a\r\nX-A: passed on\r\n\r\n",
    b"GET /" + b"long/" * 600 + b" HTTP/1.1\r\nHost: a\r\nX-A: " + b"v" * 7000 + b"\r\n\r\n",
    b"GET / HTTP/1.1\r\nHost: a\r\n" + b"N: 1\r\n" * 100 + b"X-A: past the look-ahead\r\n\r\n",
    b"GET / HTTP/1.1\r\nHost: strict\r\nX_A: which this server ignores\r\n\r\n",
    b"GET /../above HTTP/1.1\r\nHost: a\r\n\r\n",
    b"GET / HTTP/2.0\r\n\r\n",
    b"GET / HTTP/1.1\r\nBad Name: x\r\n\r\n",
    b"GET /old\r\n",
]


def exchange(server: Server, pieces: list[bytes]) -> bytes:
    with server.connect() as client:
        try:
            for piece in pieces:
                client.sendall(piece)
                time.sleep(0.0003 * (len(pieces) > 1))
            client.shutdown(socket.SHUT_WR)
        except OSError:
            pass
        return re.sub(rb"Date: [^\r]*", b"", read_all(client))


def in_pieces(data: bytes, chance: random.Random) -> list[bytes]:
    cuts = sorted(chance.sample(range(1, len(data)), min(40, len(data) - 1)))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


def check_same_answers(built: Path, folder: Path, rounds: int) -> None:
    chance = random.Random(1)
    plain, safe = (
        nginx(built / name, folder, server=ECHO) for name in ("unprotected", "protected")
    )
    with plain as plain_server, safe as server:
        damaged = []
        for request in chance.choices(REQUESTS[:6], k=rounds):
            at = chance.randrange(len(request))
            damaged.append(
                request[:at] + bytes([chance.choice(b" \r\n\0%/.:?#A1")]) + request[at + 1 :]
            )
        for request in [*REQUESTS, b"".join(REQUESTS[:6]) * 20, *damaged]:
            if b"proxied" in request:
                # nginx takes the end of the input for a client that has given up.
                with server.connect() as client:
                    client.sendall(request + LAST)
                    assert b"|passed on|" in read_all(client)
                continue
            expected = exchange(plain_server, [request + LAST])
            assert expected, request
            assert exchange(server, [request + LAST]) == expected, request
            if request not in damaged[20:]:
                assert exchange(server, in_pieces(request + LAST, chance)) == expected, request
        assert "cofferdam" not in server.log.read_text(), server.log.read_text()
    passed(f"the same answers to {len(REQUESTS) + rounds} requests: whole, in pieces and pipelined")


def attacks(*bugs: bytes) -> list[bytes]:
    places = (
        b"GET /line-bug:%s HTTP/1.1\r\n",
        b"GET //uri-bug:%s HTTP/1.1\r\n",
        b"GET / HTTP/1.1\r\nBug:%s\r\n",
    )
    return [place % bug + b"Host: a\r\n\r\n" for bug in bugs for place in places]


def is_served(client: socket.socket) -> bool:
    try:
        client.sendall(GOOD)
        return client.recv(65536).startswith(b"HTTP/1.1 200")
    except ConnectionError:
        return False


def worker_of(server: Server) -> int:
    def workers() -> list[int]:
        children = children_of(server.process.pid)
        return [pid for pid in children if b"worker" in Path(f"/proc/{pid}/cmdline").read_bytes()]

    wait_until(lambda: len(workers()) == 1, "one worker")
    return workers()[0]


def survives(server: Server, requests: list[bytes]) -> None:
    worker = worker_of(server)
    with server.connect() as other:
        for request in requests:
            reports = server.log.read_text().count("the parser has failed")
            assert is_served(other)
            with server.connect() as attacker:
                attacker.sendall(request)
                assert read_all(attacker).startswith(b"HTTP/1.1 400"), request
            assert server.log.read_text().count("the parser has failed") == reports + 1, request
            assert is_served(other) and worker_of(server) == worker
    if os.geteuid() == 0:
        assert "Uid:\t0" not in Path(f"/proc/{worker}/status").read_text()


def check_bugs(built: Path, folder: Path) -> None:
    with nginx(built / "unprotected-planted", folder, server=ECHO) as server:
        for request in attacks(b"memcpy"):
            with server.connect() as other:
                assert is_served(other)
                assert exchange(server, [request]) == b"" and not is_served(other)
    passed("unprotected, each bug kills the worker and its other connections")

    with nginx(built / "protected-planted", folder, server=ECHO) as server:
        survives(server, attacks(b"memcpy", b"stack", b"length") + attacks(b"loop")[:1])
        passed("protected, each is logged and closes one connection, and the worker stays")
        old = worker_of(server)
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: old not in children_of(server.process.pid), "the reload")
        survives(server, attacks(b"memcpy") + attacks(b"loop")[:1])
        passed("so it is after a reload")


def main(out: str, mode: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        check_same_answers(Path(out), Path(folder), 20_000 if mode == "--full" else 300)
        check_bugs(Path(out), Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
