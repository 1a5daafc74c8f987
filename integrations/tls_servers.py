"""Starting Apache, haproxy, Python and mbed TLS's sample on loopback, and talking TLS to them."""

import contextlib
import os
import select
import socket
import ssl
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from servers import LOOPBACK, Server, free_port, serving

KEYS = {"rsa": ["rsa:2048"], "ecdsa": ["ec", "-pkeyopt", "group:P-256"], "ed25519": ["ed25519"]}
T = TypeVar("T")
Serving = contextlib.AbstractContextManager[Server]


def client_for(certificate: Path, suite: str = "") -> ssl.SSLContext:
    """With a suite, it speaks TLS 1.2."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(certificate)
    if suite:
        context.maximum_version = ssl.TLSVersion.TLSv1_2
        context.set_ciphers(suite)
    return context


def when_ready(client: ssl.SSLSocket, step: Callable[[], T]) -> T:
    while True:
        try:
            return step()
        except ssl.SSLWantReadError:
            # A server that writes in small pieces would wait 40 ms for a delayed acknowledgement.
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
            if not select.select([client], [], [], 30)[0]:
                raise TimeoutError("the server does not answer") from None


def fetch_with(context: ssl.SSLContext, server: Server) -> bytes:
    with context.wrap_socket(
        server.connect(), server_hostname=LOOPBACK, do_handshake_on_connect=False
    ) as client:
        client.setblocking(False)
        when_ready(client, client.do_handshake)
        client.sendall(b"GET /page HTTP/1.0\r\n\r\n")
        return b"".join(iter(lambda: when_ready(client, lambda: client.recv(65536)), b""))


def fetch(server: Server, certificate: Path, suite: str = "") -> bytes:
    return fetch_with(client_for(certificate, suite), server)


def apache(folder: Path, key: str, env: Mapping[str, str]) -> Serving:
    """One worker of 40 threads. `key` is a file in `folder`, beside its certificate."""
    port = free_port()
    folder.chmod(0o755)
    settings = [
        *(
            f"LoadModule {name}_module /usr/lib/apache2/modules/mod_{name}.so"
            for name in ("mpm_event", "authz_core", "ssl")
        ),
        *(f"{limit} 40" for limit in ("ThreadsPerChild", "MaxRequestWorkers")),
        *("StartServers 1", "MinSpareThreads 1", "MaxSpareThreads 80", "ServerLimit 2"),
        *("User nobody", "Group nogroup", f"ServerName {LOOPBACK}", f"Listen {LOOPBACK}:{port}"),
        *(f"PidFile apache-{port}.pid", "DefaultRuntimeDir .", "DocumentRoot ."),
        *(f"ErrorLog apache-{port}.log", "LogLevel warn ssl:error"),
        *("SSLEngine on", "SSLSessionTickets off", "SSLOpenSSLConfCmd Groups X25519:prime256v1"),
        *(f"SSLCertificateFile {Path(key).stem}.crt", f"SSLCertificateKeyFile {key}"),
    ]
    (configuration := folder / f"apache-{port}.conf").write_text("\n".join([*settings, ""]))
    command = ["/usr/sbin/apache2", "-d", folder, "-f", configuration, "-DFOREGROUND"]
    return serving(command, port, folder / f"apache-{port}.log", env)


def haproxy(folder: Path, key: str, env: Mapping[str, str], is_jailed: bool = False) -> Serving:
    """A master and its worker. It takes the key and then its certificate from one file."""
    port = free_port()
    folder.chmod(0o755)
    (both := folder / f"both-{port}.pem").write_bytes(
        (folder / key).read_bytes() + (folder / key).with_suffix(".crt").read_bytes()
    )
    (jail := folder / "jail").mkdir(exist_ok=True)
    as_root = ["user nobody", "group nogroup", *[f"chroot {jail}"] * is_jailed]
    settings = [
        *("global", "maxconn 100", "nbthread 2", *as_root * (os.geteuid() == 0)),
        *(
            "defaults",
            "mode http",
            *(f"timeout {of} 30s" for of in ("client", "server", "connect")),
        ),
        *("frontend tls", f"bind {LOOPBACK}:{port} ssl crt {both}"),
        "http-request return status 200 content-type text/plain string served",
    ]
    (configuration := folder / f"haproxy-{port}.cfg").write_text("\n".join([*settings, ""]))
    command = ["/usr/sbin/haproxy", "-db", "-W", "-f", configuration]
    return serving(command, port, folder / f"haproxy-{port}.log", env)


PYTHON = """
import contextlib, socket, ssl, sys
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain(sys.argv[3], sys.argv[4])
listener = socket.create_server((sys.argv[1], int(sys.argv[2])))
while True:
    with contextlib.suppress(OSError), context.wrap_socket(listener.accept()[0], True) as client:
        client.recv(4096), client.sendall(b"served")
"""


def python(folder: Path, key: str, env: Mapping[str, str]) -> Serving:
    port, path = free_port(), folder / key
    command = [sys.executable, "-c", PYTHON, LOOPBACK, port, path.with_suffix(".crt"), path]
    return serving(command, port, folder / f"python-{port}.log", env)


def mbedtls(built: Path, folder: Path, key: str, env: Mapping[str, str]) -> Serving:
    """`key` is the name that the key and its certificate share."""
    port = free_port()
    command = [built / "ssl_server2", f"server_addr={LOOPBACK}", f"server_port={port}"]
    command += [f"crt_file={folder / key}.crt", f"key_file={folder / key}.key"]
    command += ["tickets=0", "curves=x25519,secp256r1"]
    return serving(command, port, folder / f"mbedtls-{port}.log", env)
