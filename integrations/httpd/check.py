"""Checks Debian's own Apache with the OpenSSL provider. `run` builds that, and calls this."""

import os
import re
import signal
import ssl
import subprocess
import sys
import tempfile
from pathlib import Path

from over_reads import OverRead, pieces_of
from servers import LOOPBACK, Server, children_of, make_key, output_of, passed, wait_until
from tls_servers import KEYS, apache, client_for, fetch

# The start of a ServerHello's key_share extension, for X25519.
KEY_SHARE = bytes.fromhex("0033 0024 001d 0020")


def workers_of(server: Server) -> list[int]:
    children = children_of(server.process.pid)
    return [pid for pid in children if Path(f"/proc/{pid}/comm").read_text() == "apache2\n"]


def finds_handshakes_key(built: Path, folder: Path, server: Server, over_read: OverRead) -> bool:
    """Stops a handshake after the server's hello, and looks for the key behind its share."""
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    tls = client_for(folder / "rsa.crt").wrap_bio(incoming, outgoing, server_hostname=LOOPBACK)
    with server.connect() as client:
        received = b""
        while KEY_SHARE not in received[:-32]:
            try:
                tls.do_handshake()
            except ssl.SSLWantReadError:
                client.sendall(outgoing.read())
            piece = client.recv(65536)
            assert piece, server.log.read_text()
            incoming.write(piece)
            received += piece
        (memory := folder / "memory").write_bytes(over_read.memory_of(server))
    share = received.partition(KEY_SHARE)[2][:32].hex()
    return output_of(built / "handshake_keys", "search", memory, share) == "found\n"


def start_load(server: Server, seconds: int) -> "subprocess.Popen[str]":
    url = f"https://{LOOPBACK}:{server.port}/page"
    command = ["wrk", "-t1", "-c32", f"-d{seconds}s", "--timeout=30s", "-HConnection: close", url]
    env = os.environ | {"OPENSSL_CONF": os.devnull}
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)


def handshakes_of(load: "subprocess.Popen[str]") -> int:
    report = load.communicate()[0]
    assert not re.search(r"Non-2xx|connect [1-9]", report), report
    return int(re.findall(r"(\d+) requests in", report)[0])


def complaints_of(server: Server) -> list[str]:
    return [line for line in server.log.read_text().splitlines() if ":notice]" not in line]


def check_over_read(built: Path, folder: Path, provider: dict[str, str]) -> None:
    over_read, pieces = OverRead(built, folder), pieces_of(folder / "rsa.key")
    with apache(folder, "rsa.key", over_read.env()) as server:
        assert over_read.finds(server, pieces)
        assert finds_handshakes_key(built, folder, server, over_read)
    with apache(folder, "rsa.ref", over_read.env() | provider) as server:
        for suite in "", "ECDHE-RSA-AES128-GCM-SHA256", "AES128-GCM-SHA256":
            assert fetch(server, folder / "rsa.crt", suite).endswith(b"served\n")
        assert not finds_handshakes_key(built, folder, server, over_read)
        load = start_load(server, 3)
        while load.poll() is None:
            assert not over_read.finds(server, pieces)
        assert handshakes_of(load) and not complaints_of(server), complaints_of(server)
    passed("the over-read finds Apache's key, and a handshake's, only without the provider")


def check_restart(folder: Path, provider: dict[str, str]) -> None:
    (passphrase := folder / "passphrase").write_text("a passphrase\n")
    encrypting = ["-aes256", "-passout", f"file:{passphrase}", "-out", folder / "encrypted"]
    output_of("openssl", "pkey", "-in", folder / "rsa.key", *encrypting)
    reference = f"cofferdam passphrase: {passphrase}\ncofferdam key: {folder}/encrypted\n"
    (folder / "rsa.locked").write_text(reference)
    with apache(folder, "rsa.locked", provider) as server:
        assert fetch(server, folder / "rsa.crt").endswith(b"served\n")
        (old,) = workers_of(server)
        server.process.send_signal(signal.SIGUSR1)
        wait_until(lambda: not Path(f"/proc/{old}").exists(), "the old worker to end")
        assert fetch(server, folder / "rsa.crt").endswith(b"served\n")
        assert not complaints_of(server), complaints_of(server)
    passed("it serves with an encrypted key, before and after a graceful restart")


def check_many_keys(folder: Path, provider: dict[str, str], wanted: int) -> None:
    with apache(folder, "ecdsa.ref", provider) as server:
        assert fetch(server, folder / "ecdsa.crt").endswith(b"served\n")
        count, (worker,) = 1, workers_of(server)
        while count < wanted:
            # A busy machine may give a round no time at all, so only `fetch` shows a hang.
            count += handshakes_of(start_load(server, 5)) + 1
            assert fetch(server, folder / "ecdsa.crt").endswith(b"served\n")
        assert workers_of(server) == [worker] and not complaints_of(server), complaints_of(server)
        mappings = len(Path(f"/proc/{worker}/maps").read_text().splitlines())
        assert mappings < 2000, f"the worker has {mappings} mappings"
    passed(f"one worker has made {count} handshakes' keys, and is left with {mappings} mappings")


def main(out: str, mode: str) -> None:
    built = Path(out)
    provider = {"OPENSSL_CONF": str(built / "openssl.cnf")}
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("page").write_text("served\n")
        for key in "rsa", "ecdsa":
            make_key(folder, key, *KEYS[key])
        check_over_read(built, folder, provider)
        check_restart(folder, provider)
        check_many_keys(folder, provider, 80_000 if mode == "--full" else 2_000)


if __name__ == "__main__":
    main(*sys.argv[1:])
