"""Checks the provider with Debian's own programs. `run` builds it, and calls this."""

import itertools
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from servers import (
    LOOPBACK,
    Server,
    children_of,
    free_port,
    https,
    make_key,
    passed,
    serving,
    wait_until,
)

KEYS = {"rsa": ["rsa:2048"], "ecdsa": ["ec", "-pkeyopt", "group:P-256"], "ed25519": ["ed25519"]}
VERSIONS = {"1.2": ["--tls-max", "1.2"], "1.3": ["--tlsv1.3"]}


def output_of(*command: object, env: dict[str, str] | None = None) -> str:
    words, env = list(map(str, command)), {**os.environ, **(env or {})}
    ended = subprocess.run(words, env=env, capture_output=True, text=True, timeout=900)
    assert ended.returncode == 0, f"{words}: {ended.stderr}"
    return ended.stdout


def failure_of(*command: object, env: dict[str, str]) -> str:
    words = list(map(str, command))
    ended = subprocess.run(words, env=os.environ | env, capture_output=True, text=True, timeout=900)
    assert ended.returncode == 1, f"{words}: {ended.stderr}"
    return ended.stderr


def check_handshakes(server: Server, folder: Path, key: str) -> None:
    for version, group in itertools.product(VERSIONS.values(), ["X25519:P-256", "P-384:P-256"]):
        options = ["-sS", "--noproxy", "*", "--cacert", folder / f"{key}.crt", "--curves", group]
        url = f"https://{LOOPBACK}:{server.port}/page"
        assert output_of("curl", *options, *version, url) == "served\n", server.log.read_text()


def pieces_of(key: Path) -> list[bytes]:
    """Parts of each secret number in either byte order, and of the file's text."""
    text = output_of("openssl", "pkey", "-in", key, "-text", "-noout")
    numbers = re.findall(r"^(?:priv|privateExponent|prime\d|exponent\d):\n((?: .*\n)+)", text, re.M)
    middles = [bytes.fromhex(re.sub(r"[:\s]", "", number))[8:24] for number in numbers]
    lines = key.read_bytes().splitlines()
    # The first lines of an RSA key are public, and so is the end of an EC key.
    line = lines[-5] if len(lines) > 10 else lines[1][-16:]
    return [*middles, *(middle[::-1] for middle in middles), line]


def is_found(server: Server, dump: Path, pieces: list[bytes]) -> bool:
    def workers() -> list[int]:
        children = children_of(server.process.pid)
        return [pid for pid in children if b"worker" in Path(f"/proc/{pid}/cmdline").read_bytes()]

    def has_dumped() -> bool:
        # A signal that comes just before the worker starts to wait goes unnoticed until it wakes.
        return server.is_up() and dump.exists()

    wait_until(workers, "the worker")
    dump.unlink(missing_ok=True)
    os.kill(workers()[0], signal.SIGRTMAX)
    wait_until(has_dumped, "the over-read")
    memory = dump.read_bytes()
    assert b"ssl_certificate_key" in memory
    return any(piece in memory for piece in pieces)


def check_nginx(built: Path, folder: Path, key: str, provider: dict[str, str]) -> None:
    dump, pieces = folder / "dumps/memory", pieces_of(folder / f"{key}.key")
    spying = {"LD_PRELOAD": str(built / "over_read.so"), "OVER_READ": str(dump)}
    with https(built, folder, f"{key}.key", spying) as server:
        assert is_found(server, dump, pieces)
    with https(built, folder, f"{key}.ref", spying | provider) as server:
        assert not is_found(server, dump, pieces)
        check_handshakes(server, folder, key)
        command = [
            "wrk",
            "-t1",
            "-c8",
            "-d2s",
            "-HConnection: close",
            f"https://{LOOPBACK}:{server.port}/page",
        ]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as load:
            while load.poll() is None:
                assert not is_found(server, dump, pieces)
            assert re.search(r"[1-9]\d* requests in", load.communicate()[0])
        assert not server.log.read_text(), server.log.read_text()
    passed(f"nginx serves with an {key} key, which the over-read finds only without the provider")


def check_s_server(folder: Path, key: str, provider: dict[str, str]) -> None:
    port = free_port()
    command = ["env", "-C", folder, "openssl", "s_server", "-WWW", "-accept", f"{LOOPBACK}:{port}"]
    command += ["-cert", f"{key}.crt", "-key", f"{key}.ref"]
    with serving(command, port, folder / f"s_server-{key}.log", provider) as server:
        check_handshakes(server, folder, key)
    passed(f"s_server serves with an {key} key")


def check_references(folder: Path, provider: dict[str, str]) -> None:
    reference, key = folder / "edited.ref", (folder / "rsa.key").rename(folder / "a key")
    signing = ["openssl", "dgst", "-sha256", "-hex", "-sign"]
    reference.write_bytes(b"\xef\xbb\xbfcofferdam key:  %s \r\n\r\n" % bytes(key))
    signatures = [output_of(*signing, it, folder / "page", env=provider) for it in (reference, key)]
    assert signatures[0] == signatures[1]
    for path, words in {folder / "absent": "absent", folder / "page": "unencrypted PEM"}.items():
        reference.write_text(f"cofferdam key: {path}")
        assert words in failure_of(*signing, reference, env=provider)
    passed("a reference reads the same as editors save it, and a bad one says why")


def check_halves(folder: Path, provider: dict[str, str]) -> None:
    """Each key's file gets one number of another key's: its public point, or its modulus."""
    for key, part in {"ecdsa": slice(-65, None), "rsa": slice(20, 260)}.items():
        make_key(folder, "other", *KEYS[key])
        for name in key, "other":
            kind = "ec" if key == "ecdsa" else "rsa"
            options = ["-outform", "DER", *["-traditional"] * (key == "rsa")]
            output_of(
                "openssl", kind, "-in", folder / f"{name}.key", *options, "-out", folder / name
            )
        mixed = bytearray((folder / key).read_bytes())
        command = ["openssl", "pkey", "-in", folder / "other.ref", "-check", "-noout"]
        (folder / "other.key").write_bytes(mixed)
        assert output_of(*command, env=provider) == "Key is valid\n"
        mixed[part] = (folder / "other").read_bytes()[part]
        (folder / "other.key").write_bytes(mixed)
        assert "does not match its public half" in failure_of(*command, env=provider)
    passed("a key whose halves do not match is refused")


def check_parameters(built: Path, folder: Path, provider: dict[str, str]) -> None:
    make_key(folder, "peer", *KEYS["ecdsa"])
    output_of(built / "parameters", folder, env=provider)
    passed("each parameter is honoured or refused")
    if prefix := os.environ.get("NEW_OPENSSL"):
        output_of(built / "parameters", folder, env=provider | {"LD_LIBRARY_PATH": f"{prefix}/lib"})
        passed(f"so it is with the OpenSSL in {prefix}")
    else:
        print("test parameters_in_a_second_openssl ... ignored, needs NEW_OPENSSL", flush=True)


def check_hosts(built: Path, folder: Path, provider: dict[str, str]) -> None:
    for way, what in {
        "fork": "a child that is forked while threads sign can sign",
        "worker": "so can a worker that may start no process or thread",
        "daemon": "and a daemon that has closed all of its descriptors",
        "busy": "its domains fit in an ordinary user's locked memory",
    }.items():
        output_of(built / "hosts", way, folder / "rsa.ref", env=provider)
        passed(what)


def check_swap(built: Path, folder: Path, provider: dict[str, str]) -> None:
    unprivileged = ["setpriv", "--bounding-set=-ipc_lock"] * (os.geteuid() == 0)
    command = [*unprivileged, "prlimit", "--memlock=0", built / "many_keys", folder, 2]
    assert "`allow_swap = yes`" in failure_of(*command, env=provider)
    text = (built / "openssl.cnf").read_text().replace("allow_swap = no", "allow_swap = yes")
    (folder / "swap.cnf").write_text(text)
    assert output_of(*command, env={"OPENSSL_CONF": str(folder / "swap.cnf")}) == "2 keys\n"
    passed("with no memory to lock it names allow_swap, and works with that")


def main(out: str, mode: str) -> None:
    built = Path(out)
    provider = {"OPENSSL_CONF": str(built / "openssl.cnf")}
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("page").write_text("served\n")
        (folder / "dumps").mkdir()
        (folder / "dumps").chmod(0o777)
        for key, algorithm in KEYS.items():
            make_key(folder, key, *algorithm)
            check_nginx(built, folder, key, provider)
            check_s_server(folder, key, provider)
        check_halves(folder, provider)
        check_parameters(built, folder, provider)
        check_hosts(built, folder, provider)
        check_swap(built, folder, provider)
        check_references(folder, provider)

        for group in ["X25519", "P-256", "P-384"]:
            assert output_of(built / "many_keys", group) == "found\n"
            assert output_of(built / "many_keys", group, env=provider) == "not found\n"
            passed(f"a new {group} key is on the heap only without the provider")
        count = 10_000 if mode == "--full" else 100
        assert output_of(built / "many_keys", folder, count, env=provider) == f"{count} keys\n"
        passed(f"it holds {count} keys, and signs with each on several threads")


if __name__ == "__main__":
    main(*sys.argv[1:])
