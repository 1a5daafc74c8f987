"""Checks the provider with Debian's own programs. `run` builds it, and calls this."""

import contextlib
import itertools
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from over_reads import OverRead, pieces_of
from servers import (
    LOOPBACK,
    Server,
    children_of,
    free_port,
    https,
    make_key,
    output_of,
    passed,
    serving,
    wait_until,
)
from tls_servers import KEYS, fetch, haproxy, python

VERSIONS = {"1.2": ["--tls-max", "1.2"], "1.3": ["--tlsv1.3"]}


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


def check_nginx(built: Path, folder: Path, key: str, provider: dict[str, str]) -> None:
    over_read, pieces = OverRead(built, folder), pieces_of(folder / f"{key}.key")
    with https(built, folder, f"{key}.key", over_read.env()) as server:
        assert over_read.finds(server, pieces)
    with https(built, folder, f"{key}.ref", over_read.env() | provider) as server:
        assert not over_read.finds(server, pieces)
        if key == "rsa":
            assert fetch(server, folder / "rsa.crt", "AES128-GCM-SHA256").endswith(b"served\n")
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
                assert not over_read.finds(server, pieces)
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
    for path, words in {folder / "absent": "absent", folder / "page": "PEM or DER"}.items():
        reference.write_text(f"cofferdam key: {path}")
        assert words in failure_of(*signing, reference, env=provider)
    passed("a reference reads the same as editors save it, and a bad one says why")


def check_encrypted(folder: Path, provider: dict[str, str], is_full: bool) -> None:
    key, reference, passphrase = folder / "locked", folder / "locked.ref", folder / "passphrase"
    passphrase.write_text("right\n")
    reference.write_text(f"cofferdam key: {key}\n")
    source = ["-in", folder / "ecdsa.key"]
    wanted = output_of("openssl", "pkey", *source, "-pubout")
    command = ["openssl", "pkey", "-in", reference, "-pubout", "-passin"]
    rarer = [["ec", "-aes128"], ["pkcs8", "-topk8", "-outform", "DER"]]
    for form in [*rarer * is_full, ["pkey", "-aes256"]]:
        output_of("openssl", *form, *source, "-passout", "pass:right", "-out", key)
        assert output_of(*command, "pass:right", env=provider) == wanted
    assert "the passphrase is wrong" in failure_of(*command, "pass:wrong", env=provider)
    reference.write_text(f"cofferdam passphrase: {passphrase}\ncofferdam key: {key}\n")
    assert output_of(*command, "pass:wrong", env=provider) == wanted
    passphrase.unlink()
    assert f"{passphrase}: No such file" in failure_of(*command, "pass:right", env=provider)
    passed("an encrypted key takes its passphrase from the program, or from a file")


def check_shared_files(folder: Path, provider: dict[str, str]) -> None:
    """OpenSSL's store and its PEM functions each walk through a file in their own way."""
    both, wanted = folder / "both", output_of("openssl", "x509", "-in", folder / "ecdsa.crt")
    public = output_of("openssl", "pkey", "-in", folder / "ecdsa.key", "-pubout")
    loading = (
        "import ssl, sys; ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(sys.argv[1])"
    )
    for endings in ("crt", "ref"), ("ref", "crt"), ("crt", "key"):
        both.write_text("".join((folder / f"ecdsa.{end}").read_text() for end in endings))
        assert output_of("openssl", "pkey", "-in", both, "-pubout", env=provider) == public
        assert output_of("openssl", "x509", "-in", both, env=provider) == wanted
        output_of(sys.executable, "-c", loading, both, env=provider)
    passed("a reference may come before its certificate in a file, or after it")


def check_other_uses(folder: Path, provider: dict[str, str]) -> None:
    """No domain could start on this engine, so these must need none."""
    env = provider | {"COFFERDAM_ENGINE": "none"}
    for algorithm in KEYS.values():
        request = ["openssl", "req", "-new", "-newkey", *algorithm, "-noenc", "-subj", "/CN=a"]
        output_of(*request, "-keyout", folder / "new.key", "-out", folder / "new.csr", env=env)
        output_of("openssl", "pkey", "-in", folder / "new.key", "-check", "-noout")
        output_of("openssl", "req", "-in", folder / "new.csr", "-verify", "-noout")
    with python(folder, "ecdsa.key", env) as server:
        assert fetch(server, folder / "ecdsa.crt") == b"served"
    passed("a program that reads no reference makes, writes and uses keys, and starts no domain")


def check_hybrid(folder: Path, provider: dict[str, str]) -> None:
    prefix = os.environ.get("NEW_OPENSSL")
    if not prefix:
        print("test hybrid_key_exchange ... ignored, needs NEW_OPENSSL", flush=True)
        return
    port, openssl = free_port(), f"{prefix}/bin/openssl"
    groups = ["X25519MLKEM768", "SecP256r1MLKEM768", "SecP384r1MLKEM1024", "X25519", "prime256v1"]
    assert "ML-KEM" in output_of(openssl, "list", "-kem-algorithms"), "NEW_OPENSSL is before 3.5"
    identity = ["-cert", folder / "ecdsa.crt", "-key", folder / "ecdsa.ref"]
    command = [openssl, "s_server", "-www", "-accept", f"{LOOPBACK}:{port}", *identity]
    with serving([*command, "-groups", ":".join(groups)], port, folder / "hybrid.log", provider):
        for group in groups:
            client = [openssl, "s_client", "-connect", f"{LOOPBACK}:{port}", "-groups", group]
            client += ["-CAfile", folder / "ecdsa.crt", "-verify_return_error"]
            assert group in output_of(*client)
            assert group in output_of(*client, *identity, env=provider)
    passed("hybrid key exchange works with the provider at either end")


def check_other_servers(built: Path, folder: Path, provider: dict[str, str]) -> None:
    over_read, pieces = OverRead(built, folder), pieces_of(folder / "rsa.key")
    has_haproxy = Path("/usr/sbin/haproxy").exists()
    for start in [python, *[haproxy] * has_haproxy]:
        for key, env in ("rsa.key", {}), ("rsa.ref", provider):
            with start(folder, key, over_read.env() | env) as server:
                assert fetch(server, folder / "rsa.crt").endswith(b"served")
                assert over_read.finds(server, pieces) == (key == "rsa.key")
        passed(f"{start.__name__} serves with a key that the over-read finds only unprotected")
    with https(built, folder, "rsa.ref", provider) as server:
        check_reload(server, folder, signal.SIGHUP, "nginx")
    if has_haproxy:
        with haproxy(folder, "rsa.ref", provider, is_jailed=True) as server:
            check_reload(server, folder, signal.SIGUSR2, "haproxy")
    else:
        print("test haproxy ... ignored, needs haproxy", flush=True)


def check_reload(server: Server, folder: Path, reload: signal.Signals, name: str) -> None:
    def workers() -> set[int]:
        with contextlib.suppress(OSError):
            children = children_of(server.process.pid)
            return {pid for pid in children if Path(f"/proc/{pid}/comm").read_text() == f"{name}\n"}
        return set()

    assert b"served" in fetch(server, folder / "rsa.crt")
    old = workers()
    server.process.send_signal(reload)
    wait_until(lambda: (now := workers()) and not now & old, "a new worker")
    assert old and b"served" in fetch(server, folder / "rsa.crt")
    passed(f"{name} serves after a reload")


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
    ways = {
        "fork": "a child that is forked while threads sign can sign",
        "worker": "so can a worker that may start no process or thread",
        "daemon": "and a daemon that has closed all of its descriptors",
        "busy": "its domains fit in an ordinary user's locked memory",
    }
    if os.environ.get("COFFERDAM_ENGINE") != "keys":
        ways["keyless"] = "it needs no protection key"
    for way, what in ways.items():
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
        for key, algorithm in KEYS.items():
            make_key(folder, key, *algorithm)
            check_nginx(built, folder, key, provider)
            check_s_server(folder, key, provider)
        check_halves(folder, provider)
        check_parameters(built, folder, provider)
        check_hosts(built, folder, provider)
        check_swap(built, folder, provider)
        check_encrypted(folder, provider, mode == "--full")
        check_shared_files(folder, provider)
        check_other_uses(folder, provider)
        check_hybrid(folder, provider)
        if mode == "--full":
            check_other_servers(built, folder, provider)
        check_references(folder, provider)

        for group in ["X25519", "P-256", "P-384"]:
            command = [built / "handshake_keys", group]
            assert output_of(*command, folder / "ecdsa.key") == "found\n"
            assert output_of(*command, folder / "ecdsa.ref", env=provider) == "not found\n"
            passed(f"a handshake's {group} key is on the heap only without the provider")
        count = 10_000 if mode == "--full" else 100
        assert output_of(built / "many_keys", folder, count, env=provider) == f"{count} keys\n"
        passed(f"it holds {count} keys, and signs with each on several threads")


if __name__ == "__main__":
    main(*sys.argv[1:])
